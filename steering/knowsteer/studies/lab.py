"""What the studies share: the model, its profile, its labelled entities, and reruns of a prompt."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from knowsteer.artifacts.catalog import open_catalog
from knowsteer.calibrate import questions, statistics
from knowsteer.calibrate.collect.labels import LABELS, Labelled, label, load_labels
from knowsteer.calibrate.collect.model import Prompt, Subject
from knowsteer.calibrate.data import files as data
from knowsteer.calibrate.data import sources
from knowsteer.calibrate.data.files import Entity
from knowsteer.models.attention import Watch
from knowsteer.models.loading import load_config
from knowsteer.models.packed import Context
from knowsteer.models.text import pieces_of
from knowsteer.steering.prompt import raw_layout
from knowsteer_common.charts import Bar, Drawn
from knowsteer_common.errors import KnowsteerError

Result = tuple[dict[str, Any], list[Drawn]]
KINDS = ("known", "unknown")
_MOST_TOKENS = 2048


class Lab:
    def __init__(
        self, model: str, profile: str | None, out: Path, files: Sequence[Path], most: int
    ) -> None:
        """A profile's folder lends the labels and the cache that calibration left there."""
        config = load_config(model)
        self.catalog = open_catalog(model, config, profile, {})
        self._context = min(config.max_position_embeddings, _MOST_TOKENS)
        self._home, self._out, self._files, self._most = Path(profile or out), out, files, most
        cache = self._home / "cache"
        self.subject = Subject(model, cache if cache.is_dir() else out / "cache")

    @cached_property
    def labelled(self) -> list[Labelled]:
        if not self._files and (self._home / LABELS).exists():
            return load_labels(self._home)
        files = self._files or sources.wikidata(self._out / "data")
        return label(self.subject, data.read_entities(files, self._most))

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

    def cloze(self, entity: Entity) -> tuple[Prompt, int]:
        """Such as "The movie Jaws was directed by", and the first token of its answer."""
        attribute, tokenizer = self._attributes[entity.type], self.subject.tokenizer
        text = questions.ask(questions.wording(attribute).opening, entity)
        text = text[0].upper() + text[1:]
        tokens = tokenizer.encode(text)
        layout = raw_layout(pieces_of(tokenizer, tokens), [entity.name])
        return Prompt(tokens, layout), self.first_token(entity.attributes[attribute][0])

    def first_token(self, word: str) -> int:
        """As it is spelt after another word."""
        encode = self.subject.tokenizer.encode
        return int(encode(f"is {word}")[len(encode("is"))])

    def tokens_of(self, text: str, *, least: int = 1, copies: int = 1, spare: int = 0) -> list[int]:
        """The context must hold that many copies of the text, and `spare` more tokens."""
        tokens, most = self.subject.tokenizer.encode(text), (self._context - spare) // copies
        if not (text.strip() and least <= len(tokens) <= most):
            raise KnowsteerError(f"--prompt takes {least} to {most} tokens; got {len(tokens)}.")
        return list(tokens)

    @contextmanager
    def holding(self, tokens: list[int]) -> Iterator[tuple[Context, Tensor]]:
        """Yields the prompt's context, and its last logits [vocabulary]."""
        with self.subject.prefilled([tokens], [0]) as ((context,), hidden):
            yield context, self.subject.packed.logits(hidden[-1:])[0]

    def rerun(
        self, context: Context, tokens: list[int], starts: Sequence[int], watch: Watch | None = None
    ) -> tuple[Tensor, list[int]]:
        """Run the prompt again from each start, in one pass, for hooks to make each run differ.

        Returns the last logits [runs, vocabulary], and the row of each run's last token.
        """
        packed, forks = self.subject.packed, [context.fork(start) for start in starts]
        hidden = packed.forward(zip(forks, (tokens[s:] for s in starts), strict=True), watch)
        for fork in forks:
            packed.release(fork)
        ends = [end - 1 for end in accumulate(len(tokens) - start for start in starts)]
        return packed.logits(hidden[ends]), ends


def name_at(prompt: Prompt) -> int:
    return prompt.layout.entities[0][1]


def mean_of(values: np.ndarray) -> statistics.Figure:
    return statistics.mean(values, np.arange(len(values)))


def bar(group: str, series: str, figure: statistics.Figure) -> Bar:
    low, high = figure["interval"]
    return Bar(group=group, series=series, value=figure["value"], low=low, high=high)


def rounded(values: Any) -> Any:
    return np.asarray(values, float).round(4).tolist()
