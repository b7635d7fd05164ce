"""Copying activations from a known name's run into an unknown one's (Ferrando et al., 2024)."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from knowsteer.calibrate.engine.batch import Batch, Site, Snippet, hooked
from knowsteer.calibrate.report.charts import promoted
from knowsteer.models.architecture import anatomy_of
from knowsteer.studies.lab import Lab, Result, mean_of, rounded
from knowsteer_common.charts import Grid
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.statistics import estimate

_PLACES = ("name, before its last token", "name's last token", "relation", "last token")
Patch = tuple[range, int, slice]  # Positions, a layer, and columns.


@dataclass(frozen=True)
class _Pair:
    clean: list[int]
    corrupt: list[int]
    name_at: int
    answers: list[int]  # The first token of each one's answer.


def run(lab: Lab, *, count: int = 32) -> Result:
    if not (pairs := list(_pairs(lab, count))):
        raise KnowsteerError("No known and unknown names of one type have as many tokens.")
    n_layers, n_heads = lab.model.shape.n_layers, lab.model.config.num_attention_heads
    patched = [_patched(lab, pair) for pair in tqdm(pairs, "Patching")]
    gaps, places, heads = map(np.array, zip(*patched, strict=True))
    if gaps.mean() <= 0:
        raise KnowsteerError(
            "The model does not favour the known names' answers: nothing to recover."
        )

    def recovery(gains: np.ndarray) -> dict[str, object]:
        return estimate(lambda w: w @ gains / (w @ gaps), np.arange(len(pairs)))

    by_place, by_head = (x.mean(0).reshape(n_layers, -1) / gaps.mean() for x in (places, heads))
    top = []
    for layer, head in sorted(np.ndindex(by_head.shape), key=lambda at: -by_head[at])[:5]:
        gains = heads[:, layer * n_heads + head]
        examples = [_promoted(lab, pairs[i], layer, head) for i in np.argsort(-gains)[:3]]
        top.append(
            {"layer": layer, "head": head, "recovery": recovery(gains), "promotes": examples}
        )
    figures = {"logit_difference": mean_of(gaps), "heads": top}
    place_title = f"Recovery from patching a block's output ({len(pairs)} pairs)"
    head_title, names = "And from one head, at the last token", [*map(str, range(n_heads))]
    return figures, [
        Grid(title=place_title, y_label="", rows=list(_PLACES), values=rounded(by_place)),
        Grid(title=head_title, y_label="head", rows=names, values=rounded(by_head)),
    ]


def _pairs(lab: Lab, count: int) -> Iterator[_Pair]:
    """They line up token for token. Nothing was fitted for this study, so every split serves."""
    for known, unknown in lab.by_type(held_out=False):
        spare, made = [lab.cloze(each.entity) for each in unknown], 0
        for clean, answer in (lab.cloze(each.entity) for each in known):
            for corrupt, other in spare if made < count else ():
                alike = len({(len(each.tokens), each.name_end) for each in (clean, corrupt)}) == 1
                if alike and answer != other:
                    spare.remove((corrupt, other))
                    made += 1
                    yield _Pair(clean.tokens, corrupt.tokens, clean.name_end, [answer, other])
                    break


def _patched(lab: Lab, pair: _Pair) -> tuple[float, np.ndarray, np.ndarray]:
    """What the logit difference gains from the whole clean run, from each place, and each head."""
    engine, length = lab.model.engine, len(pair.clean)
    layers = range(lab.model.shape.n_layers)
    first = next(i for i in range(length) if pair.clean[i] != pair.corrupt[i])
    edges = (min(first, pair.name_at), pair.name_at, pair.name_at + 1, length - 1, length)
    places = [range(*ends) for ends in pairwise(edges)]

    def differences(batch: Batch) -> np.ndarray:
        with closing(batch):
            logits = engine.packed.logits(batch.prefill()[batch.last_rows])[:, pair.answers].cpu()
        return (logits[:, 0] - logits[:, 1]).numpy()

    def patched(site: Site, patches: list[Patch]) -> np.ndarray:
        """Each patch gets a run of its own, which shares the tokens before it with the others."""
        source = engine.capture([Snippet.read_from(pair.clean, 0)], layers, site)[0].stream
        starts = [min(positions.start, length - 1) for positions, _, _ in patches]
        batch = Batch(engine.packed, [Snippet(pair.corrupt, [start]) for start in starts])

        def patch(here: int, values: Tensor) -> None:
            for (positions, layer, columns), row in zip(patches, batch.rows, strict=True):
                if layer == here and positions:
                    values[row : row + len(positions), columns] = source[positions, layer, columns]

        with hooked(engine.module, layers, site, patch):
            return np.asarray(differences(batch) - corrupt)

    clean, corrupt = differences(Batch(engine.packed, [Snippet(pair.clean), Snippet(pair.corrupt)]))
    by_place = patched("block", list(product(places, layers, [slice(None)])))
    by_head = patched("heads", list(product(places[-1:], layers, _head_columns(lab))))
    return float(clean - corrupt), by_place.reshape(len(places), -1).T.ravel(), by_head


def _head_columns(lab: Lab) -> list[slice]:
    """Where each head lies among the attention's outputs."""
    config = lab.model.config
    n_heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // n_heads
    return [slice(head * width, (head + 1) * width) for head in range(n_heads)]


@torch.inference_mode()
def _promoted(lab: Lab, pair: _Pair, layer: int, head: int) -> dict[str, object]:
    model = lab.model
    heads = model.engine.capture([Snippet.read_from(pair.clean, -1)], [layer], "heads")[0].stream[0]
    alone, columns = heads.new_zeros(2, heads.shape[1]), _head_columns(lab)[head]
    alone[0, columns] = heads[0, columns]
    attention = anatomy_of(module := model.engine.module).sublayers[layer][0]
    assert attention.projection
    written, bias = attention.projection(alone.to(module.device, module.dtype))
    gain = attention.gain()
    tokens = promoted(model, (written - bias) * (1 if gain is None else gain))
    return {
        "prompt": model.text(pair.clean),
        "answer": model.text(pair.answers[:1]),
        "tokens": tokens,
    }
