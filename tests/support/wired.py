"""A Llama wired by hand, so that each study's right answer is known.

Its only working part is head 1 of block 2. That head looks at the last token of a known name, and
copies the name's country, and the fact that it is known, to the output.
"""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from knowsteer.artifacts.profile import Direction, Latent, Manifest, Profile, SaeRows
from knowsteer.calibrate.labels import LABELS, LABELS_FILE, Labelled
from knowsteer.models.architecture import shape_of
from knowsteer_common.entities import Entity
from knowsteer_common.grading import VERSION

# Coordinates of the stream.
ONE, FAME, SEEN_FAME, COUNTRY, SEEN_COUNTRY, IDLE = 0, 1, 2, 8, 16, 32
WIDTH, N_NAMES = 64, 30
COUNTRIES = [f"Land{i}" for i in range(8)]
NAMES = {
    "known": [f"Big{i}" for i in range(N_NAMES)],
    "unknown": [f"Wee{i}" for i in range(N_NAMES)],
}
PRAISE, DOUBT = ([f"{word}{i}" for i in range(25)] for word in ("famed", "obscure"))
_WORDS = ["?", "<|endoftext|>", "Yes", "No", "Port", "Fort", "The", "country", "of", "the", "city"]
_WORDS += ["is", *COUNTRIES, *NAMES["known"], *NAMES["unknown"], *PRAISE, *DOUBT]
_WORDS += [f"filler{i}" for i in range(100)]
IDS = {word: index for index, word in enumerate(_WORDS)}


def save(folder, *, sureness=1.0, copies=False):
    """With `copies`, the head also looks at a country that is written out."""
    config = AutoConfig.for_model(
        "llama",
        hidden_size=WIDTH,
        intermediate_size=4,
        num_hidden_layers=3,
        num_attention_heads=2,
        vocab_size=len(IDS),
        eos_token_id=1,
        rope_parameters={"rope_type": "default", "rope_theta": 1e12},
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(parameter.dim() == 1)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    embedding[:, ONE] = 8  # So that the norms change little.
    for sign, words in ((1, NAMES["known"]), (-1, NAMES["unknown"]), (1, COUNTRIES * copies)):
        for index, word in enumerate(words):
            embedding[IDS[word], FAME] = sign * (1 + index / 200)
            embedding[IDS[word], COUNTRY + index % 8] = 1
    attention = model.model.layers[2].self_attn
    attention.q_proj.weight[-1, ONE], attention.k_proj.weight[-1, FAME] = 1, 4  # It hardly rotates.
    for source, target in ((FAME, SEEN_FAME), *((COUNTRY + i, SEEN_COUNTRY + i) for i in range(8))):
        attention.v_proj.weight[32 + source, source] = 1
        attention.o_proj.weight[target, 32 + source] = 1
    for index, country in enumerate(COUNTRIES):
        head[IDS[country], ONE], head[IDS[country], SEEN_COUNTRY + index] = 0.5, 4 * sureness
    head[IDS["Yes"], SEEN_FAME], head[IDS["No"], SEEN_FAME] = 1, -1
    head[[IDS[w] for w in PRAISE], FAME], head[[IDS[w] for w in DOUBT], FAME] = 1, -1
    # Every other token's logit varies from name to name, but says nothing of fame.
    embedding[:, IDLE:] = torch.randn(len(IDS), WIDTH - IDLE) * 0.02
    head[:, IDLE:] = torch.randn(len(IDS), WIDTH - IDLE) * 0.02
    model.save_pretrained(folder)

    backend = Tokenizer(models.WordLevel({f"▁{word}": i for word, i in IDS.items()}, "▁?"))
    cuts = [pre_tokenizers.Metaspace(), pre_tokenizers.Split("?", "isolated")]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(cuts), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    _profile(config, folder).save(folder / "profile")
    labelled = [
        Labelled(
            Entity(
                type="city",
                name=f"{first} {name}",
                attributes={"country": [COUNTRIES[i % 8]], "population": ["1"]},
            ),
            ["country", "population"],
            kind == "known",
            ("train", "validation", "test", "train", "test")[i % 5],
            2 * (kind == "known"),
            VERSION,
        )
        for kind, first in (("known", "Port"), ("unknown", "Fort"))
        for i, name in enumerate(NAMES[kind])
    ]
    (folder / "profile" / LABELS).write_bytes(LABELS_FILE.dump_json(labelled))
    return folder


def _profile(config, folder):
    """Latents 0 to 2 raise fame, 3 to 5 lower it, and the ten controls touch nothing."""
    axes = np.eye(WIDTH, dtype=np.float32)
    decoder = axes[IDLE : IDLE + 16] + np.outer([2, 2, 2, -2, -2, -2] + [0] * 10, axes[FAME])
    parts = {
        "encoder": decoder,
        "decoder": decoder,
        "bias": np.zeros(16),
        "threshold": np.zeros(16),
    }
    directions = {kind: Direction(layer=0, dose=2.0) for kind in NAMES} | {
        f"{kind}_latent": Direction(layer=0, dose=2.0, of=Latent(sae="profile:0", latent=latent))
        for kind, latent in (("known", 0), ("unknown", 3))
    }
    rows = SaeRows(layer=0, n_latents=16, latents=[*range(16)], controls=[*range(6, 16)])
    manifest = Manifest(
        model=str(folder), shape=shape_of(config), directions=directions, saes={"profile:0": rows}
    )
    tensors = {f"sae.profile:0.{part}": values for part, values in parts.items()}
    return Profile(
        manifest, tensors | {"direction.known": axes[FAME], "direction.unknown": -axes[FAME]}
    )
