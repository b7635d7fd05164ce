"""Filling in what a caller, or the operator, left out of a guard."""

from knowsteer.artifacts.catalog import Catalog
from knowsteer.steering.conditions import read_at
from knowsteer_common.errors import RequestError
from knowsteer_common.spec import Guard, Item

MESSAGE, RETRIES = "I don't know.", 3
CLAIMS = "claims"  # The score of a sentence that is judged by its `risk`.
DECLINE = Item(direction="unknown")  # What the action `steer` adds.
_IN_THE_PROMPT = ("prompt", "entity")


def score_of(guard: Guard) -> str:
    return guard.score or (CLAIMS if guard.on == "answer" else "risk")


def with_defaults(asked: Guard, default: Guard | None, catalog: Catalog) -> Guard:
    """What the caller left out comes from the server's default, then from the profile."""
    action = asked.action or (default.action if default else "abstain")
    asked = asked.model_copy(update={"action": action})
    asked = asked.model_copy(update={"on": asked.on or _on(asked, default, catalog)})
    if default:
        asked = _inheriting(asked, default)
    score = score_of(asked)
    _check_score(score, asked, catalog)
    _check_action(asked, catalog)
    thresholds = catalog.profile.manifest.thresholds
    values = {"max_risk": thresholds.get(score), "message": MESSAGE}
    values |= asked.model_dump(exclude_none=True)
    if values["max_risk"] is None:
        stage = {"risk": "guard", CLAIMS: "claims"}.get(score)
        raise RequestError(
            "guard.max_risk",
            "the profile has no threshold, so give one from 0 to 1, or fit one with "
            f"`knowsteer calibrate --from PROFILE --stages {stage}`."
            if stage
            else f"the profile has no threshold for {score!r}, so give one.",
        )
    if score == CLAIMS and "documents" in thresholds:  # The answer's basis will choose one.
        values["max_risk"] = asked.max_risk
    return Guard.model_validate(values)


def check_claims(param: str, catalog: Catalog) -> None:
    if not catalog.profile.manifest.claims:
        raise RequestError(param, f"needs a profile with claims. {catalog.how_to_calibrate()}")


def _on(asked: Guard, default: Guard | None, catalog: Catalog) -> str:
    """The answer, unless only the prompt can be judged."""
    if asked.score == CLAIMS or asked.action == "retry":
        return "answer"
    if asked.score and _read_at(asked.score, catalog) in _IN_THE_PROMPT:
        return "prompt"
    if default and default.on:
        return default.on
    return "answer" if catalog.profile.manifest.claims else "prompt"


def _inheriting(asked: Guard, default: Guard) -> Guard:
    """A score goes with what is judged, and a threshold with its score."""
    values = default.model_dump(exclude_none=True)
    if asked.on != default.on:
        values = default.model_dump(include={"message", "retries", "drop_calls"}, exclude_none=True)
    elif asked.score not in (None, score_of(default)):
        values.pop("max_risk", None)
    return Guard.model_validate(values | asked.model_dump(exclude_none=True))


def _check_score(score: str, guard: Guard, catalog: Catalog) -> None:
    if guard.on == "answer" and score == CLAIMS:
        return check_claims("guard.on", catalog)
    if _read_at(score, catalog) in _IN_THE_PROMPT and guard.on == "answer":
        raise RequestError("guard.score", f"{score!r} is read in the prompt, not in the answer.")


def _read_at(score: str, catalog: Catalog) -> str:
    if score == "risk" and score not in catalog.profile.manifest.readouts:
        raise RequestError("guard", f"needs a profile with `risk`. {catalog.how_to_calibrate()}")
    return read_at(score, catalog, "guard.score")


def _check_action(guard: Guard, catalog: Catalog) -> None:
    if guard.action == "retry" and guard.on != "answer":
        raise RequestError("guard.action", """'retry' samples a sentence, so use "on": "answer".""")
    direction = catalog.directions.get("unknown")
    if guard.action == "steer" and not (direction and direction.vectors[0].dose):
        raise RequestError(
            "guard.action",
            "'steer' needs a direction named unknown, with a dose. Valid here: abstain, flag.",
        )
