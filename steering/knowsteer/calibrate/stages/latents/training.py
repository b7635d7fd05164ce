"""Training an SAE with sae-lens, on activations that are read a buffer at a time and not kept."""

import shutil
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from knowsteer.artifacts.sae import Sae
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.cache import batches, digest
from knowsteer.calibrate.model import LanguageModel
from knowsteer.models.loading import best_device
from knowsteer.models.shape import ModelShape

_FEWEST_CHECKPOINTS = 5
_SNAPSHOTS = "snapshots"  # Inside an SAE's folder: its earlier states, by the tokens seen.


@dataclass(frozen=True)
class Training:
    """BatchTopK, which needs no sparsity penalty tuned and is saved as a JumpReLU SAE."""

    expansion: int = 2
    active: int = 24  # Latents a token, on average.
    buffer: int = 2**15  # Tokens that are shuffled together.
    epochs: int = 2  # Over each buffer, since a token costs much more to read than to train on.
    batch: int = 512
    lr: float = 1e-3


def train_sae(
    model: LanguageModel, snippets: Sequence[Snippet], layer: int, training: Training = Training()
) -> Path:
    """A folder that sae-lens can load. Training resumes from its last checkpoint."""
    folder = model.cache.folder(["sae", layer, training, digest(snippets)])
    if not (folder / "done").exists():
        _train(_Buffers(model, snippets, layer, training), folder)
    return folder / "done"


def snapshots(source: str, shape: ModelShape) -> dict[int, Sae]:
    """By the tokens seen, ending with the finished SAE. Empty if it was not trained here."""
    folders = sorted(Path(source, _SNAPSHOTS).glob("[0-9]*"))
    return {int(folder.name): load_sae(folder, shape) for folder in folders}


class _Buffers:
    def __init__(
        self, model: LanguageModel, snippets: Sequence[Snippet], layer: int, training: Training
    ) -> None:
        self.model, self.layer, self.training = model, layer, training
        self._groups = _grouped(snippets, training.buffer)
        self.sizes = [sum(len(p.positions) for p in group) for group in self._groups]
        self.batch = min(training.batch, self.sizes[0])
        self.steps = [training.epochs * (size // self.batch) for size in self.sizes]
        self.read = lru_cache(1)(self._read)

    def _read(self, index: int) -> Tensor:
        """[tokens, d_model]. In this order, snippets share their system prompts."""
        snippets = sorted(self._groups[index], key=Snippet.order)
        captures = (
            capture
            for batch in _grouped(snippets, self.model.batch_tokens)
            for capture in self.model.backend.capture(batch, [self.layer])
        )
        return torch.cat([capture.stream[:, 0] for capture in captures])

    def batches(self, index: int) -> Iterator[Tensor]:
        """[batch, d_model], the same on every call."""
        stream, generator = self.read(index), torch.Generator().manual_seed(index)
        for _ in range(self.training.epochs):
            order = torch.randperm(len(stream), generator=generator).split(self.batch)
            yield from (stream[rows] for rows in order if len(rows) == self.batch)


def _grouped(snippets: Sequence[Snippet], n_tokens: int) -> list[list[Snippet]]:
    sizes = {index: len(snippet.positions) for index, snippet in enumerate(snippets)}
    return [[snippets[index] for index in group] for group in batches(sizes, n_tokens)]


def _train(buffers: _Buffers, folder: Path) -> None:
    trainer, part = _trainer(buffers, folder), folder / "part" / "done"
    if saved := max(folder.glob("step*"), default=None):
        trainer.sae.load_weights_from_checkpoint(saved)
        trainer.load_trainer_state(saved)
    else:
        trainer.activation_scaler.scaling_factor = _start_from_data(trainer.sae, buffers.read(0))

    def snapshot(n_buffers: int) -> Path:
        path = part / _SNAPSHOTS / f"{sum(buffers.sizes[:n_buffers]):012}"
        _export(trainer.sae, trainer.activation_scaler.scaling_factor, path)
        return path

    def remaining() -> Iterator[Tensor]:
        """The batches not yet trained on. A buffer that is done is not read again."""
        for index, steps in enumerate(buffers.steps):
            done = trainer.n_training_steps - sum(buffers.steps[:index])
            if done == 0 and index.bit_count() == 1:
                snapshot(index)
            if done < steps:
                yield from islice(buffers.batches(index), done, None)

    trainer.data_provider = remaining()
    trainer.fit()
    shutil.copytree(snapshot(len(buffers.sizes)), part, dirs_exist_ok=True)
    part.rename(folder / "done")


def _trainer(buffers: _Buffers, folder: Path) -> Any:
    from sae_lens import BatchTopKTrainingSAE, BatchTopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.saes.sae import SAEMetadata
    from sae_lens.training.sae_trainer import SAETrainer

    training, d_model, steps = buffers.training, buffers.model.shape.d_model, sum(buffers.steps)
    torch.manual_seed(0)
    sae = BatchTopKTrainingSAE(
        BatchTopKTrainingSAEConfig(
            d_in=d_model,
            d_sae=training.expansion * d_model,
            k=min(training.active, d_model // 16),
            # Quick enough to have settled by the first snapshot.
            topk_threshold_lr=min(10 / buffers.steps[0], 1),
            metadata=SAEMetadata(hook_name=f"blocks.{buffers.layer}.hook_resid_post"),
        )
    )

    def checkpoint(checkpoint_path: Path | None) -> None:
        """A checkpoint counts once it is whole."""
        assert checkpoint_path
        checkpoint_path.rename(folder / f"step{trainer.n_training_steps:09}")
        for older in sorted(folder.glob("step*"))[:-1]:
            shutil.rmtree(older)

    config = SAETrainerConfig(
        total_training_samples=steps * buffers.batch,
        train_batch_size_samples=buffers.batch,
        lr=training.lr,
        lr_end=training.lr / 10,
        lr_warm_up_steps=min(steps // 20, buffers.steps[0] // 2),
        lr_decay_steps=steps // 3,
        dead_feature_window=min(max(steps // 8, 1), 4 * buffers.steps[0]),
        device=str(best_device()),
        n_checkpoints=max(_FEWEST_CHECKPOINTS, len(buffers.steps) - 1),
        checkpoint_path=str(folder / "part"),
    )
    trainer = SAETrainer(config, sae.to(config.device), iter(()), save_checkpoint_fn=checkpoint)
    return trainer


@torch.no_grad()
def _start_from_data(sae: Any, stream: Tensor) -> float:
    """Point the latents at real tokens, which saves most of a short training. Gives the scale."""
    centre = stream.mean(0)
    scale = float(stream.shape[1] ** 0.5 / (stream - centre).norm(dim=-1).mean())
    rows = stream[torch.randint(len(stream), [len(sae.W_dec)])] - centre
    unit = torch.nn.functional.normalize
    directions = unit(unit(rows) + unit(torch.randn_like(rows)))
    sae.b_dec.copy_(centre * scale)
    sae.W_dec.copy_(directions * sae.cfg.decoder_init_norm * 5)
    sae.W_enc.copy_(sae.W_dec.T)
    return scale


def _export(sae: Any, scale: float | None, path: Path) -> None:
    """Its matrices are rounded to float16, so that what is measured is what a profile holds."""
    sae = deepcopy(sae)
    if scale:  # sae-lens folds it in itself when training ends.
        sae.fold_activation_norm_scaling_factor(scale)
    file, _ = sae.save_inference_model(path)
    weights = load(file.read_bytes())
    save_file(weights | {name: weights[name].half().float() for name in ("W_enc", "W_dec")}, file)
