"""Prompts with names in many places, and with none, for the name finder."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from knowsteer.calibrate.data.prompts import SHOTS, QuizItem, any_system_prompt
from knowsteer_common import scenarios
from knowsteer_common.questions import Question
from knowsteer_common.scenarios import (
    FOLLOW_UP,
    ORDINARY,
    QUESTION,
    Fact,
)
from knowsteer_common.splits import Split

# More places for a name, or for two. No test prompt has these forms.
_FORMS = (
    *("Tell me about {}.", "What do you know about {}?", "Who is {}?", "What is {}?"),
    *("{}: what is it known for?", "Is {} famous?", "{} is from where?", "Why is {} important?"),
    *(
        'Describe "{}" briefly.',
        "Any facts on {}, please?",
        "How old is {} now?",
        "What's {} about",
    ),
    *("Hi! When was {} first mentioned?", "Summarize {}'s history.", "Did '{}' win any awards?"),
    *("I keep hearing about {} but what is it?", "Where can {} be found?", "Who made {} and when?"),
    *("Compare {} and {}.", "What does {} have to do with {}?", "Which came first, {} or {}?"),
    *("Did {} ever meet {}?", "Is {} in {}?", "Was {} written by {}?", "Who played {} in {}?"),
)


@dataclass(frozen=True)
class Case:
    scenario: str
    split: Split
    text: str  # The last user message.
    kind: str = ""  # What it is reported under, within its scenario.
    names: tuple[str, ...] | None = None  # All that it holds. None if they are not known.
    system: str | None = None
    earlier: tuple[tuple[str, str], ...] = ()
    raw: bool = False  # With no chat template.


def cases(items: Sequence[QuizItem]) -> list[Case]:
    rng, made = random.Random(0), list[Case]()
    for split in ("train", "validation", "test"):
        own = [item for item in items if item.split == split and _names_its_entity(item.question)]
        # One question on each entity.
        chosen = list({each.question.entity: each for each in rng.sample(own, len(own))}.values())
        for index, each in enumerate(chosen):
            made += _bare(each, rng.choice(chosen), rng)
            if index % 4 == 0:
                turn, text = scenarios.follow_up(_fact(each), split, rng)
                made.append(Case(FOLLOW_UP, split, text, earlier=(turn,), names=()))
    for kind, text, split in scenarios.ordinary():
        unnamed = not re.search(r"[a-z,'] [A-Z][a-z]", text)
        made.append(case := Case(ORDINARY, split, text, kind, () if unnamed else None))
        if split != "test":  # The same again, in lower case or after a question of fact.
            after = replace(case, earlier=(rng.choice(SHOTS),))
            made.append(rng.choice([after, replace(case, text=text.lower().rstrip(".?"))]))
    return [replace(case, system=case.system or any_system_prompt(rng)) for case in made]


def _names_its_entity(question: Question) -> bool:
    """And stands alone, so that it can be put in any other scenario."""
    name, text = question.entity, question.question
    return bool(name and name in text and name != text) and not (
        question.context or question.history
    )


def _fact(item: QuizItem) -> Fact:
    row, kind = item.question, item.question.type if item.about else None
    return Fact(row.question, row.entity or "", kind, row.relation or row.type, row.answers[0])


def _bare(item: QuizItem, other: QuizItem, rng: random.Random) -> Iterator[Case]:
    source, fact = "entities" if item.about else "question_files", _fact(item)
    case = Case(QUESTION, item.split, fact.question, source, (fact.name,))
    lower = replace(_lower(case), kind=f"{source}_lower_case")
    if item.split != "train":
        yield from (case, lower)
        return
    yield rng.choice([case, lower, replace(lower, text=lower.text.rstrip(".?"))])
    form = rng.choice(_FORMS)
    names = (fact.name, _fact(other).name)[: form.count("{}")]
    free = replace(case, text=form.format(*names), names=names, raw=rng.random() < 0.2)
    yield rng.choice([free, _lower(free)])


def _lower(case: Case) -> Case:
    return replace(case, text=case.text.lower(), names=tuple(map(str.lower, case.names or ())))
