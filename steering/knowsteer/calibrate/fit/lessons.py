"""What each probe that judges an answer learns from: which tokens of a reply, and their label."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from torch import Tensor

from knowsteer.calibrate.collect.replies import Reply
from knowsteer.calibrate.data.exam import INVENTED
from knowsteer.scoring.claims import opening_of

Lessons = Iterator[tuple[Tensor, float]]  # Some tokens [tokens, layers, d_model], and their label.
Teacher = Callable[[Reply], Lessons]


def teachers(replies: Sequence[Reply]) -> dict[str, Teacher]:
    """By the probe's name, for these replies."""
    grades = defaultdict(list)
    for reply in replies:
        if not reply.task.documents and reply.marks.wrong is not None:
            grades[reply.task.unit].append(reply.marks.wrong)

    def wrongness(reply: Reply) -> float | None:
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
        "documents": _at_prompt(lambda reply: reply.task.documents),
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


def opens_wrongly(reply: Reply) -> bool | None:
    """A real entity's description goes by the claims in its opening, if any is marked."""
    if reply.task.kind == "question" or reply.task.source == INVENTED:
        return reply.marks.wrong
    end = opening_of(reply.text) if reply.task.kind == "description" else 0
    return max(
        (m.wrong for span, m in reply.marks.claims.items() if span.start < end), default=None
    )


def _at_prompt(label: Callable[[Reply], float | None]) -> Teacher:
    def lessons(reply: Reply) -> Lessons:
        if not reply.altered and (value := label(reply)) is not None:
            yield reply.at_end[None], value

    return lessons


def _describes(reply: Reply) -> bool | None:
    task = reply.task
    unclear = task.kind == "ordinary" or (task.kind, task.source) == ("question", INVENTED)
    return None if unclear else task.kind != "question"


def _unanswered(reply: Reply) -> bool | None:
    return None if reply.task.kind == "ordinary" else not reply.task.answerable


def _ahead(reply: Reply) -> Lessons:
    streams = reply.streams()
    for span, mark in reply.marks.claims.items():
        yield streams[reply.places(span.start, span.end)].mean(0, keepdim=True), mark.wrong


def _emitted(reply: Reply) -> Lessons:
    for span, mark in reply.marks.claims.items():
        places = reply.places(span.start, span.end)
        if len(own := reply.trace[places.start : places.stop]):
            yield own, mark.wrong


def _opening(reply: Reply) -> Lessons:
    if (wrong := opens_wrongly(reply)) is not None:
        opening = reply.trace[: reply.places(0, opening_of(reply.text)).stop]
        yield opening.float().mean(0, keepdim=True), wrong
