"""Training an SAE with sae-lens, on activations that stay on disk."""

import random
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.cache import digest
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.models.loading import best_device

_BUFFER, _CHECKPOINTS = 2**15, 5


@dataclass(frozen=True)
class Training:
    """BatchTopK, which needs no sparsity penalty tuned and is saved as a JumpReLU SAE."""

    expansion: int = 2
    active: int = 24  # Latents a token, on average.
    epochs: int = 2
    batch: int = 512
    lr: float = 1e-3


def train_sae(
    model: LanguageModel, passages: Sequence[Passage], layer: int, training: Training = Training()
) -> Path:
    """A folder that sae-lens can load. Training resumes from its last checkpoint."""
    folder = model.cache.folder(["sae", layer, training, digest(passages)])
    if not (folder / "done").exists():
        streams = [c.stream[:, 0] for c in model.capture("Reading for the SAE", passages, [layer])]
        model.unload()
        _train(streams, f"blocks.{layer}.hook_resid_post", training, folder)
    return folder / "done"


def _train(streams: list[Tensor], hook: str, training: Training, folder: Path) -> None:
    from sae_lens import BatchTopKTrainingSAE, BatchTopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.saes.sae import SAEMetadata
    from sae_lens.training.sae_trainer import SAETrainer

    n_tokens, d_model = sum(map(len, streams)), streams[0].shape[1]
    batch = min(training.batch, n_tokens)
    steps = max(training.epochs * n_tokens // batch, 1)
    torch.manual_seed(0)
    sae = BatchTopKTrainingSAE(
        BatchTopKTrainingSAEConfig(
            d_in=d_model,
            d_sae=training.expansion * d_model,
            k=min(training.active, d_model // 16),
            topk_threshold_lr=max(0.01, min(10 / steps, 1)),
            metadata=SAEMetadata(hook_name=hook),
        )
    )
    scale = _start_from_data(sae, next(_batches(streams, min(_BUFFER // 4, n_tokens))))

    def checkpoint(checkpoint_path: Path | None) -> None:
        """A checkpoint counts once it is whole."""
        assert checkpoint_path
        checkpoint_path.rename(folder / f"step{trainer.n_training_steps:09}")
        for older in sorted(folder.glob("step*"))[:-1]:
            shutil.rmtree(older)

    config = SAETrainerConfig(
        total_training_samples=steps * batch,
        train_batch_size_samples=batch,
        lr=training.lr,
        lr_end=training.lr / 10,
        lr_warm_up_steps=steps // 20,
        lr_decay_steps=steps // 3,
        dead_feature_window=max(steps // 8, 1),
        device=str(best_device()),
        n_checkpoints=_CHECKPOINTS,
        checkpoint_path=str(folder / "part"),
    )
    trainer = SAETrainer(config, sae.to(config.device), iter(()), save_checkpoint_fn=checkpoint)
    trainer.activation_scaler.scaling_factor = scale
    for saved in sorted(folder.glob("step*"))[-1:]:
        sae.load_weights_from_checkpoint(saved)
        trainer.load_trainer_state(saved)
    trainer.data_provider = islice(_batches(streams, batch), trainer.n_training_steps, None)
    trainer.fit().save_inference_model(folder / "part" / "done")
    (folder / "part" / "done").rename(folder / "done")


@torch.no_grad()
def _start_from_data(sae: Any, sample: Tensor) -> float:
    """Point the latents at real tokens, which saves most of a short training. Gives the scale."""
    centre = sample.mean(0)
    scale = float(sample.shape[1] ** 0.5 / (sample - centre).norm(dim=-1).mean())
    rows = sample[torch.arange(len(sae.W_dec)) % len(sample)] - centre
    unit = torch.nn.functional.normalize
    directions = unit(unit(rows) + unit(torch.randn_like(rows)))
    sae.b_dec.copy_(centre * scale)
    sae.W_dec.copy_(directions * sae.cfg.decoder_init_norm * 5)
    sae.W_enc.copy_(sae.W_dec.T)
    return scale


def _batches(streams: Sequence[Tensor], size: int) -> Iterator[Tensor]:
    """[size, d_model], shuffled through a buffer of fixed size, without end."""
    generator = torch.Generator().manual_seed(0)
    waiting: list[Tensor] = []
    held = 0
    for epoch in count():
        for stream in random.Random(epoch).sample(streams, len(streams)):
            waiting.append(stream)
            if (held := held + len(stream)) >= _BUFFER:
                shuffled = torch.cat(waiting)[torch.randperm(held, generator=generator)]
                *whole, rest = shuffled.split(size)
                yield from whole
                waiting, held = [rest], len(rest)
