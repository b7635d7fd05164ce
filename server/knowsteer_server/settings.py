"""What `knowsteer serve` was asked for, whichever engine runs it."""

from dataclasses import dataclass, field
from pathlib import Path

from knowsteer_server.policy import Policy

DRAIN = 120  # Seconds for which SIGTERM waits for running requests, by default.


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
