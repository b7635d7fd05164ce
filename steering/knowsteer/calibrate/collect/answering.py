"""Cached greedy generation, steered or plain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from knowsteer.calibrate.collect.cache import digest
from knowsteer.calibrate.collect.engine import Passage, captured
from knowsteer.calibrate.collect.model import Subject, packed_rows, shareable
from knowsteer.models.packed import Context
from knowsteer.scoring.sensors import Run, entropy
from knowsteer.steering.plan import Action
from knowsteer.steering.program import lower
from knowsteer.steering.taps import Taps

Job = tuple[list[int], Sequence[Action]]
_BATCH = 96


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    mean_logprob: float
    first_entropy: float
    stream: Tensor  # [positions, layers, d_model], read in the prompt.


def answer(subject: Subject, title: str, jobs: Sequence[Job], max_tokens: int) -> list[list[int]]:
    """The greedy completion of each prompt under its steering, without the end token."""

    def work(chunk: Sequence[Job]) -> list[list[int]]:
        prompts = [tokens for tokens, _ in chunk]
        taps = Taps(subject.packed.model, max_tokens=sum(map(len, prompts)))
        plans = [taps.bank.load(lower(actions, subject.shape)) for _, actions in chunk]
        shared = _shareable(chunk)
        fed = zip(prompts, shared, plans, strict=True)
        try:
            taps.begin([Run(start, len(tokens) - start, plan) for tokens, start, plan in fed])
            with subject.prefilled(prompts, shared) as (contexts, hidden):

                def steer(live: list[int]) -> None:
                    taps.begin([Run(len(contexts[i].slots), 1, plans[i]) for i in live])

                last = hidden[packed_rows(prompts, shared, [[len(p) - 1] for p in prompts])]
                return greedy(subject, contexts, last, max_tokens, before_step=steer)[0]
        finally:
            taps.remove()

    return subject.cache.map(
        title,
        work,
        jobs,
        settings=["answer", max_tokens],
        batch=_BATCH,
        order=lambda job: (_throughout(job), job[0]),
    )


def _throughout(job: Job) -> str:
    return digest([action for action in job[1] if (action.start, action.end) == (0, None)])


def _shareable(jobs: Sequence[Job]) -> list[int]:
    """Two prompts can share only tokens that they steer alike."""
    limits = [
        min((a.start for a in actions if (a.start, a.end) != (0, None)), default=len(tokens))
        for tokens, actions in jobs
    ]
    kinds = [*map(_throughout, jobs)]
    lengths = shareable([tokens for tokens, _ in jobs], limits)
    return [length if kinds[i] == kinds[i - 1] else 0 for i, length in enumerate(lengths)]


def respond(
    subject: Subject,
    title: str,
    passages: Sequence[Passage],
    layers: Sequence[int],
    max_tokens: int,
) -> list[Reply]:
    """Read each prompt and answer it, in one pass. Each passage must read its last token."""

    def work(chunk: Sequence[Passage]) -> list[tuple[list[int], float, float, Tensor]]:
        prompts, positions = [p.tokens for p in chunk], [p.positions for p in chunk]
        shared = shareable(prompts, [wanted[0] for wanted in positions])
        with (
            captured(subject, layers, packed_rows(prompts, shared, positions)) as found,
            subject.prefilled(prompts, shared) as (contexts, hidden),
        ):
            last = hidden[packed_rows(prompts, shared, [[len(p) - 1] for p in prompts])]
            streams = torch.stack(found, 1).cpu().split([*map(len, positions)])
            entropies = entropy(subject.packed.logits(last)).tolist()
            answers, logprobs = greedy(subject, contexts, last, max_tokens)
        return list(zip(answers, logprobs, entropies, streams, strict=True))

    results = subject.cache.map(
        title,
        work,
        passages,
        settings=["respond", list(layers), max_tokens],
        batch=2 * _BATCH,
        order=lambda passage: passage.tokens,
    )
    return [Reply(*result) for result in results]


def greedy(
    subject: Subject,
    contexts: Sequence[Context],
    hidden: Tensor,
    max_tokens: int,
    *,
    before_step: Callable[[list[int]], None] = lambda _: None,
    stop: Callable[[int], bool] = lambda _: False,
) -> tuple[list[list[int]], list[float]]:
    """Continue each context from its last hidden state. Also gives each mean log-probability.

    A token that `stop` accepts is the answer's last.
    """
    answers: list[list[int]] = [[] for _ in contexts]
    logprobs: list[list[float]] = [[] for _ in contexts]
    live, ends = list(range(len(contexts))), subject.end_tokens
    while True:
        best, tokens = subject.packed.logits(hidden).log_softmax(-1).max(-1)
        for i, logprob, token in zip(live, best.tolist(), tokens.tolist(), strict=True):
            logprobs[i].append(logprob)
            if token not in ends:
                answers[i].append(token)
        live = [i for i in live if len(logprobs[i]) == len(answers[i]) < max_tokens]
        live = [i for i in live if not stop(answers[i][-1])]
        if not live:
            return answers, [sum(each) / len(each) for each in logprobs]
        before_step(live)
        hidden = subject.packed.forward([(contexts[i], answers[i][-1:]) for i in live])
