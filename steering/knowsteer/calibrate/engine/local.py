"""Calibration's two verbs, generate and capture, on a model in this process."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from knowsteer.calibrate.engine.batch import Batch, Site, Snippet, StopPass, recorded
from knowsteer.models.loading import end_tokens, load_model
from knowsteer.models.packed import NotPackable, PackedModel
from knowsteer.models.unpacked import UnpackedModel
from knowsteer.scoring.sensors import entropy
from knowsteer.steering.check import check_taps
from knowsteer.steering.taps import Taps
from knowsteer_common.errors import KnowsteerError

log = logging.getLogger(__name__)

GUESSES = 64
_NOTHING = torch.zeros(0)
# Each token, its log-probability, and the samples that drew it.
Draws = list[tuple[int, float, int]]


@dataclass(frozen=True)
class Captured:
    """What was read at a snippet's positions. The rest is about each next token."""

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
    reasoning: Sequence[int] = ()  # What a thinking model wrote first. All else is of the answer.

    def extended(
        self, token: int | None, logprob: float, samples: int, max_tokens: int
    ) -> "Completion":
        """With one more token. None stands for an end token."""
        child = replace(self, logprobs=[*self.logprobs, logprob], samples=samples)
        if token is None:
            return replace(child, finish="stop")
        tokens = [*self.tokens, token]
        return replace(child, tokens=tokens, finish="length" if len(tokens) == max_tokens else None)


# It sees completions that have just grown by a token, and returns those to go on with.
Keep = Callable[[list[Completion]], list[Completion]]


class NeedsWeights(KnowsteerError):
    """Something needs more of a model than the two verbs give."""


def load_engine(name: str, tokenizer: Any, dtype: str) -> "LocalEngine | OneByOne":
    module = load_model(name, dtype=dtype)
    taps, ends = Taps(module, max_tokens=0), end_tokens(module, tokenizer)
    check_taps(module, taps)
    taps.remove()
    try:
        return LocalEngine(PackedModel(module), ends)
    except NotPackable as reason:
        log.warning("%s Its prompts will take turns. Through --url, vLLM batches them.", reason)
        return OneByOne(_Passes(UnpackedModel(module), ends))


class _Passes:
    """The two verbs, with all that they are given in one batch."""

    def __init__(self, runner: PackedModel | UnpackedModel, ends: frozenset[int]) -> None:
        self.module, self._runner, self._ends = runner.model, runner, ends

    def capture(
        self,
        snippets: Sequence[Snippet],
        layers: Sequence[int],
        site: Site = "block",
        *,
        predictions: bool = False,
    ) -> list[Captured]:
        """Without `predictions`, only the stream is read, and no later layer is run."""
        guesses = []
        following = [[*p.tokens, -1][at + 1] for p in snippets for at in p.positions]
        with (
            closing(Batch(self._runner, snippets)) as batch,
            recorded(self.module, layers, batch.rows, site, stop=not predictions) as found,
            suppress(StopPass),
        ):
            hidden = batch.prefill()[batch.rows]
            nexts = torch.tensor(following, device=hidden.device).split(256)
            for logits, ids in zip(map(self._runner.logits, hidden.split(256)), nexts, strict=True):
                logprobs = logits.log_softmax(-1)
                highest, tokens = logprobs.topk(GUESSES)
                own = logprobs[range(len(ids)), ids].masked_fill(ids < 0, torch.nan)
                guesses.append((entropy(logits), tokens, highest.exp(), own))
        sizes = [len(snippet.positions) for snippet in snippets]
        columns = [torch.cat(column).cpu().split(sizes) for column in zip(*guesses, strict=True)]
        return list(map(Captured, _streams(found, snippets), *columns))

    def generate(
        self,
        prompts: Sequence[Snippet],
        max_tokens: int,
        layers: Sequence[int] = (),
        *,
        samples: int = 0,
        trace: bool = False,
        keep: Keep = list,
        seed: int = 0,
    ) -> list[Completion]:
        """Greedy, or `samples` times at temperature 1. The model's own defaults play no part."""
        generator = torch.Generator(self.module.device).manual_seed(seed)
        done: list[Completion] = []
        with closing(Batch(self._runner, prompts, samples)) as batch:
            with recorded(self.module, layers, batch.rows, "block") as found:
                logits = self._runner.logits(batch.prefill()[batch.last_rows])
            read = zip(_streams(found, prompts), entropy(logits).tolist(), strict=True)
            live = {Completion(i, *each, samples): batch.contexts[i] for i, each in enumerate(read)}
            while live:
                grown = {}
                draws = _sampled(logits, list(live), generator) if samples else _greedy(logits)
                for (parent, context), drawn in zip(live.items(), draws, strict=True):
                    for token, logprob, count in drawn:
                        written = None if token in self._ends else token
                        child = parent.extended(written, logprob, count, max_tokens)
                        grown[child] = batch.fork(context) if samples > 1 else context
                live = {each: grown[each] for each in keep(list(grown)) if not each.finish}
                done += [each for each in grown if each not in live]
                if feeds := [(c.prompt, context, c.tokens[-1]) for c, context in live.items()]:
                    rows = list(range(len(feeds)))
                    with recorded(self.module, layers if trace else (), rows, "block") as found:
                        logits = self._runner.logits(batch.step(feeds))
                    if trace:
                        live = dict(zip(_traced(live, found, logits), live.values(), strict=True))
        done = [replace(c, trace=torch.stack([*c.trace])) if len(c.trace) else c for c in done]
        return sorted(done, key=lambda each: each.prompt)


