"""Attention from a cloze's last token to the name in it (Ferrando et al., 2024)."""

from typing import Any

import numpy as np

from knowsteer.studies.lab import KINDS, Lab, Result, mean_of, rounded
from knowsteer.studies.pushes import OPPOSITE, Trial, pushes_of
from knowsteer_common.charts import Bar, Bars, Grid
from knowsteer_common.errors import KnowsteerError


def run(lab: Lab, *, count: int = 100, alpha: float | None = None) -> Result:
    pushes = {kind: pushes_of(lab, OPPOSITE[kind], 3, alpha) for kind in KINDS}
    last = lab.model.shape.n_layers - 1
    if any(push.layer == last for own in pushes.values() for push in own.values()):
        raise KnowsteerError(f"The profile steers layer {last}, and no head lies above that.")
    trials = {
        kind: Trial(lab, [lab.cloze(e)[0] for e in entities], pushes[kind], lambda _, paid: paid)
        for kind, entities in lab.matched(count).items()
    }
    gap = trials["known"].plain.mean(0) - trials["unknown"].plain.mean(0)  # [layers, heads]
    figures: dict[str, Any] = {
        "heads": [
            {"layer": layer, "head": head}
            | {kind: mean_of(trial.plain[:, layer, head]) for kind, trial in trials.items()}
            for layer, head in sorted(np.ndindex(gap.shape), key=lambda at: -gap[at])[:5]
        ],
        "all_heads": {kind: mean_of(t.plain.mean((1, 2))) for kind, t in trials.items()},
    }
    heads, bars = [str(head) for head in range(gap.shape[1])], list[Bar]()
    title = "Attention to the name: known less unknown"
    grids = [Grid(title=title, y_label="head", rows=heads, values=rounded(gap))]
    for kind, trial in trials.items():
        # Only the heads above the steered layer can change.
        steered, own = trial.compared(lambda change, push: change[:, push.layer + 1 :].mean((1, 2)))
        figures[f"steering_{kind}_names"], bars = steered, bars + own
        name, push = next(iter(trial.pushes.items()))
        title, change = f"Its change on {kind} names under {name}", trial.change(push.item).mean(0)
        grids.append(Grid(title=title, y_label="head", rows=heads, values=rounded(change)))
    title = "Its mean change over the heads above the steered layer"
    return figures, [*grids, Bars(title=title, y_label="change", bars=bars, shares=False)]
