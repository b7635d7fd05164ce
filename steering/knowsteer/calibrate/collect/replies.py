"""The model's marked replies to the exam, with all that the server would read of them."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.engine import Completion
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.data.exam import Task
from knowsteer.calibrate.data.marking import ANSWER, Marker, Marks
from knowsteer.calibrate.data.prompts import as_messages
from knowsteer.models.text import continuing
from knowsteer.scoring.claims import opening_of, tokens_in
from knowsteer.scoring.features import Token
from knowsteer.scoring.sources import Sources
from knowsteer.scoring.spans import Span
from knowsteer_common.errors import KnowsteerError

REPLY_TOKENS = {"question": 36, "description": 72, "open": 72, "ordinary": 56}
_RESAMPLES = 3


@dataclass(frozen=True, eq=False)
class Reply:
    task: Task
    before: list[int]  # The prompt's tokens, and any reasoning.
    text: str
    tokens: list[Token]  # With no evidence yet.
    at_end: Tensor  # [layers, d_model] at the prompt's last token.
    trace: Tensor  # [tokens that were fed back, layers, d_model]
    entropies: list[float]  # At the prompt's last token, and at each of those.
    marks: Marks
    altered: bool = False  # A right reply of the model's, with another answer put in.

    @cached_property
    def sources(self) -> Sources:
        task = self.task
        system = [{"role": "system", "content": task.system}] if task.system else []
        last = {"role": "user", "content": task.message}
        return Sources.of_chat([*system, *as_messages(task.earlier), last])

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


def take_exam(model: LanguageModel, tasks: Sequence[Task]) -> list[Reply]:
    layers, replies = claim_layers(model.shape.n_layers), list[Reply]()
    marker = Marker([task.entity for task in tasks if task.entity])
    groups = defaultdict(list)
    for task in tasks:
        groups[task.kind, task.sampled].append(task)
    for (kind, sampled), own in groups.items():
        title, most = f"The exam: {kind}", REPLY_TOKENS[kind]
        prompts = [Passage.read_from(_prompt(model, task), -1) for task in own]
        if sampled:
            completions = [each[0] for each in model.sample(title, prompts, most, layers, 1)]
        else:
            completions = model.generate(title, prompts, most, layers, trace=True)
        others: list[list[Completion]] = [[] for _ in own]
        if kind == "open":
            others = model.sample("The exam: resampling", prompts, most, [], _RESAMPLES)
        for task, prompt, done, drawn in zip(own, prompts, completions, others, strict=True):
            if len(done.trace):
                before = [*prompt.tokens, *done.reasoning]
                text, tokens = _spelt(model, before, done.tokens, done.logprobs)
                samples = [model.text(each.tokens) for each in drawn for _ in range(each.samples)]
                marks = marker.mark(task, text, done.finish == "length", samples)
                trace, entropies = (
                    torch.as_tensor(done.trace),
                    [done.first_entropy, *done.entropies],
                )
                replies.append(
                    Reply(task, before, text, tokens, done.stream[-1], trace, entropies, marks)
                )
    return replies + list(_altered(model, replies, marker, layers))


def _prompt(model: LanguageModel, task: Task) -> list[int]:
    tokens = model.prompt(task.message, None, task.system, as_messages(task.earlier)).tokens
    if len(tokens) > (most := model.room - max(REPLY_TOKENS.values())):
        raise KnowsteerError(
            f"The prompt for {task.question.question[:60]!r} has {len(tokens)} tokens, and the "
            f"model has room for {most}. Shorten it."
        )
    return tokens


def _spelt(
    model: LanguageModel, prompt: list[int], ids: Sequence[int], logprobs: Sequence[float]
) -> tuple[str, list[Token]]:
    pieces = [*map(continuing(model.tokenizer, prompt).step, ids)]
    bounds = pairwise(accumulate(map(len, pieces), initial=0))
    pairs = zip(bounds, logprobs, strict=False)  # An end token has a log-probability too.
    return "".join(pieces), [Token(*at, -logprob, None, None) for at, logprob in pairs]


def _altered(
    model: LanguageModel, replies: Sequence[Reply], marker: Marker, layers: list[int]
) -> Iterator[Reply]:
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
    passages = [
        Passage.read_from(p + model.tokenizer.encode(text, add_special_tokens=False), len(p) - 1)
        for _, p, text in made
    ]
    captures = model.capture("The exam: altered answers", passages, layers, predictions=True)
    for (reply, prompt, _), passage, read in zip(made, passages, captures, strict=True):
        text, tokens = _spelt(model, prompt, passage.tokens[len(prompt) :], read.logprobs.tolist())
        if (marks := marker.mark(reply.task, text, cut_off=False)).wrong:
            trace, entropies = read.stream[1:], read.entropy.tolist()
            yield replace(
                reply,
                text=text,
                tokens=tokens,
                trace=trace,
                entropies=entropies,
                marks=marks,
                altered=True,
            )


def _with_another(reply: Reply, span: Span, alike: Sequence[tuple[Reply, Span]]) -> str:
    other, its = random.Random(reply.text).choice(alike)
    text = reply.text[: span.start] + other.text[its.start : its.end] + reply.text[span.end :]
    return text[: max(opening_of(text), span.start + its.end - its.start)]
