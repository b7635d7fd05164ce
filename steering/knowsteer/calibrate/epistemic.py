"""The `epistemic` readout: doubt that a larger model would not have had (Ahdritz et al., 2024)."""

from collections.abc import Sequence

import numpy as np
import torch

from knowsteer.calibrate.observe import Observed
from knowsteer.calibrate.parts import Part
from knowsteer.calibrate.statistics import Examples, auroc, fit_probe
from knowsteer.calibrate.subject import Subject
from knowsteer.errors import KnowsteerError
from knowsteer.profile import Readout

# Next-token entropies, in nats. The paper's narrow band would leave most natural text unscored.
UNSURE, SURE = 1.0, 0.5


def check_reference(subject: Subject, reference: Subject) -> None:
    if subject.tokenizer.get_vocab() != reference.tokenizer.get_vocab():
        raise KnowsteerError(
            f"{reference.name} has a different tokenizer from {subject.name}, so their doubts "
            "cannot be compared. Choose a larger model of the same family."
        )


def reference_entropies(reference: Subject, observed: Sequence[Observed]) -> np.ndarray:
    read = reference.read("Asking the reference", [o.passage for o in observed], [])
    return torch.cat([entropy for _, entropy in read]).numpy()


def fit_epistemic(observed: Sequence[Observed], large: np.ndarray, layers: Sequence[int]) -> Part:
    """The chance that the model is unsure, times the chance that the larger one is then sure."""
    small = torch.cat([o.entropy for o in observed]).numpy()
    owners = np.repeat(np.arange(len(observed)), [len(o.entropy) for o in observed])
    splits = np.array([o.split for o in observed])[owners]
    unsure, sure = small >= UNSURE, large < SURE

    def features(index: int) -> np.ndarray:
        return torch.cat([o.stream[index] for o in observed]).float().numpy()

    fits = {
        "unsure": fit_probe("the model's doubt", Examples(unsure, splits, features), len(layers)),
        "reference_sure": fit_probe(
            "the reference's certainty",
            Examples(sure[unsure], splits[unsure], lambda index: features(index)[unsure]),
            len(layers),
        ),
    }
    scores = np.prod([fit.chance(features(fit.index)) for fit in fits.values()], axis=0)
    labels, test = unsure & sure, splits == "test"
    in_answer = np.array([o.asked is not None for o in observed])[owners]
    figures = {
        name: {
            "auroc": auroc(labels[rows], scores[rows], owners[rows]),
            "baseline_auroc": auroc(labels[rows], sign * small[rows], owners[rows]),
            "mean_score": round(float(scores[rows].mean()), 4),
        }
        # Among unsure tokens, it is the less unsure that are more often epistemic.
        for name, rows, sign in [
            ("text", test & ~in_answer, 1),
            ("answers", test & in_answer, 1),
            ("unsure_tokens", test & unsure, -1),
        ]
        if rows.any()
    }
    probes = [fit.probe(f"probe.{name}", layers) for name, fit in fits.items()]
    return Part(
        readouts={"epistemic": Readout(read_at="previous", probes=probes)},
        tensors={f"probe.{name}": fit.weight for name, fit in fits.items()},
        figures={"epistemic": figures},
    )
