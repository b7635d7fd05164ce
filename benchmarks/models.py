"""Model folders with real shapes, a made-up vocabulary and a random profile. No download."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from knowsteer.artifacts.profile import BUNDLED, Manifest, Profile, load_profile
from knowsteer.models.architecture import shape_of

_KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "tiny": ("llama", 4, 64, 128, 2, 1, 32, 1024, True),  # To try the benchmark itself.
    "narrow": ("llama", 32, 32, 32, 1, 1, 32, 1024, True),  # As many taps as a real model.
    "gemma-2-2b": ("gemma2", 26, 2304, 9216, 8, 4, 256, 256_000, True),
    "llama-3.1-8b": ("llama", 32, 4096, 14336, 32, 8, 128, 128_256, False),
    "smollm2-135m": ("llama", 30, 576, 1536, 9, 3, 64, 49_152, True),
    "smollm2-360m": ("llama", 32, 960, 2560, 15, 5, 64, 49_152, True),
}
_CLASSES = {"gemma2": "Gemma2ForCausalLM", "llama": "LlamaForCausalLM"}
_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %} w3 w4"
TEMPLATE_TOKENS = 2


@dataclass(frozen=True)
class Model:
    folder: Path
    config: Any

    def cache_bytes(self, n_tokens: int, itemsize: int) -> int:
        config = self.config
        per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return int(n_tokens * per_token * itemsize)


def write(name: str, folder: Path) -> Model:
    """Everything but the weights. The profile goes in `profile/`."""
    sizes: dict[str, Any] = dict(zip(_KEYS, SHAPES[name], strict=True))
    config = AutoConfig.for_model(
        **sizes, architectures=[_CLASSES[sizes["model_type"]]], dtype="bfloat16", eos_token_id=1
    )
    config.save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({f"▁w{i}": i for i in range(config.vocab_size)}, "▁w0"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend, chat_template=_TEMPLATE
    ).save_pretrained(folder)
    _profile(config, str(folder)).save(folder / "profile")
    return Model(folder, config)


def _profile(config: Any, name: str) -> Profile:
    """The default model's profile, at the same relative depths, so that scoring costs as much."""
    real, shape = load_profile(BUNDLED / "smollm2-360m-instruct"), shape_of(config)

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(moved, value)]
        if not isinstance(value, dict):
            return value
        return {
            key: each * shape.n_layers // real.manifest.shape.n_layers
            if key == "layer"
            else moved(each)
            for key, each in value.items()
        }

    manifest = Manifest(
        **moved(real.manifest.model_dump(exclude={"figures", "provenance"}))
        | {"model": name, "shape": shape}
    )
    rng, width = np.random.default_rng(0), real.manifest.shape.d_model
    tensors = {
        key: rng.normal(0, 0.02, [shape.d_model if size == width else size for size in sizes])
        for key, sizes in real.tensor_shapes().items()
    }
    return Profile(manifest, tensors)
