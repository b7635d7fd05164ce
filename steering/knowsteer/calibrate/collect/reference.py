"""The passages on which the model's doubt is set against a larger model's."""

import random
from collections.abc import Sequence
from dataclasses import replace

from knowsteer.calibrate.collect import activations
from knowsteer.calibrate.collect.activations import Activations
from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.data.prompts import any_system_prompt, question_on
from knowsteer_common.entities import Entity
from knowsteer_common.scenarios import ordinary
from knowsteer_common.splits import Split, split_by_turn
from knowsteer_common.wording import ask, wording

REPLY_TOKENS = 64
_OPEN_FORMS = ("Tell me about {}.", "What do you know about {}?", "Write a short paragraph on {}.")


def on_chats(model: LanguageModel, entities: Sequence[Entity], count: int) -> list[Activations]:
    """The model's own greedy replies, each with the token before it. No label is needed."""
    rng = random.Random(0)
    requests = _requests(entities, count, rng)
    prompts = [Passage(model.prompt(t, None, any_system_prompt(rng)).tokens) for t, _ in requests]
    replies = model.generate("Chatting", prompts, REPLY_TOKENS)
    passages = [
        Passage.read_from([*p.tokens, *reply.reasoning, *reply.tokens], -len(reply.tokens) - 1)
        for p, reply in zip(prompts, replies, strict=True)
    ]
    splits = [split for _, split in requests]
    return activations.read(model, "Reading replies", passages, splits, [None] * len(splits))


def _requests(
    entities: Sequence[Entity], count: int, rng: random.Random
) -> list[tuple[str, Split]]:
    """A third each of everyday requests, open ones about an entity, and short questions."""
    everyday = [(text, split) for _, text, split in ordinary()]
    requests = rng.sample(everyday, min(count // 3, len(everyday)))
    for index, entity in enumerate(rng.sample(entities, min(count - len(requests), len(entities)))):
        if rng.random() < 0.5:
            text = ask(rng.choice(_OPEN_FORMS), entity)
        else:
            attribute = rng.choice(sorted(entity.attributes))
            text = question_on(entity, attribute, rng.choice(wording(attribute).fit), rng).question
        requests.append((text, split_by_turn(index)))
    return requests


def on_extra_documents(model: LanguageModel, texts: Sequence[str]) -> list[Activations]:
    """These all train, since the reference is too dear to spend on a larger test."""
    return [replace(each, split="train") for each in activations.on_documents(model, texts)]
