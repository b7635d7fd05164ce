"""What the operator has decided for every request."""

from dataclasses import dataclass

from knowsteer.spec import Guard


@dataclass(frozen=True)
class Policy:
    guard: Guard | None = None  # The default.
    locked: bool = False
