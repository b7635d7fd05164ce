"""Prompts of every kind that users send, read by the model, for the name finder and the guard."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from knowsteer.calibrate import questions, situations
from knowsteer.calibrate.collect.engine import Passage, outputs
from knowsteer.calibrate.collect.model import Subject
from knowsteer.calibrate.collect.quiz import Posed, read_layers
from knowsteer.calibrate.grading import is_right
from knowsteer.calibrate.situations import (
    FOLLOW_UP,
    ORDINARY,
    QUESTION,
    WITH_ANSWER,
    WITHOUT_ANSWER,
    Fact,
)
from knowsteer.calibrate.splits import Split
from knowsteer.models.text import pieces_of
from knowsteer.scoring.finder import Region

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
_FRAMES = (
    "{documents}\n\n{question}",
    "Context: {documents}\n\nQuestion: {question}",
    "Use these notes to answer.\n{documents}\n{question}",
    "{question}\n\nHere is what I found:\n{documents}",
    "<document>{documents}</document>\nBased on the document, answer this. {question}",
    "Read the passage and answer the question.\n\nPassage: {documents}\n\n{question}",
    'Search results:\n"""{documents}"""\n\n{question}',
)
_PASSAGE = 320  # Characters.


@dataclass(frozen=True)
class Case:
    situation: str
    split: Split
    text: str  # The last user message.
    kind: str = ""  # What it is reported under, within its situation.
    names: tuple[str, ...] | None = None  # All that it holds. None if they are not known.
    system: str | None = None
    earlier: tuple[tuple[str, str], ...] = ()
    raw: bool = False  # With no chat template.


@dataclass(frozen=True)
class Seen:
    case: Case
    region: Region
    stream: (
        Tensor  # [positions, layers, d_model]: from the region on if it has names, else the end.
    )


def cases(posed: Sequence[Posed], texts: Sequence[str]) -> list[Case]:
    """`texts` lend their sentences as filler, and any that opens with an entity is its passage."""
    rng, made = random.Random(0), list[Case]()
    for split in ("train", "validation", "test"):
        own = [each for each in posed if each.split == split and each.entity in each.text]
        own = [each for each in own if each.entity != each.text]
        # One question on each entity.
        chosen = list({each.entity: each for each in rng.sample(own, len(own))}.values())
        for index, each in enumerate(chosen):
            made += _bare(each, rng.choice(chosen), rng)
            if index % 4 == 0:
                turn, text = situations.follow_up(_fact(each), split, rng)
                made.append(Case(FOLLOW_UP, split, text, earlier=(turn,), names=()))
            made += _retrieval(each, own, texts, rng, synthetic=index % 3 == 0)
    for kind, text, split in situations.ordinary():
        unnamed = not re.search(r"[a-z,'] [A-Z][a-z]", text)
        made.append(case := Case(ORDINARY, split, text, kind, () if unnamed else None))
        if split != "test":  # The same again, in lower case or after a question of fact.
            after = replace(case, earlier=(rng.choice(questions.SHOTS),))
            made.append(rng.choice([after, replace(case, text=text.lower().rstrip(".?"))]))
    return [replace(case, system=case.system or questions.any_system_prompt(rng)) for case in made]


def _fact(posed: Posed) -> Fact:
    kind = posed.type if posed.about else None
    return Fact(posed.text, posed.entity, kind, posed.relation, posed.answers[0])


def _bare(posed: Posed, other: Posed, rng: random.Random) -> Iterator[Case]:
    source = "entities" if posed.about else "question_files"
    case = Case(QUESTION, posed.split, posed.text, source, (posed.entity,))
    lower = replace(_lower(case), kind=f"{source}_lower_case")
    if posed.split != "train":
        yield from (case, lower)
        return
    yield rng.choice([case, lower, replace(lower, text=lower.text.rstrip(".?"))])
    form = rng.choice(_FORMS)
    names = (posed.entity, other.entity)[: form.count("{}")]
    free = replace(case, text=form.format(*names), names=names, raw=rng.random() < 0.2)
    yield rng.choice([free, _lower(free)])


def _lower(case: Case) -> Case:
    return replace(case, text=case.text.lower(), names=tuple(map(str.lower, case.names or ())))


def _retrieval(
    posed: Posed,
    pool: Sequence[Posed],
    texts: Sequence[str],
    rng: random.Random,
    *,
    synthetic: bool,
) -> Iterator[Case]:
    split = posed.split

    def framed(situation: str, documents: str, kind: str) -> Case:
        if split != "test" and rng.random() < 0.15:
            return Case(situation, split, posed.text, kind, system=f"Rely on this:\n{documents}")
        frame = rng.choice(_FRAMES[situations.of_split(_FRAMES, split)])
        return Case(situation, split, frame.format(documents=documents, question=posed.text), kind)

    if passage := next(
        (t for t in texts if t.startswith((posed.entity + " ", posed.entity + ","))), None
    ):
        passage = _opening(passage, _PASSAGE)
        holds = is_right("", posed.answers, passage)
        yield framed(WITH_ANSWER if holds else WITHOUT_ANSWER, passage, "passages")
    if synthetic:
        same = [each for each in pool if each.entity == posed.entity]
        others = [*rng.sample(pool, min(len(pool), rng.randint(1, 2))), rng.choice(same)]
        facts = [_fact(each) for each in others if not {*each.answers} & {*posed.answers}]
        filler = _opening(rng.choice(texts), 120)
        holds = rng.random() < 0.6
        facts = [_fact(posed), *facts[1:]] if holds else facts
        documents = situations.documents(
            facts, split, rng, *[filler][: rng.random() < 0.5 or not facts]
        )
        yield framed(WITH_ANSWER if holds else WITHOUT_ANSWER, documents, "statements")


def _opening(text: str, length: int) -> str:
    """Whole sentences, where one fits."""
    sentences, stop, _ = f"{text} "[:length].rpartition(". ")
    return sentences + "." if stop else text[:length].rpartition(" ")[0] + "..."


def see(subject: Subject, made: Sequence[Case]) -> list[Seen]:
    passages, regions = [], []
    for case in made:
        if case.raw:
            tokens = subject.tokenizer.encode(case.text)
            last = len(tokens) - 1
        else:
            prompt = subject.prompt(case.text, case.text, case.system, case.earlier)
            tokens, last = prompt.tokens, prompt.layout.entities[0][1]
        regions.append(Region.ending(pieces_of(subject.tokenizer, tokens)[: last + 1], case.text))
        first = len(tokens) - 1 if case.names is None else regions[-1].first
        passages.append(Passage(tokens, list(range(first, len(tokens)))))
    streams = outputs(subject, "Reading traffic", passages, read_layers(subject.shape.n_layers))
    return list(map(Seen, made, regions, streams))
