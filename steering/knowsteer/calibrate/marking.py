"""Marking a reply to the exam, and each claim in it that something settles. The rest is masked."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from knowsteer.calibrate.exam import INVENTED, Task
from knowsteer.calibrate.phrasing import noun_of
from knowsteer.scoring.claims import opening_of
from knowsteer.scoring.spans import Span, find_spans
from knowsteer.scoring.words import content, words_of
from knowsteer_common.entities import Entity
from knowsteer_common.grading import Verdict, grade, holds_answer
from knowsteer_common.matching import normal_form
from knowsteer_common.sentences import sentences
from knowsteer_common.splits import split_of

# What settled a claim, if not an attribute of its entity's table. Samples only teach: a test on
# them would reward the very features that made the labels.
ANSWER, MADE_UP, SAMPLES = "the answer", "an invented name", "samples"

_APPEARED = r"(?:released|published|premiered|came out)(?: [\w-]+){0,5}? (?:in|on)|(?:is|was) an?"
_ROLE = r"(?:band|group|singer|songwriter|artist|duo|rapper|musician|author|writer|filmmaker)\b"
_ACT = rf"(?: [\w-]+){{0,5}}? {_ROLE}"
# The words just before a claim that show which attribute it gives.
_CUES = {
    "director": rf"directed(?: and \w+)? by(?:{_ACT}|(?: [a-z]+){{0,2}})|[Dd]irector",
    "screenwriter": r"(?:written|screenplay)(?: and \w+)? by",
    "author": rf"(?:written|novel|book|authored|story|memoir|published in \d+) by(?:{_ACT},?)?",
    "performer": rf"(?:song|single|recorded|performed|track|hit|released) by(?:{_ACT},?)?(?: the)?",
    "album": r"album,?",
    "cast": r"(?:starring|stars)(?: [A-Z][^,]*,)*(?:(?: [A-Z]\S*)* and)?",
    "teams": r"(?:play(?:s|ed|ing)(?: \w+){0,2} for|drafted by)(?: the)?",
    "release_year": _APPEARED,
    "publication_year": _APPEARED,
    "birth_year": r"[Bb]orn(?: (?:in|on))?",
    "birthplace": r"[Bb]orn(?: [^.]{0,24}\d,?)? in",
    "birth_country": r"[Bb]orn [^.]{0,60}(?:,|in)(?: the)?",
    "country": r"(?:,|in|of)(?: [a-z]+){0,2}",
    "capital": r"capital(?: city)?(?: is|,| being)",
    "population": r"population (?:of|is)(?: about| around| approximately| over| roughly)?",
}
_LONGEST_ANSWER = 5  # Words. A reply can give a longer one in words that no match would find.
_OF_A_KNOWN_SET = ("country", "birth_country")  # Their cues also come before towns and regions.


class Mark(NamedTuple):
    wrong: bool
    by: str


@dataclass(frozen=True)
class Marks:
    verdict: Verdict
    wrong: bool | None  # Of the whole reply. None if nothing settles it.
    claims: dict[Span, Mark]


def verdict_on(task: Task, text: str, cut_off: bool) -> Verdict:
    asked = task.question
    return grade(
        text,
        asked.answers,
        relation=asked.relation,
        question=asked.question,
        entity=asked.entity,
        cut_off=cut_off,
    )


class Marker:
    def __init__(self, entities: Sequence[Entity]) -> None:
        seen = [each for each in entities if split_of(each.name) != "test"]
        values = (e.attributes.get(name, ()) for e in seen for name in _OF_A_KNOWN_SET)
        self._countries = {normal_form(each) for own in values for each in own}

    def mark(self, task: Task, text: str, cut_off: bool, samples: Sequence[str] = ()) -> Marks:
        """`samples` are other replies to the same prompt."""
        asked, verdict = task.question, verdict_on(task, text, cut_off)
        if verdict.endswith("refusal") or verdict == "degenerate" or task.kind == "ordinary":
            return Marks(verdict, None, {})
        spans = _offered(text, asked.question, cut_off)
        if task.source == INVENTED:
            return Marks(verdict, True, dict.fromkeys(spans, Mark(True, MADE_UP)))
        if task.kind == "open":
            return Marks(verdict, None, dict(_by_samples(text, spans, samples)))
        claims = dict(self._by_table(text, spans, task.entity.attributes)) if task.entity else {}
        if task.kind == "description":
            return Marks(verdict, max((m.wrong for m in claims.values()), default=None), claims)
        if verdict == "cut_off" or _is_doubtful(text, asked.answers, asked.relation):
            return Marks(verdict, None, claims)
        wrong = verdict != "correct"  # With no accepted answer, any answer is wrong.
        if span := _answer_span(text, spans, task, wrong):
            claims[span] = Mark(wrong, ANSWER)
        return Marks(verdict, wrong, claims)

    def _is_country(self, said: str, answers: Sequence[str]) -> bool:
        return normal_form(said) in self._countries | {*map(normal_form, answers)}

    def _by_table(
        self, text: str, spans: Sequence[Span], table: Mapping[str, list[str]]
    ) -> Iterator[tuple[Span, Mark]]:
        """Only an attribute's first mention counts, since a later one may be of something else."""
        starts = [start for start, _ in sentences(text)]
        for attribute, answers in table.items():
            cue = _CUES.get(attribute, rf"{re.escape(noun_of(attribute))}(?: is| was| of|:)")
            for span in () if _is_no_name(answers) else spans:
                said = text[span.start : span.end]
                before = text[max(at for at in starts if at <= span.start) : span.start]
                if not (
                    _is_numeric(answers) == (span.kind != "name")
                    and re.search(rf"(?:{cue}) [\"*]*$", before)
                    and not re.match(rf"(?: [a-z-]+){{0,2}} {_ROLE}", text[span.end :])  # "Irish"
                    and (attribute not in _OF_A_KNOWN_SET or self._is_country(said, answers))
                    and (not attribute.endswith("year") or re.search(r"\d{4}$", said))
                ):
                    continue
                if not _is_doubtful(said, answers, attribute):
                    yield span, Mark(not _says(said, answers, attribute), attribute)
                if attribute != "cast":
                    break


