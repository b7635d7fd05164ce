"""Every question put to the model as a user would put it, with its greedy answer graded."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from knowsteer.calibrate import questions
from knowsteer.calibrate.collect.activations import candidate_layers
from knowsteer.calibrate.collect.answering import Reply, respond
from knowsteer.calibrate.collect.engine import Passage
from knowsteer.calibrate.collect.labels import Labelled
from knowsteer.calibrate.collect.model import Subject
from knowsteer.calibrate.data.files import Question
from knowsteer.calibrate.grading import is_right
from knowsteer.calibrate.splits import Split, split_by_turn
from knowsteer_common.refusal import REPLY_TOKENS, classify

OWN_QUESTIONS = "question files"


@dataclass(frozen=True)
class Posed:
    text: str
    answers: list[str]
    entity: str
    type: str
    relation: str
    split: Split
    about: Labelled | None  # None for a row of a question file.


@dataclass(frozen=True)
class Graded:
    posed: Posed
    reply: Reply
    right: bool
    refused: bool


@dataclass(frozen=True)
class Quiz:
    graded: list[Graded]
    layers: list[int]

    def at_name(self, layer: int) -> np.ndarray:
        """[questions, d_model] Only questions about labelled entities have their name read."""
        return self._at(0, layer)

    def at_end(self, layer: int) -> np.ndarray:
        """[questions, d_model] At the prompt's last token."""
        return self._at(-1, layer)

    def _at(self, place: int, layer: int) -> np.ndarray:
        index = self.layers.index(layer)
        return torch.stack([each.reply.stream[place, index] for each in self.graded]).numpy()

    def column(self, field: str) -> np.ndarray:
        return np.array([getattr(each.posed, field) for each in self.graded])


def keen_layers(n_layers: int) -> list[int]:
    """Gottesman and Geva's three layers, as block outputs."""
    return sorted({max(3 * n_layers // 4 - back, 0) for back in (2, 3, 4)})


def read_layers(n_layers: int) -> list[int]:
    return sorted({*candidate_layers(n_layers), *keen_layers(n_layers)})


def pose(entities: Sequence[Labelled], own: Sequence[Question]) -> list[Posed]:
    """Each attribute of each entity, in wordings that no other split uses, then the user's own."""
    posed = []
    for about in entities:
        entity = about.entity
        rng = random.Random(entity.name)
        for attribute in about.attributes:
            form = rng.choice(questions.forms(attribute, about.split))
            text = questions.ask(form, entity, bare=rng.random() < 0.5)
            answers = entity.attributes[attribute]
            posed.append(
                Posed(text, answers, entity.name, entity.type, attribute, about.split, about)
            )
    splits = {about.entity.name.casefold(): about.split for about in entities}
    for index, row in enumerate(own):
        name = row.entity or row.question
        split = splits.setdefault(name.casefold(), split_by_turn(index))
        posed.append(
            Posed(row.question, row.answers, name, OWN_QUESTIONS, row.relation or "", split, None)
        )
    return posed


def take(subject: Subject, posed: Sequence[Posed]) -> Quiz:
    passages = []
    for each in posed:
        system = questions.any_system_prompt(random.Random(each.text))
        prompt = subject.prompt(each.text, each.entity if each.about else None, system)
        names = [position for _, position in prompt.layout.entities]
        passages.append(Passage(prompt.tokens, [*names, len(prompt.tokens) - 1]))
    layers = read_layers(subject.shape.n_layers)
    replies = respond(subject, "Asking questions", passages, layers, REPLY_TOKENS)
    graded = []
    for each, reply in zip(posed, replies, strict=True):
        text = subject.text(reply.tokens)
        refused = classify(text) == "knowledge_refusal"
        right = not refused and is_right(each.relation if each.about else "", each.answers, text)
        graded.append(Graded(each, reply, right, refused))
    return Quiz(graded, layers)
