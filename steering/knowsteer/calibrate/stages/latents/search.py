"""Searching SAEs for the latents that tell known names from unknown ones."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from knowsteer.artifacts.profile import Direction, Latent, Readout
from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.activations import openings
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.exam import on_attribute
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.probes import CannotFit
from knowsteer.calibrate.replies import prompt_of
from knowsteer.calibrate.report.charts import dashboard
from knowsteer.calibrate.stages.latent_dose import fit_dose
from knowsteer.calibrate.stages.latents import separation, survey
from knowsteer.calibrate.stages.latents.corpus import name_ends
from knowsteer.calibrate.stages.latents.separation import SIGNS, Groups
from knowsteer.calibrate.stages.meanings import describe
from knowsteer.calibrate.stages.stage import StageResult, unless_served
from knowsteer.models.text import pieces_of
from knowsteer_common.charts import DIAGONAL, Plot, Series
from knowsteer_common.statistics import Figure, auroc

_BEST_KEPT, _CONTROLS, _BACKGROUND_WORDS = 3, 10, 10_000
_JUDGED_DOCUMENTS = 16


@dataclass(frozen=True)
class _Scan:
    """One SAE's latents, measured outside the test split."""

    source: str
    sae: Sae
    names: torch.Tensor  # [entities, d_model]
    text: list[torch.Tensor]  # [tokens, d_model] for each train document.
    rates: np.ndarray  # [types, 2, latents]
    background: np.ndarray  # [latents] On words in lower case.
    everywhere: np.ndarray  # [latents] On all words.
    best: dict[str, list[int]]  # By kind.
    controls: list[int]

    def score(self, kind: str) -> float:
        return float(separation.scores(self.rates, SIGNS[kind])[:, self.best[kind][0]].min())


def find(run: Calibration, groups: Groups, *, trained: bool) -> StageResult:
    """They are found on the base model, by its own labels, and also judged on the served one."""
    base, served, saes, texts = run.base, run.model, run.saes, run.texts
    mentions = name_ends(base, (each.entity for each in groups.entities))
    documents = openings(base, texts, "train")
    scans = _scans(base, saes, groups, mentions, documents)

    figures: dict[str, Any] = {"chosen_on": groups.counts()}
    result = StageResult(figures={"latents": figures}, provenance={"latents_found_on": base.name})
    result.charts.append(_layer_curves(scans, groups))
    chosen = {kind: _best_scan(scans, kind) for kind in SIGNS}
    if trained:
        result.files["sae"] = Path(chosen["known"].source)
        result.files["sae_unknown"] = Path(chosen["unknown"].source)
    for name, scan in {scan.sae.name: scan for scan in chosen.values()}.items():
        seen = scan.names[groups.splits != "test"].split(256)
        alive, used = survey.usage(scan.sae, [*seen, *scan.text])
        dose = fit_dose(served, scan.sae, alive, openings(served, texts, "train"))
        _keep(run, result, scan, dose["alpha"], whole=trained)
        figures[name] = used | _fidelity(base, scan.sae, texts) | {"dose": dose}

    shown = [m for m, split in zip(mentions, groups.splits, strict=True) if split == "train"]
    in_chat = groups if base is served else Groups.of(run.labelled)
    for kind, scan in chosen.items():
        sae, latent = scan.sae, scan.best[kind][0]
        of = Latent(sae=sae.name, latent=latent)
        result.directions[f"{kind}_latent"] = Direction(layer=sae.layer, at="entity_onward", of=of)
        result.readouts[f"{kind}_latent"] = Readout(read_at="token", of=of)
        figures[kind] = {
            "latent": f"{of.sae}/{latent}",
            "background_rate": round(float(scan.background[latent]), 4),
            "background_limit": round(separation.background_limit(sae.n_latents), 4),
            "rate_on_all_words": round(float(scan.everywhere[latent]), 4),
            "separation_when_chosen": round(scan.score(kind), 3),
            **_figures(scan, kind, groups),
            "in_questions": _in_questions(served, in_chat, sae, latent, kind),
        }
        title = f"The {kind} latent, {of.sae}/{latent}"
        result.charts.append(_scatter(scan, kind))
        result.charts.append(dashboard(title, base, sae, latent, [*shown, *documents]))
    if base is not served:
        base.unload()
    return result


def _best_scan(scans: Sequence[_Scan], kind: str) -> _Scan:
    scan = max(scans, key=lambda scan: scan.score(kind))
    if scan.score(kind) <= 0:
        raise CannotFit(
            f"No latent that is quiet on general text fires more on {kind} entities in every "
            "type. Give more entities, or another SAE."
        )
    return scan


def _keep(run: Calibration, result: StageResult, scan: _Scan, dose: float, *, whole: bool) -> None:
    """An SAE that calibration trained is kept whole, since it can be had from nowhere else."""
    name, best = scan.sae.name, [*dict.fromkeys(scan.best["known"] + scan.best["unknown"])]
    kept = [*range(scan.sae.n_latents)] if whole else [*dict.fromkeys(best + scan.controls)]
    result.keep(name, scan.source, scan.sae, kept, scan.controls)
    rows = result.saes[name].model_copy(update={"best": best, "dose": dose})
    result.saes[name] = describe(run, scan.sae, rows)
    for matrix in (f"sae.{name}.encoder", f"sae.{name}.decoder") if whole else ():
        result.tensors[matrix] = result.tensors[matrix].astype(np.float16)


def _fidelity(model: LanguageModel, sae: Sae, texts: Sequence[str]) -> dict[str, Any]:
    """On test documents. An SAE that scales or centres each token cannot be judged so."""
    if sae.decoder_bias is None or not (
        documents := openings(model, texts, "test")[:_JUDGED_DOCUMENTS]
    ):
        return {}
    return {
        "explained_variance": survey.explained_variance(model, sae, documents),
        "loss_recovered": unless_served(lambda: survey.loss_recovered(model, sae, documents)),
    }


