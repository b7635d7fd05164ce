"""The model's marked replies to the exam, with all that the server would read of them."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Completion
from knowsteer.calibrate.exam import Task
from knowsteer.calibrate.marking import ANSWER, Marker, Marks, verdict_on
from knowsteer.calibrate.model import LaidOut, LanguageModel
from knowsteer.models.text import continuing
from knowsteer.scoring.claims import opening_of, tokens_in
from knowsteer.scoring.features import Token
from knowsteer.scoring.sources import Sources
from knowsteer.scoring.spans import Span
from knowsteer.steering.plan import Action
from knowsteer.steering.prompt import Layout
from knowsteer_common.errors import KnowsteerError

REPLY_TOKENS = {"question": 36, "description": 72, "open": 72, "ordinary": 56}
_RESAMPLES = 3
# The steering for the prompt of this number.
Condition = Callable[[int, LaidOut], list[Action]]


@dataclass(frozen=True, eq=False)
class MarkedReply:
    task: Task
    prompt: LaidOut
    before: list[int]  # The prompt's tokens, and any reasoning.
    ids: list[int]
    text: str
    tokens: list[Token]  # With no evidence yet.
    at_end: Tensor  # [layers, d_model] at the prompt's last token.
    trace: Tensor  # [tokens that were fed back, layers, d_model]
    entropies: list[float]  # At the prompt's last token, and at each of those.
    marks: Marks
    altered: bool = False  # A right reply of the model's, with another answer put in.

    @cached_property
    def sources(self) -> Sources:
        return Sources.of_chat(self.task.messages)

    @property
    def mean_surprise(self) -> float:
        return float(np.mean([token.surprise for token in self.tokens]))

    def places(self, start: int, end: int) -> range:
        """Those of the tokens that spell these characters."""
        first = len(self.tokens) - len(tokens_in(self.tokens, start, len(self.text)))
        return range(first, first + len(tokens_in(self.tokens, start, end)))

    def streams(self) -> Tensor:
        """[1 + tokens that were fed back, layers, d_model], from the prompt's last token on."""
        return torch.cat([self.at_end[None], self.trace.float()])


