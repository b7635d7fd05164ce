"""The known and unknown SAE latents (Ferrando et al., 2024), and the SAEs that they come from."""

import logging
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from knowsteer.calibrate.activations import candidate_layers, middle_layers
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.config import Effort
from knowsteer.calibrate.exam import on_question
from knowsteer.calibrate.labels import label
from knowsteer.calibrate.probes import CannotFit
from knowsteer.calibrate.sources import read_entities
from knowsteer.calibrate.stages import meanings
from knowsteer.calibrate.stages.latents.corpus import name_ends, training_snippets
from knowsteer.calibrate.stages.latents.enough import topped_up
from knowsteer.calibrate.stages.latents.search import find
from knowsteer.calibrate.stages.latents.training import train_saes
from knowsteer.calibrate.stages.stage import Headline, Pass, Stage, StageResult, labelling
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.splits import split_of

log = logging.getLogger(__name__)

_LAYERS = 3  # The highest of the middle layers, each of which gets SAEs.
# For each entity of --max-entities: names that an SAE reads, and that a type needs of each label.
_NAMES_READ, _NAMES_WANTED = 20, 1 / 11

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


def published_saes(model: str, layers: list[int]) -> list[str]:
    pattern = PUBLISHED.get(model.lower())
    return [pattern.format(layer=layer, next=layer + 1) for layer in layers] if pattern else []


def _published(run: Calibration) -> list[str]:
    """A quick run downloads none unless it is asked for this stage."""
    if run.config.quick and not run.config.stages:
        return []
    return published_saes(run.base.name, candidate_layers(run.base.shape.n_layers))


def _lacks(run: Calibration) -> str | None:
    if run.saes or _published(run) or run.effort.sae_tokens:
        return None
    return (
        "No published SAE is known for this model, and --quick trains none. "
        "Give one with --sae, or set --sae-tokens."
    )


def fit(run: Calibration) -> StageResult:
    """In the SAEs that were given, else in published ones, else in some that are trained now."""
    first, size = [each.entity for each in run.labelled], run.effort.max_entities
    if run.base is not run.model:
        run.model.unload()
    files = [read_entities([path], 2 * size) for path in run.data.paths("entities")]
    # It can fail, so it goes before any training.
    groups = topped_up(partial(label, run.base), first, files, round(_NAMES_WANTED * size))
    trained = not (run.saes or _published(run))
    for source in [] if run.saes else _published(run) or map(str, _train(run, files)):
        try:
            run.add_sae(source)
        except KnowsteerError as error:
            raise CannotFit(str(error)) from None
    result = find(run, groups, trained=trained)
    if trained:  # Later stages search only those that are kept.
        run.saes = {source: sae for source, sae in run.saes.items() if sae.name in result.saes}
    return result


def _train(run: Calibration, files: list[list[Entity]]) -> list[Path]:
    """On nothing from the validation and test splits."""
    n_tokens, data, model = run.effort.sae_tokens, run.data, run.base
    entities = data.entities(_NAMES_READ * run.effort.max_entities)
    entities = [entity for entity in entities if split_of(entity.name) == "train"]
    documents = data.texts(max(n_tokens // 100, run.effort.max_documents))
    text = training_snippets(
        model,
        entities,
        [text for text in documents if split_of(text) == "train"],
        [row for row in data.questions(n_tokens // 20) if on_question(row, "").split == "train"],
        n_tokens,
    )
    found = sum(len(snippet.positions) for snippet in text)
    if found < 0.9 * n_tokens:
        log.warning("The files give %d of the %d tokens wanted for the SAE.", found, n_tokens)
    layers = middle_layers(model.shape.n_layers)[-_LAYERS:]
    run.provenance["trained_sae"] = {"layers": layers, "tokens": found, "names": len(entities)}
    return train_saes(model, text, name_ends(model, _evenly(entities, files)), layers)


def _evenly(entities: list[Entity], files: list[list[Entity]]) -> list[Entity]:
    """With a small file's repeated, since famous names are few and would otherwise be drowned."""
    names = {entity.name for entity in entities}
    own = [[entity for entity in file if entity.name in names] for file in files]
    return [entity for file in own for entity in islice(cycle(file), max(map(len, own)))]


def _passes(effort: Effort) -> list[Pass]:
    (labels,) = labelling(effort)
    names = Pass("the SAE's names", 8 * effort.max_entities * bool(effort.sae_tokens), 4)
    more = labels._replace(name="more labels")
    return [labels, more, names, Pass("the SAE", effort.sae_tokens, 0.8), meanings.PASS]


STAGE = Stage(
    "latents",
    "SAE latents",
    fit,
    _passes,
    "latents",
    [
        Headline(f"{kind}_latent: separation", path, "random latents", f"{path}_of_random_latents")
        for kind, path in (("known", "known separation"), ("unknown", "unknown separation"))
    ],
    lacks=_lacks,
    essential=lambda run: bool(run.config.sae),
)
