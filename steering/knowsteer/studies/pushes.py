"""Steering a name's last token, beside random controls of the same layer and length."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.stats import ttest_ind
from torch import Tensor
from tqdm import tqdm

from knowsteer.calibrate.engine.batch import Batch, Snippet
from knowsteer.calibrate.model import LaidOut
from knowsteer.models.attention import Watch
from knowsteer.steering.plan import resolve
from knowsteer.studies.lab import Lab, bar, mean_of
from knowsteer_common.charts import Bar
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.spec import Item

OPPOSITE = {"known": "unknown", "unknown": "known"}
_SIGNS, _N_RANDOM, _LEVEL = {"known": "greater", "unknown": "less"}, 10, 0.05
# From the runs' last logits [runs, vocabulary] and attention to the name [runs, layers, heads].
Measure = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class ControlledPush:
    kind: str
    layer: int
    item: Item
    controls: dict[str, list[Item]]


def pushes_of(
    lab: Lab, kind: str, n_latents: int, alpha: float | None
) -> dict[str, ControlledPush]:
    """The profile's direction of this kind, and the best of its latents."""
    manifest, found = lab.catalog.profile.manifest, dict[str, ControlledPush]()
    for name in (kind, f"{kind}_latent"):
        if not (direction := manifest.directions.get(name)):
            continue
        if not (size := alpha or direction.dose):
            raise KnowsteerError(f"The direction {name} has no dose, so give --alpha.")
        alike: dict[str, Any] = {"alpha": size, "layers": [direction.layer], "at": "entity"}
        controls = {"random vectors": [Item(random=seed, **alike) for seed in range(_N_RANDOM)]}
        items = {name: Item(direction=name, **alike)}
        if of := direction.of:
            rows = manifest.saes[of.sae]
            if random := [Item(sae=of.sae, latent=j, **alike) for j in rows.controls or ()]:
                controls["random latents"] = random
            # Calibration keeps the three best known latents, then the three best unknown ones.
            best = rows.best or [j for j in rows.latents if j not in (rows.controls or ())]
            best = best[best.index(of.latent) :][: n_latents if len(best) == 6 else 1]
            items = {f"{of.sae}/{j}": Item(sae=of.sae, latent=j, **alike) for j in best}
        found |= {
            key: ControlledPush(kind, direction.layer, item, controls)
            for key, item in items.items()
        }
    if not found:
        raise KnowsteerError(f"The profile has no {kind}. {lab.catalog.how_to_calibrate()}")
    return found


class Trial:
    """A measure of each prompt, unsteered and under every push and control."""

    def __init__(
        self,
        lab: Lab,
        prompts: Sequence[LaidOut],
        pushes: dict[str, ControlledPush],
        measure: Measure,
    ) -> None:
        self.pushes = pushes
        items = [
            i for p in pushes.values() for own in ([p.item], *p.controls.values()) for i in own
        ]
        distinct = {repr(item): item for item in items}
        runs = [
            measure(*_steered(lab, p, [*distinct.values()])).cpu()
            for p in tqdm(prompts, "Steering")
        ]
        self.plain, *steered = torch.stack(runs, 1).double().numpy()
        self._steered = dict(zip(distinct, steered, strict=True))

    def change(self, item: Item) -> np.ndarray:
        return np.asarray(self._steered[repr(item)] - self.plain)

    def compared(
        self, pooled: Callable[[np.ndarray, ControlledPush], np.ndarray] = lambda change, _: change
    ) -> tuple[dict[str, Any], list[Bar]]:
        """Each push's change, and how many controls it beats by a one-sided Welch test."""
        figures, bars = dict[str, Any](), list[Bar]()
        for name, push in self.pushes.items():
            own, latent = pooled(self.change(push.item), push), push.item.latent
            group = f"{push.kind}\n{'direction' if latent is None else f'latent {latent}'}"
            figures[name] = {"layer": push.layer, "alpha": push.item.alpha, "change": mean_of(own)}
            bars.append(bar(group, "steered", figures[name]["change"]))
            for control, items in push.controls.items():
                theirs = np.array([pooled(self.change(item), push) for item in items])
                test = ttest_ind(
                    own[None], theirs, axis=1, equal_var=False, alternative=_SIGNS[push.kind]
                )
                figures[name][control] = {
                    "change": mean_of(theirs.mean(0)),
                    "beaten": int((test.pvalue < _LEVEL).sum()),
                    "p": [float(f"{p:.2g}") for p in np.nan_to_num(test.pvalue, nan=1)],
                }
                bars.append(bar(group, control, figures[name][control]["change"]))
        return figures, bars


def _steered(lab: Lab, prompt: LaidOut, items: list[Item]) -> tuple[Tensor, Tensor]:
    """The plain run comes first. All of them share the tokens before the name's last."""
    steerings = [[], *(resolve([item], lab.catalog, prompt.layout) for item in items)]
    packed, watch = lab.model.engine.packed, Watch(prompt.name_end)
    with closing(Batch(packed, [Snippet(prompt.tokens, (), each) for each in steerings])) as batch:
        logits = packed.logits(batch.prefill(watch)[batch.last_rows])
    return logits, torch.stack(watch.paid, 1)[batch.last_rows]
