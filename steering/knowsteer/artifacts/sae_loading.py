"""From `RELEASE:ID` or `PATH[@LAYER]` to an Sae, through sae-lens."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from knowsteer.artifacts.sae import Sae
from knowsteer.models.shape import ModelShape
from knowsteer_common.errors import KnowsteerError, listing

_ARCHITECTURES = ("batchtopk", "jumprelu", "matryoshka_batchtopk", "standard", "topk")
_INPUT_NORMS = ("constant_norm_rescale", "layer_norm", "none")


def load_sae(source: str, shape: ModelShape) -> Sae:
    """Load an SAE of the residual stream, and check it against the model."""
    located = re.fullmatch(r"(.+)@(\d+)", source)
    where, layer = (located[1], int(located[2])) if located else (source, None)
    path = Path(where).expanduser()
    try:
        if not path.exists() and ":" not in where:
            raise KnowsteerError("no such file or folder, and it is not of the form RELEASE:ID")
        original = _from_disk(path) if path.exists() else _from_release(*where.split(":", 1))
        sae = _fold(original, _layer(original.cfg.metadata.hook_name, layer))
        if sae.encoder.shape[1] != shape.d_model or not 0 <= sae.layer < shape.n_layers:
            raise KnowsteerError(
                f"it reads width {sae.encoder.shape[1]} at layer {sae.layer}, "
                f"and the model is a {shape}"
            )
    except Exception as error:  # sae-lens passes on the errors of a dozen loaders and file formats.
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise KnowsteerError(f"Cannot load the SAE {source}: {cause}") from error
    return sae


def _from_release(release: str, sae_id: str) -> Any:
    from sae_lens import SAE  # Slow to import.

    return SAE.from_pretrained(release, sae_id, dtype="float32")


def _from_disk(path: Path) -> Any:
    from sae_lens import SAE, TrainingSAE

    if path.suffix == ".npz":
        return SAE.load_from_disk(path, converter=_read_gemma_scope)
    if (path / "params.npz").exists():
        return SAE.load_from_disk(path / "params.npz", converter=_read_gemma_scope)
    with safe_open(path / "sae_weights.safetensors", "pt") as weights:
        is_training = not {"log_threshold", "topk_threshold"}.isdisjoint(weights.keys())
    sae: Any = (TrainingSAE if is_training else SAE).load_from_disk(path, dtype="float32")
    # A training checkpoint keeps its input scale beside the weights, where sae-lens ignores it.
    scaler = path / "activation_scaler.json"
    if sae.cfg.normalize_activations == "expected_average_only_in" and scaler.exists():
        sae.fold_activation_norm_scaling_factor(json.loads(scaler.read_bytes())["scaling_factor"])
    return sae


def _read_gemma_scope(
    path: str | Path, device: str, cfg_overrides: dict[str, Any] | None
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """sae-lens's converter interface. The file has no config, but its folder names the layer."""
    with np.load(path) as arrays:
        state = {re.sub("^w_", "W_", k): torch.tensor(arrays[k]).float() for k in arrays}
    d_in, d_sae = state["W_enc"].shape
    layer = re.search(r"layer_(\d+)/width_", Path(path).absolute().as_posix())
    config = {
        "architecture": "jumprelu",
        "d_in": d_in,
        "d_sae": d_sae,
        "dtype": "float32",
        "device": device,
        "apply_b_dec_to_input": False,
        "normalize_activations": "none",
        "hook_name": f"blocks.{layer[1]}.hook_resid_post" if layer else "",
    }
    return config, state


def _layer(hook_name: str | None, given: int | None) -> int:
    hook = re.fullmatch(r"blocks\.(\d+)\.hook_(resid_post|resid_pre|out|in)", hook_name or "")
    block = re.fullmatch(r"(?:model\.layers|transformer\.h)\.(\d+)", hook_name or "")
    if hook:
        layer = int(hook[1]) - (hook[2] in ("resid_pre", "in"))
    elif block:
        layer = int(block[1])
    elif hook_name:
        raise KnowsteerError(f"it reads {hook_name}, which is not the output of a block")
    elif given is None:
        raise KnowsteerError("its files name no layer. Write PATH@LAYER")
    else:
        layer = given
    if given not in (None, layer):
        raise KnowsteerError(f"it reads {hook_name}, which is layer {layer}, not {given}")
    return layer


@torch.no_grad()
def _fold(sae: Any, layer: int) -> Sae:
    config = sae.cfg
    if config.architecture() not in _ARCHITECTURES:
        raise KnowsteerError(
            f"its architecture is {config.architecture()}. Supported: {listing(_ARCHITECTURES)}"
        )
    if config.normalize_activations not in _INPUT_NORMS:
        raise KnowsteerError(
            f"it was trained on inputs scaled by {config.normalize_activations!r}, and the scale "
            "is not stored with it. Fold the scale in with sae-lens and save it again"
        )
    encoder, bias, decoder = sae.W_enc.T.clone(), sae.b_enc.clone(), sae.W_dec.clone()
    if config.apply_b_dec_to_input:
        bias -= encoder @ sae.b_dec
    if getattr(config, "rescale_acts_by_decoder_norm", False):
        norms = decoder.norm(dim=-1)
        encoder, bias, decoder = encoder * norms[:, None], bias * norms, decoder / norms[:, None]
    if (config.metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights"):
        # TransformerLens gave this SAE a stream with each token's mean removed.
        if config.normalize_activations == "constant_norm_rescale":
            raise KnowsteerError("a centred stream with constant_norm_rescale is not supported")
        encoder = encoder - encoder.mean(-1, keepdim=True)
    # Outside training, BatchTopK is a JumpReLU whose latents share the one learned threshold.
    threshold = getattr(sae, "threshold", getattr(sae, "topk_threshold", 0.0))
    return Sae(
        layer=layer,
        encoder=encoder.contiguous(),
        bias=bias,
        threshold=(torch.zeros_like(bias) + threshold).clamp(min=0),
        decoder=decoder,
        k=config.k if config.architecture() == "topk" else None,
        input_norm=config.normalize_activations,
    )
