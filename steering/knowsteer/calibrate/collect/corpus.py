"""What an SAE is trained on: general text, and far more names than general text holds."""

import random
from collections.abc import Iterable, Iterator, Sequence

from knowsteer.calibrate.collect.activations import opening
from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.data.prompts import any_system_prompt, mention
from knowsteer_common.entities import Entity
from knowsteer_common.wording import ask, wording

_TEXT_SHARE, _ROUNDS = 0.4, 3


def training_passages(
    model: LanguageModel, entities: Sequence[Entity], documents: Sequence[str], n_tokens: int
) -> list[Passage]:
    """About `n_tokens` positions to read. No label is needed, or used."""
    text = _first((opening(model, document) for document in documents), _TEXT_SHARE * n_tokens)
    left = n_tokens - sum(len(passage.positions) for passage in text)
    return text + _first(_about(model, entities), left)


def _first(passages: Iterable[Passage], n_tokens: float) -> list[Passage]:
    kept = []
    for passage in passages:
        if n_tokens <= 0:
            break
        if passage.positions:
            kept.append(passage)
            n_tokens -= len(passage.positions)
    return kept


def _about(model: LanguageModel, entities: Sequence[Entity]) -> Iterator[Passage]:
    """Each entity mentioned once, and asked about a few times."""
    rng = random.Random(0)
    for turn in range(_ROUNDS):
        for entity in rng.sample(entities, len(entities)):
            length = model.name_length(entity.name)
            if turn == 0:
                tokens = model.tokenizer.encode(mention(entity))
                yield Passage.read_from(tokens, max(len(tokens) - length, 1))
            form = rng.choice(wording(rng.choice(sorted(entity.attributes))).fit)
            text = ask(form, entity, bare=rng.random() < 0.5)
            prompt = model.prompt(text, entity.name, any_system_prompt(rng))
            yield Passage.read_from(prompt.tokens, max(prompt.name_end - length + 1, 1))
