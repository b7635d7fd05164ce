"""The residual stream on questions as the server sees them, on the answers, and on plain text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from knowsteer.calibrate import questions
from knowsteer.calibrate.label import Labelled, Split, split_of
from knowsteer.calibrate.subject import Passage, Prompt, Subject
from knowsteer.text import pieces_of

ANSWER_TOKENS, DOCUMENT_TOKENS = 28, 128


@dataclass(frozen=True)
class Asked:
    """One question about a labelled entity."""

    about: Labelled
    prompt: Prompt
    text: str
    name_tokens: int

    @property
    def name_end(self) -> int:
        return self.prompt.layout.entities[0][1]


@dataclass(frozen=True)
class Observed:
    """A passage and what the model made of it, at the passage's positions."""

    passage: Passage
    split: Split
    pieces: list[str]  # Of all the passage's tokens.
    stream: Tensor  # [layers, positions, d_model]
    entropy: Tensor  # [positions]
    asked: Asked | None

    def at(self, position: int) -> Tensor:
        """[layers, d_model]"""
        return self.stream[:, self.passage.positions.index(position)]


def candidate_layers(n_layers: int) -> list[int]:
    """Eight layers, from about a third of the way up to just below the top."""
    return sorted({n_layers * step // 32 for step in range(9, 31, 3)})


def ask(subject: Subject, entities: Sequence[Labelled], rounds: int, seed: int = 0) -> list[Asked]:
    """`rounds` questions on each entity, shuffled. Test entities get the held-out wordings."""
    rng, asked = random.Random(seed), []
    for labelled in entities:
        name = labelled.entity.name
        length = len(subject.tokenizer.encode(f" {name}", add_special_tokens=False))
        attributes = rng.sample(labelled.attributes, len(labelled.attributes))
        for index in range(rounds):
            wording = questions.wording(attributes[index % len(attributes)])
            form = wording.held_out if labelled.split == "test" else rng.choice(wording.fit)
            text = questions.ask(form, labelled.entity, bare=rng.random() < 0.5)
            system = rng.choice([None, *questions.SYSTEM_PROMPTS])
            asked.append(Asked(labelled, subject.prompt(text, name, system), text, length))
    rng.shuffle(asked)
    return asked


def on_questions(subject: Subject, asked: Sequence[Asked]) -> list[Observed]:
    """From a few tokens before each name to the end. Some are read whole, template and all."""
    passages = []
    for index, question in enumerate(asked):
        tokens = question.prompt.tokens
        first = 1 if index % 32 == 0 else max(question.name_end - question.name_tokens - 1, 1)
        passages.append(Passage(tokens, list(range(first, len(tokens)))))
    return _observe(subject, "Reading questions", passages, [q.about.split for q in asked], asked)


def on_answers(subject: Subject, asked: Sequence[Asked]) -> list[Observed]:
    """From the last token of each prompt through the model's own greedy answer."""
    prompts = [question.prompt.tokens for question in asked]
    answers = subject.answer("Answering", [(tokens, []) for tokens in prompts], ANSWER_TOKENS)
    passages = [
        Passage(tokens + answer, list(range(len(tokens) - 1, len(tokens) + len(answer))))
        for tokens, answer in zip(prompts, answers, strict=True)
    ]
    return _observe(subject, "Reading answers", passages, [q.about.split for q in asked], asked)


def on_documents(subject: Subject, documents: Sequence[str]) -> list[Observed]:
    """The opening of each document, split by document."""
    encoded = [
        subject.tokenizer.encode(text, truncation=True, max_length=DOCUMENT_TOKENS)
        for text in documents
    ]
    random.Random(0).shuffle(encoded)
    passages = [
        Passage(tokens, list(range(1, len(tokens)))) for tokens in encoded if len(tokens) > 1
    ]
    splits = [split_of(index, len(passages)) for index in range(len(passages))]
    return _observe(subject, "Reading text", passages, splits, [None] * len(passages))


def _observe(
    subject: Subject,
    title: str,
    passages: Sequence[Passage],
    splits: Sequence[Split],
    asked: Sequence[Asked | None],
) -> list[Observed]:
    results = subject.read(title, passages, candidate_layers(subject.shape.n_layers))
    return [
        Observed(passage, split, pieces_of(subject.tokenizer, passage.tokens), *result, question)
        for passage, split, result, question in zip(passages, splits, results, asked, strict=True)
    ]
