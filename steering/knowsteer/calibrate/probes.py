"""The one fitter of linear models, and the cross-validated probes that are made with it."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import Head, Manifest, Probe, Profile, Readout, Term
from knowsteer.models.loading import best_device
from knowsteer.scoring.scores import Scorer
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.splits import split_of
from knowsteer_common.statistics import ranking

# Folds 1 to 4 are the train split. Validation is a fold of its own, as it has its own wordings.
VALIDATION, TEST = 0, 5
PENALTIES = (50.0, 600.0, 3000.0)  # On standardised features, against the summed loss.
_TOGETHER = 3
_HEAD_PENALTY, _LEAST_SPREAD = 1.7, 0.1

Features = Callable[[int], np.ndarray]  # A layer -> [rows, d_model]
Loss = Callable[[Tensor], Tensor]  # Scores [rows, outputs] -> their summed loss.
Tensors = dict[str, np.ndarray]
Rows = list[tuple[dict[str, float], bool]]  # Of a head: named features, and a label.


class CannotFit(KnowsteerError):
    """The data or the model give a stage too little to work with."""


def fold_of(unit: str) -> int:
    if (split := split_of(unit)) == "train":
        return random.Random(f"fold {unit.casefold()}").randrange(1, TEST)
    return VALIDATION if split == "validation" else TEST


def fit_linear(
    features: np.ndarray, loss: Loss, penalty: float, *, outputs: int = 1, floor: float = 1e-6
) -> tuple[np.ndarray, np.ndarray]:
    """Weights [width, outputs] and biases [outputs] for the features as they are given.

    The penalty is on the squared weights of standardised features. No spread counts as less
    than `floor`.
    """
    x = torch.tensor(features, dtype=torch.float32, device=best_device())
    centre, spread = x.mean(0), x.std(0, correction=0).clamp(min=floor)
    x.sub_(centre).div_(spread)
    solution = x.new_zeros(x.shape[1] + 1, outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [solution],
        max_iter=100,
        history_size=10,
        tolerance_change=1e-6,
        line_search_fn="strong_wolfe",
    )

    def total() -> Tensor:
        optimizer.zero_grad()
        weights, biases = solution[:-1], solution[-1]
        value = (loss(x @ weights + biases) + penalty * weights.square().sum()) / len(x)
        value.backward()
        return value

    optimizer.step(total)
    weights = solution.detach()[:-1] / spread[:, None]
    return weights.cpu().numpy(), (solution.detach()[-1] - centre @ weights).cpu().numpy()


def logistic(labels: np.ndarray, sizes: np.ndarray | None = None) -> Loss:
    """Labels lie in 0..1. With `sizes`, an example has so many rows, and its highest one counts."""
    targets = torch.tensor(labels, dtype=torch.float32, device=best_device())
    owners = None if sizes is None else torch.repeat_interleave(targets.new_tensor(sizes).long())

    def loss(scores: Tensor) -> Tensor:
        odds = scores[:, 0]
        if owners is not None:
            odds = targets.scatter_reduce(0, owners, odds, "amax", include_self=False)
        return binary_cross_entropy_with_logits(odds, targets, reduction="sum")

    return loss


def scaling(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Platt's scale and bias. His softened labels keep a few rows from giving certainty."""
    positives, negatives = labels.sum(), (1.0 - labels).sum()
    soft = labels * (positives + 1) / (positives + 2) + (1.0 - labels) / (negatives + 2)
    weights, biases = fit_linear(scores[:, None], logistic(soft), 1e-4)
    return weights.item(), biases.item()