def _scans(
    model: LanguageModel,
    saes: dict[str, Sae],
    groups: Groups,
    mentions: Sequence[Snippet],
    documents: Sequence[Snippet],
) -> list[_Scan]:
    """One pass of the model serves every layer."""
    layers, scans = sorted({sae.layer for sae in saes.values()}), []
    places, capitalised = _word_ends(model, documents)
    streams = model.streams("Reading names", mentions, layers)
    captures = model.capture("Reading text", documents, layers)
    for source, sae in saes.items():
        column = layers.index(sae.layer)
        names, text = streams[:, column], [each.stream[:, column] for each in captures]
        rates = groups.rates(_fired(sae, names))
        fired = _fired(sae, torch.stack([text[index][row] for index, row in places]))
        # Encyclopedia text is full of names, and these latents ought to fire on names.
        background = fired[~capitalised].mean(0)
        best = {k: separation.ranked(rates, background, s)[:_BEST_KEPT] for k, s in SIGNS.items()}
        if not best["known"]:
            raise CannotFit(f"Every latent of {source} fires too often on general text.")
        controls = separation.controls(rates, background, _CONTROLS)
        scans.append(
            _Scan(source, sae, names, text, rates, background, fired.mean(0), best, controls)
        )
    return scans


def _fired(sae: Sae, stream: torch.Tensor) -> np.ndarray:
    """[tokens, latents]"""
    return torch.cat([sae.encode(x) > 0 for x in stream.split(256)]).numpy()


def _word_ends(
    model: LanguageModel, documents: Sequence[Snippet]
) -> tuple[list[tuple[int, int]], np.ndarray]:
    """The document and row of random words' last tokens, and which of the words have a capital."""
    places = []
    for index, snippet in enumerate(documents):
        pieces = pieces_of(model.tokenizer, snippet.tokens)
        for row, at in enumerate(snippet.positions[:-1]):
            if pieces[at][-1:].isalnum() and not pieces[at + 1][:1].isalnum():
                word = "".join(pieces[: at + 1]).split()[-1]
                places.append((index, row, word != word.lower()))
    drawn = random.Random(0).sample(places, min(len(places), _BACKGROUND_WORDS))
    capitalised = np.array([capital for *_, capital in drawn], bool)
    if capitalised.all():
        raise CannotFit("The text's train split has no word in lower case. Give more text.")
    return [(index, row) for index, row, _ in drawn], capitalised


def _figures(scan: _Scan, kind: str, groups: Groups) -> dict[str, Figure]:
    values, sign = scan.sae.encode(scan.names, scan.best[kind][:1])[:, 0].numpy(), SIGNS[kind]
    random_fired = scan.sae.encode(scan.names, scan.controls).numpy() > 0
    return {
        **_on_test(groups, values, kind),
        "separation_of_random_latents": groups.on_test(random_fired, sign),
        "separation_by_type": {t: groups.on_test(values > 0, sign, [t]) for t in groups.types},
    }


def _in_questions(
    model: LanguageModel, groups: Groups, sae: Sae, latent: int, kind: str
) -> dict[str, Figure]:
    """With the test names in chat questions."""
    if not (test := [each for each in groups.entities if each.split == "test"]):
        return {}
    names = [prompt_of(model, on_attribute(e.entity, e.attributes[0])).up_to_name() for e in test]
    stream = model.streams("Reading names in questions", names, [sae.layer])[:, 0]
    return _on_test(Groups.of(test, groups.types), sae.encode(stream, [latent])[:, 0].numpy(), kind)


def _on_test(groups: Groups, values: np.ndarray, kind: str) -> dict[str, Figure]:
    test = np.flatnonzero(groups.splits == "test")
    labels = groups.known[test] == (kind == "known")
    return {
        "separation": groups.on_test(values > 0, SIGNS[kind]),
        "auroc_within_type": auroc(labels, values[test], test, groups.kinds[test]),
    }


def _layer_curves(scans: Sequence[_Scan], groups: Groups) -> Plot:
    """Of several SAEs at one layer, the best counts."""
    layers, series = sorted({scan.sae.layer for scan in scans}), []
    x = [float(layer) for layer in layers]
    for kind, sign in SIGNS.items():
        by_layer = [
            [separation.scores(scan.rates, sign) for scan in scans if scan.sae.layer == layer]
            for layer in layers
        ]
        max_min = [max(float(each.min(0).max()) for each in own) for own in by_layer]
        series.append(Series(name=f"{kind}: MaxMin", x=x, y=max_min))
        for index, name in enumerate(groups.types):
            best = [max(float(np.sort(e[index])[-5:].mean()) for e in own) for own in by_layer]
            series.append(Series(name=f"{kind}: five best, {name}", x=x, y=best))
    title = "Separation by layer outside the test split, before the background filter"
    return Plot(title=title, x_label="layer", y_label="separation score", series=series)


def _scatter(scan: _Scan, kind: str) -> Plot:
    points = scan.rates.mean(0).round(2)
    x, y = np.unique(points, axis=1).tolist()
    chosen = points[:, scan.best[kind][:1]].tolist()
    return Plot(
        title=f"Firing rates at layer {scan.sae.layer} outside the test split, averaged over types",
        x_label="on known entities",
        y_label="on unknown entities",
        series=[
            DIAGONAL,
            Series(name="all latents", x=x, y=y, style="cloud"),
            Series(name=f"the {kind} latent", x=chosen[0], y=chosen[1], style="dots"),
        ],
    )
