"""How long a calibration will take: its tokens, at the speed of a short trial."""

import math
import random
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.config import Effort

_TRIAL_SECONDS, _TRIAL_READ, _TRIAL_WRITTEN = 2, 24, 6
_QUIZZED = ("uncertainty", "keen")


def workload(effort: Effort, stages: Collection[str]) -> tuple[float, float, float]:
    """Roughly: the tokens that are read, the replies, and the tokens that are written."""
    attributes, asked = 2.8 * effort.entities, effort.entities + effort.questions
    doses = 6 * effort.finalists * effort.judged + 12 * effort.tested
    # The stages that need a pass, its prompts, and the tokens read and written for each.
    passes = [
        (stages, attributes, 32, 12),
        (("latents",), effort.sae_tokens, 0.7, 0),
        (("epistemic",), effort.extra_documents, 120, 0),
        (("dose", "recognition"), effort.entities, 15, 0),
        (("refusal",), 18 * effort.tested + 2 * effort.finalists * effort.judged, 20, 24),
        (("refusal",), 400 * effort.screened, 20, 0),
        (("refusal",), 12 * effort.tested, 150, 0),  # Forward and backward.
        (("dose",), 90 * effort.screened, 15, 3),
        (("dose",), doses + 22 * effort.judged * effort.thorough, 22, 28),
        (("recognition", "epistemic"), effort.documents, 180, 24),
        (("names",), asked + 130, 40, 0),
        (("guard", "claims"), 5 * effort.exam + 280, 55, 32),
        (_QUIZZED, attributes + effort.questions, 20, 24),
    ]
    due = [sizes for needed_by, *sizes in passes if set(needed_by) & set(stages)]
    return (
        sum(count * read for count, read, _ in due),
        sum(count for count, _, written in due if written > _TRIAL_WRITTEN * 2),
        sum(count * written for count, _, written in due),
    )


def estimate(model: LanguageModel, effort: Effort, stages: Collection[str]) -> str:
    ((reading, writing),) = model.cache.map(
        "Timing the model",
        lambda _: [_seconds_per_token(model)],
        [model.batch_size],
        settings="speed",
        batch=1,
        order=int,
    )
    read, replies, written = workload(effort, stages)
    text = (
        f"At {1 / reading:.0f} tokens/s read and {1 / writing:.0f} written, the model's passes "
        f"will take about {_duration(read * reading + written * writing)}, less what is cached."
    )
    if model.reasoning:
        most = _duration(replies * model.reasoning_tokens * writing)
        text += f" Its reasoning adds up to {most}; see --max-reasoning-tokens."
    return f"{text} Fitting, and any reference model, come on top."


def _seconds_per_token(model: LanguageModel) -> tuple[float, float]:
    """To read one, and to write one."""
    backend, top = model.backend, [model.shape.n_layers - 1]
    reading = _seconds_each(model, _TRIAL_READ, lambda batch: backend.capture(batch, top))
    replying = _seconds_each(model, 1, lambda batch: backend.generate(batch, _TRIAL_WRITTEN))
    return reading / _TRIAL_READ, replying / _TRIAL_WRITTEN


def _seconds_each(
    model: LanguageModel, n_tokens: int, work: Callable[[Sequence[Passage]], Any]
) -> float:
    """Batches grow until one is slow or full, since a fast device shows its speed only then."""
    rng, count, vocabulary = random.Random(0), 1, range(len(model.tokenizer))
    while True:
        batch = [Passage.read_from(rng.choices(vocabulary, k=n_tokens), -1) for _ in range(count)]
        began = time.perf_counter()
        work(batch)
        seconds = time.perf_counter() - began
        if count == model.batch_size or (seconds > _TRIAL_SECONDS and count >= 16):
            return seconds / count
        count = min(4 * count, model.batch_size)


def _duration(seconds: float) -> str:
    minutes = math.ceil(seconds / 60)
    return f"{minutes} min" if minutes < 100 else f"{minutes / 60:.1f} hours"
