"""Searching SAEs for the latents that tell known names from unknown ones."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from knowsteer.artifacts.profile import Direction, Latent, Readout
from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.activations import openings
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.phrasing import mention
from knowsteer.calibrate.probes import CannotFit
from knowsteer.calibrate.report.charts import dashboard
from knowsteer.calibrate.stages.latents import separation
from knowsteer.calibrate.stages.latents.separation import SIGNS, Groups
from knowsteer.calibrate.stages.latents.survey import (
    Survey,
    explained_variance,
    fit_dose,
    loss_recovered,
)
from knowsteer.calibrate.stages.latents.training import snapshots
from knowsteer.calibrate.stages.stage import StageResult, unless_served
from knowsteer.models.text import pieces_of
from knowsteer_common.charts import DIAGONAL, Plot, Series
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.statistics import Figure, auroc

_BEST_KEPT, _CONTROLS, _BACKGROUND_WORDS = 3, 10, 10_000
_JUDGED_DOCUMENTS = 16


@dataclass(frozen=True)
class _Scan:
    """One SAE's latents, measured on the train split."""

    source: str
    sae: Sae
    rates: np.ndarray  # [types, 2, latents]
    background: np.ndarray  # [latents] On words in lower case.
    everywhere: np.ndarray  # [latents] On all words.
    best: dict[str, list[int]]  # By kind.
    controls: list[int]

    @property
    def name(self) -> str:
        return f"profile:{self.sae.layer}"

    def score(self, kind: str) -> float:
        return float(separation.scores(self.rates, SIGNS[kind])[:, self.best[kind][0]].min())


def find(run: Calibration, groups: Groups) -> StageResult:
    """They are found on the base model, by its own labels, and also judged on the served one."""
    base, served, saes, texts = run.base, run.model, run.saes, run.texts
    if len({sae.layer for sae in saes.values()}) < len(saes):
        raise KnowsteerError("Two of the SAEs read the same layer. Give one for each layer.")
    encoded = [base.tokenizer.encode(mention(each.entity)) for each in groups.entities]
    mentions = [Snippet.read_from(tokens, -1) for tokens in encoded]
    documents = openings(base, texts, "train")
    scans = [_scan(base, *each, groups, mentions, documents) for each in saes.items()]

    result = StageResult(figures={"latents": {}}, provenance={"latents_found_on": base.name})
    result.charts.append(_layer_curves(scans, groups))
    seen = [m for m, split in zip(mentions, groups.splits, strict=True) if split == "train"]
    chosen = {kind: _best_scan(scans, kind) for kind in SIGNS}
    for name, scan in {scan.name: scan for scan in chosen.values()}.items():
        history = snapshots(scan.source, base.shape)
        survey = Survey.of(base, scan.sae, [*seen, *documents])
        dose = fit_dose(served, scan.sae, survey.alive, openings(served, texts, "train"))
        _keep(
            result, scan, survey, dose["alpha"], whole=bool(history), quoted=run.config.quote_text
        )
        figures = survey.figures() | _fidelity(base, scan.sae, texts) | {"dose": dose}
        if history:
            curve = {
                n_tokens: _scan(base, scan.source, sae, groups, mentions, documents)
                for n_tokens, sae in history.items()
            }
            points = _learning(base, curve, groups, mentions, texts)
            figures["by_training_tokens"] = points
            result.charts.append(_learning_curves(points))
        result.figures["latents"][name] = figures

    for kind, scan in chosen.items():
        sae, latent = scan.sae, scan.best[kind][0]
        of = Latent(sae=scan.name, latent=latent)
        result.directions[f"{kind}_latent"] = Direction(layer=sae.layer, at="entity_onward", of=of)
        result.readouts[f"{kind}_latent"] = Readout(read_at="token", of=of)
        result.figures["latents"][kind] = {
            "latent": f"{of.sae}/{latent}",
            "background_rate": round(float(scan.background[latent]), 4),
            "rate_on_all_words": round(float(scan.everywhere[latent]), 4),
            "separation_on_train": round(scan.score(kind), 3),
            **_figures(base, scan, kind, groups, mentions),
            "in_questions": _in_questions(run, sae, latent, kind),
        }
        title = f"The {kind} latent, {of.sae}/{latent}"
        result.charts.append(_scatter(scan, kind))
        result.charts.append(dashboard(title, base, sae, latent, [*seen, *documents]))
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


