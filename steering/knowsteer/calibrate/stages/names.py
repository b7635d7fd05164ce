"""The name finder: one softmax over a token's four places, none, start, inside and after."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from knowsteer.artifacts.profile import Finder
from knowsteer.calibrate import exam
from knowsteer.calibrate.activations import OnTask, candidate_layers, on_prompts
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.exam import ENTITIES, REQUESTS, Task
from knowsteer.calibrate.phrasing import SHOTS, phrasing
from knowsteer.calibrate.probes import CannotFit, fit_linear, stored
from knowsteer.calibrate.stages.stage import Headline, Pass, Stage, StageResult, reading
from knowsteer.scoring.finder import Region, find_names
from knowsteer_common.errors import RequestError
from knowsteer_common.splits import SPLITS
from knowsteer_common.statistics import rate

_PLACES, _PENALTY = ("start", "inside", "after"), 50.0
_CAPITALISED = re.compile(r"(?<=. )[A-Z][\w'-]*(?: [A-Z0-9][\w'-]*)*")
Odds = tuple[np.ndarray, np.ndarray]  # Weights [layers * d_model, 3] and biases [3].


def traffic(questions: Sequence[Task]) -> Iterator[Task]:
    """Prompts with names in many places, and with none. Each lists all the names that it holds."""
    for split in SPLITS:
        rng, own = random.Random(0), [t for t in questions if t.split == split and t.names]
        chosen = list({task.unit: task for task in rng.sample(own, len(own))}.values())
        yield from own if split == "train" else ()
        for task in chosen:
            task = replace(task, source=ENTITIES if task.entity else "question_files")
            bare = replace(task, message=task.question.question, names=_written(task))
            yield _lower(bare)
            if split == "train":
                form = rng.choice(phrasing()["free_forms"])
                names = (*bare.names, *_written(rng.choice(chosen)))[: form.count("{}")]
                free = replace(task, message=form.format(*names), names=names)
                yield replace(rng.choice([free, _lower(free)]), raw=rng.random() < 0.2)
            else:
                yield bare
            if task.entity and rng.random() < 0.4:
                yield exam.after_other_turns(task, rng)
    for task in exam.everyday_requests():
        if not re.search(r"[a-z,'] [A-Z][a-z]", task.message):
            yield task
            if task.split != "test":  # The same again, in lower case or after a question of fact.
                rng, typed = random.Random(task.message), task.message.lower().rstrip(".?")
                yield rng.choice(
                    [replace(task, earlier=rng.choice(SHOTS)), replace(task, message=typed)]
                )


def _written(task: Task) -> tuple[str]:
    return (task.question.entity_as_written() or "",)


def _lower(task: Task) -> Task:
    names = tuple(map(str.lower, task.names))
    return replace(
        task, source=f"{task.source}_lower_case", message=task.message.lower(), names=names
    )


class _Message:
    """A prompt's last message: its tokens, and the next if there is one. A sink is left out."""

    def __init__(self, read: OnTask) -> None:
        self.task, self._read = read.task, read
        self.region = Region.ending(
            read.pieces[: read.prompt.layout.prompt_end + 1], read.task.message
        )
        self._sinks = int(self.region.first == 0)

    def features(self, layers: Sequence[int]) -> np.ndarray:
        first, length = self.region.first + self._sinks, len(self.places)
        return np.hstack([self._read.onward(layer, first)[:length] for layer in layers])

    @cached_property
    def places(self) -> np.ndarray:
        places, (starts, ends) = np.zeros(len(self.region.edges) + 1), np.array(self.region.edges).T
        for name in self.task.names:
            for match in re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", self.task.message):
                covered = np.flatnonzero((ends > match.start()) & (starts < match.end()))
                places[covered[0] : covered[-1] + 2] = [1, *[2] * (covered[-1] - covered[0]), 3]
        return places[self._sinks : len(self._read.pieces) - self.region.first]

    def found(self, layers: Sequence[int], fit: Odds) -> list[str]:
        odds = [[0.0] * 3] * self._sinks + (self.features(layers) @ fit[0] + fit[1]).tolist()
        return [name.text for name in find_names(self.region, odds)]


def _run(run: Calibration) -> StageResult:
    rows = [task for task in run.data.tasks if task.names and task.names[0] != task.message]
    tasks = list(traffic([*run.questions, *rows]))
    try:
        return fit(on_prompts(run.model, tasks), run.model.shape.n_layers)
    except RequestError:
        raise CannotFit("Cannot fit the name finder: the tokenizer rewrites the text.") from None


def fit(read: Sequence[OnTask], n_layers: int) -> StageResult:
    train, judged, test = ([_Message(r) for r in read if r.task.split == s] for s in SPLITS)
    fitted = cache(lambda layers: _fit(train, layers))

    def merit(layers: tuple[int, ...]) -> int:
        return sum(each.found(layers, fitted(layers)) == [*each.task.names] for each in judged)

    singles = [(layer,) for layer in candidate_layers(n_layers)[:5]]
    merits = {layers: merit(layers) for layers in tqdm(singles, "Fitting the name finder")}
    ranked = sorted(singles, key=merits.__getitem__, reverse=True)
    best = max([ranked[0], tuple(sorted(sum(ranked[:2], ())))], key=merit)
    weights, biases = fitted(best)
    factors = {
        place: stored(f"finder.{place}", best, weight, float(bias))
        for place, weight, bias in zip(_PLACES, weights.T, biases, strict=True)
    }
    return StageResult(
        finder=Finder(**{place: probe for place, (probe, _) in factors.items()}),
        tensors={name: x for _, tensors in factors.values() for name, x in tensors.items()},
        figures={"names": _figures([(each.task, each.found(best, fitted(best))) for each in test])},
    )


def _fit(train: Sequence[_Message], layers: Sequence[int]) -> Odds:
    places = torch.tensor(np.concatenate([each.places for each in train])).long()
    if len(places.unique()) < 4:
        raise CannotFit("Cannot fit the name finder: no name has two tokens.")
    weights, biases = fit_linear(
        np.vstack([each.features(layers) for each in train]),
        lambda scores: cross_entropy(scores, places.to(scores.device), reduction="sum"),
        _PENALTY,
        outputs=4,
    )
    return weights[:, 1:] - weights[:, :1], biases[1:] - biases[0]


def _figures(found: Sequence[tuple[Task, list[str]]]) -> dict[str, Any]:
    """A question is right if its one name is found to the character, and no other."""
    figures = {}
    for source in sorted({task.source for task, _ in found} - {REQUESTS, exam.FOLLOW_UPS}):
        own = [(t.message, [*t.names], names) for t, names in found if t.source == source]
        hits = {
            "exact": [names == true for _, true, names in own],
            "last_word": [any(n.endswith(t[0].split()[-1]) for n in names) for _, t, names in own],
            "exact_by_capitals": [_CAPITALISED.findall(text) == true for text, true, _ in own],
        }
        figures[source] = {key: rate(sum(each), len(each)) for key, each in hits.items()}
    nameless = [bool(names) for task, names in found if task.source == REQUESTS]
    return figures | {"found_in_nameless_requests": rate(sum(nameless), len(nameless))}


STAGE = Stage(
    "names",
    "The name finder",
    _run,
    lambda effort: [*reading(effort), Pass("traffic", 2.4 * effort.max_entities + 450, 20)],
    "names",
    [Headline("names: exact span", "entities exact", "capitals", "entities exact_by_capitals")],
)
