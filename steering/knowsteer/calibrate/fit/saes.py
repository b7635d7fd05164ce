"""Which SAEs a calibration searches: those given, else published ones, else one that it trains."""

import logging
import shutil
from pathlib import Path

import numpy as np

from knowsteer.calibrate.collect.activations import middle_layers
from knowsteer.calibrate.data import files as data
from knowsteer.calibrate.data.corpus import training_passages
from knowsteer.calibrate.datasets import Materials
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.names import name_examples
from knowsteer.calibrate.fit.sae_training import train_sae
from knowsteer.calibrate.splits import split_by_turn

log = logging.getLogger(__name__)

_GEMMA = "gemma-scope-{size}-pt-res-canonical:layer_{{layer}}/width_16k/canonical"
_LLAMA = "llama_scope_lxr_8x:l{layer}r_8x"
_GPT2 = "gpt2-small-res-jb:blocks.{next}.hook_resid_pre"
# A chat model is searched with its base model's SAEs.
PUBLISHED = {
    "google/gemma-2-2b": _GEMMA.format(size="2b"),
    "google/gemma-2-2b-it": _GEMMA.format(size="2b"),
    "google/gemma-2-9b": _GEMMA.format(size="9b"),
    "google/gemma-2-9b-it": _GEMMA.format(size="9b"),
    "meta-llama/llama-3.1-8b": _LLAMA,
    "meta-llama/llama-3.1-8b-instruct": _LLAMA,
    "openai-community/gpt2": _GPT2,
    "gpt2": _GPT2,
}


def published(model: str, layers: list[int]) -> list[str]:
    pattern = PUBLISHED.get(model.lower())
    return [pattern.format(layer=layer, next=layer + 1) for layer in layers] if pattern else []


def has_saes(materials: Materials) -> bool:
    name = (materials.base or materials.subject).name
    return bool(materials.settings.saes or name.lower() in PUBLISHED or materials.effort.sae_tokens)


def given_sources(materials: Materials) -> list[str]:
    return [_absolute(source) for source in materials.settings.saes]


def sae_sources(materials: Materials) -> list[str]:
    """Each is what --sae takes."""
    name = (materials.base or materials.subject).name
    return (
        given_sources(materials) or published(name, materials.layers) or [str(_trained(materials))]
    )


def _absolute(source: str) -> str:
    """A profile may have to name the source, and is opened from any folder."""
    path = Path(source).expanduser()
    return str(path.absolute()) if Path(str(path).partition("@")[0]).exists() else source


def _trained(materials: Materials) -> Path:
    """At the middle layer where a probe does best, on nothing from the other two splits."""
    subject, n_tokens = materials.base or materials.subject, materials.effort.sae_tokens
    layers = middle_layers(subject.shape.n_layers)
    recipe = probes.choose("known against unknown", name_examples(materials.questions), layers)

    names = {e.entity.name.casefold() for e in materials.labelled if e.split != "train"}
    texts = {text for i, text in enumerate(materials.texts) if split_by_turn(i) != "train"}
    n_entities = max(n_tokens // 25, materials.effort.entities)
    entities = data.read_entities(materials.entity_files, n_entities)
    documents = data.read_documents(materials.text_files, max(n_tokens // 100, len(texts) * 2))
    passages = training_passages(
        subject,
        [entity for entity in entities if entity.name.casefold() not in names],
        [text for text in documents if text not in texts],
        n_tokens,
    )
    found = int(np.sum([len(passage.positions) for passage in passages]))
    if found < 0.9 * n_tokens:
        log.warning("The files give %d of the %d tokens wanted for the SAE.", found, n_tokens)
    materials.provenance["trained_sae"] = {"layer": recipe.layers[0], "tokens": found}
    trained = train_sae(subject, passages, recipe.layers[0])
    return Path(
        shutil.copytree(trained, materials.settings.out.absolute() / "sae", dirs_exist_ok=True)
    )
