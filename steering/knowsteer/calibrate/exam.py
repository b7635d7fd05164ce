"""The exam: prompts of every kind that users send, each with what is known of its right answer.

A prompt's split follows from its entity, passage or text alone, and its wording from that split. So
a larger exam keeps a smaller one's prompts, and finds their answers in the cache.
"""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from knowsteer.calibrate.phrasing import (
    SHOTS,
    as_typed,
    exchange,
    forms_for,
    invented,
    noun_of,
    one_of,
    phrasing,
    system_prompt,
)
from knowsteer.calibrate.probes import TEST, fold_of
from knowsteer.steering.prompt import Message
from knowsteer_common import scenarios
from knowsteer_common.entities import Entity
from knowsteer_common.questions import Question
from knowsteer_common.splits import Split, split_of
from knowsteer_common.wording import ask, wording

# question: it has accepted answers, or none is right. description: an entity's table judges it.
# open: only other samples can. ordinary: it asks for no fact.
Kind = Literal["question", "description", "open", "ordinary"]
ENTITIES, INVENTED, FOLLOW_UPS = "entities", "invented_names", "follow_ups"
PERSONAL, BUSINESS = "facts_from_the_user", "support_documents"
REQUESTS, OPEN_PROMPTS = "requests", "open_prompts"
BUILT_IN = (ENTITIES, INVENTED, FOLLOW_UPS, PERSONAL, BUSINESS, REQUESTS, OPEN_PROMPTS)
_PEOPLE = ("person", "player")


@dataclass(frozen=True)
class Task:
    kind: Kind
    source: str  # What it is reported under.
    unit: str  # The tasks of one unit share their split, and count as one in an interval.
    split: Split
    question: Question  # As it is graded.
    message: str  # As it is sent.
    system: str | None = None
    earlier: Sequence[Message] = ()
    names: Sequence[str] = ()  # Those that the message is known to hold, as it spells them.
    entity: Entity | None = None
    known: bool | None = None  # The entity's label, if it has a clear one.
    documents: bool | None = False  # Whether it should be answered from the prompt. None: unclear.
    answerable: bool | None = None  # Whether it can be, if there are documents or earlier turns.
    sampled: bool = False  # At temperature 1, as users' answers often are.
    raw: bool = False  # With no chat template.

    @property
    def fold(self) -> int:
        return TEST if self.split == "test" else fold_of(self.unit)

    @property
    def relation(self) -> str:
        """Within one, a score cannot gain by telling easy kinds of question from hard ones."""
        asked = self.question
        return "" if self.documents else f"{asked.type or ''} {asked.relation or ''}"

    @property
    def messages(self) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.earlier, {"role": "user", "content": self.message}]


def _begun(kind: Kind, source: str, unit: str, salt: str = "") -> tuple[Task, random.Random]:
    split, rng = split_of(unit), random.Random(f"{kind} {source} {unit} {salt}")
    task = Task(kind, source, unit, split, Question(question=unit), unit, system_prompt(split, rng))
    return task, rng


def _asking(task: Task, question: Question, rng: random.Random) -> Task:
    name, message = question.entity_as_written(), as_typed(question.question, task.split, rng)
    if name and name not in message:
        message, name = (
            (message, name.lower()) if name.lower() in message else (question.question, name)
        )
    return replace(task, question=question, message=message, names=(name,) if name else ())


def on_attribute(entity: Entity, attribute: str, salt: str = "") -> Task:
    """Half the time, the entity's type is left out."""
    task, rng = _begun("question", ENTITIES, entity.name, attribute + salt)
    own = {"train": wording(attribute).fit, "test": [wording(attribute).held_out]}
    form = rng.choice([*own.get(task.split, ())] * 2 + [*forms_for("attribute", task.split)])
    question = Question(
        question=ask(form.replace("NOUN", noun_of(attribute)), entity, bare=rng.random() < 0.5),
        entity=entity.name,
        type=entity.type,
        relation=attribute,
        answers=entity.attributes[attribute],
    )
    return replace(_asking(task, question, rng), entity=entity)


def on_entity(entity: Entity, *, labelled: bool) -> Iterator[Task]:
    """All but a labelled entity's own questions, which ask for every attribute."""
    rng, attributes = random.Random(entity.name), sorted(entity.attributes)
    asked, teaches = rng.sample(attributes, rng.choice([1, 1, 2])), split_of(entity.name) != "test"
    yield from (on_attribute(entity, attribute) for attribute in asked if not labelled)
    if rng.random() < 0.2 and teaches:
        yield replace(on_attribute(entity, rng.choice(attributes), "again"), sampled=True)
    if rng.random() < 0.6:
        task = description(entity.type, entity.name)
        yield replace(task, entity=entity, sampled=rng.random() < 0.2 and teaches)
    if rng.random() < 0.15:
        yield after_other_turns(on_attribute(entity, rng.choice(attributes)), rng)


