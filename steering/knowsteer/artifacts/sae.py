"""A sparse autoencoder, reduced to the tensors that steering and scoring need."""

import hashlib
import json
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


@dataclass(frozen=True)
class Sae:
    """Input centring and any fixed input scale are folded into `encoder` and `bias`."""

    layer: int
    encoder: Tensor  # [n_latents, d_model]
    bias: Tensor  # [n_latents]
    threshold: Tensor  # [n_latents], never negative; zero for a plain ReLU
    decoder: Tensor  # [n_latents, d_model]
    k: int | None = None  # Set for TopK.
    input_norm: str = "none"  # sae-lens's name for a norm taken anew on each token.
    kept: list[int] | None = None  # Set where the tensors hold the rows of these latents alone.
    decoder_bias: Tensor | None = None  # [d_model] Set where it can rebuild the raw stream.

    @property
    def n_latents(self) -> int:
        return len(self.encoder)

    @property
    def separable(self) -> bool:
        """Whether a latent's own rows are enough to read it from the raw stream."""
        return self.k is None and self.input_norm == "none"

    @cached_property
    def name(self) -> str:
        """What a profile calls it. Other weights get another name, and so do their latents."""
        digest = hashlib.sha256(f"{self.k} {self.input_norm}".encode())
        for part in (self.encoder, self.bias, self.threshold, self.decoder):
            digest.update(part.contiguous().numpy().data)
        return f"profile:{self.layer}-{digest.hexdigest()[:8]}"

    def row(self, latent: int) -> int:
        return latent if self.kept is None else self.kept.index(latent)

    def only(self, latents: list[int]) -> Self:
        """Just these latents' rows. A TopK SAE stays whole, since its latents compete."""
        if self.k is not None or (self.kept is None and latents == [*range(self.n_latents)]):
            return self
        rows = [*map(self.row, latents)]
        return replace(
            self,
            encoder=self.encoder[rows],
            bias=self.bias[rows],
            threshold=self.threshold[rows],
            decoder=self.decoder[rows],
            kept=latents,
            decoder_bias=None,
        )

    def encode(self, stream: Tensor, latents: list[int] | None = None) -> Tensor:
        """stream [tokens, d_model] -> [tokens, len(latents)], or every latent."""
        if self.input_norm == "constant_norm_rescale":
            stream = torch.nn.functional.normalize(stream, dim=-1) * stream.shape[-1] ** 0.5
        elif self.input_norm == "layer_norm":
            stream = (stream - stream.mean(-1, True)) / (stream.std(-1, keepdim=True) + 1e-5)
        wanted: Any = slice(None) if latents is None else [*map(self.row, latents)]
        if latents and len(latents) == 1:  # A list of rows would make the host wait for a GPU.
            wanted = slice(wanted[0], wanted[0] + 1)
        if self.k is None:
            pre = stream @ self.encoder[wanted].T + self.bias[wanted]
            return pre * (pre > self.threshold[wanted])
        # Whether a TopK latent fires depends on all the others.
        values, winners = (pre := stream @ self.encoder.T + self.bias).topk(self.k)
        return torch.zeros_like(pre).scatter(-1, winners, values.relu())[:, wanted]

    def rebuild(self, stream: Tensor) -> Tensor:
        """[tokens, d_model], as the latents give it back."""
        assert self.decoder_bias is not None
        return self.encode(stream) @ self.decoder + self.decoder_bias

    def encoder_on(self, device: torch.device) -> Self:
        """A copy that encodes on `device`. Decoder rows are only ever read on the host."""
        return replace(
            self,
            encoder=self.encoder.to(device),
            bias=self.bias.to(device),
            threshold=self.threshold.to(device),
        )

    def save(self, path: Path) -> None:
        """Write a file from which another process can load this without importing sae-lens."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors = {k: v.contiguous() for k, v in values.items() if isinstance(v, Tensor)}
        settings = {k: json.dumps(v) for k, v in values.items() if k not in tensors}
        save_file(tensors, path, settings)

    @classmethod
    def load(cls, path: Path) -> Self:
        with safe_open(path, "pt") as file:
            values: dict[str, Any] = {k: json.loads(v) for k, v in file.metadata().items()}
            return cls(**values, **{name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
