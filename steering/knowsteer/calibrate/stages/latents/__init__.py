"""The known and unknown SAE latents (Ferrando et al., 2024), and the SAEs that they come from."""

import logging
from dataclasses import replace
from pathlib import Path

from knowsteer.calibrate.activations import candidate_layers, middle_layers, name_examples
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.exam import on_question
from knowsteer.calibrate.labels import label
from knowsteer.calibrate.probes import CannotFit, choose_probe
from knowsteer.calibrate.stages.latents.corpus import training_snippets
from knowsteer.calibrate.stages.latents.search import find
from knowsteer.calibrate.stages.latents.separation import Groups
from knowsteer.calibrate.stages.latents.training import train_sae
from knowsteer.calibrate.stages.stage import Headline, Pass, Stage, StageResult, reading
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.splits import split_of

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
    """In the SAEs that were given, else in published ones, else in one that is trained now."""
    labelled = run.labelled
    if run.base is not run.model:
        run.model.unload()
        labelled = label(run.base, [each.entity for each in labelled])
    groups, trained = Groups.of(labelled), None  # It can fail, so it goes before any training.
    for source in [] if run.saes else _published(run) or [str(trained := _train(run))]:
        try:
            run.add_sae(source)
        except KnowsteerError as error:
            raise CannotFit(str(error)) from None
    result = find(run, groups)
    return replace(result, files={"sae": trained} if trained else {})


def _train(run: Calibration) -> Path:
    """At the middle layer where a probe does best, on nothing from the other two splits."""
    n_tokens, data, layers = (
        run.effort.sae_tokens,
        run.data,
        middle_layers(run.model.shape.n_layers),
    )
    (layer,) = choose_probe("known against unknown", name_examples(run.decided), layers)[0].layers
    entities = data.entities(max(n_tokens // 20, run.effort.max_entities))
    documents = data.texts(max(n_tokens // 100, run.effort.max_documents))
    snippets = training_snippets(
        run.base,
        [entity for entity in entities if split_of(entity.name) == "train"],
        [text for text in documents if split_of(text) == "train"],
        [row for row in data.questions(n_tokens // 20) if on_question(row, "").split == "train"],
        n_tokens,
    )
    found = sum(len(snippet.positions) for snippet in snippets)
    if found < 0.9 * n_tokens:
        log.warning("The files give %d of the %d tokens wanted for the SAE.", found, n_tokens)
    run.provenance["trained_sae"] = {"layer": layer, "tokens": found}
    return train_sae(run.base, snippets, layer)


STAGE = Stage(
    "latents",
    "SAE latents",
    fit,
    lambda effort: [*reading(effort), Pass("the SAE", effort.sae_tokens, 0.7)],
    "latents",
    [
        Headline(f"{kind}_latent: separation", path, "random latents", f"{path}_of_random_latents")
        for kind, path in (("known", "known separation"), ("unknown", "unknown separation"))
    ],
    lacks=_lacks,
    essential=lambda run: bool(run.config.sae),
)
