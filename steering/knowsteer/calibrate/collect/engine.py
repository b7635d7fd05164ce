"""Calibration's two verbs, generate and capture, on a model in this process."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from knowsteer.calibrate.collect.batch import Batch, Passage, Site, StopPass, recorded
from knowsteer.models.loading import end_tokens, load_model
from knowsteer.models.packed import PackedModel
from knowsteer.scoring.sensors import entropy

GUESSES = 64
_NOTHING = torch.zeros(0)
# Each token, its log-probability, and the samples that drew it.
Draws = list[tuple[int, float, int]]


@dataclass(frozen=True)
class Capture:
    """What was read at a passage's positions. The rest is about each next token."""

    stream: Tensor  # [positions, layers, d_model]
    entropy: Tensor = _NOTHING  # [positions]
    top_tokens: Tensor = _NOTHING  # [positions, GUESSES]
    top_chances: Tensor = _NOTHING
    logprobs: Tensor = _NOTHING  # [positions] Of the token that follows; NaN after the last.


@dataclass(frozen=True, eq=False)
class Completion:
    prompt: int  # Its prompt's place in the batch.
    stream: Tensor  # [positions, layers, d_model], read in the prompt.
    first_entropy: float
    samples: int  # How many of the prompt's samples have drawn these same tokens.
    tokens: list[int] = field(default_factory=list)  # Without an end token.
    logprobs: list[float] = field(default_factory=list)  # With that of an end token.
    finish: Literal["stop", "length"] | None = None
    # With `trace`: the stream [layers, d_model] at each token that was fed back, in bfloat16, and
    # the entropy after it.
    trace: Sequence[Tensor] | Tensor = ()
    entropies: Sequence[float] = ()


class LocalEngine:
    def __init__(self, name: str, tokenizer: Any, dtype: str = "auto") -> None:
        self.module = load_model(name, dtype=dtype)
        self.packed, self._ends = PackedModel(self.module), end_tokens(self.module, tokenizer)

    def capture(
        self,
        passages: Sequence[Passage],
        layers: Sequence[int],
        site: Site = "block",
        *,
        predictions: bool = False,
    ) -> list[Capture]:
        """Without `predictions`, only the stream is read, and no later layer is run."""
        guesses = []
        following = [[*p.tokens, -1][at + 1] for p in passages for at in p.positions]
        with (
            closing(Batch(self.packed, passages)) as batch,
            recorded(self.module, layers, batch.rows, site, stop=not predictions) as found,
            suppress(StopPass),
        ):
            hidden = batch.prefill()[batch.rows]
            nexts = torch.tensor(following, device=hidden.device).split(256)
            for logits, ids in zip(map(self.packed.logits, hidden.split(256)), nexts, strict=True):
                logprobs = logits.log_softmax(-1)
                highest, tokens = logprobs.topk(GUESSES)
                own = logprobs[range(len(ids)), ids].masked_fill(ids < 0, torch.nan)
                guesses.append((entropy(logits), tokens, highest.exp(), own))
        sizes = [len(passage.positions) for passage in passages]
        columns = [torch.cat(column).cpu().split(sizes) for column in zip(*guesses, strict=True)]
        return list(map(Capture, _streams(found, passages), *columns))

    def generate(
        self,
        prompts: Sequence[Passage],
        max_tokens: int,
        layers: Sequence[int] = (),
        *,
        samples: int = 0,
        trace: bool = False,
        keep: Callable[[list[Completion]], list[Completion]] = list,
    ) -> list[Completion]:
        """Greedy, or `samples` times at temperature 1. The model's own defaults play no part.

        After each step, `keep` sees the completions that grew, and returns those to go on with.
        """
        generator, done = torch.Generator().manual_seed(0), list[Completion]()
        with closing(Batch(self.packed, prompts, samples)) as batch:
            with recorded(self.module, layers, batch.rows, "block") as found:
                logits = self.packed.logits(batch.prefill()[batch.last_rows])
            read = zip(_streams(found, prompts), entropy(logits).tolist(), strict=True)
            live = {Completion(i, *each, samples): batch.contexts[i] for i, each in enumerate(read)}
            while live:
                grown = {}
                draws = _sampled(logits, list(live), generator) if samples else _greedy(logits)
                for (parent, context), drawn in zip(live.items(), draws, strict=True):
                    for draw in drawn:
                        child = self._extended(parent, *draw, max_tokens)
                        grown[child] = batch.fork(context) if samples else context
                live = {each: grown[each] for each in keep(list(grown)) if not each.finish}
                done += [each for each in grown if each not in live]
                if feeds := [(c.prompt, context, c.tokens[-1]) for c, context in live.items()]:
                    rows = list(range(len(feeds)))
                    with recorded(self.module, layers if trace else (), rows, "block") as found:
                        logits = self.packed.logits(batch.step(feeds))
                    if trace:
                        live = dict(zip(_traced(live, found, logits), live.values(), strict=True))
        done = [replace(c, trace=torch.stack([*c.trace])) if len(c.trace) else c for c in done]
        return sorted(done, key=lambda each: each.prompt)

    def _extended(
        self, parent: Completion, token: int, logprob: float, samples: int, max_tokens: int
    ) -> Completion:
        child = replace(parent, logprobs=[*parent.logprobs, logprob], samples=samples)
        if token in self._ends:
            return replace(child, finish="stop")
        tokens = [*parent.tokens, token]
        return replace(child, tokens=tokens, finish="length" if len(tokens) == max_tokens else None)

    @torch.no_grad()
    def normed(self, stream: Tensor) -> Tensor:
        """[tokens, d_model] after the model's final norm, which is what its head reads."""
        body = getattr(self.module.base_model, "language_model", self.module.base_model)
        norm = getattr(body, "norm", None) or body.ln_f
        hidden: Tensor = norm(stream.to(self.module.device, self.module.dtype))
        return hidden

    def logit_lens(self, stream: Tensor) -> Tensor:
        """[tokens, d_model] -> [tokens, vocabulary], were this the last block's output."""
        return self.packed.logits(self.normed(stream))


def _traced(fed: Iterable[Completion], found: list[Tensor], logits: Tensor) -> Iterator[Completion]:
    streams = torch.stack(found, 1).bfloat16().cpu()
    for each, stream, nats in zip(fed, streams, entropy(logits).tolist(), strict=True):
        yield replace(each, trace=[*each.trace, stream], entropies=[*each.entropies, nats])


def _greedy(logits: Tensor) -> Iterator[Draws]:
    logprobs, tokens = logits.log_softmax(-1).max(-1)
    for token, logprob in zip(tokens.tolist(), logprobs.tolist(), strict=True):
        yield [(token, logprob, 1)]


def _sampled(logits: Tensor, live: list[Completion], generator: torch.Generator) -> Iterator[Draws]:
    for each, chances in zip(live, logits.softmax(-1).cpu(), strict=True):
        counts = Counter(chances.multinomial(each.samples, True, generator=generator).tolist())
        yield [(token, float(chances[token].log()), count) for token, count in counts.items()]


def _streams(by_layer: list[Tensor], passages: Sequence[Passage]) -> Sequence[Tensor]:
    sizes = [len(passage.positions) for passage in passages]
    whole = torch.stack(by_layer, 1).cpu() if by_layer else torch.zeros(sum(sizes), 0, 0)
    return torch.split(whole, sizes)
