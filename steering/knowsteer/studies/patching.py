"""Copying activations from a known name's run into an unknown one's (Ferrando et al., 2024)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from knowsteer.calibrate.collect.batch import Passage, Site, hooked, recorded
from knowsteer.calibrate.report.charts import promoted
from knowsteer.models.architecture import anatomy_of
from knowsteer.studies.lab import Lab, Result, mean_of, rounded
from knowsteer_common.charts import Grid
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.statistics import estimate

_PLACES = ("name, before its last token", "name's last token", "relation", "last token")
Patch = tuple[int, range, slice]  # A layer, positions, and columns.


@dataclass(frozen=True)
class _Pair:
    clean: list[int]
    corrupt: list[int]
    name_at: int
    answers: list[int]  # The first token of each one's answer.


def run(lab: Lab, *, count: int = 32) -> Result:
    if not (pairs := list(_pairs(lab, count))):
        raise KnowsteerError("No known and unknown names of one type have as many tokens.")
    config = lab.model.config
    n_layers, n_heads = config.num_hidden_layers, config.num_attention_heads
    patched = [_patched(lab, pair, n_heads) for pair in tqdm(pairs, "Patching")]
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
        examples = [_promoted(lab, pairs[i], layer, head, n_heads) for i in np.argsort(-gains)[:3]]
        top.append(
            {"layer": layer, "head": head, "recovery": recovery(gains), "promotes": examples}
        )
    figures = {"logit_difference": mean_of(gaps), "heads": top}
    title = f"Recovery from patching a block's output ({len(pairs)} pairs)"
    names = [str(head) for head in range(n_heads)]
    return figures, [
        Grid(title=title, y_label="", rows=list(_PLACES), values=rounded(by_place)),
        Grid(
            title="And from one head, at the last token",
            y_label="head",
            rows=names,
            values=rounded(by_head),
        ),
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


def _patched(lab: Lab, pair: _Pair, n_heads: int) -> tuple[float, np.ndarray, np.ndarray]:
    """What the logit difference gains from the whole clean run, from each place, and each head."""
    engine, length = lab.model.engine, len(pair.clean)
    layers, rows = range(lab.model.shape.n_layers), list(range(length))
    with (
        recorded(engine.module, layers, rows, "block") as streams,
        recorded(engine.module, layers, rows, "heads") as heads,
        lab.holding(pair.clean) as (_, clean),
    ):
        pass
    first = next(i for i in rows if pair.clean[i] != pair.corrupt[i])
    edges = (min(first, pair.name_at), pair.name_at, pair.name_at + 1, length - 1, length)
    places = [range(*ends) for ends in pairwise(edges)]

    with lab.holding(pair.corrupt) as (context, corrupt):

        def gains(logits: Tensor) -> np.ndarray:
            own, other = (logits - corrupt)[..., pair.answers].cpu().unbind(-1)
            return (own - other).numpy()

        def tried(site: Site, sources: list[Tensor], patches: list[Patch]) -> np.ndarray:
            starts = [min(positions.start, length - 1) for _, positions, _ in patches]
            offsets = np.cumsum([0, *(length - start for start in starts)])

            def patch(here: int, values: Tensor) -> None:
                for (layer, positions, columns), at in zip(patches, offsets, strict=False):
                    if layer == here and positions:
                        source = sources[layer][positions, columns]
                        values[at : at + len(source), columns] = source

            with hooked(engine.module, layers, site, patch):
                return gains(lab.rerun(context, pair.corrupt, starts)[0])

        columns = [_columns(heads[0], head, n_heads) for head in range(n_heads)]
        by_place = tried("block", streams, list(product(layers, places, [slice(None)])))
        by_head = tried("heads", heads, list(product(layers, places[-1:], columns)))
        return float(gains(clean)), by_place, by_head


def _columns(heads: Tensor, head: int, n_heads: int) -> slice:
    width = heads.shape[-1] // n_heads
    return slice(head * width, (head + 1) * width)


@torch.inference_mode()
def _promoted(lab: Lab, pair: _Pair, layer: int, head: int, n_heads: int) -> dict[str, object]:
    model = lab.model
    heads = model.engine.capture([Passage.read_from(pair.clean, -1)], [layer], "heads")[0].stream[0]
    alone, columns = heads.new_zeros(2, heads.shape[1]), _columns(heads, head, n_heads)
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
