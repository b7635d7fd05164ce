"""The files of Gemma Scope, Qwen Scope and sparsify. sae-lens reads none of them rightly from disk.

Each reader is given the weights' file, and says which module the SAE reads if its files tell.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from knowsteer_common.errors import KnowsteerError

# In a path, what marks a Gemma Scope SAE of something other than the residual stream.
_OTHER_SITES = re.compile(
    r"gemma-scope-[\w-]+-(?:mlp|att|transcoders)\b"
    r"|(?:mlp_out|attn_out|transcoder)(?:_all)?(?=/layer_\d)"
)


class Weights(NamedTuple):
    """Any centring of the input is already folded into `bias`."""

    hook: str | None
    encoder: Tensor  # [n_latents, d_model]
    bias: Tensor
    decoder: Tensor  # [n_latents, d_model]
    decoder_bias: Tensor | None
    threshold: Tensor | float = 0.0
    k: int | None = None
    input_norm: str = "none"


def _gemma_scope(path: Path) -> Weights:
    """The first release is an .npz file. The second is safetensors, beside a config."""
    if path.suffix.lower() == ".npz":
        with np.load(path) as arrays:
            state = {key.lower(): torch.tensor(arrays[key]) for key in arrays}
    else:
        state = {key.lower(): value for key, value in load_file(path).items()}
    config, place = path.with_name("config.json"), path.absolute().as_posix()
    hook = json.loads(config.read_bytes()).get("hf_hook_point_in") if config.exists() else None
    if not hook and (site := _OTHER_SITES.search(place)):
        hook = site[0]
    if not hook and (layer := re.search(r"layer_(\d+)[/_]width_", place)):
        hook = f"layers.{layer[1]}"
    return Weights(
        hook, state["w_enc"].T, state["b_enc"], state["w_dec"], state["b_dec"], state["threshold"]
    )


def _qwen_scope(path: Path) -> Weights:
    """The file holds neither k nor the layer, but the repository's name and its own do."""
    if not (ks := re.findall(r"L0_(\d+)", path.absolute().as_posix(), re.IGNORECASE)):
        raise KnowsteerError(
            "a Qwen Scope file does not say how many latents fire. Keep it in a folder whose "
            "name ends as its repository's does, such as L0_50"
        )
    layer = re.fullmatch(r"layer(\d+)\.sae\.pt", path.name, re.IGNORECASE)
    state = torch.load(path, map_location="cpu", weights_only=True)
    hook = f"layers.{layer[1]}" if layer else None
    return Weights(
        hook, state["W_enc"], state["b_enc"], state["W_dec"].T, state["b_dec"], k=int(ks[-1])
    )


def _sparsify(path: Path) -> Weights:
    """It always subtracts `b_dec` from the input. Its folder is named after the module."""
    config = json.loads(path.with_name("cfg.json").read_bytes())
    for setting in ("transcode", "skip_connection", "signed"):
        if config.get(setting):
            raise KnowsteerError(f"it was trained with {setting}, which is not supported")
    if (activation := config.get("activation", "topk")) != "topk":
        raise KnowsteerError(f"its activation is {activation}. Supported: topk")
    state = {key: value.float() for key, value in load_file(path).items()}
    encoder, folder = state["encoder.weight"], path.absolute().parent.name
    hook = folder if re.search(r"\b(layers|h)\.\d|^(embed_tokens|embed_in|wte)$", folder) else None
    bias = state["encoder.bias"] - encoder @ state["b_dec"]
    return Weights(hook, encoder, bias, state["W_dec"], state["b_dec"], k=config["k"])


# By the pattern of the file's name.
READERS: dict[str, Callable[[Path], Weights]] = {
    "*.npz": _gemma_scope,
    "params.safetensors": _gemma_scope,
    "*.sae.pt": _qwen_scope,
    "sae.safetensors": _sparsify,
}
