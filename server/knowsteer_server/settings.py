"""What `knowsteer serve` was asked for, whichever engine runs it."""

from dataclasses import dataclass, field

from knowsteer_server.policy import Policy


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