def _keep(
    result: StageResult, scan: _Scan, survey: Survey, dose: float, *, whole: bool, quoted: bool
) -> None:
    """An SAE that calibration trained is kept whole, since it can be had from nowhere else."""
    best = [*dict.fromkeys(scan.best["known"] + scan.best["unknown"])]
    kept = [*range(scan.sae.n_latents)] if whole else [*dict.fromkeys(best + scan.controls)]
    result.keep(scan.name, scan.source, scan.sae, kept, scan.controls)
    described = {
        "best": best,
        "dose": dose,
        "labels": [*map(survey.label, kept)],
        "examples": [*map(survey.examples, kept)] if quoted else None,
    }
    result.saes[scan.name] = result.saes[scan.name].model_copy(update=described)
    if whole and scan.sae.separable:
        for matrix in (f"sae.{scan.name}.encoder", f"sae.{scan.name}.decoder"):
            result.tensors[matrix] = result.tensors[matrix].astype(np.float16)


def _fidelity(model: LanguageModel, sae: Sae, texts: Sequence[str]) -> dict[str, Any]:
    """On test documents. An SAE that scales or centres each token cannot be judged so."""
    if sae.decoder_bias is None or not (
        documents := openings(model, texts, "test")[:_JUDGED_DOCUMENTS]
    ):
        return {}
    return {
        "explained_variance": explained_variance(model, sae, documents),
        "loss_recovered": unless_served(lambda: loss_recovered(model, sae, documents)),
    }


def _learning(
    model: LanguageModel,
    scans: dict[int, _Scan],
    groups: Groups,
    mentions: Sequence[Snippet],
    texts: Sequence[str],
) -> dict[str, dict[str, Figure]]:
    """At each snapshot, the latents are chosen anew on train, and judged on test."""
    documents, points = openings(model, texts, "test")[:_JUDGED_DOCUMENTS], {}
    for n_tokens, scan in scans.items():
        names = _read(model, mentions, scan.sae.layer)
        point = {
            kind: groups.on_test(scan.sae.encode(names, scan.best[kind][:1]).numpy() > 0, sign)
            for kind, sign in SIGNS.items()
        }
        if documents:
            point["explained_variance"] = explained_variance(model, scan.sae, documents)
        points[str(n_tokens)] = point
    return points


def _learning_curves(points: dict[str, dict[str, Figure]]) -> Plot:
    """If separation still rises at the end, more tokens would help."""
    series = []
    for name in (*SIGNS, "explained_variance"):
        values = {
            n: point[name]["value"] for n, point in points.items() if "value" in point.get(name, {})
        }
        label = f"{name}: separation" if name in SIGNS else "explained variance"
        series.append(Series(name=label, x=[*map(float, values)], y=[*values.values()]))
    title = "The SAE during its training, on the test split"
    return Plot(title=title, x_label="training tokens", y_label="share", series=series)


def _scan(
    model: LanguageModel,
    source: str,
    sae: Sae,
    groups: Groups,
    mentions: Sequence[Snippet],
    documents: Sequence[Snippet],
) -> _Scan:
    names = _read(model, mentions, sae.layer)
    rates = groups.rates(torch.cat([sae.encode(x) > 0 for x in names.split(256)]).numpy())
    words, capitalised = _word_ends(model, documents, sae.layer)
    fired = torch.cat([sae.encode(x) > 0 for x in words.split(256)]).numpy()
    # Encyclopedia text is full of names, and these latents ought to fire on names.
    background = fired[~capitalised].mean(0)
    best = {k: separation.ranked(rates, background, sign)[:_BEST_KEPT] for k, sign in SIGNS.items()}
    if not best["known"]:
        raise CannotFit(f"Every latent of {source} fires on 2% or more of general text.")
    controls = separation.controls(rates, background, _CONTROLS)
    return _Scan(source, sae, rates, background, fired.mean(0), best, controls)