@dataclass(frozen=True)
class Examples:
    """What a probe learns from. Nothing is learnt from those of the test fold."""

    features: Features
    labels: np.ndarray  # In 0..1.
    folds: np.ndarray
    strata: np.ndarray | None = None  # If given, examples are compared only within one.
    sizes: np.ndarray | None = None  # Each one's rows of features, if it can have several.
    regressed: np.ndarray | None = None  # Numbers to learn by least squares, in the labels' place.

    @property
    def seen(self) -> np.ndarray:
        return np.asarray(self.folds != TEST)

    def across(self, layers: Sequence[int]) -> np.ndarray:
        return np.hstack([*map(self.features, layers)])

    def pooled(self, scores: np.ndarray) -> np.ndarray:
        if self.sizes is None:
            return scores
        return np.maximum.reduceat(scores, self.sizes.cumsum() - self.sizes)

    def learn(self, features: np.ndarray, chosen: np.ndarray, penalty: float) -> np.ndarray:
        """[width] from the chosen examples."""
        sizes = None if self.sizes is None else self.sizes[chosen]
        features = features[chosen if self.sizes is None else chosen.repeat(self.sizes)]
        if self.regressed is None:
            return fit_linear(features, logistic(self.labels[chosen], sizes), penalty)[0][:, 0]
        targets = torch.tensor(self.regressed[chosen, None], device=best_device()).float()
        return fit_linear(features, lambda x: (x - targets).square().sum() / 8, penalty)[0][:, 0]

    def merit(self, scores: np.ndarray) -> float:
        """The AUROC of the seen examples' scores; across strata if none holds both labels."""
        for strata in (self.strata, None):
            within = None if strata is None else strata[self.seen]
            value = ranking(self.labels[self.seen] > 0.5, scores, within)(np.ones(len(scores)))
            if np.isfinite(value):
                break
        return round(value, 3)

    def check(self, title: str) -> None:
        if any(len({*self.labels[self.seen & (self.folds != f)]}) < 2 for f in range(TEST)):
            labels = self.labels[self.seen]
            raise CannotFit(
                f"Cannot fit {title}: {(labels > 0.5).sum()} of its {len(labels)} examples are "
                "positive. Give more text or entities, both famous and obscure."
            )


Learner = Callable[[np.ndarray, np.ndarray], np.ndarray]  # As `Examples.learn`.


@dataclass(frozen=True)
class Folded:
    """Probes that give log-odds, by fold. Each was fitted without its fold.

    That of the test fold is the mean of the others, and is the one that is served.
    """

    layers: Sequence[int]
    learn: Learner
    weights: np.ndarray  # [folds, layers * d_model]
    biases: np.ndarray  # [folds]
    held_out: np.ndarray  # Each seen example's log-odds, by the probe of its fold.
    merit: float

    def factor(self, name: str, fold: int = TEST) -> tuple[Probe, Tensors]:
        return stored(name, self.layers, self.weights[fold], float(self.biases[fold]))

    def odds(self, features: Features) -> np.ndarray:
        rows = np.hstack([*map(features, self.layers)])
        return np.asarray(rows @ self.weights[TEST] + self.biases[TEST])


def stored(
    name: str, layers: Sequence[int], weights: np.ndarray, bias: float
) -> tuple[Probe, Tensors]:
    """As a profile holds it. Its tensors are called NAME.LAYER."""
    first, *others = terms = [Term(weight=f"{name}.{layer}", layer=layer) for layer in layers]
    parts = np.split(weights.astype(np.float32), len(terms))
    tensors = {term.weight: part for term, part in zip(terms, parts, strict=True)}
    return Probe(**dict(first), bias=bias, plus=others or None), tensors


def cross_validated(examples: Examples, layers: Sequence[int], learn: Learner) -> Folded:
    """What the probes say of examples that they did not see scales them to probabilities."""
    features, seen = examples.across(layers), examples.seen
    weights = np.array([learn(features, seen & (examples.folds != f)) for f in range(TEST)])
    scores = examples.pooled(features @ weights.T)[seen]
    centres = scores.mean(0)
    held_out = (scores - centres)[range(len(scores)), examples.folds[seen]]
    scale, bias = scaling(held_out, examples.labels[seen])
    weights, biases = scale * weights, bias - scale * centres
    weights, biases = np.vstack([weights, weights.mean(0)]), np.append(biases, biases.mean())
    return Folded(layers, learn, weights, biases, scale * held_out + bias, examples.merit(held_out))


