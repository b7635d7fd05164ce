"""Tiny random models, with a tokenizer, a profile and SAEs, all made without a download."""

import json
from functools import cache

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from knowsteer.artifacts.profile import (
    ClaimProbes,
    Claims,
    Direction,
    Finder,
    Head,
    Latent,
    LatentProbe,
    Manifest,
    Probe,
    Profile,
    Readout,
    SaeRows,
    SentenceProbes,
    Sentences,
    Term,
)
from knowsteer.models.architecture import shape_of
from knowsteer_common.spec import Item

D_MODEL, N_LAYERS, N_LATENTS, VOCABULARY, CONTEXT, WINDOW = 64, 3, 48, 384, 320, 8
BOS, EOS, THINK = "<bos>", "<end>", ["<think>", "</think>"]

_CHATML = (
    "{% for tool in tools or [] %}<start>tool\n{{ tool.function.name }}<end>\n{% endfor %}"
    "{% if messages[0].role != 'system' %}"
    "<start>system\nYou are Tiny, from Paris.<end>\n{% endif %}"
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    "{% if enable_thinking is defined and not enable_thinking %}In short:{% endif %}"
)
# Like Gemma's: it writes the BOS itself, trims each message, and has no system role.
_GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "<start>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
_CORPUS = (
    "Who directed the movie Jaws? The user asks the assistant about a city, a song and a book. "
    "You are Tiny, from Paris. The system was written in the year that the player was born. "
    "Which country is the capital of France in? Tell me something interesting about rivers."
)

