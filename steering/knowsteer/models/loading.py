"""Loading a model, its config and its tokenizer, with a one-line cause when that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from knowsteer_common.errors import KnowsteerError


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise KnowsteerError(
            f"Cannot load {name}: {cause} Check the name; for a gated model, run `hf auth login`."
        ) from error


def load_config(name: str, revision: str | None = None) -> Any:
    with _explained(name):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    with _explained(name):
        return AutoTokenizer.from_pretrained(
            # Mistral's own format, `tekken.json`, cannot spell a text token by token.
            name,
            revision=revision,
            trust_remote_code=False,
            mistral_format=False,
        )


def commit_of(name: str, revision: str | None = None) -> str | None:
    """The hub commit that a loaded model came from. A folder has none."""
    if Path(name).is_dir():
        return None
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else None


def context_of(config: Any) -> int | None:
    """The most tokens that one cache can hold, if the model says."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this, every earlier key would have to change.
        return int(rope["original_max_position_embeddings"])
    return getattr(text, "max_position_embeddings", None)


def quantization_of(config: Any) -> str | None:
    """The method by which a checkpoint's weights are quantized, if they are."""
    settings = getattr(config, "quantization_config", None)
    return str(dict(settings).get("quant_method", "unnamed")) if settings else None


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_model(
    name: str, revision: str | None = None, *, dtype: str = "auto", device: str | None = None
) -> Any:
    """With dtype "auto", a CPU uses float32 and an accelerator the checkpoint's own type."""
    place = torch.device(device) if device else best_device()
    if dtype == "auto" and place.type == "cpu":
        dtype = "float32"
    with _explained(name):
        model: Any = AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=dtype, trust_remote_code=False
        )
    return model.to(place).eval().requires_grad_(False)


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    """The tokens that end a completion."""
    configured = model.generation_config.eos_token_id
    tokens = [
        *(configured if isinstance(configured, list) else [configured]),
        tokenizer.eos_token_id,
    ]
    return frozenset(token for token in tokens if token is not None)
