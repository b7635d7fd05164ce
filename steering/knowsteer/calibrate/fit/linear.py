"""Linear models on standardised features. Large ones are fitted on the accelerator, if any."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from knowsteer.models.loading import best_device

_LARGE = 2**22  # Values, below which a fit takes less time than moving it would.
_STEPS, _TOLERANCE = 300, 1e-3


def logistic(features: np.ndarray, labels: np.ndarray, c: float) -> np.ndarray:
    """[width] With the two classes weighed alike. `c` is scikit-learn's inverse penalty."""
    if device := _device_for(features):
        x, y = (torch.as_tensor(each, device=device).float() for each in (features, labels))
        return _logistic(x, y, c).cpu().numpy()
    model = LogisticRegression(C=c, class_weight="balanced", max_iter=_STEPS, tol=_TOLERANCE)
    return np.asarray(model.fit(features, labels).coef_.ravel())


def ridge(features: np.ndarray, targets: np.ndarray, alpha: float) -> np.ndarray:
    """[width] The features must be centred."""
    if device := _device_for(features):
        x, y = (torch.as_tensor(a, dtype=torch.float32, device=device) for a in (features, targets))
        gram = x.T @ x
        gram.diagonal().add_(alpha)
        weight: Tensor = torch.linalg.solve(gram, x.T @ (y - y.mean()))
        return weight.cpu().numpy()
    return np.asarray(Ridge(alpha).fit(features, targets).coef_.ravel())


def _device_for(features: np.ndarray) -> torch.device | None:
    device = best_device()
    return device if device.type != "cpu" and features.size >= _LARGE else None


def _logistic(x: Tensor, y: Tensor, c: float) -> Tensor:
    """scikit-learn's loss and solver."""
    balance = torch.where(y > 0, 0.5 / y.mean(), 0.5 / (1 - y.mean()))
    weight, bias = (x.new_zeros(size, requires_grad=True) for size in (x.shape[1], 1))
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_STEPS, tolerance_grad=_TOLERANCE, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        misfit = binary_cross_entropy_with_logits(x @ weight + bias, y, balance)
        value = misfit + weight.square().sum() / (2 * c * len(x))
        value.backward()
        return value

    optimizer.step(loss)
    return weight.detach()
