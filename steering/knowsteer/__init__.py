"""Steer a language model's residual stream, and read what it knows.

Only the names in `__all__` are public. Importing this package does not load torch.
"""

from typing import TYPE_CHECKING, Any

from knowsteer_common.errors import KnowsteerError

if TYPE_CHECKING:
    from knowsteer.steering.notebook import steer

__all__ = ["KnowsteerError", "steer"]


def __getattr__(name: str) -> Any:
    if name != "steer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from knowsteer.steering.notebook import steer

    return steer
