"""Fitting the factors of a readout, and scaling them to probabilities on validation data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from tqdm import tqdm

from knowsteer.artifacts.profile import Latent, LatentProbe, Probe, Term
from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate.collect.activations import Activations
from knowsteer.calibrate.fit.linear import logistic, ridge
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.statistics import ranking

Features = Callable[[int], np.ndarray]  # A layer -> [rows, d_model]
Weights = dict[int, np.ndarray]  # By layer: [d_model]
_PENALTIES = (1e-3, 1e-4, 1e-2)  # scikit-learn's C, on standardised features.
_FOLDS, _TOGETHER = 5, 3


@dataclass(frozen=True)
class Examples:
    """Rows with a yes-or-no label."""

    labels: np.ndarray
    splits: np.ndarray
    features: Features
    strata: np.ndarray | None = None  # If given, rows are compared only within one.
    # Give these where rows are few: choices are then cross-validated over train and validation.
    units: np.ndarray | None = None
    targets: np.ndarray | None = None  # Softer labels, to regress on in their place.

    def merit(self, scores: np.ndarray, rows: np.ndarray) -> float:
        """AUROC on these rows; across strata if none of them holds both labels."""
        for strata in (self.strata, None):
            within = None if strata is None else strata[rows]
            value = ranking(self.labels[rows], scores[rows], within)(np.ones(rows.sum()))
            if np.isfinite(value):
                break
        return value

    def check(self, title: str) -> None:
        for split in ("train", "validation"):
            labels = self.labels[self.splits == split]
            if len(set(labels)) < 2:
                raise KnowsteerError(
                    f"Cannot fit {title}: the {split} split has {labels.sum()} positive rows "
                    f"among {len(labels)}. Give more entities or text."
                )


def name_examples(questions: Sequence[Activations]) -> Examples:
    """A row for each question, at its name's last token. The label is whether that is known."""
    pairs = [(each, each.asked) for each in questions if each.asked]
    return Examples(
        labels=np.array([asked.about.known for _, asked in pairs], bool),
        splits=np.array([each.split for each, _ in pairs]),
        features=lambda layer: torch.stack(
            [a.at(layer, q.prompt.name_end) for a, q in pairs]
        ).numpy(),
        strata=np.array([asked.about.entity.type for _, asked in pairs]),
        units=np.array([asked.about.entity.name for _, asked in pairs]),
    )


@dataclass(frozen=True)
class Factor:
    """One factor of a readout, with what it takes to compute it outside the server."""

    probe: Probe | LatentProbe
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    saes: dict[str, Sae] = field(default_factory=dict)

    def chance(self, features: Features) -> np.ndarray:
        probe = self.probe
        if isinstance(probe, Probe):
            value = apply({t.layer: self.tensors[t.weight] for t in probe.terms()}, features)
        else:
            value = probe.scale * _activations(self.saes[probe.of.sae], probe.of.latent, features)
        return np.asarray(expit(value + probe.bias))


def product(factors: Iterable[Factor], features: Features) -> np.ndarray:
    """A readout's score."""
    return np.asarray(np.prod([factor.chance(features) for factor in factors], axis=0))


@dataclass(frozen=True)
class Recipe:
    """A linear probe's settings."""

    layers: tuple[int, ...]
    penalty: float = _PENALTIES[0]
    curve: dict[int, float] = field(default_factory=dict)  # The merit of each layer alone.

    def fit(self, examples: Examples, rows: np.ndarray) -> Weights:
        features = np.hstack([examples.features(layer)[rows] for layer in self.layers])
        spread = features.std(0) + 1e-6
        features -= features.mean(0)
        features /= spread
        if examples.targets is None:
            weight = logistic(features, examples.labels[rows], self.penalty)
        else:
            weight = ridge(features, examples.targets[rows], len(self.layers) / self.penalty)
        return dict(zip(self.layers, np.split(weight / spread, len(self.layers)), strict=True))


def apply(weights: Weights, features: Features) -> np.ndarray:
    return np.asarray(sum(features(layer) @ weight for layer, weight in weights.items()))


