"""The residual stream on prompts as the server sees them, on their answers, and on plain text."""

import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from torch import Tensor

from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Captured
from knowsteer.calibrate.exam import Task
from knowsteer.calibrate.model import LaidOut, LanguageModel
from knowsteer.calibrate.probes import Examples, Features, fold_of
from knowsteer.calibrate.replies import MarkedReply, prompt_of
from knowsteer.models.text import pieces_of
from knowsteer_common.splits import Split, split_of

DOCUMENT_TOKENS = 128
_READ_WHOLE = 1 / 32  # The share of prompts whose template is read too.


@dataclass(frozen=True)
class Activations:
    """A snippet and what the model made of it, at the snippet's positions."""

    snippet: Snippet
    fold: int
    pieces: list[str]  # Of all the snippet's tokens.
    streams: dict[int, Tensor]  # By layer: [positions, d_model]
    entropy: Tensor  # [positions], if predictions were asked for.
    reference: Captured | None = None  # A larger model's predictions.

    def onward(self, layer: int, position: int) -> np.ndarray:
        """[positions, d_model]"""
        return self.streams[layer][position - self.snippet.positions[0] :].numpy()


@dataclass(frozen=True, kw_only=True)
class OnTask(Activations):
    task: Task
    prompt: LaidOut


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


def read(
    model: LanguageModel,
    title: str,
    snippets: Sequence[Snippet],
    folds: Sequence[int],
    more_layers: Sequence[int] = (),
    *,
    predictions: bool = False,
) -> list[Activations]:
    layers, found = sorted({*candidate_layers(model.shape.n_layers), *more_layers}), []
    captures = model.capture(title, snippets, layers, predictions=predictions)
    for snippet, fold, capture in zip(snippets, folds, captures, strict=True):
        streams = dict(zip(layers, capture.stream.unbind(1), strict=True))
        pieces = pieces_of(model.tokenizer, snippet.tokens)
        found.append(Activations(snippet, fold, pieces, streams, capture.entropy))
    return found


def _on_tasks(
    model: LanguageModel, title: str, rows: Sequence[tuple[Task, LaidOut, Snippet]]
) -> list[OnTask]:
    snippets, folds = [row[2] for row in rows], [row[0].fold for row in rows]
    found = read(model, title, snippets, folds, keen_layers(model.shape.n_layers))
    pairs = zip(found, rows, strict=True)
    return [OnTask(**vars(each), task=task, prompt=prompt) for each, (task, prompt, _) in pairs]


def on_prompts(model: LanguageModel, tasks: Sequence[Task]) -> list[OnTask]:
    """From each one's last message to its end. The very first token is a sink, and is not read."""
    rows = []
    for task in tasks:
        pieces = pieces_of(model.tokenizer, (prompt := prompt_of(model, task)).tokens)
        start = "".join(pieces[: prompt.layout.prompt_end + 1]).rfind(task.message.strip())
        whole = random.Random(task.message).random() < _READ_WHOLE
        first = 0 if whole else bisect_right([*accumulate(map(len, pieces))], start)
        rows.append((task, prompt, Snippet.read_from(prompt.tokens, max(first, 1))))
    return _on_tasks(model, "Reading prompts", rows)


def on_answers(model: LanguageModel, replies: Sequence[MarkedReply]) -> list[OnTask]:
    rows = [(r.task, r.prompt, Snippet.read_from(r.before + r.ids, len(r.before))) for r in replies]
    return _on_tasks(model, "Reading answers", rows)


def at_names(questions: Sequence[OnTask]) -> Features:
    return lambda layer: np.stack([q.onward(layer, q.prompt.name_end)[0] for q in questions])


def name_examples(questions: Sequence[OnTask]) -> Examples:
    """A row for each question, at its name's last token. The label is whether that is known."""
    return Examples(
        at_names(questions),
        labels=np.array([each.task.known for each in questions], bool),
        folds=np.array([each.fold for each in questions]),
        strata=np.array([each.task.question.type for each in questions]),
    )


def _opening(model: LanguageModel, document: str) -> Snippet:
    tokens = model.tokenizer.encode(document, truncation=True, max_length=DOCUMENT_TOKENS)
    return Snippet.read_from(tokens, 1)


def openings(model: LanguageModel, documents: Sequence[str], split: Split) -> list[Snippet]:
    """The first tokens of this split's documents."""
    found = (_opening(model, text) for text in documents if split_of(text) == split)
    return [snippet for snippet in found if len(snippet.positions) > 1]


def on_documents(model: LanguageModel, documents: Sequence[str]) -> list[Activations]:
    """The opening of each one. The top layer is read too."""
    found = {text: snippet for text in documents if (snippet := _opening(model, text)).positions}
    folds, top = [*map(fold_of, found)], model.shape.n_layers - 1
    return read(model, "Reading text", [*found.values()], folds, [top], predictions=True)
