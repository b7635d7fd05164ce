"""Orthogonalizing weights: editing a model so that it cannot write along chosen directions."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from knowsteer.artifacts.catalog import Catalog
from knowsteer.models.architecture import anatomy_of
from knowsteer.steering.plan import Action, resolve
from knowsteer.steering.program import orthonormal
from knowsteer.steering.prompt import Layout
from knowsteer_common.errors import KnowsteerError, RequestError
from knowsteer_common.spec import Item

# A unit vector, and the blocks to remove it from. The embeddings go with block 0.
Removal = tuple[np.ndarray, Sequence[int]]


def resolve_edits(arguments: Sequence[str], catalog: Catalog) -> list[Action]:
    """Resolve command-line arguments of the form `DIRECTION[@FIRST-LAST]`."""
    actions = []
    for argument in arguments:
        parts = re.fullmatch(
            r"([^@/]+)(?:/([0-9]{1,9}))?(?:@([0-9]{1,4})(?:-([0-9]{1,4}))?)?", argument
        )
        if not parts or (parts[4] and int(parts[4]) < int(parts[3])):
            raise KnowsteerError(
                f"Cannot read {argument!r}. Write a direction's name or SAE/INDEX, "
                "then optionally the layers, as in unknown@10-20."
            )
        name, latent, first, last = parts.groups()
        item: dict[str, Any] = (
            {"sae": name, "latent": int(latent)} if latent else {"direction": name}
        )
        if first:
            item["layers"] = list(range(int(first), int(last or first) + 1))
        try:
            actions += resolve([Item(**item, op="orthogonalize")], catalog, Layout(1, 0))
        except RequestError as error:
            raise KnowsteerError(f"Cannot orthogonalize {argument}: {error.cause}") from None
    return actions


def removals_of(actions: Sequence[Action]) -> list[Removal]:
    return [(action.vector, action.layers) for action in actions]


def basis_at(removals: Sequence[Removal], layer: int, gain: Tensor | None = None) -> Tensor | None:
    """[n, d_model] Orthonormal rows that span what this layer must not write."""
    scale = 1 if gain is None else gain.cpu().numpy()
    vectors = [vector * scale for vector, layers in removals if layer in layers]
    return torch.tensor(np.array(orthonormal(vectors)), dtype=torch.float32) if vectors else None


def without(written: Tensor, basis: Tensor) -> Tensor:
    """`written` [..., d_model], less its part in the span of `basis`."""
    wide, basis = written.float(), basis.to(written.device)
    return (wide - wide @ basis.T @ basis).to(written.dtype)


@torch.no_grad()
def orthogonalize_blocks(model: Any, removals: Sequence[Removal], *, as_published: bool) -> None:
    """Edit each attention and MLP output projection, biases included.

    A post-norm multiplies the output by a gain g, so the exact edit removes g * d.
    The paper ignores that and removes d.
    """
    if getattr(model.config, "quantization_config", None):
        raise KnowsteerError(_cannot_edit("Quantized weights"))
    for layer, sublayers in anatomy_of(model).sublayers.items():
        for sublayer in sublayers:
            basis = basis_at(removals, layer, None if as_published else sublayer.gain())
            if basis is None:
                continue
            linear: Any = sublayer.projection
            if linear is None:
                raise KnowsteerError(_cannot_edit("The weights of a mixture of experts"))
            rows = linear.weight if isinstance(linear, Conv1D) else linear.weight.T
            rows.copy_(without(rows, basis))
            if linear.bias is not None:
                linear.bias.copy_(without(linear.bias, basis))


@torch.no_grad()
def orthogonalize(model: Any, removals: Sequence[Removal], *, as_published: bool = False) -> None:
    """Edit a Transformers model in place. The output head keeps its weights."""
    orthogonalize_blocks(model, removals, as_published=as_published)
    if (basis := basis_at(removals, 0)) is None:
        return
    for embedding in anatomy_of(model).embeddings:
        # A new tensor, so that a head tied to the embedding is left with the old one.
        embedding.weight = nn.Parameter(without(embedding.get_parameter("weight"), basis), False)
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def _cannot_edit(what: str) -> str:
    return f'{what} cannot be edited. Use "op": "orthogonalize" in each request instead.'
