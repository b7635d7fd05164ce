"""Deciding each item's `when` from a prompt's unsteered scores."""

from collections.abc import Mapping, Sequence

from knowsteer.artifacts.catalog import Catalog
from knowsteer.scoring.scores import Rows, Scorer, scorer_for
from knowsteer.steering.prompt import Layout
from knowsteer_common.errors import RequestError
from knowsteer_common.spec import Item, When


class Decided(When):
    """A condition, with its score's value on one prompt. None is a value that was not read."""

    value: float | None

    @property
    def holds(self) -> bool:
        if self.value is None:
            return False
        if self.above is not None:
            return self.value > self.above
        assert self.below is not None
        return self.value < self.below


def applies(when: When | None) -> bool:
    """Until it is decided a condition counts as met, so that limits are held to the worst case."""
    return not isinstance(when, Decided) or when.holds


def decided(items: Sequence[Item], values: Mapping[str, float | None]) -> list[Item]:
    def decide(when: When) -> Decided:
        return Decided(**when.model_dump(), value=values[when.score])

    return [i.model_copy(update={"when": decide(i.when)}) if i.when else i for i in items]


def read_at(score: str, catalog: Catalog, param: str) -> str:
    """Where a score is read. It must exist, and be one number."""
    if "/top:" in score:
        raise RequestError(param, "must be one number, and this is a list of latents.")
    try:
        return scorer_for((score,), catalog, False).read_at(score)
    except RequestError as error:
        raise RequestError(param, error.cause) from None


def scores_of(items: Sequence[Item], catalog: Catalog, *, entities: bool) -> tuple[str, ...]:
    """Those that the conditions name. `entities` is whether the request has any, or finds them."""
    named = {f"steering[{i}].when.score": it.when.score for i, it in enumerate(items) if it.when}
    for param, score in named.items():
        if read_at(score, catalog, param) == "entity" and not entities:
            raise RequestError(param, f"{score!r} is read on names, so the request needs entities.")
    return tuple(dict.fromkeys(named.values()))


def positions_of(scorer: Scorer, layout: Layout, message: range) -> dict[str, Sequence[int]]:
    """The rows on which each score is read. `message` is the tokens of the last user message."""
    places: dict[str, Sequence[int]] = {
        "token": message,
        "previous": [position - 1 for position in message],
        "prompt": [layout.n_tokens - 1],
        "entity": [position for _, position in layout.entities],
    }
    return {score: places[scorer.read_at(score)] for score in scorer.names}


def highest(
    scorer: Scorer, rows: Rows, positions: Mapping[str, Sequence[int]]
) -> dict[str, float | None]:
    def of(score: str) -> float | None:
        values = (scorer.value(score, rows.get(position)) for position in positions[score])
        return max((value for value in values if value is not None), default=None)

    return {score: of(score) for score in positions}
