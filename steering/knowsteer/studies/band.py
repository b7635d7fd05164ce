"""The experiment of Ahdritz et al. (2024): epistemic against aleatoric tokens of like entropy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor, nn

from knowsteer.calibrate.collect.activations import Activations, candidate_layers
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.collect.tokens import Tokens
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.descent import descend
from knowsteer.calibrate.fit.metrics import balanced
from knowsteer.calibrate.fit.probes import Examples
from knowsteer.models.loading import best_device
from knowsteer.studies.bet_ft import tuned_entropy
from knowsteer.studies.iclt import iclt_scores
from knowsteer_common.charts import Chart
from knowsteer_common.curves import roc_plot
from knowsteer_common.statistics import auroc, ranking, roc_curve

BAND, GAP_SURE, GAP_SAME, NO_GAP_SURE = (2.0, 3.0), 0.2, 0.1, 0.5  # Entropies, in nats.
_ICLT_PROMPTS = 40
Method = Callable[["Task"], np.ndarray]  # Higher means epistemic.


@dataclass(frozen=True)
class Task:
    tokens: Tokens
    labels: np.ndarray  # True for epistemic.

    def __getitem__(self, rows: np.ndarray) -> "Task":
        return Task(self.tokens[rows], self.labels[rows])

    def split(self, name: str) -> "Task":
        return self[self.tokens.splits == name]

    def even(self, *, by_token: bool) -> "Task":
        """Equal classes, and if `by_token` for each last token, so that it gives nothing away."""
        return self[balanced(self.labels, self.tokens.ids if by_token else None)]


def in_band(documents: Sequence[Activations], *, gap: bool) -> Task:
    tokens = Tokens.of(documents)
    own, theirs = tokens.entropy, tokens.reference_entropy
    labels = theirs < (GAP_SURE if gap else NO_GAP_SURE)
    clear = labels | (np.abs(theirs - own) <= GAP_SAME) | (not gap)
    return Task(tokens, labels)[clear & (BAND[0] <= own) & (own < BAND[1])]


def band_study(
    model: LanguageModel,
    domains: dict[str, list[Activations]],
    served: Callable[[Tokens], np.ndarray],
) -> tuple[dict[str, Any], list[Chart]]:
    """Every method learns from the domain "text", and is tested on the others too."""
    documents, layers = domains["text"], candidate_layers(model.shape.n_layers)
    tuned = tuned_entropy(model, documents)
    shared: dict[str, Method] = {
        "regression": _regression(documents, layers),
        "served": lambda task: served(task.tokens),
        "bet": lambda task: -task.tokens.entropy,
        "bet_ft": lambda task: -tuned(task.tokens),
    }
    figures: dict[str, Any] = {}
    charts: list[Chart] = []
    for name, gap in (("gap", True), ("no_gap", False)):
        tests = {domain: in_band(read, gap=gap) for domain, read in domains.items()}
        whole, tests["text"] = tests["text"], tests["text"].split("test")
        figures[name] = {}
        for balancing, by_token in (("token_balanced", True), ("class_balanced", False)):
            train = whole.split("train").even(by_token=by_token)
            methods = _probes(train, whole.split("validation"), layers) | shared
            tasks = {domain: task.even(by_token=by_token) for domain, task in tests.items()}
            figures[name][balancing] = {
                "train_tokens": len(train.labels),
                **{domain: _figures(task, methods) for domain, task in tasks.items()},
            }
            if gap and by_token and len((task := tasks["text"]).labels):
                title = "the band's methods, on balanced test tokens with a gap"
                charts.append(
                    roc_plot(title, task.labels, {k: m(task) for k, m in methods.items()})
                )
        if gap:
            figures["iclt"] = _iclt(model, tests["text"].even(by_token=True))
    return figures, charts


def _figures(task: Task, methods: dict[str, Method]) -> dict[str, Any]:
    if not len(task.labels):
        return {"n": 0}
    scores = {name: method(task) for name, method in methods.items()}
    return {
        name: auroc(task.labels, values, task.tokens.owners)
        | {"best_accuracy": best_accuracy(task.labels, values)}
        for name, values in scores.items()
    }


def best_accuracy(labels: np.ndarray, scores: np.ndarray) -> float:
    """With the threshold that suits these very rows, which flatters the score."""
    false, true = roc_curve(labels, scores)
    return round(float((true * labels.mean() + (1 - false) * (1 - labels.mean())).max()), 3)


def _iclt(model: LanguageModel, task: Task) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    sides = [rng.permutation(np.flatnonzero(task.labels == side)) for side in (False, True)]
    task = task[np.sort(np.concatenate([rows[: _ICLT_PROMPTS // 2] for rows in sides]))]
    places = zip(task.tokens.owners, task.tokens.positions, strict=True)
    prompts = [task.tokens.passages[owner].passage.tokens[: at + 1] for owner, at in places]
    scores = -np.array(iclt_scores(model, prompts))
    return _figures(task, {"iclt": lambda _: scores, "bet": lambda _: -task.tokens.entropy})


def _probes(train: Task, held: Task, layers: Sequence[int]) -> dict[str, Method]:
    """The paper's two, fitted on balanced tokens. Validation has too few tokens to thin."""
    if not len(train.labels) or len(set(held.labels)) < 2:
        return {}
    examples = Examples(
        np.concatenate([train.labels, held.labels]),
        np.repeat(["train", "validation"], [len(train.labels), len(held.labels)]),
        lambda layer: np.vstack([train.tokens.features(layer), held.tokens.features(layer)]),
    )
    recipe = probes.choose("the band's probe", examples, layers)
    weights = recipe.fit(examples, examples.splits == "train")
    return {
        "linear": lambda task: probes.apply(weights, task.tokens.features),
        "mlp": _mlp(train, held, recipe.layers[0]),
    }


def _mlp(train: Task, held: Task, layer: int) -> Method:
    device = best_device()
    raw = torch.as_tensor(train.tokens.features(layer), device=device)
    centre, spread = raw.mean(0), raw.std(0) + 1e-6

    def inputs(task: Task) -> Tensor:
        return (torch.as_tensor(task.tokens.features(layer), device=device) - centre) / spread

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
    return lambda task: model(inputs(task))[:, 0].cpu().numpy()


def _regression(documents: Sequence[Activations], layers: Sequence[int]) -> Method:
    """A linear estimate of the log ratio of the two entropies.

    Unlike the paper's probes it learns from every unsure token, and not from the few in the band.
    """
    tokens = Tokens.of(documents)
    tokens = tokens[(tokens.splits != "test") & (tokens.entropy >= BAND[0] / 2)].at_most()
    target, train = (
        np.log((tokens.reference_entropy + 0.1) / tokens.entropy),
        tokens.splits == "train",
    )
    if train.all() or not train.any():
        return lambda task: np.zeros(len(task.labels))
    trials = []
    for layer in layers:
        features = tokens.features(layer)
        spread = features[train].std(0) + 1e-6
        for penalty in (0.1, 1.0):
            model = Ridge(penalty * train.sum()).fit(features[train] / spread, target[train])
            error = np.square(model.predict(features[~train] / spread) - target[~train]).mean()
            trials.append((error, {layer: -model.coef_ / spread}))
    weights = min(trials, key=lambda trial: trial[0])[1]
    return lambda task: probes.apply(weights, task.tokens.features)
