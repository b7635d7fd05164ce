"""What the verdicts of both guards have in common."""

from knowsteer_common.spec import Guard
from knowsteer_server.generation.events import Json
from knowsteer_server.generation.guard_settings import score_of


def verdict_of(guard: Guard, value: float | None, *, triggered: bool) -> Json:
    """A guard that has fired with no value could not read one."""
    reason = "unreadable" if value is None else "risk"
    return {
        "triggered": triggered,
        "reason": reason if triggered else None,
        "action": guard.action,
        "on": guard.on,
        "score": score_of(guard),
        "value": value,
        "threshold": guard.max_risk,
    }
