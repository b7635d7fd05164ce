"""Model work, kept on disk input by input, so that nothing is computed twice."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from tqdm import tqdm

Input = TypeVar("Input")
Output = TypeVar("Output")


class Cache:
    def __init__(self, folder: Path, identity: Any) -> None:
        """`identity` names the model. It is part of every key."""
        self._folder, self._identity = folder, identity
        # Mapped, so that activations stay on disk until they are used.
        self._load = cache(partial(torch.load, weights_only=True, mmap=True))

    def folder(self, settings: Any) -> Path:
        """Where work of this kind is kept."""
        folder = self._folder / digest([self._identity, settings])
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def map(
        self,
        title: str,
        work: Callable[[Sequence[Input]], Sequence[Output]],
        inputs: Sequence[Input],
        *,
        settings: Any,
        batch: int,
        order: Callable[[Input], Any],
        size: Callable[[Input], int] = lambda _: 1,
        shared: Callable[[Input, Input], int] = lambda *_: 0,
    ) -> list[Output]:
        """`work` over the inputs that are not yet done, sorted by `order`.

        `settings` is all else that a result depends on. A batch's sizes add up to `batch` at most.
        An input that has most of its size `shared` with the one before it stays in that one's
        batch, and counts only for the rest.
        """
        folder, keys = self.folder(settings), [digest(each) for each in inputs]
        done = {k: v for path in sorted(folder.glob("*.pt")) for k, v in self._load(path).items()}
        missing = {key: each for key, each in zip(keys, inputs, strict=True) if key not in done}
        keyed = sorted(missing, key=lambda key: order(missing[key]))
        sizes = {key: size(missing[key]) for key in keyed}
        runs: list[tuple[str, ...]] = [(key,) for key in keyed[:1]]
        for earlier, key in pairwise(keyed):
            rest = sizes[key] - shared(missing[earlier], missing[key])
            if 2 * rest < sizes[key] and sum(map(sizes.__getitem__, runs[-1])) + rest <= batch:
                sizes[key], runs[-1] = rest, (*runs[-1], key)
            else:
                runs.append((key,))
        totals = {run: sum(map(sizes.__getitem__, run)) for run in runs}
        with tqdm(desc=title, total=sum(sizes.values()), disable=not sizes, smoothing=0) as bar:
            for chunk in map(list, map(chain.from_iterable, batches(totals, batch))):
                results = dict(zip(chunk, work([missing[key] for key in chunk]), strict=True))
                path = folder / f"{digest(chunk)}.pt"
                torch.save(results, path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
                done |= self._load(path)
                bar.update(sum(sizes[key] for key in chunk))
        return [done[key] for key in keys]


def batches(sizes: dict[Input, int], limit: int) -> Iterator[list[Input]]:
    """The keys in order, in runs whose sizes add up to `limit` at most. None is empty."""
    chunk: list[Input] = []
    total = 0
    for key, size in sizes.items():
        if chunk and total + size > limit:
            yield chunk
            chunk, total = [], 0
        chunk.append(key)
        total += size
    if chunk:
        yield chunk


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=_plain).encode()).hexdigest()[:32]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.astype(np.float32).tobytes()).hexdigest()
    return vars(value)
