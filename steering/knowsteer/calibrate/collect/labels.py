"""Labelling entities as known or unknown by asking the model (Ferrando et al., 2024)."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError

from knowsteer.calibrate import grading, questions
from knowsteer.calibrate.collect.model import Subject, packed_rows, shareable
from knowsteer.calibrate.data.files import Entity
from knowsteer.calibrate.splits import Split, split_of
from knowsteer.models.packed import Context
from knowsteer_common.errors import KnowsteerError

SAMPLES, HITS_NEEDED, MAX_TOKENS = 10, 3, 20
LABELS = "labels.json"


@dataclass(frozen=True)
class Labelled:
    entity: Entity
    attributes: list[str]  # Those that were asked.
    known: bool | None  # None where exactly one attribute was right.
    split: Split
    n_right: int = 0


@dataclass(frozen=True)
class _Question:
    tokens: list[int]
    attribute: str
    answers: list[str]


@dataclass(frozen=True)
class _Branch:
    """The samples of one question that have drawn the same tokens so far."""

    question: int
    context: Context
    tokens: list[int]
    samples: int


def label(subject: Subject, entities: Sequence[Entity]) -> list[Labelled]:
    """Known: two attributes right. Unknown: none."""
    attributes = _shared_attributes(entities)
    asked = [(e, attribute) for e in entities for attribute in attributes[e.type]]
    inputs = [_question(subject, entity, attribute) for entity, attribute in asked]
    verdicts = subject.cache.map(
        "Labelling",
        lambda chunk: _sample(subject, chunk),
        inputs,
        settings=["label", SAMPLES, HITS_NEEDED, MAX_TOKENS],
        batch=64,
        order=lambda question: question.tokens,
    )
    right = Counter(e.name for (e, _), ok in zip(asked, verdicts, strict=True) if ok)

    groups = defaultdict(list)
    for entity in entities:
        hits = right[entity.name]
        groups[entity.type, None if hits == 1 else hits > 1].append(entity)
    labelled = []
    for (kind, known), group in groups.items():
        random.Random(0).shuffle(group)
        labelled += [
            Labelled(
                entity, attributes[kind], known, split_of(index, len(group)), right[entity.name]
            )
            for index, entity in enumerate(group)
        ]
    return labelled


def save_labels(labelled: list[Labelled], folder: Path) -> None:
    (folder / LABELS).write_bytes(TypeAdapter(list[Labelled]).dump_json(labelled))


def load_labels(folder: Path) -> list[Labelled]:
    try:
        return TypeAdapter(list[Labelled]).validate_json((folder / LABELS).read_bytes())
    except ValidationError:
        raise KnowsteerError(
            f"Cannot read {folder / LABELS}. Give --entities, to label them again."
        ) from None


def _shared_attributes(entities: Sequence[Entity]) -> dict[str, list[str]]:
    """Entities of one type get the same questions, or their labels would not compare."""
    shared: dict[str, set[str]] = {}
    for entity in entities:
        shared[entity.type] = shared.get(entity.type, set(entity.attributes)) & {*entity.attributes}
        if len(shared[entity.type]) < 2:
            raise KnowsteerError(
                f"Entities of type {entity.type!r} must have two attributes in common, "
                f"and {entity.name!r} does not."
            )
    return {kind: sorted(names) for kind, names in shared.items()}


def _question(subject: Subject, entity: Entity, attribute: str) -> _Question:
    grading.check_answers(attribute, entity.attributes[attribute], entity.name)
    prompt = subject.prompt(questions.ask(questions.wording(attribute).fit[0], entity), entity.name)
    space = "" if subject.tokenizer.chat_template else " "
    opening = space + questions.unfinished_answer(attribute, entity)
    tokens = prompt.tokens + subject.tokenizer.encode(opening, add_special_tokens=False)
    return _Question(tokens, attribute, entity.attributes[attribute])


def _sample(subject: Subject, batch: Sequence[_Question]) -> list[bool]:
    """Whether enough samples at temperature 1 answer each question rightly."""
    model, generator, ends = subject.packed, torch.Generator().manual_seed(0), subject.end_tokens
    prompts = [question.tokens for question in batch]
    shared = shareable(prompts, [*map(len, prompts)])
    hits, misses = [0] * len(batch), [0] * len(batch)
    with subject.prefilled(prompts, shared) as (contexts, hidden):
        hidden = hidden[packed_rows(prompts, shared, [[len(p) - 1] for p in prompts])]
        branches = [_Branch(i, context, [], SAMPLES) for i, context in enumerate(contexts)]
        while branches:
            grown = []
            for branch, logits in zip(branches, model.logits(hidden).cpu(), strict=True):
                question = batch[branch.question]
                draws = logits.softmax(-1).multinomial(branch.samples, True, generator=generator)
                for token, samples in Counter(draws.tolist()).items():
                    tokens = [*branch.tokens, token]
                    text = subject.text(tokens)
                    ended = token in ends or len(tokens) == MAX_TOKENS
                    verdict = grading.settle(
                        question.attribute, question.answers, text, len(tokens), ended=ended
                    )
                    if verdict is None:
                        grown.append(
                            _Branch(branch.question, branch.context.fork(), tokens, samples)
                        )
                    else:
                        (hits if verdict else misses)[branch.question] += samples
            branches = [
                b for b in grown if hits[b.question] < HITS_NEEDED <= SAMPLES - misses[b.question]
            ]
            contexts += [branch.context for branch in branches]  # Released with the prompts.
            if branches:
                hidden = model.forward([(b.context, b.tokens[-1:]) for b in branches])
    return [count >= HITS_NEEDED for count in hits]