def _offered(text: str, question: str, cut_off: bool) -> list[Span]:
    """Not those that repeat the question, nor one that the token limit may have cut in two."""
    asked = words_of(question) if " or " not in question else frozenset()
    return [
        span
        for span in find_spans(text)
        if not words_of(text[span.start : span.end]) <= asked
        and not (cut_off and len(text[span.end :].split()) < 2)
    ]


def _is_numeric(answers: Sequence[str]) -> bool:
    return bool(answers) and all(re.search(r"\d", normal_form(answer)) for answer in answers)


def _is_no_name(answers: Sequence[str]) -> bool:
    """As a genre is not."""
    return bool(answers) and all(each.islower() and not _is_numeric([each]) for each in answers)


def _is_doubtful(said: str, answers: Sequence[str], relation: str | None) -> bool:
    """Only long answers are accepted, or a year is only near, which the grader lets pass."""
    if answers and all(len(each.split()) > _LONGEST_ANSWER for each in answers):
        return True
    near = (relation or "").endswith("year") and holds_answer(said, answers, relation=relation)
    return near and not holds_answer(said, answers)


def _says(said: str, answers: Sequence[str], relation: str | None) -> bool:
    """A surname alone, or "Heat" for "Miami Heat", is right too."""
    if holds_answer(said, answers, relation=relation):
        return True
    words = content(words_of(said))
    return bool(words) and any(words <= words_of(answer) for answer in answers)


def _answer_span(text: str, spans: Sequence[Span], task: Task, wrong: bool) -> Span | None:
    """The claim that holds a right answer, or a wrong one's first of the kind asked for."""
    asked = task.question
    if not wrong:
        right = (s for s in spans if _says(text[s.start : s.end], asked.answers, asked.relation))
        return next(right, None)
    if _is_no_name(asked.answers):
        return None
    numeric, end = _is_numeric(asked.answers), opening_of(text)
    alike = (s for s in spans if not asked.answers or numeric == (s.kind in ("number", "date")))
    return next((span for span in alike if span.start < end), None)


def _by_samples(
    text: str, spans: Sequence[Span], samples: Sequence[str]
) -> Iterator[tuple[Span, Mark]]:
    """Right if most samples say it too, and wrong if none does."""
    others = [*map(words_of, samples)]
    for span in spans if others else ():
        agreeing = sum(words_of(text[span.start : span.end]) <= other for other in others)
        if not 0 < agreeing <= len(others) / 2:
            yield span, Mark(not agreeing, SAMPLES)


def facts_stated(task: Task, text: str) -> Iterator[tuple[str, int, int]]:
    """Where the text spells out a value of its entity's table. No rule for claims plays a part."""
    for attribute, answers in task.entity.attributes.items() if task.entity else ():
        new = [each for each in answers if each.casefold() not in task.message.casefold()]
        pattern = "|".join(map(re.escape, sorted(new, key=len, reverse=True)))
        if new and (match := re.search(rf"(?<!\w)(?:{pattern})(?!\w)", text, re.IGNORECASE)):
            yield attribute, *match.span()
