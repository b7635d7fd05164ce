"""What an SAE is trained on: general text, and far more names than general text holds."""

import random
from collections.abc import Iterable, Iterator, Sequence

from knowsteer.calibrate import questions
from knowsteer.calibrate.collect.activations import name_length, opening
from knowsteer.calibrate.collect.engine import Passage
from knowsteer.calibrate.collect.model import Subject
from knowsteer.calibrate.data.files import Entity

_TEXT_SHARE, _ROUNDS = 0.4, 3


def training_passages(
    subject: Subject, entities: Sequence[Entity], documents: Sequence[str], n_tokens: int
) -> list[Passage]:
    """About `n_tokens` positions to read. No label is needed, or used."""
    text = _first((opening(subject, document) for document in documents), _TEXT_SHARE * n_tokens)
    left = n_tokens - sum(len(passage.positions) for passage in text)
    return text + _first(_about(subject, entities), left)


def _first(passages: Iterable[Passage], n_tokens: float) -> list[Passage]:
    kept = []
    for passage in passages:
        if n_tokens <= 0:
            break
        if passage.positions:
            kept.append(passage)
            n_tokens -= len(passage.positions)
    return kept


def _about(subject: Subject, entities: Sequence[Entity]) -> Iterator[Passage]:
    """Each entity mentioned once, and asked about a few times."""
    rng = random.Random(0)
    for turn in range(_ROUNDS):
        for entity in rng.sample(entities, len(entities)):
            length = name_length(subject, entity.name)
            if turn == 0:
                tokens = subject.tokenizer.encode(questions.mention(entity))
                yield Passage(tokens, list(range(max(len(tokens) - length, 1), len(tokens))))
            form = rng.choice(questions.wording(rng.choice(sorted(entity.attributes))).fit)
            text = questions.ask(form, entity, bare=rng.random() < 0.5)
            prompt = subject.prompt(text, entity.name, questions.any_system_prompt(rng))
            first = max(prompt.layout.entities[0][1] - length + 1, 1)
            yield Passage(prompt.tokens, list(range(first, len(prompt.tokens))))