class LocalEngine(_Passes):
    """A packed model, whose weights can be looked into as well."""

    def __init__(self, packed: PackedModel, ends: frozenset[int]) -> None:
        super().__init__(packed, ends)
        self.packed = packed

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


class OneByOne:
    """The two verbs on a model that cannot be packed. Each snippet and each sample runs alone."""

    def __init__(self, passes: _Passes) -> None:
        self._passes = passes

    def capture(
        self, snippets: Sequence[Snippet], layers: Sequence[int], *, predictions: bool = False
    ) -> list[Captured]:
        return [self._passes.capture([p], layers, predictions=predictions)[0] for p in snippets]

    def generate(
        self,
        prompts: Sequence[Snippet],
        max_tokens: int,
        layers: Sequence[int] = (),
        *,
        samples: int = 0,
        trace: bool = False,
        keep: Keep = list,
    ) -> list[Completion]:
        def alone(index: int, sample: int) -> Completion:
            (completion,) = self._passes.generate(
                [prompts[index]],
                max_tokens,
                layers,
                samples=min(samples, 1),
                trace=trace,
                keep=lambda grown: grown if keep([replace(grown[0], prompt=index)]) else [],
                seed=index * samples + sample,
            )
            return replace(completion, prompt=index)

        return [alone(i, sample) for i in range(len(prompts)) for sample in range(samples or 1)]


def _traced(fed: Iterable[Completion], found: list[Tensor], logits: Tensor) -> Iterator[Completion]:
    streams = torch.stack(found, 1).bfloat16().cpu()
    for each, stream, nats in zip(fed, streams, entropy(logits).tolist(), strict=True):
        yield replace(each, trace=[*each.trace, stream], entropies=[*each.entropies, nats])


def _greedy(logits: Tensor) -> Iterator[Draws]:
    logprobs, tokens = logits.log_softmax(-1).max(-1)
    for token, logprob in zip(tokens.tolist(), logprobs.tolist(), strict=True):
        yield [(token, logprob, 1)]


def _sampled(logits: Tensor, live: list[Completion], generator: torch.Generator) -> Iterator[Draws]:
    """Only the draws leave the device, never a whole vocabulary."""
    logprobs = logits.log_softmax(-1)
    tokens = logprobs.exp().multinomial(max(c.samples for c in live), True, generator=generator)
    for each, *row in zip(live, tokens.tolist(), logprobs.gather(1, tokens).tolist(), strict=True):
        counts = Counter(list(zip(*row, strict=True))[: each.samples])
        yield [(token, logprob, count) for (token, logprob), count in counts.items()]


def _streams(by_layer: list[Tensor], snippets: Sequence[Snippet]) -> Sequence[Tensor]:
    sizes = [len(snippet.positions) for snippet in snippets]
    whole = torch.stack(by_layer, 1).cpu() if by_layer else torch.zeros(sum(sizes), 0, 0)
    return torch.split(whole, sizes)
