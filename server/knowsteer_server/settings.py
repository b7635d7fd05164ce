"""What `knowsteer serve` was asked for, whichever engine runs it."""

from dataclasses import dataclass, field
from pathlib import Path

from knowsteer_common.spec import Guard

DRAIN = 120  # Seconds for which SIGTERM waits for running requests, by default.


@dataclass(frozen=True)
class Policy:
    """What the operator has decided for every request."""

    guard: Guard | None = None  # The default.
    locked: bool = False
    max_strength: float | None = None
    no_vectors: bool = False
    presets_only: bool = False
    max_queue: int = 4096  # Choices, running or waiting.
    client_timeout: float = 60


@dataclass(frozen=True)
class Settings:
    model: str
    profile: str | None
    saes: dict[str, str]
    orthogonalize: list[str]
    as_published: bool
    host: str
    port: int
    api_keys: list[str]
    engine_flags: list[str]
    policy: Policy = field(default_factory=Policy)
    directions: Path | None = None
