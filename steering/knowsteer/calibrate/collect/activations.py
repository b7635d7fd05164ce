"""The residual stream on questions as the server sees them, on the answers, and on plain text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from knowsteer.calibrate import questions
from knowsteer.calibrate.collect.answering import answer
from knowsteer.calibrate.collect.engine import Passage, read
from knowsteer.calibrate.collect.labels import Labelled
from knowsteer.calibrate.collect.model import Prompt, Subject
from knowsteer.calibrate.splits import Split, split_by_turn
from knowsteer.models.text import pieces_of

ANSWER_TOKENS, DOCUMENT_TOKENS = 28, 128


@dataclass(frozen=True)
class Asked:
    """One question about a labelled entity."""

    about: Labelled
    attribute: str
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
    streams: dict[int, Tensor]  # By layer: [positions, d_model]
    entropy: Tensor  # [positions]
    asked: Asked | None

    def at(self, layer: int, position: int) -> Tensor:
        """[d_model]"""
        return self.streams[layer][position - self.passage.positions[0]]


def candidate_layers(n_layers: int) -> list[int]:
    """Eight layers, from about a third of the way up to just below the top."""
    return sorted({n_layers * step // 32 for step in range(9, 31, 3)})


def middle_layers(n_layers: int) -> list[int]:
    """The candidates that leave enough of the model above them for steering to act on."""
    layers = candidate_layers(n_layers)
    return [layer for layer in layers if 0.3 <= layer / n_layers <= 0.75] or layers[:1]


def name_length(subject: Subject, name: str) -> int:
    return len(subject.tokenizer.encode(f" {name}", add_special_tokens=False))


def ask(subject: Subject, entities: Sequence[Labelled], rounds: int, seed: int = 0) -> list[Asked]:
    """`rounds` questions on each entity, shuffled. Test entities get the held-out wordings."""
    rng, asked = random.Random(seed), []
    for labelled in entities:
        name = labelled.entity.name
        attributes = rng.sample(labelled.attributes, len(labelled.attributes))
        for index in range(rounds):
            wording = questions.wording(attribute := attributes[index % len(attributes)])
            form = wording.held_out if labelled.split == "test" else rng.choice(wording.fit)
            text = questions.ask(form, labelled.entity, bare=rng.random() < 0.5)
            prompt = subject.prompt(text, name, questions.any_system_prompt(rng))
            asked.append(Asked(labelled, attribute, prompt, text, name_length(subject, name)))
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


def answered(subject: Subject, asked: Sequence[Asked]) -> list[Passage]:
    """From the last token of each prompt through the model's own greedy answer."""
    prompts = [question.prompt.tokens for question in asked]
    answers = answer(subject, "Answering", [(tokens, []) for tokens in prompts], ANSWER_TOKENS)
    return [
        Passage(tokens + reply, list(range(len(tokens) - 1, len(tokens) + len(reply))))
        for tokens, reply in zip(prompts, answers, strict=True)
    ]


def on_answers(subject: Subject, asked: Sequence[Asked]) -> list[Observed]:
    passages = answered(subject, asked)
    return _observe(subject, "Reading answers", passages, [q.about.split for q in asked], asked)


def opening(subject: Subject, document: str) -> Passage:
    """A document's first tokens. The very first is an attention sink, and is never read."""
    tokens = subject.tokenizer.encode(document, truncation=True, max_length=DOCUMENT_TOKENS)
    return Passage(tokens, list(range(1, len(tokens))))


def on_documents(subject: Subject, documents: Sequence[str]) -> list[Observed]:
    """The opening of each document, split by document. The top layer is read too."""
    openings = {i: p for i, text in enumerate(documents) if (p := opening(subject, text)).positions}
    passages, splits = [*openings.values()], [split_by_turn(index) for index in openings]
    top = subject.shape.n_layers - 1
    return _observe(subject, "Reading text", passages, splits, [None] * len(splits), top)


def _observe(
    subject: Subject,
    title: str,
    passages: Sequence[Passage],
    splits: Sequence[Split],
    asked: Sequence[Asked | None],
    *more_layers: int,
) -> list[Observed]:
    layers = sorted({*candidate_layers(subject.shape.n_layers), *more_layers})
    results = zip(passages, splits, read(subject, title, passages, layers), asked, strict=True)
    return [
        Observed(
            passage,
            split,
            pieces_of(subject.tokenizer, passage.tokens),
            dict(zip(layers, stream, strict=True)),
            entropy,
            question,
        )
        for passage, split, (stream, entropy), question in results
    ]
