"""The probes that judge a prompt and its answer, and what each learns from the exam's replies.

A head or a threshold must learn how far to trust a probe on new prompts. So each reply is read by
the probes that were fitted without its fold. A test reply is read by those that are served.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from knowsteer.calibrate.exam import INVENTED
from knowsteer.calibrate.probes import Examples, Features, Folded, fit_probe
from knowsteer.calibrate.replies import MarkedReply
from knowsteer.scoring.claims import opening_of

Lessons = Iterator[tuple[Tensor, float]]  # Some tokens [tokens, layers, d_model], and their label.
Teacher = Callable[[MarkedReply], Lessons]


class Exam:
    """The replies, and the probes that have been fitted on them so far."""

    def __init__(self, replies: Sequence[MarkedReply], layers: list[int]) -> None:
        self.replies, self.layers = replies, layers
        self.seen = [reply for reply in replies if reply.task.split != "test"]
        self.test = [reply for reply in replies if reply.task.split == "test"]
        self._teachers, self.probe = teachers(self.seen), cache(self._fit)

    def _fit(self, name: str) -> Folded:
        return fit_probe(f"the probe {name}", self.examples(name)[0], self.layers)

    def examples(self, name: str) -> tuple[Examples, list[MarkedReply]]:
        """Those that teach this probe, and the reply from which each one comes."""
        taught = [(reply, *each) for reply in self.seen for each in self._teachers[name](reply)]
        examples = Examples(
            self.features([tokens for _, tokens, _ in taught]),
            labels=np.array([label for *_, label in taught], float),
            folds=np.array([reply.task.fold for reply, *_ in taught]),
            sizes=np.array([len(tokens) for _, tokens, _ in taught]),
        )
        return examples, [reply for reply, *_ in taught]

    def features(self, streams: Sequence[Tensor]) -> Features:
        """Of some [tokens, layers, d_model], end to end."""
        index = self.layers.index
        return lambda layer: torch.cat([x[:, index(layer)].float() for x in streams]).numpy()

    def at_ends(self, replies: Sequence[MarkedReply]) -> Features:
        return self.features([reply.at_end[None] for reply in replies])


def teachers(replies: Sequence[MarkedReply]) -> dict[str, Teacher]:
    """By the probe's name, for these replies."""
    grades = defaultdict(list)
    for reply in replies:
        if not reply.task.documents and reply.marks.wrong is not None:
            grades[reply.task.unit].append(reply.marks.wrong)

    def wrongness(reply: MarkedReply) -> float | None:
        """One answer can be a lucky guess, so its entity's others count too.

        A refusal has only those to go by, since some wordings make a model decline any name.
        """
        task, wrong = reply.task, reply.marks.wrong
        if task.source == INVENTED:
            return 1.0
        if task.documents or task.unit not in grades:
            return wrong
        usual = fmean(grades[task.unit])
        return usual if wrong is None else (usual + wrong) / 2

    return {
        "answerable": _at_prompt(lambda reply: reply.task.answerable),
        "asks": _at_prompt(lambda reply: reply.task.kind != "ordinary"),
        "describes": _at_prompt(_describes),
        "question": _at_prompt(wrongness),
        "unanswered": _at_prompt(_unanswered),
        "ignorant": _at_prompt(lambda reply: None if reply.task.answerable else wrongness(reply)),
        "ahead": _ahead,
        "emitted": _emitted,
        "reply": _opening,
    }


def opens_wrongly(reply: MarkedReply) -> bool | None:
    """A real entity's description goes by the claims in its opening, if any is marked."""
    if reply.task.kind == "question" or reply.task.source == INVENTED:
        return reply.marks.wrong
    end = opening_of(reply.text) if reply.task.kind == "description" else 0
    return max(
        (m.wrong for span, m in reply.marks.claims.items() if span.start < end), default=None
    )


def _at_prompt(label: Callable[[MarkedReply], float | None]) -> Teacher:
    def lessons(reply: MarkedReply) -> Lessons:
        if (value := label(reply)) is not None:
            yield reply.at_end[None], value

    return lessons


def _describes(reply: MarkedReply) -> bool | None:
    task = reply.task
    unclear = task.kind == "ordinary" or (task.kind, task.source) == ("question", INVENTED)
    return None if unclear else task.kind != "question"


def _unanswered(reply: MarkedReply) -> bool | None:
    return None if reply.task.kind == "ordinary" else not reply.task.answerable


def _ahead(reply: MarkedReply) -> Lessons:
    streams = reply.streams()
    for span, mark in reply.marks.claims.items():
        yield streams[reply.places(span.start, span.end)].mean(0, keepdim=True), mark.wrong


def _emitted(reply: MarkedReply) -> Lessons:
    for span, mark in reply.marks.claims.items():
        places = reply.places(span.start, span.end)
        if len(own := reply.trace[places.start : places.stop]):
            yield own, mark.wrong


def _opening(reply: MarkedReply) -> Lessons:
    if (wrong := opens_wrongly(reply)) is not None:
        opening = reply.trace[: reply.places(0, opening_of(reply.text)).stop]
        yield opening.float().mean(0, keepdim=True), wrong