def claim_layers(n_layers: int) -> list[int]:
    """From just under half of the depth, to short of the last blocks, which pick the next token."""
    return sorted({n_layers * step // 32 for step in (14, 18, 22, 27)})


def prompt_of(model: LanguageModel, task: Task) -> LaidOut:
    if task.raw:
        tokens = model.tokenizer.encode(task.message)
        return LaidOut(tokens, Layout(len(tokens), len(tokens) - 1))
    prompt = model.prompt(task.message, next(iter(task.names), None), task.system, task.earlier)
    if len(prompt.tokens) > (most := model.room - REPLY_TOKENS[task.kind]):
        raise KnowsteerError(
            f"The prompt for {task.question.question[:60]!r} has {len(prompt.tokens)} tokens, and "
            f"the model has room for {most}. Shorten it."
        )
    return prompt


def take_exam(model: LanguageModel, tasks: Sequence[Task]) -> list[MarkedReply]:
    layers, replies = claim_layers(model.shape.n_layers), list[MarkedReply]()
    marker, groups = Marker([task.entity for task in tasks if task.entity]), defaultdict(list)
    for task in tasks:
        # Of an ordinary request only the prompt teaches, so its reply is needed only for a test.
        most = 2 if task.kind == "ordinary" and task.split != "test" else REPLY_TOKENS[task.kind]
        groups[task.kind, task.sampled, most].append(task)
    for (kind, sampled, most), own in groups.items():
        title, prompts = f"The exam: {kind}", [prompt_of(model, task) for task in own]
        snippets = [Snippet.read_from(prompt.tokens, -1) for prompt in prompts]
        found = model.sample(title, snippets, most, layers, int(sampled), trace=True)
        others: list[list[Completion]] = [[] for _ in own]
        if kind == "open":
            others = model.sample("The exam: resampling", snippets, most, [], _RESAMPLES)
        for task, prompt, (done,), drawn in zip(own, prompts, found, others, strict=True):
            if len(done.trace):
                before = [*prompt.tokens, *done.reasoning]
                text, tokens = _spelt(model, before, done.tokens, done.logprobs)
                samples = [model.text(each.tokens) for each in drawn for _ in range(each.samples)]
                marks = marker.mark(task, text, done.finish == "length", samples)
                read = done.stream[-1], torch.as_tensor(done.trace)
                entropies = [done.first_entropy, *done.entropies]
                said = before, done.tokens, text, tokens
                replies.append(MarkedReply(task, prompt, *said, *read, entropies, marks))
    return replies + list(_altered(model, replies, marker, layers))


def steered(
    model: LanguageModel,
    title: str,
    tasks: Sequence[Task],
    conditions: Sequence[Condition],
    max_tokens: int,
) -> list[list[Completion]]:
    """[conditions, tasks]"""
    prompts = [prompt_of(model, task) for task in tasks]
    snippets = [Snippet(p.tokens, (), c(i, p)) for c in conditions for i, p in enumerate(prompts)]
    found = iter(model.generate(title, snippets, max_tokens))
    return [[next(found) for _ in tasks] for _ in conditions]


def verdicts(
    model: LanguageModel, title: str, tasks: Sequence[Task], conditions: Sequence[Condition]
) -> np.ndarray:
    """[conditions, tasks] The grades of the answers to some questions, steered in several ways."""
    rows = [
        [
            verdict_on(t, model.text(c.tokens), c.finish == "length")
            for t, c in zip(tasks, row, strict=True)
        ]
        for row in steered(model, title, tasks, conditions, REPLY_TOKENS["question"])
    ]
    return np.array(rows, str)


def _spelt(
    model: LanguageModel, prompt: list[int], ids: Sequence[int], logprobs: Sequence[float]
) -> tuple[str, list[Token]]:
    pieces = [*map(continuing(model.tokenizer, prompt).step, ids)]
    bounds = pairwise(accumulate(map(len, pieces), initial=0))
    pairs = zip(bounds, logprobs, strict=False)  # An end token has a log-probability too.
    return "".join(pieces), [Token(*at, -logprob, None, None) for at, logprob in pairs]


def _altered(
    model: LanguageModel, replies: Sequence[MarkedReply], marker: Marker, layers: list[int]
) -> Iterator[MarkedReply]:
    """A model seldom contradicts its documents outright, so some right answers are made to."""
    answers = defaultdict(list)
    for reply in replies:
        if reply.task.documents and reply.marks.wrong is False:
            for span in (s for s, mark in reply.marks.claims.items() if mark.by == ANSWER):
                answers[reply.task.source, reply.task.split, span.kind].append((reply, span))
    made = [
        (reply, reply.before, _with_another(reply, span, alike))
        for alike in answers.values()
        for reply, span in alike[::2]
    ]
    snippets = [
        Snippet.read_from(p + model.tokenizer.encode(text, add_special_tokens=False), len(p) - 1)
        for _, p, text in made
    ]
    captures = model.capture("The exam: altered answers", snippets, layers, predictions=True)
    for (reply, prompt, _), snippet, read in zip(made, snippets, captures, strict=True):
        ids = snippet.tokens[len(prompt) :]
        text, tokens = _spelt(model, prompt, ids, read.logprobs.tolist())
        if (marks := marker.mark(reply.task, text, cut_off=False)).wrong:
            trace, entropies = read.stream[1:], read.entropy.tolist()
            yield replace(
                reply,
                ids=ids,
                text=text,
                tokens=tokens,
                trace=trace,
                entropies=entropies,
                marks=marks,
                altered=True,
            )


def _with_another(reply: MarkedReply, span: Span, alike: Sequence[tuple[MarkedReply, Span]]) -> str:
    other, its = random.Random(reply.text).choice(alike)
    text = reply.text[: span.start] + other.text[its.start : its.end] + reply.text[span.end :]
    return text[: max(opening_of(text), span.start + its.end - its.start)]
