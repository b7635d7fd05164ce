"""How long a calibration will take: its tokens, at the speed of a short trial."""

import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from knowsteer.calibrate.config import Effort
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.stages.stage import Stage

_TRIAL_SECONDS, _TRIAL_READ, _TRIAL_WRITTEN = 2, 24, 6


def estimate(model: LanguageModel, effort: Effort, stages: Sequence[Stage]) -> str:
    ((reading, writing),) = model.cache.map(
        "Timing the model",
        lambda _: [_seconds_per_token(model)],
        [model.batch_size],
        settings="speed",
        batch=1,
        order=int,
    )
    passes = {each for stage in stages for each in stage.passes(effort)}
    seconds = sum(each.prompts * (each.read * reading + each.written * writing) for each in passes)
    replies = sum(each.prompts for each in passes if each.written > 2 * _TRIAL_WRITTEN)
    text = (
        f"At {1 / reading:.0f} tokens/s read and {1 / writing:.0f} written, the model's passes "
        f"will take about {_duration(seconds)}, less what is cached."
    )
    if model.reasoning:
        most = _duration(replies * model.reasoning_tokens * writing)
        text += f" Its reasoning adds up to {most}; see --max-reasoning-tokens."
    return f"{text} Fitting, files of questions and any reference model come on top."


def _seconds_per_token(model: LanguageModel) -> tuple[float, float]:
    """To read one, and to write one."""
    backend, top = model.backend, [model.shape.n_layers - 1]
    reading = _seconds_each(model, _TRIAL_READ, lambda batch: backend.capture(batch, top))
    replying = _seconds_each(model, 1, lambda batch: backend.generate(batch, _TRIAL_WRITTEN))
    return reading / _TRIAL_READ, replying / _TRIAL_WRITTEN


def _seconds_each(
    model: LanguageModel, n_tokens: int, work: Callable[[Sequence[Snippet]], Any]
) -> float:
    """Batches grow until one is slow or full, since a fast device shows its speed only then."""
    rng, count, vocabulary = random.Random(0), 1, range(len(model.tokenizer))
    while True:
        batch = [Snippet.read_from(rng.choices(vocabulary, k=n_tokens), -1) for _ in range(count)]
        began = time.perf_counter()
        work(batch)
        seconds = time.perf_counter() - began
        if count == model.batch_size or (seconds > _TRIAL_SECONDS and count >= 16):
            return seconds / count
        count = min(4 * count, model.batch_size)


def _duration(seconds: float) -> str:
    minutes = math.ceil(seconds / 60)
    return f"{minutes} min" if minutes < 100 else f"{minutes / 60:.1f} hours"
