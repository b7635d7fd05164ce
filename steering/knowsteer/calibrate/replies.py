"""The model's marked replies to the exam, with all that the server would read of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Completion
from knowsteer.calibrate.exam import Task
from knowsteer.calibrate.marking import Marker, Marks, verdict_on
from knowsteer.calibrate.model import LaidOut, LanguageModel
from knowsteer.models.text import continuing
from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.features import Token, tokens_in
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

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence.of_chat(self.task.messages)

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
    return replies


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