def fit_probe(title: str, examples: Examples, layers: Sequence[int]) -> Folded:
    """On all these layers together, with the penalty that does best on the validation split."""
    examples.check(title)
    features, judged = examples.across(layers), examples.folds == VALIDATION

    def miss(penalty: float) -> float:
        weights = examples.learn(features, examples.seen & ~judged, penalty)
        scores, labels = examples.pooled(features @ weights)[judged], examples.labels[judged]
        scale, bias = scaling(scores, labels)
        odds = max(scale, 0) * scores + bias
        return float(np.sum(np.logaddexp(0, odds) - labels * odds))

    penalty = min(PENALTIES, key=miss) if len({*examples.labels[judged]}) > 1 else PENALTIES[1]
    return cross_validated(examples, layers, partial(examples.learn, penalty=penalty))


def choose_probe(
    title: str, examples: Examples, layers: Sequence[int], *, wide: bool = False
) -> tuple[Folded, dict[int, float]]:
    """On the best layer, or if `wide` perhaps on the best few. Also each layer's own merit."""
    examples.check(title)
    learn = partial(examples.learn, penalty=PENALTIES[1])
    curve = {
        n: cross_validated(examples, [n], learn).merit for n in tqdm(layers, f"Fitting {title}")
    }
    ranked = sorted(layers, key=lambda layer: -curve[layer])
    tried = [ranked[:1], sorted(ranked[:_TOGETHER])][: 1 + wide]
    return max((fit_probe(title, examples, own) for own in tried), key=lambda p: p.merit), curve


def fit_head(stage: str, rows: Rows) -> Head:
    """A small logistic model on named features. One that a row lacks counts as 0."""
    names = sorted({name for features, _ in rows for name in features})
    values = np.array([[features.get(name, 0.0) for name in names] for features, _ in rows], float)
    labels = np.array([label for _, label in rows])
    if len({*labels}) < 2:
        raise CannotFit(f"Cannot fit {stage}: a head has only one kind of example. Give more data.")
    weights, bias = fit_linear(values, logistic(labels), _HEAD_PENALTY, floor=_LEAST_SPREAD)
    rounded = weights[:, 0].astype(float).round(6).tolist()
    return Head(weights=dict(zip(names, rounded, strict=True)), bias=bias.item())


def left_out(
    probe: Folded, examples: Examples, kinds: np.ndarray, judged: Features
) -> dict[str, np.ndarray]:
    """For each named kind of example: the scores of a probe that learnt only from the others."""
    features, rows = examples.across(probe.layers), np.hstack([*map(judged, probe.layers)])
    others = {str(kind): examples.seen & (kinds != kind) for kind in np.unique(kinds) if kind}
    return {
        kind: rows @ probe.learn(features, chosen)
        for kind, chosen in others.items()
        if len({*examples.labels[chosen]}) > 1
    }


def served(
    readout: Readout,
    tensors: Mapping[str, np.ndarray],
    catalog: Catalog,
    features: Features,
    entropy: np.ndarray | None = None,
) -> np.ndarray:
    """[rows] A new readout's values, from the server's own `Scorer`. `catalog` lends its SAEs."""
    saes = catalog.profile.manifest.saes
    manifest = Manifest(model="", shape=catalog.shape, saes=saes, readouts={"new": readout})
    catalog = replace(catalog, profile=Profile(manifest, {**catalog.profile.tensors, **tensors}))
    scorer = Scorer(("new",), catalog, False)
    columns: list[np.ndarray] = [features(t.layer) @ tensors[t.weight] for t in catalog.terms]
    if scorer.entropy:
        assert entropy is not None
        columns.append(entropy)
    for name, latent in scorer.latents:
        sae = catalog.saes[name]
        chunks = torch.as_tensor(features(sae.layer)).split(1024)
        columns.append(torch.cat([sae.encode(chunk, [latent])[:, 0] for chunk in chunks]).numpy())
    return np.array([scorer.value("new", row) for row in scorer.rows(np.column_stack(columns), [])])
