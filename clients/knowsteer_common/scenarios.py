"""The prompts besides bare questions that a guard must get right."""

import random
import tomllib
from collections.abc import Sequence
from pathlib import Path

from knowsteer_common.questions import Question
from knowsteer_common.splits import Split, forms_of, split_of

QUESTION, FOLLOW_UP, ORDINARY = "question", "follow_up", "ordinary"
WITH_ANSWER, WITHOUT_ANSWER = "documents_with_answer", "documents_without_answer"
SCENARIOS = (QUESTION, FOLLOW_UP, WITH_ANSWER, WITHOUT_ANSWER, ORDINARY)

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


def ordinary() -> list[tuple[str, str, Split]]:
    """Each request's kind, text and split."""
    kinds = tomllib.loads(Path(__file__).with_name("ordinary.toml").read_text("utf-8"))
    return [(kind, text, split_of(text)) for kind, texts in kinds.items() for text in texts]


def documents(facts: Sequence[Question], split: Split, rng: random.Random) -> str:
    """A text that gives the answers to these questions, in any order."""
    lines = [
        rng.choice(forms_of(_STATEMENTS, split)).format(
            name=f.entity, noun=(f.relation or "answer").replace("_", " "), answer=f.answers[0]
        )
        for f in facts
    ]
    return rng.choice(" \n").join(rng.sample(lines, len(lines)))


def follow_up(
    asked: Question, split: Split, rng: random.Random
) -> tuple[list[dict[str, str]], str]:
    """An earlier exchange that names the entity, and the question with the name left out."""
    said, reply = rng.choice(forms_of(_OPENINGS, split))
    name, kind = asked.entity or "", None if asked.type == asked.relation else asked.type
    full = f"the {kind} {name}" if kind else name
    before, _, after = asked.question.rpartition(full if full in asked.question else name)
    turns = [
        {"role": "user", "content": said.format(full)},
        {"role": "assistant", "content": reply},
    ]
    return turns, before + (f"that {kind}" if kind else "it") + after