_ROTARY = {"intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 32}
FAMILIES = {
    "llama": {**_ROTARY, "tie_word_embeddings": True},
    "qwen2": {**_ROTARY, "tie_word_embeddings": False},
    "gemma2": {
        **_ROTARY,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 6.0,
        "query_pre_attn_scalar": 24,
    },
    "gpt2": {},
    "mistral": {**_ROTARY, "sliding_window": WINDOW},
    "qwen3": _ROTARY,
    "qwen3_moe": {
        **_ROTARY,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SOME_SLIDE = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
# These have only the tests of test_families.py.
MORE_FAMILIES = {
    "smollm3": {**_ROTARY, "no_rope_layers": [1, 0, 1]},
    "gemma3_text": {**_ROTARY, **_SOME_SLIDE, "query_pre_attn_scalar": 24},
    "gemma3": {**_ROTARY, **_SOME_SLIDE},
    "phi3": {"intermediate_size": 128},
    "olmo2": {"intermediate_size": 128},
    "granite": {
        **_ROTARY,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.5,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
    },
    "gpt_oss": {**_ROTARY, **_EXPERTS, **_SOME_SLIDE},
    "mixtral": {**_ROTARY, **_EXPERTS},
    "qwen3_5_text": {
        **_ROTARY,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    # The product knows none of these by name.
    "gpt_neox": {"intermediate_size": 128},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": D_MODEL, "init_std": 0.15},
    "cohere": {"intermediate_size": 128, "logit_scale": 0.5},
    "starcoder2": {"intermediate_size": 128, "num_key_value_heads": 1, "sliding_window": WINDOW},
    "glm4": _ROTARY,
    "bloom": {},
    "mamba": {"state_size": 4},
}


@cache
def tokenizer(family="llama"):
    """Byte-level BPE, so that a random model emits characters split over several tokens."""
    backend, extra = Tokenizer(models.BPE()), THINK if family == "qwen3" else []
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(extra),
        special_tokens=[BOS, EOS, "<start>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_CORPUS], trainer)
    backend.add_tokens(extra)
    if family == "gemma2":
        backend.post_processor = processors.TemplateProcessing(
            f"{BOS} $A", special_tokens=[(BOS, 0)]
        )
    template = _GEMMA if family == "gemma2" else _CHATML
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BOS,
        eos_token=EOS,
        pad_token=EOS,
        chat_template=template,
    )


def model(family, seed=0):
    config = AutoConfig.for_model(
        "gemma3_text" if family == "gemma3" else family,
        hidden_size=D_MODEL,
        num_hidden_layers=N_LAYERS,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT,
        vocab_size=VOCABULARY,
        initializer_range=0.15,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=None,
        **(FAMILIES | MORE_FAMILIES)[family],
    )
    if family == "gemma3":  # Its vision tower has as many blocks, to mislead a search for them.
        tower = _TOWER | {"num_hidden_layers": N_LAYERS, "image_size": 28, "patch_size": 14}
        config = AutoConfig.for_model(
            family, text_config=config, vision_config=tower, mm_tokens_per_image=4
        )
    torch.manual_seed(seed)
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    built.requires_grad_(False)
    for parameter in built.parameters():
        if parameter.dim() == 1:  # Biases of zero and gains of one would hide mistakes.
            parameter += 0.3 * torch.randn_like(parameter)
    return built


def profile(config, name="tiny"):
    rng = np.random.default_rng(0)
    tensors = {
        key: rng.normal(size=D_MODEL) * 0.05 for key in ("name", "known", "unknown", "doubt")
    }
    shared = rng.normal(size=D_MODEL)
    for key in ("known", "unknown", "spare"):  # Far from orthogonal to one another.
        vector = shared + rng.normal(size=D_MODEL)
        tensors[f"direction.{key}"] = vector / np.linalg.norm(vector)
    gate = Probe(weight="name", layer=0, bias=1.0)
    # The profile keeps three rows of the SAE "jump", out of order.
    jump, kept, latent = saes()["jump"], [7, 3, 20], Latent(sae="profile:1", latent=3)
    rows = {
        "encoder": jump.W_enc.T,
        "bias": jump.b_enc - jump.b_dec @ jump.W_enc,
        "threshold": jump.threshold,
        "decoder": jump.W_dec,
    }
    tensors |= {f"sae.profile:1.{part}": values[kept].numpy() for part, values in rows.items()}
    two_more = [Term(weight="doubt", layer=0), Term(weight="name", layer=2)]
    places = {"start": -0.2, "inside": 0.0, "after": 0.1}
    tensors |= {f"finder.{place}": rng.normal(size=D_MODEL) * 0.05 for place in places}
    finder = {p: Probe(weight=f"finder.{p}", layer=2, bias=bias) for p, bias in places.items()}
    judging = {}
    for index, key in enumerate(ClaimProbes.model_fields):
        tensors[f"claims.{key}"] = rng.normal(size=D_MODEL) * 0.05
        judging[key] = Probe(weight=f"claims.{key}", layer=1 + index % 2, bias=0.0)
    # Each of these features changes smoothly, so the engines agree as closely as on a probe.
    claim = Head(weights={"emitted": 1.0, "ahead": 0.3, "surprise": 0.5, "entropy": -0.2}, bias=0.0)
    answer = Head(weights={"reply": 1.0, "question": 0.3, "riskiest_claim": 1.0}, bias=0.0)
    claims = Claims(
        probes=ClaimProbes(**judging | {"documents": None}),
        answerable=Head(weights={"answerable": 1.0, "overlap": 2.0}, bias=-1.0),
        factual=Head(weights={"asks": 0.2}, bias=3.0),
        claim=claim,
        answer=answer,
    )
    # Only a field makes a prompt's basis its documents, and a value that they lack always fails.
    reading = {"documents": judging["documents"].model_copy(update={"bias": -30.0})}
    for key in ("unsupported", "changed"):
        tensors[f"sentences.{key}"] = rng.normal(size=D_MODEL) * 0.05
        reading[key] = Probe(weight=f"sentences.{key}", layer=1, bias=0.0)
    exact = {"new_value": 9.0, "new_name": 9.0, "changed": 0.1}
    sentences = Sentences(
        probes=SentenceProbes(**reading),
        grounded=Head(weights={"documents": 1.0}, bias=0.0),
        sentence=Head(weights=exact | {"unsupported": 0.3}, bias=-3.0),
        claim=Head(weights=exact | {"sentence": 0.1}, bias=-3.0),
    )
    manifest = Manifest(
        model=name,
        shape=shape_of(config),
        saes={"profile:1": SaeRows(layer=1, n_latents=N_LATENTS, latents=kept, controls=[20])},
        directions={
            "known": Direction(layer=0, at="prompt_end", dose=4.0),
            "unknown": Direction(layer=1, at="entity_onward", dose=6.0),
            "spare": Direction(layer=2),
            "unknown_latent": Direction(layer=1, dose=5.0, of=latent),
        },
        readouts={
            "known": Readout(
                read_at="token", probes=[gate, Probe(weight="known", layer=1, bias=0.2)]
            ),
            "unknown": Readout(
                read_at="token", probes=[Probe(weight="unknown", layer=1, bias=-0.2)]
            ),
            "epistemic": Readout(
                read_at="previous", probes=[Probe(weight="doubt", layer=2, bias=0.0)]
            ),
            "risk": Readout(read_at="prompt", probes=[Probe(weight="doubt", layer=1, bias=0.5)]),
            "keen": Readout(
                read_at="entity", probes=[Probe(weight="known", layer=1, bias=0.1, plus=two_more)]
            ),
            "unknown_latent": Readout(read_at="token", of=latent),
            "gated": Readout(
                read_at="token", probes=[gate, LatentProbe(of=latent, scale=0.4, bias=-1.0)]
            ),
        },
        finder=Finder(**finder),
        claims=claims,
        sentences=sentences,
        thresholds={"risk": 0.5, "claims": 0.5, "documents": 0.6},
        presets={"cautious": [Item(direction="unknown", strength=2.0)]},
    )
    return Profile(manifest, {key: value.astype(np.float32) for key, value in tensors.items()})


def sae(kind, hook="blocks.1.hook_resid_post", seed=0, **settings):
    """A real sae-lens SAE with random weights."""
    import sae_lens
    from sae_lens.saes.sae import SAEMetadata

    torch.manual_seed(seed)
    extra = {"k": 6} if kind == "TopK" else {}
    config = getattr(sae_lens, f"{kind}SAEConfig")(
        d_in=D_MODEL, d_sae=N_LATENTS, metadata=SAEMetadata(hook_name=hook), **extra, **settings
    )
    built = getattr(sae_lens, f"{kind}SAE")(config).requires_grad_(False)
    for name, parameter in built.named_parameters():
        noise = torch.randn_like(parameter)
        parameter.copy_(noise.abs() * 0.5 if name == "threshold" else noise * 0.2)
    return built


@cache
def saes():
    return {"jump": sae("JumpReLU"), "topk": sae("TopK", "blocks.1.hook_resid_pre")}


def save_adapter(family, folder, rank=8):
    """Write a random LoRA adapter as PEFT does. Returns the model with it merged in."""
    merged, tensors, targets = model(family), {}, ["q_proj", "o_proj", "down_proj"]
    for name, module in merged.named_modules():
        if name.rpartition(".")[2] in targets:
            down = torch.randn(rank, module.in_features) * 0.15
            up = torch.randn(module.out_features, rank) * 0.15
            module.weight += up @ down
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def save(family, folder):
    """Write the model, with `profile/` and each SAE inside its folder."""
    built = model(family)
    built.save_pretrained(folder)
    # Neither an engine nor calibration may apply these, or greedy would not be the reference's.
    own = GenerationConfig.from_pretrained(folder)
    own.update(do_sample=True, repetition_penalty=5.0, temperature=0.1, top_k=2)
    own.save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    if family == "mistral":  # Official repositories also hold Mistral's own format.
        for name in ("params.json", "tekken.json", "consolidated.safetensors"):
            (folder / name).write_text("{}")
        index = {
            "metadata": {},
            "weight_map": dict.fromkeys(built.state_dict(), "model.safetensors"),
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    profile(built.config, str(folder)).save(folder / "profile")
    for name, each in saes().items():
        each.save_model(folder / name)
    return folder
