"""Filling in what a caller, or the operator, left out of a guard."""

from knowsteer.artifacts.catalog import Catalog
from knowsteer_common.errors import RequestError
from knowsteer_common.spec import Guard

MESSAGE = "I don't know."


def with_defaults(asked: Guard, default: Guard | None, catalog: Catalog) -> Guard:
    """What the caller left out comes from the server's default, then from the profile."""
    manifest = catalog.profile.manifest
    if "risk" not in manifest.readouts:
        raise RequestError("guard", f"needs a profile with `risk`. {catalog.how_to_calibrate()}")
    direction = catalog.directions.get("unknown")
    if asked.action == "steer" and not (direction and direction.arrows[0].dose):
        raise RequestError(
            "guard.action",
            "'steer' needs a direction named unknown, with a dose. Valid here: abstain, flag.",
        )
    values = {"max_risk": manifest.thresholds.get("risk"), "message": MESSAGE}
    for given in filter(None, (default, asked)):
        values |= given.model_dump(exclude_none=True)
    if values["max_risk"] is None:
        raise RequestError(
            "guard.max_risk",
            "the profile has no threshold, so give one from 0 to 1, or fit one with "
            "`knowsteer calibrate --from PROFILE --stages guard`.",
        )
    return Guard.model_validate(values)
