"""Varied ways to put a prompt, and invented values to put in one."""

import random
import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from knowsteer.scoring.vocabulary import MONTHS
from knowsteer.steering.prompt import Message
from knowsteer_common.entities import Entity
from knowsteer_common.splits import Split, forms_of
from knowsteer_common.wording import wording

_OBJECTS = ("client", "api", "sdk", "session", "store", "app")
_VERBS = ("run", "send", "push", "make", "drop", "flush", "sync", "apply")
_THINGS = ("item", "job", "blob", "entry", "task", "batch")


@cache
def phrasing() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("phrasing.toml").read_text("utf-8"))


def forms_for(name: str, split: Split) -> Sequence[Any]:
    return forms_of(phrasing()[name], split)


def one_of(name: str, split: Split, rng: random.Random) -> Any:
    return rng.choice(forms_for(name, split))


def exchange(said: str, answered: str) -> list[Message]:
    return [{"role": "user", "content": said}, {"role": "assistant", "content": answered}]


SHOTS = [exchange(*turn) for turn in phrasing()["shots"]]


def noun_of(attribute: str) -> str:
    return str(phrasing()["nouns"].get(attribute) or attribute.replace("_", " "))


def mention(entity: Entity) -> str:
    """The prompt on which Ferrando et al. find their latents. It stops where the name does."""
    return f"The {entity.type} '{entity.name}"


def unfinished_answer(attribute: str, entity: Entity) -> str:
    opening = wording(attribute).opening.replace("{}", f"the {entity.type} '{entity.name}'")
    return opening[0].upper() + opening[1:]


def system_prompt(split: Split, rng: random.Random) -> str | None:
    """Half the time, the template's own."""
    return rng.choice([None, one_of("systems", split, rng)])


def as_typed(question: str, split: Split, rng: random.Random) -> str:
    """Mostly as it is; else with a remark around it, or in lower case."""
    wrapped = one_of("wrappers", split, rng).replace("{}", question)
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
            return f"{rng.choice(_OBJECTS)}.{rng.choice(_VERBS)}_{rng.choice(_THINGS)}()"
    return word()
