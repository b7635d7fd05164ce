"""Cross-validated logistic probes, in which an example scores as the highest of its tokens."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from knowsteer.calibrate.fit.probes import scaling
from knowsteer.models.loading import best_device
from knowsteer_common.errors import KnowsteerError

FOLDS = 5  # Fold 0 is the validation split, whose wordings no other fold has.
PENALTIES = (50.0, 600.0, 3000.0)  # On standardised features, against the summed loss.


@dataclass(frozen=True)
class Folded:
    """Probes that give log-odds: one fitted without each fold, and last their mean."""

    weights: Tensor  # [FOLDS + 1, layers, d_model]
    biases: Tensor  # [FOLDS + 1]


def fit_probe(title: str, examples: list[Tensor], targets: np.ndarray, folds: np.ndarray) -> Folded:
    """Each example is [tokens, layers, d_model]. The penalty is chosen on fold 0."""
    for fold in range(FOLDS):
        if len(set(targets[folds != fold] > 0.5)) < 2:
            raise KnowsteerError(
                f"Cannot fit {title}: {(targets > 0.5).sum()} of its {len(targets)} examples are "
                "positive. Give more entities and questions, some of which the model knows."
            )
    problem, judged = _Problem(examples, targets), folds == 0

    def miss(solution: Tensor) -> float:
        scores = problem.scores(solution).cpu().double().numpy()[judged]
        scale, bias = scaling(scores, targets[judged])
        odds = max(scale, 0) * scores + bias
        return float(np.sum(np.logaddexp(0, odds) - targets[judged] * odds))

    tried = {penalty: problem.solve(~judged, penalty) for penalty in PENALTIES}
    best = min(tried, key=lambda p: miss(tried[p])) if judged.any() else PENALTIES[1]
    solutions = [tried[best], *(problem.solve(folds != fold, best) for fold in range(1, FOLDS))]
    unseen = torch.stack([*map(problem.scores, solutions)]).cpu().numpy()[folds, range(len(folds))]
    scale, bias = scaling(unseen, targets)
    stacked = scale * torch.stack([*solutions, torch.stack(solutions).mean(0)])
    weights = stacked[:, :-1] / problem.spread
    biases = stacked[:, -1] - weights @ problem.centre + bias
    return Folded(weights.unflatten(1, examples[0].shape[1:]).cpu(), biases.cpu())


class _Problem:
    """A solution is the weights on standardised features, followed by the bias."""

    def __init__(self, examples: list[Tensor], targets: np.ndarray) -> None:
        device = best_device()
        self._tokens = tokens = torch.cat(examples).flatten(1).to(device, torch.float32)
        self.centre, self.spread = tokens.mean(0), tokens.std(0) + 1e-6
        tokens.sub_(self.centre).div_(self.spread)
        sizes = torch.tensor([*map(len, examples)], device=device)
        self._owners = torch.repeat_interleave(sizes)
        self._targets = torch.tensor(targets, dtype=torch.float32, device=device)

    def scores(self, solution: Tensor) -> Tensor:
        each = self._tokens @ solution[:-1] + solution[-1]
        empty = torch.zeros_like(self._targets)
        return empty.scatter_reduce(0, self._owners, each, "amax", include_self=False)

    def solve(self, rows: np.ndarray, penalty: float) -> Tensor:
        counted = torch.tensor(rows).to(self._targets)
        solution = self._tokens.new_zeros(self._tokens.shape[1] + 1).requires_grad_()
        optimizer = torch.optim.LBFGS([solution], max_iter=40, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            missed = binary_cross_entropy_with_logits(
                self.scores(solution), self._targets, counted, reduction="sum"
            )
            total: Tensor = (missed + penalty * solution[:-1].square().sum()) / counted.sum()
            total.backward()
            return total

        optimizer.step(loss)
        return solution.detach()