def _read(model: LanguageModel, names: Sequence[Snippet], layer: int) -> torch.Tensor:
    """[names, d_model]"""
    return model.streams(f"Reading names at layer {layer}", names, [layer])[:, 0]


def _word_ends(
    model: LanguageModel, documents: Sequence[Snippet], layer: int
) -> tuple[torch.Tensor, np.ndarray]:
    """The stream [words, d_model] at the last token of random words, and which have a capital."""
    captures = model.capture(f"Reading text at layer {layer}", documents, [layer])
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
    return torch.stack([captures[index].stream[row, 0] for index, row, _ in drawn]), capitalised


def _figures(
    model: LanguageModel, scan: _Scan, kind: str, groups: Groups, mentions: Sequence[Snippet]
) -> dict[str, Figure]:
    names, sign = _read(model, mentions, scan.sae.layer), SIGNS[kind]
    values = scan.sae.encode(names, scan.best[kind][:1])[:, 0].numpy()
    random_fired = scan.sae.encode(names, scan.controls).numpy() > 0
    return {
        **_on_test(groups, values, kind),
        "separation_of_random_latents": groups.on_test(random_fired, sign),
        "separation_by_type": {t: groups.on_test(values > 0, sign, [t]) for t in groups.types},
    }


def _in_questions(run: Calibration, sae: Sae, latent: int, kind: str) -> dict[str, Figure]:
    """On the served model, with names in chat questions and its own labels."""
    groups, prompts = Groups.of(run.labelled), {each.task.unit: each.prompt for each in run.read}
    names = [prompts[each.entity.name].up_to_name() for each in groups.entities]
    values = sae.encode(_read(run.model, names, sae.layer), [latent])[:, 0].numpy()
    return _on_test(groups, values, kind)


def _on_test(groups: Groups, values: np.ndarray, kind: str) -> dict[str, Figure]:
    test = np.flatnonzero(groups.splits == "test")
    labels = groups.known[test] == (kind == "known")
    return {
        "separation": groups.on_test(values > 0, SIGNS[kind]),
        "auroc_within_type": auroc(labels, values[test], test, groups.kinds[test]),
    }


def _layer_curves(scans: Sequence[_Scan], groups: Groups) -> Plot:
    scans = sorted(scans, key=lambda scan: scan.sae.layer)
    layers, series = [float(scan.sae.layer) for scan in scans], []
    for kind, sign in SIGNS.items():
        by_layer = [separation.scores(scan.rates, sign) for scan in scans]
        max_min = [float(each.min(0).max()) for each in by_layer]
        series.append(Series(name=f"{kind}: MaxMin", x=layers, y=max_min))
        for index, name in enumerate(groups.types):
            best = [float(np.sort(each[index])[-5:].mean()) for each in by_layer]
            series.append(Series(name=f"{kind}: five best, {name}", x=layers, y=best))
    title = "Separation by layer on train, before the background filter"
    return Plot(title=title, x_label="layer", y_label="separation score", series=series)


def _scatter(scan: _Scan, kind: str) -> Plot:
    points = scan.rates.mean(0).round(2)
    x, y = np.unique(points, axis=1).tolist()
    chosen = points[:, scan.best[kind][:1]].tolist()
    return Plot(
        title=f"Firing rates at layer {scan.sae.layer} on train, averaged over types",
        x_label="on known entities",
        y_label="on unknown entities",
        series=[
            DIAGONAL,
            Series(name="all latents", x=x, y=y, style="cloud"),
            Series(name=f"the {kind} latent", x=chosen[0], y=chosen[1], style="dots"),
        ],
    )
