"""What `knowsteer serve` was asked for, whichever engine runs it."""

from dataclasses import dataclass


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
