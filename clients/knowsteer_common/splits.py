"""The one split into train, validation and test."""

import random
import unicodedata
from collections.abc import Sequence
from typing import Literal, TypeVar, get_args

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
Form = TypeVar("Form")


def split_of(unit: str) -> Split:
    """60%, 15% and 25%, by a hash of the name or document alone, so that it never changes."""
    seed = unicodedata.normalize("NFC", unit.casefold())
    return random.Random(seed).choices(SPLITS, [60, 15, 25])[0]


def forms_of(forms: Sequence[Form], split: Split) -> Sequence[Form]:
    """This split's wordings. The last fifth of a list tests, and the fifth before it validates."""
    held = max(len(forms) // 5, 2)
    parts = forms[: -2 * held], forms[-2 * held : -held], forms[-held:]
    return parts[SPLITS.index(split)]
