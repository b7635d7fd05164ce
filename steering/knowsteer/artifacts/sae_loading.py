"""From `RELEASE:ID`, `PATH[@LAYER]` or a sae-lens object to an Sae."""

import json
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor

from knowsteer.artifacts.sae import Sae
from knowsteer.artifacts.sae_formats import READERS, Weights
from knowsteer.models.shape import ModelShape
from knowsteer_common.errors import KnowsteerError, listing

_ARCHITECTURES = ("batchtopk", "jumprelu", "matryoshka_batchtopk", "standard", "topk")
_INPUT_NORMS = ("constant_norm_rescale", "layer_norm", "none")
_SAE_LENS = "sae_weights.safetensors"
_WEIGHT_FILES = (_SAE_LENS, *READERS)


def load_sae(source: Any, shape: ModelShape) -> Sae:
    """Load an SAE of the residual stream, and check it against the model."""
    named = isinstance(source, str | Path)
    try:
        located = re.fullmatch(r"(.+)@(\d+)", str(source)) if named else None
        where, layer = (located[1], int(located[2])) if located else (source, None)
        sae = _built(_read(str(where)) if named else _fold(source), layer)
        if sae.encoder.shape[1] != shape.d_model or not 0 <= sae.layer < shape.n_layers:
            raise KnowsteerError(
                f"it reads width {sae.encoder.shape[1]} at layer {sae.layer}, "
                f"and the model is a {shape}"
            )
    except Exception as error:  # sae-lens passes on the errors of a dozen loaders and file formats.
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        name = source if named else type(source).__name__
        raise KnowsteerError(f"Cannot load the SAE {name}: {cause}") from error
    return sae


def _read(where: str) -> Weights:
    if (path := Path(where).expanduser()).exists():
        return _from_disk(path)
    release, colon, sae_id = where.partition(":")
    if not colon:
        raise KnowsteerError("no such file or folder, and it is not of the form RELEASE:ID")
    if "/" in release:  # A repository on the hub. It may hold gigabytes of other files.
        wanted = [sae_id, *(str(Path(sae_id, name)) for name in (*_WEIGHT_FILES, "*.json"))]
        return _from_disk(Path(snapshot_download(release, allow_patterns=wanted), sae_id))
    from sae_lens import SAE  # Slow to import.

    return _fold(SAE.from_pretrained(release, sae_id, dtype="float32"))


def _from_disk(path: Path) -> Weights:
    """`path` is the weights' file, or its folder."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    found = [
        (file, pattern)
        for file in files
        for pattern in _WEIGHT_FILES
        if file.is_file() and fnmatch(file.name.lower(), pattern)
    ]
    if (path / _SAE_LENS, _SAE_LENS) in found:
        return _fold(_sae_lens_folder(path))
    if not found:
        raise KnowsteerError(f"name one of {listing(_WEIGHT_FILES)}, or the folder that holds it")
    if len(found) > 1:
        raise KnowsteerError(f"it holds several SAEs. Name one file, such as {found[0][0].name}")
    ((file, pattern),) = found
    return _fold(_sae_lens_folder(file.parent)) if pattern == _SAE_LENS else READERS[pattern](file)


def _sae_lens_folder(path: Path) -> Any:
    from sae_lens import SAE, TrainingSAE

    with safe_open(path / _SAE_LENS, "pt") as weights:
        is_training = not {"log_threshold", "topk_threshold"}.isdisjoint(weights.keys())
    sae: Any = (TrainingSAE if is_training else SAE).load_from_disk(path, dtype="float32")
    # A training checkpoint keeps its input scale beside the weights, where sae-lens ignores it.
    scaler = path / "activation_scaler.json"
    if sae.cfg.normalize_activations == "expected_average_only_in" and scaler.exists():
        sae.fold_activation_norm_scaling_factor(json.loads(scaler.read_bytes())["scaling_factor"])
    return sae


def _built(weights: Weights, given_layer: int | None) -> Sae:
    encoder, bias, decoder = map(_own, (weights.encoder, weights.bias, weights.decoder))
    if decoder.shape != encoder.shape or bias.shape != encoder.shape[:1]:
        shapes = ", ".join(str(list(each.shape)) for each in (encoder, bias, decoder))
        raise KnowsteerError(f"its encoder, bias and decoder do not fit together: {shapes}")
    if weights.k is not None and not 1 <= weights.k <= len(encoder):
        raise KnowsteerError(f"its k is {weights.k}, and it has {len(encoder)} latents")
    threshold = _own(torch.as_tensor(weights.threshold))
    return Sae(
        layer=_layer(weights.hook, given_layer),
        encoder=encoder,
        bias=bias,
        threshold=(torch.zeros_like(bias) + threshold).clamp(min=0),
        decoder=decoder,
        k=weights.k,
        input_norm=weights.input_norm,
        decoder_bias=None if weights.decoder_bias is None else _own(weights.decoder_bias),
    )


def _own(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32).contiguous()


def _layer(hook_name: str | None, given: int | None) -> int:
    hook = re.fullmatch(r"blocks\.(\d+)\.hook_(resid_post|resid_pre|out|in)", hook_name or "")
    block = re.fullmatch(r"(?:\w+\.)*(?:layers|h)\.(\d+)(?:\.output)?", hook_name or "")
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


def _fold(sae: Any) -> Weights:
    """A sae-lens object, which is left as it was."""
    config: Any = getattr(sae, "cfg", None)
    if not hasattr(config, "architecture"):
        raise KnowsteerError("give RELEASE:ID, a path or a sae-lens SAE")
    if config.architecture() not in _ARCHITECTURES:
        raise KnowsteerError(
            f"its architecture is {config.architecture()}. Supported: {listing(_ARCHITECTURES)}"
        )
    if config.normalize_activations not in _INPUT_NORMS:
        raise KnowsteerError(
            f"it was trained on inputs scaled by {config.normalize_activations!r}, and the scale "
            "is not stored with it. Fold the scale in with sae-lens and save it again"
        )
    encoder, bias, decoder, offset = map(_own, (sae.W_enc.T, sae.b_enc, sae.W_dec, sae.b_dec))
    if config.apply_b_dec_to_input:
        bias = bias - encoder @ offset
    if getattr(config, "rescale_acts_by_decoder_norm", False):
        norms = decoder.norm(dim=-1)
        encoder, bias, decoder = encoder * norms[:, None], bias * norms, decoder / norms[:, None]
    # TransformerLens can give an SAE a stream with each token's mean removed.
    centred = (config.metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights")
    if centred:
        if config.normalize_activations == "constant_norm_rescale":
            raise KnowsteerError("a centred stream with constant_norm_rescale is not supported")
        encoder = encoder - encoder.mean(-1, keepdim=True)
    return Weights(
        config.metadata.hook_name,
        encoder,
        bias,
        decoder,
        None if centred or config.normalize_activations != "none" else offset,
        # Outside training, BatchTopK is a JumpReLU whose latents share the one learned threshold.
        getattr(sae, "threshold", getattr(sae, "topk_threshold", 0.0)),
        config.k if config.architecture() == "topk" else None,
        config.normalize_activations,
    )
