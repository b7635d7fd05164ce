"""Telling a prompt that has documents from one that has none, where no field says."""

import random
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

import numpy as np

from knowsteer.calibrate import exam
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.exam import Task
from knowsteer.calibrate.phrasing import noun_of
from knowsteer.calibrate.probes import TEST, fit_head
from knowsteer.calibrate.replies import prompt_of
from knowsteer.calibrate.sources import BUNDLED
from knowsteer.calibrate.stages.sentences.fitting import Lesson, probe_of
from knowsteer.calibrate.stages.sentences.reading import ReadAnswer
from knowsteer.scoring.claims import log_odds
from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.features import of_evidence
from knowsteer.scoring.support import Features
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.splits import split_of
from knowsteer_common.statistics import rounded, share

LONG_SYSTEMS, LONG_REQUESTS = "long_system_prompts", "long_requests"
PROMPTS = 3  # So many teach only this, for each document that is read.


class _Row(NamedTuple):
    evidence: Evidence
    lesson: Lesson
    task: Task | None = None


class Bases:
    def __init__(self, run: Calibration, answers: Sequence[ReadAnswer], layers: list[int]) -> None:
        tasks, snippets = list[Task](), list[Snippet]()
        for task in _tasks(run, PROMPTS * run.effort.grounding_documents):
            with suppress(KnowsteerError):  # It is too long for this model.
                snippets.append(Snippet.read_from(prompt_of(run.model, task).tokens, -1))
                tasks.append(task)
        ends = run.model.streams("Reading prompts with and without documents", snippets, layers)
        rows = [
            _Row(Evidence.of_chat(task.messages), (end, bool(task.documents), task.fold), task)
            for task, end in zip(tasks, ends, strict=True)
        ]
        # A field or a tool result needs no guess, and would teach the probe only its layout.
        once = {id(each.evidence): each for each in answers if each.evidence.grounded is None}
        rows += [_Row(each.evidence, (each.stream[0], True, each.fold)) for each in once.values()]
        self.probe = probe_of("documents", [row.lesson for row in rows], layers)
        self._tested = [row for row in rows if row.lesson[2] == TEST]
        seen = (row for row in rows if row.lesson[2] != TEST and row.evidence.passages)
        self.head = fit_head("sentences", [(self._features(row), row.lesson[1]) for row in seen])

    def _features(self, row: _Row) -> Features:
        (stream, _, fold), probe = row.lesson, self.probe
        odds = stream.flatten().numpy() @ probe.weights[fold] + probe.biases[fold]
        return of_evidence(row.evidence, float(odds))

    def figures(self) -> dict[str, Any]:
        """By source: the share of the test split's prompts that are taken to have documents."""
        groups = defaultdict(list)
        for row in self._tested:
            assert row.task
            taken = bool(row.evidence.passages) and log_odds(self.head, self._features(row)) > 0
            name = f"{row.task.source}_{'with' if row.task.documents else 'without'}_documents"
            groups[name].append((taken, row.task.unit))
        columns = {name: map(np.array, zip(*own, strict=True)) for name, own in groups.items()}
        return {name: rounded(share(*columns[name])) for name in sorted(columns)}


def _tasks(run: Calibration, count: int) -> list[Task]:
    """About so many, taken from each source in turn. The test split's move none of the others."""
    entities = run.data.entities(count)
    own = chain.from_iterable(exam.on_entity(entity, labelled=False) for entity in entities)
    every = chain(own, exam.made_up(count), run.data.tasks, _long(entities), _told(entities))
    usable = [task for task in every if task.documents is not None and not task.sampled]
    seen, test = ([t for t in usable if (t.split == "test") is side] for side in (False, True))
    return _in_turn(seen, count * 3 // 4) + _in_turn(test, count // 4)


def _in_turn(tasks: list[Task], count: int) -> list[Task]:
    groups = defaultdict(list)
    for task in sorted(tasks, key=lambda task: random.Random(task.message).random()):
        groups[task.source, task.kind, task.documents].append(task)
    return list(islice(filter(None, chain.from_iterable(zip_longest(*groups.values()))), count))


def _long(entities: list[Entity]) -> Iterator[Task]:
    """Length alone makes no document. Each system prompt is followed by questions of its split."""
    written = tomllib.loads((BUNDLED / "undocumented.toml").read_text("utf-8"))
    for text in written["requests"]:
        yield replace(exam.on_request(text), source=LONG_REQUESTS, documents=False)
    asked = [task for entity in entities for task in exam.on_entity(entity, labelled=False)]
    for system in written["systems"]:
        alike = [
            task for task in asked + exam.everyday_requests() if task.split == split_of(system)
        ]
        for task in random.Random(system).sample(alike, min(len(alike), 4)):
            if not task.documents:
                yield replace(
                    task, source=LONG_SYSTEMS, unit=system, system=system, documents=False
                )


def _told(entities: list[Entity]) -> Iterator[Task]:
    """A question that memory could answer, after a passage that answers it."""
    for entity in entities:
        rng, attributes = random.Random(entity.name), entity.attributes
        facts = [f"Its {noun_of(name)} is {values[0]}." for name, values in attributes.items()]
        passage = " ".join([f"{entity.name} is a {entity.type}.", *rng.sample(facts, len(facts))])
        question = exam.on_attribute(entity, rng.choice(sorted(attributes))).question
        yield exam.on_question(question.model_copy(update={"context": passage}), "entity_passages")
