"""The experiment of Ahdritz et al. (2024): epistemic against aleatoric tokens of like entropy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from knowsteer.calibrate import probes
from knowsteer.calibrate.activations import Activations, candidate_layers
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.probes import TEST, VALIDATION, CannotFit, Examples
from knowsteer.calibrate.protocols import balanced, descend
from knowsteer.calibrate.stages.epistemic.bet_ft import tuned_entropy
from knowsteer.calibrate.stages.epistemic.iclt import iclt_scores
from knowsteer.calibrate.tokens import Tokens
from knowsteer.models.loading import best_device
from knowsteer_common.charts import Chart
from knowsteer_common.curves import roc_plot
from knowsteer_common.statistics import auroc, ranking, roc_curve

BAND, GAP_SURE, GAP_SAME, NO_GAP_SURE = (2.0, 3.0), 0.2, 0.1, 0.5  # Entropies, in nats.
_ICLT_PROMPTS = 40
Method = Callable[["Band"], np.ndarray]  # Higher means epistemic.


@dataclass(frozen=True)
class Band:
    tokens: Tokens
    labels: np.ndarray  # True for epistemic.

    def __getitem__(self, rows: np.ndarray) -> "Band":
        return Band(self.tokens[rows], self.labels[rows])

    def of_folds(self, *folds: int) -> "Band":
        return self[np.isin(self.tokens.folds, folds)]

    def even(self, *, by_token: bool) -> "Band":
        """Equal classes, and if `by_token` for each last token, so that it gives nothing away."""
        return self[balanced(self.labels, self.tokens.ids if by_token else None)]


def in_band(documents: Sequence[Activations], *, gap: bool) -> Band:
    tokens = Tokens.of(documents)
    own, theirs = tokens.entropy, tokens.reference_entropy
    labels = theirs < (GAP_SURE if gap else NO_GAP_SURE)
    clear = labels | (np.abs(theirs - own) <= GAP_SAME) | (not gap)
    return Band(tokens, labels)[clear & (BAND[0] <= own) & (own < BAND[1])]


def band_study(
    model: LanguageModel,
    domains: dict[str, list[Activations]],
    served: Callable[[Tokens], np.ndarray],
    charts: list[Chart],
) -> dict[str, Any]:
    """Every method learns from the domain "text", and is tested on the others too.

    Its chart is added to `charts`.
    """
    documents, layers = domains["text"], candidate_layers(model.shape.n_layers)
    tuned = tuned_entropy(model, documents)
    shared: dict[str, Method] = {
        **_regression(documents, layers),
        "served": lambda band: served(band.tokens),
        "bet": lambda band: -band.tokens.entropy,
        "bet_ft": lambda band: -tuned(band.tokens),
    }
    figures: dict[str, Any] = {}
    for name, gap in (("gap", True), ("no_gap", False)):
        tests = {domain: in_band(read, gap=gap) for domain, read in domains.items()}
        whole, tests["text"] = tests["text"], tests["text"].of_folds(TEST)
        figures[name] = {}
        for balancing, by_token in (("token_balanced", True), ("class_balanced", False)):
            train = whole.of_folds(*range(1, TEST)).even(by_token=by_token)
            methods = _probes(train, whole.of_folds(VALIDATION), layers) | shared
            bands = {domain: band.even(by_token=by_token) for domain, band in tests.items()}
            figures[name][balancing] = {
                "train_tokens": len(train.labels),
                **{domain: _figures(band, methods) for domain, band in bands.items()},
            }
            if gap and by_token and len((band := bands["text"]).labels):
                title = "the band's methods, on balanced test tokens with a gap"
                charts.append(
                    roc_plot(title, band.labels, {k: m(band) for k, m in methods.items()})
                )
        if gap:
            figures["iclt"] = _iclt(model, tests["text"].even(by_token=True))
    return figures


def _figures(band: Band, methods: dict[str, Method]) -> dict[str, Any]:
    if not len(band.labels):
        return {"n": 0}
    scores = {name: method(band) for name, method in methods.items()}
    return {
        name: auroc(band.labels, values, band.tokens.owners)
        | {"best_accuracy": best_accuracy(band.labels, values)}
        for name, values in scores.items()
    }


def best_accuracy(labels: np.ndarray, scores: np.ndarray) -> float:
    """With the threshold that suits these very rows, which flatters the score."""
    false, true = roc_curve(labels, scores)
    return round(float((true * labels.mean() + (1 - false) * (1 - labels.mean())).max()), 3)


def _iclt(model: LanguageModel, band: Band) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    sides = [rng.permutation(np.flatnonzero(band.labels == side)) for side in (False, True)]
    band = band[np.sort(np.concatenate([rows[: _ICLT_PROMPTS // 2] for rows in sides]))]
    places = zip(band.tokens.owners, band.tokens.positions, strict=True)
    prompts = [band.tokens.snippets[owner].snippet.tokens[: at + 1] for owner, at in places]
    scores = -np.array(iclt_scores(model, prompts))
    return _figures(band, {"iclt": lambda _: scores, "bet": lambda _: -band.tokens.entropy})


def _probes(train: Band, held: Band, layers: Sequence[int]) -> dict[str, Method]:
    """The paper's two, fitted on balanced tokens. Validation has too few tokens to thin."""
    examples = Examples(
        lambda layer: np.vstack([train.tokens.features(layer), held.tokens.features(layer)]),
        np.concatenate([train.labels, held.labels]),
        np.concatenate([train.tokens.folds, held.tokens.folds]),
    )
    if len(set(held.labels)) < 2 or not (probe := _chosen("the band's probe", examples, layers)):
        return {}
    mlp = _mlp(train, held, probe.layers[0])
    return {"linear": lambda band: probe.odds(band.tokens.features), "mlp": mlp}


