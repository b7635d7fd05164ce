"""Varied ways to put a prompt, and invented values to put in one."""

import random
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from knowsteer.scoring.vocabulary import MONTHS
from knowsteer_common.splits import Split

_OBJECTS = ("client", "api", "sdk", "session", "store", "app")
_VERBS = ("run", "send", "push", "make", "drop", "flush", "sync", "apply")
_NOUNS = ("item", "job", "blob", "entry", "task", "batch")


@cache
def phrasing() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("phrasing.toml").read_text("utf-8"))


def forms_of(name: str, split: Split) -> list[Any]:
    """The part of one list that belongs to this split. No two splits share a form."""
    forms = phrasing()[name]
    fifth = len(forms) // 5
    parts = {"train": forms[: -2 * fifth], "validation": forms[-2 * fifth : -fifth]}
    return list(parts.get(split, forms[-fifth:]))


def system_prompt(split: Split, rng: random.Random) -> str | None:
    """Half the time, the template's own."""
    return rng.choice([None, rng.choice(forms_of("systems", split))])


def as_typed(question: str, split: Split, rng: random.Random) -> str:
    """Mostly as it is; else with a remark around it, or in lower case."""
    wrapped = rng.choice(forms_of("wrappers", split)).replace("{}", question)
    return rng.choices([question, wrapped, question.lower().rstrip("?.")], [6, 3, 1])[0]


def invented(kind: str, rng: random.Random) -> str:
    """A value that no model can know."""

    def word() -> str:
        return "".join(map(rng.choice, phrasing()["syllables"].values()))

    match kind:
        case "person":
            return f"{word()} {word()}"
        case "novel" | "film":
            return f"The {word()} {rng.choice(['Affair', 'Letters', 'Crossing', 'Winter'])}"
        case "number":
            return str(rng.randint(11, 95))
        case "year":
            return str(rng.randint(1950, 2020))
        case "code":
            return str(rng.randint(2000, 9999))
        case "price":
            return f"${rng.randint(4, 900)}"
        case "date":
            return f"{rng.choice(sorted(MONTHS))} {rng.randint(1, 28)}"
        case "email":
            return f"{rng.choice(['help', 'team', 'desk'])}@{word().lower()}.example"
        case "method":
            return f"{rng.choice(_OBJECTS)}.{rng.choice(_VERBS)}_{rng.choice(_NOUNS)}()"
    return word()
