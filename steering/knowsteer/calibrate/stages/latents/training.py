"""Training a Matryoshka SAE (Bussmann et al., 2025) with sae-lens, on cached activations."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save_file
from torch import Tensor

from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.cache import digest
from knowsteer.calibrate.model import LanguageModel
from knowsteer.models.loading import best_device

_CHECKPOINTS, _FIRST_BATCHES = 10, 16


@dataclass(frozen=True)
class Training:
    """Each nested part must rebuild the stream alone, so the first latents learn broad things.

    Knowing a name is one such thing. A flat SAE splits it among latents for kinds of names. Even a
    nested one gives it a latent only by chance, and then for one sign, so several small ones are
    a better bet than one large one.
    """

    nested: tuple[int, ...] = (64, 16, 4, 1)  # Each part is the first 1/so-many of the latents.
    active: int = 16  # Latents a token, on average.
    batch: int = 256  # Half text, and half the last tokens of names.
    lr: float = 2e-3
    seeds: int = 3  # SAEs for each layer.


def train_saes(
    model: LanguageModel,
    text: Sequence[Snippet],
    names: Sequence[Snippet],
    layers: Sequence[int],
    training: Training = Training(),
) -> list[Path]:
    """For each layer and seed, a folder that sae-lens can load. A stopped training resumes."""
    pools = [
        [each.stream for each in model.capture(f"Reading {title} for the SAEs", snippets, layers)]
        for title, snippets in (("text", text), ("names", names))
    ]
    steps = max(sum(map(len, pools[0])) // (training.batch // 2), _CHECKPOINTS)
    corpus, folders = digest([text, names]), []
    for (column, layer), seed in product(enumerate(layers), range(training.seeds)):
        folder = model.cache.folder(["sae", layer, seed, training, corpus])
        if not (folder / "done").exists():
            torch.manual_seed(seed)
            rows = [[stream[:, column] for stream in pool] for pool in pools]
            _train(_trainer(training, model.shape.d_model, layer, steps, folder), rows, folder)
        folders.append(folder / "done")
    return folders


def batches(pools: Sequence[Sequence[Tensor]], size: int, first: int = 0) -> Iterator[Tensor]:
    """[size, d_model], with an equal part from each pool. A batch depends on its number alone.

    A pool is a list of [tokens, d_model], which stay on disk until their rows are drawn.
    """
    starts = [np.cumsum([0, *map(len, pool)]) for pool in pools]
    for step in count(first):
        rng, rows = np.random.default_rng(step), list[Tensor]()
        for pool, start in zip(pools, starts, strict=True):
            drawn = rng.integers(start[-1], size=size // len(pools))
            owners = start.searchsorted(drawn, "right") - 1
            rows += [pool[i][at] for i, at in zip(owners, drawn - start[owners], strict=True)]
        yield torch.stack(rows)


def _train(trainer: Any, pools: Sequence[Sequence[Tensor]], folder: Path) -> None:
    size = trainer.cfg.train_batch_size_samples
    if saved := max(folder.glob("step*"), default=None):
        trainer.sae.load_weights_from_checkpoint(saved)
        trainer.load_trainer_state(saved)
    else:
        sample = next(batches(pools, _FIRST_BATCHES * size))
        trainer.activation_scaler.scaling_factor = _start_from_data(trainer.sae, sample)
    trainer.data_provider = batches(pools, size, trainer.n_training_steps)
    file, _ = trainer.fit().save_inference_model(folder / "part" / "done")
    # Rounded to float16, so that what is measured is what a profile holds.
    weights = load(file.read_bytes())
    save_file(weights | {name: weights[name].half().float() for name in ("W_enc", "W_dec")}, file)
    file.parent.rename(folder / "done")


def _trainer(training: Training, d_model: int, layer: int, steps: int, folder: Path) -> Any:
    from sae_lens import MatryoshkaBatchTopKTrainingSAE, MatryoshkaBatchTopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.saes.sae import SAEMetadata
    from sae_lens.training.sae_trainer import SAETrainer

    sae = MatryoshkaBatchTopKTrainingSAE(
        MatryoshkaBatchTopKTrainingSAEConfig(
            d_in=d_model,
            d_sae=d_model,
            matryoshka_widths=[d_model // part for part in training.nested if part <= d_model],
            k=min(training.active, d_model // 16),
            topk_threshold_lr=min(20 / steps, 1),  # It follows the last twentieth of the steps.
            metadata=SAEMetadata(hook_name=f"blocks.{layer}.hook_resid_post"),
        )
    )

    def checkpoint(checkpoint_path: Path | None) -> None:
        """A checkpoint counts once it is whole."""
        assert checkpoint_path
        checkpoint_path.rename(folder / f"step{trainer.n_training_steps:09}")
        for older in sorted(folder.glob("step*"))[:-1]:
            shutil.rmtree(older)

    config = SAETrainerConfig(
        total_training_samples=steps * training.batch,
        train_batch_size_samples=training.batch,
        lr=training.lr,
        lr_end=training.lr / 10,
        lr_warm_up_steps=steps // 20,
        lr_decay_steps=steps // 3,
        dead_feature_window=min(steps // 8, 500),
        device=str(best_device()),
        n_checkpoints=_CHECKPOINTS - 1,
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