def _chosen(title: str, examples: Examples, layers: Sequence[int]) -> probes.Folded | None:
    try:
        return probes.choose_probe(title, examples, layers)[0]
    except CannotFit:
        return None


def _mlp(train: Band, held: Band, layer: int) -> Method:
    device = best_device()
    raw = torch.as_tensor(train.tokens.features(layer), device=device)
    centre, spread = raw.mean(0), raw.std(0) + 1e-6

    def inputs(band: Band) -> Tensor:
        return (torch.as_tensor(band.tokens.features(layer), device=device) - centre) / spread

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(len(centre), 2048), nn.ReLU(), nn.Dropout(0.1), nn.Linear(2048, 1)
    ).to(device)
    x, y, x_held = inputs(train), raw.new_tensor(train.labels), inputs(held)
    descend(
        model,
        lambda rows: nn.functional.binary_cross_entropy_with_logits(model(x[rows])[:, 0], y[rows]),
        len(x),
        lambda: ranking(held.labels, model(x_held)[:, 0].cpu().numpy())(np.ones(len(x_held))),
        lr=1e-4,
        epochs=10,
        batch=64,
    )
    return lambda band: model(inputs(band))[:, 0].cpu().numpy()


def _regression(documents: Sequence[Activations], layers: Sequence[int]) -> dict[str, Method]:
    """A linear estimate of the log ratio of the two entropies.

    Unlike the paper's probes it learns from every unsure token, and not from the few in the band.
    """
    tokens = Tokens.of(documents)
    tokens = tokens[(tokens.folds != TEST) & (tokens.entropy >= BAND[0] / 2)].at_most()
    ratios = np.log(tokens.entropy / (tokens.reference_entropy + 0.1))
    labels = tokens.reference_entropy < NO_GAP_SURE
    examples = Examples(tokens.features, labels, tokens.folds, regressed=ratios)
    probe = _chosen("the band's regression", examples, layers)
    return {"regression": lambda band: probe.odds(band.tokens.features)} if probe else {}
