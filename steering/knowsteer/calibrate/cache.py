"""Batches of model work, kept on disk so that a killed run resumes where it stopped."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm import tqdm

Input = TypeVar("Input")
Output = TypeVar("Output")


class Cache:
    def __init__(self, folder: Path, identity: Any) -> None:
        """`identity` names the model. It is part of every key."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._identity = folder, identity

    def map(
        self,
        title: str,
        work: Callable[[Sequence[Input]], list[Output]],
        inputs: Sequence[Input],
        *,
        batch: int,
        settings: Any,
    ) -> Iterator[Output]:
        """`work` over the inputs. `settings` is all else that its result depends on."""
        with tqdm(total=len(inputs), desc=title, mininterval=5, smoothing=0.1) as progress:
            for start in range(0, len(inputs), batch):
                chunk = inputs[start : start + batch]
                key = json.dumps([self._identity, settings, chunk], default=_plain)
                path = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt"
                if not path.exists():
                    torch.save(work(chunk), path.with_suffix(".part"))
                    path.with_suffix(".part").replace(path)
                progress.update(len(chunk))
                # Mapped, so that activations stay on disk until they are used.
                yield from torch.load(path, weights_only=True, mmap=True)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else vars(value)
