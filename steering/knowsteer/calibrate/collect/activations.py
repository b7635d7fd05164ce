"""The residual stream on questions as the server sees them, on the answers, and on plain text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.engine import Capture
from knowsteer.calibrate.collect.model import LanguageModel, Prompt
from knowsteer.calibrate.data.labelled import Labelled
from knowsteer.calibrate.data.prompts import any_system_prompt, as_messages, question_on
from knowsteer.calibrate.data.traffic import Case
from knowsteer.models.text import pieces_of
from knowsteer.scoring.finder import Region
from knowsteer_common.questions import Question
from knowsteer_common.splits import Split, split_by_turn
from knowsteer_common.wording import wording

ANSWER_TOKENS, DOCUMENT_TOKENS = 28, 128


@dataclass(frozen=True)
class EntityPrompt:
    """One question about a labelled entity."""

    about: Labelled
    question: Question
    prompt: Prompt
    name_tokens: int


@dataclass(frozen=True)
class Activations:
    """A passage and what the model made of it, at the passage's positions."""

    passage: Passage
    split: Split
    pieces: list[str]  # Of all the passage's tokens.
    streams: dict[int, Tensor]  # By layer: [positions, d_model]
    entropy: Tensor  # [positions]
    asked: EntityPrompt | None = None
    reference: Capture | None = None  # A larger model's predictions.

    def at(self, layer: int, position: int) -> Tensor:
        """[d_model]"""
        return self.streams[layer][position - self.passage.positions[0]]


@dataclass(frozen=True)
class CaseActivations:
    case: Case
    region: Region  # Of its last message.
    stream: Tensor  # [positions, layers, d_model] From the region on if it has names, else the end.


def candidate_layers(n_layers: int) -> list[int]:
    """Eight layers, from about a third of the way up to just below the top."""
    return sorted({n_layers * step // 32 for step in range(9, 31, 3)})


def middle_layers(n_layers: int) -> list[int]:
    """The candidates that leave enough of the model above them for steering to act on."""
    layers = candidate_layers(n_layers)
    return [layer for layer in layers if 0.3 <= layer / n_layers <= 0.75] or layers[:1]


def keen_layers(n_layers: int) -> list[int]:
    """Gottesman and Geva's three layers, as block outputs."""
    return sorted({max(3 * n_layers // 4 - back, 0) for back in (2, 3, 4)})


def read_layers(n_layers: int) -> list[int]:
    return sorted({*candidate_layers(n_layers), *keen_layers(n_layers)})


def entity_prompts(
    model: LanguageModel, entities: Sequence[Labelled], rounds: int = 1, seed: int = 0
) -> list[EntityPrompt]:
    """`rounds` questions on each entity, shuffled. Test entities get the held-out wordings."""
    rng, asked = random.Random(seed), []
    for about in entities:
        name, attributes = about.entity.name, rng.sample(about.attributes, len(about.attributes))
        for index in range(rounds):
            forms = wording(attribute := attributes[index % len(attributes)])
            form = forms.held_out if about.split == "test" else rng.choice(forms.fit)
            question = question_on(about.entity, attribute, form, rng)
            prompt = model.prompt(question.question, name, any_system_prompt(rng))
            asked.append(EntityPrompt(about, question, prompt, model.name_length(name)))
    rng.shuffle(asked)
    return asked


def on_questions(model: LanguageModel, asked: Sequence[EntityPrompt]) -> list[Activations]:
    """From a few tokens before each name to the end. Some are read whole, template and all."""
    passages = []
    for index, each in enumerate(asked):
        first = 1 if index % 32 == 0 else max(each.prompt.name_end - each.name_tokens - 1, 1)
        passages.append(Passage.read_from(each.prompt.tokens, first))
    return read(model, "Reading questions", passages, [q.about.split for q in asked], asked)


def on_answers(model: LanguageModel, asked: Sequence[EntityPrompt]) -> list[Activations]:
    """The model's own greedy answer to each question, and the token before it."""
    prompts = [Passage(each.prompt.tokens) for each in asked]
    answers = zip(prompts, model.generate("Answering", prompts, ANSWER_TOKENS), strict=True)
    passages = [
        Passage.read_from([*p.tokens, *a.reasoning, *a.tokens], -len(a.tokens) - 1)
        for p, a in answers
    ]
    return read(model, "Reading answers", passages, [q.about.split for q in asked], asked)


def opening(model: LanguageModel, document: str) -> Passage:
    """A document's first tokens. The very first is an attention sink, and is never read."""
    tokens = model.tokenizer.encode(document, truncation=True, max_length=DOCUMENT_TOKENS)
    return Passage.read_from(tokens, 1)


def train_openings(model: LanguageModel, documents: Sequence[str]) -> list[Passage]:
    train = [text for index, text in enumerate(documents) if split_by_turn(index) == "train"]
    return [passage for text in train if (passage := opening(model, text)).positions]


def on_documents(model: LanguageModel, documents: Sequence[str]) -> list[Activations]:
    """The opening of each document, split by document. The top layer is read too."""
    openings = {i: p for i, text in enumerate(documents) if (p := opening(model, text)).positions}
    passages, splits = [*openings.values()], [split_by_turn(index) for index in openings]
    top = model.shape.n_layers - 1
    return read(model, "Reading text", passages, splits, [None] * len(splits), top)


def read(
    model: LanguageModel,
    title: str,
    passages: Sequence[Passage],
    splits: Sequence[Split],
    asked: Sequence[EntityPrompt | None],
    *more_layers: int,
) -> list[Activations]:
    layers, found = sorted({*candidate_layers(model.shape.n_layers), *more_layers}), []
    captures = model.capture(title, passages, layers, predictions=True)
    for passage, split, capture, question in zip(passages, splits, captures, asked, strict=True):
        streams = dict(zip(layers, capture.stream.unbind(1), strict=True))
        pieces = pieces_of(model.tokenizer, passage.tokens)
        found.append(Activations(passage, split, pieces, streams, capture.entropy, question))
    return found


def with_reference(
    reference: LanguageModel, title: str, read: Sequence[Activations]
) -> list[Activations]:
    captures = reference.capture(title, [each.passage for each in read], [], predictions=True)
    return [replace(each, reference=c) for each, c in zip(read, captures, strict=True)]


def on_traffic(model: LanguageModel, cases: Sequence[Case]) -> list[CaseActivations]:
    passages, regions = [], []
    for case in cases:
        if case.raw:
            tokens = model.tokenizer.encode(case.text)
            last = len(tokens) - 1
        else:
            prompt = model.prompt(case.text, case.text, case.system, as_messages(case.earlier))
            tokens, last = prompt.tokens, prompt.name_end
        regions.append(Region.ending(pieces_of(model.tokenizer, tokens)[: last + 1], case.text))
        passages.append(Passage.read_from(tokens, -1 if case.names is None else regions[-1].first))
    captures = model.capture("Reading traffic", passages, read_layers(model.shape.n_layers))
    return list(map(CaseActivations, cases, regions, (each.stream for each in captures)))
