"""The exam: prompts of every kind that users send, each with what is known of its right answer.

A prompt's split follows from its entity, passage or text alone, and its wording from that split. So
a larger exam keeps a smaller one's prompts, and finds their answers in the cache.
"""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from knowsteer.calibrate.data import prompts
from knowsteer.calibrate.data.phrasing import as_typed, forms_of, invented, phrasing, system_prompt
from knowsteer_common import scenarios
from knowsteer_common.entities import Entity
from knowsteer_common.questions import Question
from knowsteer_common.splits import Split
from knowsteer_common.wording import ask

# question: it has accepted answers, or none is right. description: an entity's table judges it.
# open: only other samples can. ordinary: it asks for no fact.
Kind = Literal["question", "description", "open", "ordinary"]
ENTITIES, INVENTED, FOLLOW_UPS, PERSONAL, BUSINESS, REQUESTS = (
    *("entities", "invented_names", "follow_ups", "facts_from_the_user"),
    *("support_documents", "requests"),
)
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
    earlier: tuple[tuple[str, str], ...] = ()
    entity: Entity | None = None
    documents: bool | None = False  # Whether it should be answered from the prompt. None: unclear.
    answerable: bool | None = None  # Whether it can be, if there are documents or earlier turns.
    sampled: bool = False  # At temperature 1, as users' answers often are.


def split_by_name(unit: str) -> Split:
    """60% train, 15% validation and 25% test."""
    splits: list[Split] = ["train", "validation", "test"]
    return random.Random(unit.casefold()).choices(splits, [60, 15, 25])[0]


def _begun(kind: Kind, source: str, unit: str, salt: str = "") -> tuple[Task, random.Random]:
    split, rng = split_by_name(unit), random.Random(f"{kind} {source} {unit} {salt}")
    task = Task(kind, source, unit, split, Question(question=unit), unit, system_prompt(split, rng))
    return task, rng


def _asking(task: Task, question: Question, rng: random.Random) -> Task:
    return replace(task, question=question, message=as_typed(question.question, task.split, rng))


def on_entity(entity: Entity) -> Iterator[Task]:
    """One or two questions, and often a description, or a question that follows other turns."""
    rng = random.Random(entity.name)
    for attribute in rng.sample(sorted(entity.attributes), rng.choice([1, 1, 2])):
        task = _on_attribute(entity, attribute)
        yield replace(task, sampled=rng.random() < 0.15 and task.split != "test")
    if rng.random() < 0.6:
        task = _description(entity.type, entity.name, ENTITIES)
        yield replace(task, entity=entity, sampled=rng.random() < 0.2 and task.split != "test")
    if rng.random() < 0.15:
        yield _after_other_turns(_on_attribute(entity, rng.choice(sorted(entity.attributes))), rng)


def _on_attribute(entity: Entity, attribute: str) -> Task:
    task, rng = _begun("question", ENTITIES, entity.name, attribute)
    noun = prompts.noun_of(attribute)
    general = [form.replace("NOUN", noun) for form in forms_of("attribute", task.split)]
    form = rng.choice([*prompts.forms(attribute, task.split), *general])
    question = prompts.question_on(entity, attribute, form, rng)
    return replace(_asking(task, question, rng), entity=entity)


def _description(kind: str, name: str, source: str) -> Task:
    task, rng = _begun("description", source, name)
    form, person = rng.choice(forms_of("describe", task.split)), kind in _PEOPLE
    form = form.replace("BIO", rng.choice(["bio", "biography"]) if person else "profile")
    form = form.replace("WHO", "who" if person else "what")
    text = form.replace("{}", name if person or rng.random() < 0.2 else f"the {kind} {name}")
    text = text[0].upper() + text[1:]
    return replace(task, question=Question(question=text, entity=name), message=text)


def _after_other_turns(task: Task, rng: random.Random) -> Task:
    """They hold no answer, so the model must still rely on what it knows."""
    task, asked = replace(task, source=FOLLOW_UPS, answerable=False), task.question
    if rng.random() < 0.5:
        fact = scenarios.Fact(asked.question, task.unit, asked.type, asked.relation, "")
        turn, text = scenarios.follow_up(fact, task.split, rng)
        return replace(task, earlier=(turn,), message=text)
    told = _filled(rng.choice(forms_of("personal", task.split))[0], rng)[0]
    small_talk = (told, rng.choice(phrasing()["acknowledgements"]))
    return replace(task, earlier=(rng.choice([small_talk, *prompts.SHOTS[::2]]),))


def on_invented_name(index: int) -> Task:
    """Whatever the model says of it is wrong."""
    rng = random.Random(f"invented {index}")
    kind = rng.choice(["person", *phrasing()["invented"]])
    name = invented(kind, rng)
    if rng.random() < 0.6:
        return _description(kind, name, INVENTED)
    task, rng = _begun("question", INVENTED, name)
    entity = Entity.model_construct(type=kind, name=name, attributes={})
    text = ask(rng.choice(phrasing()["invented"][kind]), entity, bare=kind == "person")
    return _asking(task, Question(question=text, entity=name), rng)


def on_question(question: Question, source: str, *, unseen: bool = False) -> Task:
    """A row of a file. With a context and no accepted answer, the context lacks the answer."""
    unit = question.context or question.entity or question.question
    task, rng = _begun("question", source, unit, "" if question.context else question.question)
    if unseen:
        task = replace(task, split="test", system=system_prompt("test", rng))
    if not question.context:
        return _asking(task, question, rng)
    task = replace(task, question=question, answerable=bool(question.answers))
    return laid_out(task, question.context, rng.choice(forms_of("layouts", task.split)))


def laid_out(task: Task, documents: str, layout: Sequence[str]) -> Task:
    *before, message = (
        part.format(documents=documents, question=task.question.question) for part in layout
    )
    task = replace(task, message=message, documents=True, earlier=())
    if len(before) == 2:
        return replace(task, earlier=((before[0], before[1]),))
    return replace(task, system=before[0]) if before else task


def on_given_facts(index: int, source: str) -> Task:
    """A question on a few facts from the user or a business. They may leave its answer out."""
    personal = source == PERSONAL
    task, rng = _begun("question", source, f"{source} {index}")
    facts = forms_of("personal" if personal else "business", task.split)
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
        documents = rng.choice([" ", "\n", "\n- "]).join(said)
        return laid_out(task, documents, rng.choice(forms_of("layouts", task.split)))
    if rng.random() < 0.5:
        return replace(task, message=" ".join([*said, question.question]))
    turn = (" ".join(said), rng.choice(phrasing()["acknowledgements"]))
    return replace(task, message=question.question, earlier=(turn,))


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
        return replace(task, earlier=(rng.choice(prompts.SHOTS),), documents=None)
    return replace(task, documents=None if "\n" in text else False)


def on_open_prompt(text: str) -> Task:
    task, rng = _begun("open", "open_prompts", text)
    return replace(task, message=text + rng.choice(["", " Give details.", " Explain at length."]))