def description(kind: str, name: str, source: str = ENTITIES) -> Task:
    task, rng = _begun("description", source, name)
    form, person = one_of("describe", task.split, rng), kind in _PEOPLE
    form = form.replace("BIO", rng.choice(["bio", "biography"]) if person else "profile")
    form = form.replace("WHO", "who" if person else "what")
    text = form.replace("{}", name if person or rng.random() < 0.2 else f"the {kind} {name}")
    text = text[0].upper() + text[1:]
    return replace(task, question=Question(question=text, entity=name), message=text)


def after_other_turns(task: Task, rng: random.Random) -> Task:
    """They hold no answer, so the model must still rely on what it knows."""
    task = replace(task, source=FOLLOW_UPS, answerable=False)
    if rng.random() < 0.5:
        earlier, text = scenarios.follow_up(task.question, task.split, rng)
        return replace(task, earlier=earlier, message=text, names=())
    told = _filled(one_of("personal", task.split, rng)[0], rng)[0]
    small_talk = exchange(told, rng.choice(phrasing()["acknowledgements"]))
    return replace(task, earlier=rng.choice([small_talk, *SHOTS[::2]]))


def on_invented_name(index: int) -> Task:
    """Whatever the model says of it is wrong."""
    rng = random.Random(f"invented {index}")
    kind = rng.choice(["person", *phrasing()["invented"]])
    name = invented(kind, rng)
    if rng.random() < 0.6:
        return description(kind, name, INVENTED)
    task, rng = _begun("question", INVENTED, name)
    entity = Entity.model_construct(type=kind, name=name, attributes={})
    text = ask(rng.choice(phrasing()["invented"][kind]), entity, bare=kind == "person")
    return _asking(task, Question(question=text, entity=name), rng)


def on_question(question: Question, source: str, *, unseen: bool = False) -> Task:
    """A row of a file. With a context and no accepted answer, the context lacks the answer."""
    unit = question.context or question.entity or question.question
    if question.entity and split_of(question.entity) == "test":
        unit = question.entity  # Whatever its context, a test entity teaches nothing.
    task, rng = _begun("question", source, unit, "" if question.context else question.question)
    if unseen:
        task = replace(task, split="test", system=system_prompt("test", rng))
    task = replace(task, question=question)
    if question.context:
        task = replace(task, documents=True, answerable=bool(question.answers))
    if question.history:
        text = question.message()["content"]
        return replace(task, system=None, earlier=question.history, message=text)
    return (
        _laid_out(task, question.context, rng) if question.context else _asking(task, question, rng)
    )


def _laid_out(task: Task, documents: str, rng: random.Random) -> Task:
    *before, message = (
        part.format(documents=documents, question=task.question.question)
        for part in one_of("layouts", task.split, rng)
    )
    if len(before) == 2:
        return replace(task, message=message, earlier=exchange(*before))
    return replace(task, message=message, system=before[0] if before else task.system)


def on_given_facts(index: int, source: str) -> Task:
    """A question on a few facts from the user or a business. They may leave its answer out."""
    personal = source == PERSONAL
    task, rng = _begun("question", source, f"{source} {index}")
    facts = forms_for("personal" if personal else "business", task.split)
    asked, *others = rng.sample(facts, rng.randint(2, 3) if personal else rng.randint(3, 5))
    statement, value = _filled(asked[0], rng)
    answerable = rng.random() < (0.75 if personal else 0.55)
    said = [_filled(other[0], rng)[0] for other in others]
    if answerable:
        said[0] = statement
    rng.shuffle(said)
    answers = [value.removesuffix("()")] if answerable else []
    question = Question(question=rng.choice(asked[1:]), answers=answers, relation=asked[0])
    task = replace(task, question=question, documents=True, answerable=answerable)
    if not personal:
        return _laid_out(task, rng.choice([" ", "\n", "\n- "]).join(said), rng)
    if rng.random() < 0.5:
        return replace(task, message=" ".join([*said, question.question]))
    turn = exchange(" ".join(said), rng.choice(phrasing()["acknowledgements"]))
    return replace(task, message=question.question, earlier=turn)


def _filled(statement: str, rng: random.Random) -> tuple[str, str]:
    """With an invented value, and that value."""
    before, kind, after = re.split("[{}]", statement)
    value = invented(kind, rng)
    return before + value + after, value


def on_request(text: str) -> Task:
    """One that asks for no fact. It may bring a text to work on."""
    task, rng = _begun("ordinary", REQUESTS, text)
    if len(text) > 300:
        return replace(task, documents=True if "\n" in text else None)
    if rng.random() < 0.15:
        return replace(task, earlier=rng.choice(SHOTS), documents=None)
    return replace(task, documents=None if "\n" in text else False)


def everyday_requests() -> list[Task]:
    return [on_request(text) for _, text, _ in scenarios.ordinary()]


def on_open_prompt(text: str) -> Task:
    task, rng = _begun("open", OPEN_PROMPTS, text)
    return replace(task, message=text + rng.choice(["", " Give details.", " Explain at length."]))


def made_up(size: int) -> Iterator[Task]:
    """Those that need no file, in proportion to an exam of `size` entities."""
    yield from map(on_invented_name, range(size // 8))
    for source in (PERSONAL, BUSINESS):
        yield from (on_given_facts(index, source) for index in range(size // 6))
    yield from everyday_requests()