def choose(title: str, examples: Examples, layers: Sequence[int], *, wide: bool = False) -> Recipe:
    """The best layer, then the best penalty. If `wide`, the best few layers together may win."""
    examples.check(title)
    tried = tqdm(layers, f"Fitting {title}")
    curve = {layer: _held_out_merit(Recipe((layer,)), examples) for layer in tried}
    ranked = sorted(layers, key=lambda layer: -curve[layer])
    recipes = [
        Recipe(tuple(sorted(ranked[:count])), penalty, curve)
        for count in ((1, _TOGETHER) if wide else (1,))
        for penalty in _PENALTIES
    ]
    merits = [curve[ranked[0]], *(_held_out_merit(recipe, examples) for recipe in recipes[1:])]
    return recipes[int(np.argmax(merits))]


def _held_out_merit(recipe: Recipe, examples: Examples) -> float:
    stored = {layer: examples.features(layer) for layer in recipe.layers}
    examples = replace(examples, features=stored.__getitem__)
    train, judged = examples.splits == "train", examples.splits == "validation"
    if examples.units is None:
        return examples.merit(apply(recipe.fit(examples, train), examples.features), judged)
    judged |= train
    rows, scores = np.flatnonzero(judged), np.zeros(len(judged))
    folds = GroupKFold(min(_FOLDS, len(set(examples.units[rows]))))
    for seen, unseen in folds.split(rows, groups=examples.units[rows]):
        if len(set(examples.labels[rows[seen]])) == 2:
            values = apply(recipe.fit(examples, rows[seen]), examples.features)
            scores[rows[unseen]] = values[rows[unseen]] - values[rows[seen]].mean()
    return examples.merit(scores, judged)


def scaling(values: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Platt's scale and bias. His softened targets keep a few rows from giving certainty."""
    positives, negatives = targets.sum(), (1 - targets).sum()
    soft = targets * (positives + 1) / (positives + 2) + (1 - targets) / (negatives + 2)
    centre, spread = values.mean(), values.std() + 1e-9
    standard = np.tile((values - centre) / spread, 2)[:, None]
    model = LogisticRegression(C=1e4)
    model.fit(standard, np.repeat([1, 0], len(values)), np.concatenate([soft, 1 - soft]))
    scale = float(model.coef_[0, 0] / spread)
    return scale, float(model.intercept_[0] - scale * centre)


def linear_factor(name: str, weights: Weights, examples: Examples) -> Factor:
    """Its tensors are called `probe.NAME.LAYER`."""
    rows = examples.splits == "validation"
    scale, bias = scaling(apply(weights, examples.features)[rows], examples.labels[rows] * 1.0)
    terms = [Term(weight=f"probe.{name}.{layer}", layer=layer) for layer in weights]
    tensors = {term.weight: (scale * weights[term.layer]).astype(np.float32) for term in terms}
    return Factor(Probe(**dict(terms[0]), bias=bias, plus=terms[1:] or None), tensors)


def fitted_factor(name: str, recipe: Recipe, examples: Examples) -> Factor:
    return linear_factor(name, recipe.fit(examples, examples.splits == "train"), examples)


def _activations(sae: Sae, latent: int, features: Features) -> np.ndarray:
    chunks = torch.as_tensor(features(sae.layer)).split(1024)
    return torch.cat([sae.encode(chunk, [latent])[:, 0] for chunk in chunks]).numpy()


def latent_factor(of: Latent, sae: Sae, examples: Examples) -> Factor:
    rows = examples.splits == "validation"
    values = _activations(sae, of.latent, examples.features)[rows]
    scale, bias = scaling(values, examples.labels[rows] * 1.0)
    return Factor(LatentProbe(of=of, scale=scale, bias=bias), saes={of.sae: sae})


def on_validation(factors: Mapping[str, Factor], examples: Examples) -> dict[str, float]:
    rows = examples.splits == "validation"
    return {
        name: round(examples.merit(factor.chance(examples.features), rows), 3)
        for name, factor in factors.items()
    }


def left_out(recipe: Recipe, examples: Examples, kinds: np.ndarray) -> dict[str, np.ndarray]:
    """For each kind of row, the scores of a probe that was trained on the other kinds."""
    scores = {}
    for kind in np.unique(kinds):
        rows = (examples.splits == "train") & (kinds != kind)
        if len(set(examples.labels[rows])) == len(set(examples.labels[kinds == kind])) == 2:
            scores[str(kind)] = apply(recipe.fit(examples, rows), examples.features)
    return scores
