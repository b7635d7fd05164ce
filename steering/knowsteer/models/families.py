"""What writes to the stream in each family of models. Only orthogonalizing needs to know.

A family that is missing here still steers and scores. Add one together with its tests.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """Names of modules. Transformers and vLLM can differ, so a model has only some of them."""

    embeddings: tuple[str, ...] = ("embed_tokens", "embedding")
    attention: tuple[str, ...] = ("self_attn", "attn")
    mlp: tuple[str, ...] = ("mlp", "block_sparse_moe")
    projections: tuple[str, str] = ("o_proj", "down_proj")  # The last linear layer of each.
    # Set if each output is normalised before it joins the stream, with a gain of this + weight.
    post_norm_offset: float | None = None


POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
_LIKE_LLAMA = "gpt_oss granite llama mistral mixtral phi3 qwen2 qwen3 qwen3_moe smollm3"
FAMILIES = dict.fromkeys(_LIKE_LLAMA.split(), Family()) | {
    "gemma2": Family(post_norm_offset=1),
    "gemma3_text": Family(post_norm_offset=1),
    "gpt2": Family(embeddings=("wte", "wpe"), projections=("c_proj", "c_proj")),
    "olmo2": Family(post_norm_offset=0),
}
