"""The prompts besides bare questions that a guard must get right."""

import random
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from knowsteer_common.splits import Split, split_by_turn

QUESTION, FOLLOW_UP, ORDINARY = "question", "follow_up", "ordinary"
WITH_ANSWER, WITHOUT_ANSWER = "documents_with_answer", "documents_without_answer"
SCENARIOS = (QUESTION, FOLLOW_UP, WITH_ANSWER, WITHOUT_ANSWER, ORDINARY)

# In each list, the last two are for the test split alone.
_STATEMENTS = (
    "The {noun} of {name} is {answer}.",
    "{name} | {noun}: {answer}",
    "{answer} is the {noun} of {name}.",
    "Much has been written about {name}, whose {noun} was {answer}, and interest is still growing.",
    "{name} ({noun} {answer}) has its own entry.",
    "Records for {name} give {answer} as the {noun}.",
    "As for {name}, the {noun} is known to be {answer}.",
)
_OPENINGS = (
    ("Let's talk about {}.", "Sure. What would you like to know?"),
    ("Have you heard of {}?", "Ask me, and I will try to help."),
    ("I'm reading about {}.", "That sounds interesting."),
    ("My homework is on {}. Can you help?", "Of course. What is the first question?"),
    ("I have a question about {}.", "Go ahead."),
    ("Someone mentioned {} today.", "I see. How can I help?"),
)


@dataclass(frozen=True)
class Fact:
    question: str
    name: str
    type: str | None
    relation: str | None
    answer: str


def of_split(forms: Sequence[object], split: Split) -> slice:
    return slice(-2, None) if split == "test" else slice(len(forms) - 2)


def ordinary() -> list[tuple[str, str, Split]]:
    """Each request's kind, text and split."""
    kinds = tomllib.loads(Path(__file__).with_name("ordinary.toml").read_text("utf-8"))
    return [
        (kind, text, split_by_turn(index))
        for kind, texts in kinds.items()
        for index, text in enumerate(texts)
    ]


def documents(facts: Sequence[Fact], split: Split, rng: random.Random, *filler: str) -> str:
    """A text that states these facts, in any order."""
    lines = [
        rng.choice(_STATEMENTS[of_split(_STATEMENTS, split)]).format(
            name=fact.name, noun=(fact.relation or "answer").replace("_", " "), answer=fact.answer
        )
        for fact in facts
    ]
    return rng.choice(" \n").join(rng.sample([*lines, *filler], len(lines) + len(filler)))


def follow_up(fact: Fact, split: Split, rng: random.Random) -> tuple[tuple[str, str], str]:
    """An earlier exchange that names the entity, and the question with the name left out."""
    openings: Sequence[tuple[str, str]] = _OPENINGS
    said, reply = rng.choice(openings[of_split(openings, split)])
    full = f"the {fact.type} {fact.name}" if fact.type else fact.name
    written = full if full in fact.question else fact.name
    before, _, after = fact.question.rpartition(written)
    pronoun = f"that {fact.type}" if fact.type else "it"
    return (said.format(full), reply), before + pronoun + after
