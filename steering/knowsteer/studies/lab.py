"""What the studies share: the model, its profile, its labelled entities, and reruns of a prompt."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from knowsteer.artifacts.catalog import open_catalog
from knowsteer.calibrate.config import CalibrationConfig
from knowsteer.calibrate.labels import LABELS, Labelled, label, load_labels
from knowsteer.calibrate.model import LaidOut, LanguageModel
from knowsteer.calibrate.sources import Data
from knowsteer.models.text import pieces_of
from knowsteer.steering.prompt import raw_layout
from knowsteer_common import statistics
from knowsteer_common.charts import Bar, Drawn
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.wording import ask, wording

Result = tuple[dict[str, Any], list[Drawn]]
KINDS = ("known", "unknown")
_MOST_TOKENS = 2048


class Lab:
    def __init__(self, model: str, profile: str | None, config: CalibrationConfig) -> None:
        """A profile's folder lends the labels and the cache that calibration left there."""
        self._home, self._config, out = Path(profile or config.out), config, config.out
        cache = self._home / "cache"
        self.model = LanguageModel(model, cache if cache.is_dir() else out / "cache")
        self.catalog = open_catalog(model, self.model.config, profile, {})
        self._context = min(self.model.config.max_position_embeddings, _MOST_TOKENS)

    @cached_property
    def labelled(self) -> list[Labelled]:
        if not self._config.entities and (self._home / LABELS).exists():
            return load_labels(self._home)
        return label(self.model, Data(self._config).entities(self._config.effort.max_entities))

    def by_type(self, *, held_out: bool) -> list[tuple[list[Labelled], list[Labelled]]]:
        """The known and the unknown entities of each type that has both."""
        groups = defaultdict[str, tuple[list[Labelled], list[Labelled]]](lambda: ([], []))
        for each in self.labelled:
            if each.known is not None and (each.split == "test" or not held_out):
                groups[each.entity.type][not each.known].append(each)
        if not (both := [group for group in groups.values() if all(group)]):
            raise KnowsteerError("No type has both known and unknown entities. Give --entities.")
        return both

    def matched(self, count: int) -> dict[str, list[Entity]]:
        """Test entities, with as many known as unknown ones of each type."""
        chosen: dict[str, list[Entity]] = {kind: [] for kind in KINDS}
        for group in self.by_type(held_out=True):
            for kind, entities in zip(KINDS, group, strict=True):
                chosen[kind] += [each.entity for each in entities[: min(count, *map(len, group))]]
        if len(chosen["known"]) < 3:
            raise KnowsteerError("This needs 3 known and 3 unknown test entities of like types.")
        return chosen

    @cached_property
    def _attributes(self) -> dict[str, str]:
        """For each type, the attribute whose answers differ most in their first letters."""
        openings = defaultdict[str, dict[str, set[str]]](lambda: defaultdict(set))
        for each in self.labelled:
            for name in each.attributes:
                opening = each.entity.attributes[name][0][:3]
                openings[each.entity.type][name].add(opening if opening[0].isalpha() else "")
        return {kind: max(own, key=lambda name: len(own[name])) for kind, own in openings.items()}

    def cloze(self, entity: Entity) -> tuple[LaidOut, int]:
        """Such as "The movie Jaws was directed by", and the first token of its answer."""
        attribute, tokenizer = self._attributes[entity.type], self.model.tokenizer
        text = ask(wording(attribute).opening, entity)
        text = text[0].upper() + text[1:]
        tokens = tokenizer.encode(text)
        layout = raw_layout(pieces_of(tokenizer, tokens), [entity.name])
        return LaidOut(tokens, layout), self.first_token(entity.attributes[attribute][0])

    def first_token(self, word: str) -> int:
        """As it is spelt after another word."""
        encode = self.model.tokenizer.encode
        return int(encode(f"is {word}")[len(encode("is"))])

    def tokens_of(self, text: str, *, least: int = 1, copies: int = 1, spare: int = 0) -> list[int]:
        """The context must hold that many copies of the text, and `spare` more tokens."""
        tokens, most = self.model.tokenizer.encode(text), (self._context - spare) // copies
        if not (text.strip() and least <= len(tokens) <= most):
            raise KnowsteerError(f"--prompt takes {least} to {most} tokens; got {len(tokens)}.")
        return list(tokens)


def mean_of(values: np.ndarray) -> statistics.Figure:
    return statistics.mean(values, np.arange(len(values)))


def bar(group: str, series: str, figure: statistics.Figure) -> Bar:
    low, high = figure["interval"]
    return Bar(group=group, series=series, value=figure["value"], low=low, high=high)


def rounded(values: Any) -> Any:
    return np.asarray(values, float).round(4).tolist()
