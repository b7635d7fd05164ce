"""What one stage adds to a profile."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from knowsteer.profile import Direction, Readout
from knowsteer.spec import Item


@dataclass(frozen=True)
class Part:
    directions: dict[str, Direction] = field(default_factory=dict)
    readouts: dict[str, Readout] = field(default_factory=dict)
    presets: dict[str, list[Item]] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
