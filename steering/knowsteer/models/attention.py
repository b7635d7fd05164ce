"""Attention over packed tokens, with one key-value pool for all sequences."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "knowsteer_packed"


class KvPool:
    """Keys and values by slot, one slot a token. Slot 0 stays zero, for padding."""

    def __init__(self) -> None:
        self._size = 1
        self._free: list[int] = []
        self._layers: dict[int, Tensor] = {}
        self.windows: dict[int, int | None] = {}  # Of each layer that has attended.

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            grown = self._size + max(count, self._size // 4, 256)
            self._free[:0] = range(grown - 1, self._size - 1, -1)
            self._size = grown
        return [self._free.pop() for _ in range(count)]

    def give_back(self, slots: Sequence[int]) -> None:
        self._free += slots

    def store(self, layer: int, slots: Tensor, pairs: Tensor) -> Tensor:
        """Write `pairs` [tokens, 2, kv_heads, d_head], and return the layer's whole pool."""
        pool = self._layers.get(layer, pairs[:0])
        if len(pool) < self._size:
            extra = pairs.new_zeros(self._size - len(pool), *pairs.shape[1:])
            pool = self._layers[layer] = torch.cat([pool, extra])
        return pool.index_copy_(0, slots, pairs)


class _Group:
    """Sequences of similar length, padded so that they attend in one call."""

    def __init__(self, members: list[tuple[int, int, Sequence[int]]], device: torch.device) -> None:
        """Each member is its first packed token, its count of new tokens, and all its slots."""
        first, count, length = np.array([(at, n, len(own)) for at, n, own in members]).T[..., None]
        slots = np.zeros((len(members), length.max()), np.int64)
        for padded, (*_, own) in zip(slots, members, strict=True):
            padded[: len(own)] = own
        steps = np.minimum(np.arange(count.max()), count - 1)  # Padding repeats the last query.
        self.queries = torch.tensor(first + steps, device=device)  # [sequences, queries]
        self.slots = torch.tensor(slots.flatten(), device=device)  # [sequences * keys]
        positions = torch.tensor(length - count + steps, device=device)
        self._back = positions[:, None, :, None] - torch.arange(slots.shape[1], device=device)
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[sequences, 1, queries, keys] 0 where a query may look, and minus infinity elsewhere."""
        if window not in self._masks:
            hidden = (self._back < 0) | (self._back >= (window or self._back.shape[-1]))
            self._masks[window] = torch.where(hidden, -torch.inf, 0).to(dtype)
        return self._masks[window]


@dataclass
class Watch:
    """Asks a pass for the attention that each token pays to this position of its sequence."""

    position: int
    paid: list[Tensor] = field(default_factory=list)  # [tokens, heads] for each layer.


class PackedBatch:
    """One step's tokens: for each sequence, how many are new, and the slots of all it has."""

    def __init__(
        self,
        pool: KvPool,
        sequences: Sequence[tuple[int, Sequence[int]]],
        device: torch.device,
        watch: Watch | None,
    ) -> None:
        self._pool, self._watch = pool, watch
        alike = defaultdict(list)
        new_slots: list[int] = []
        for count, slots in sequences:
            key = count.bit_length(), max(len(slots), 64).bit_length()
            alike[key].append((len(new_slots), count, slots))
            new_slots += slots[-count:]
        self._new_slots = torch.tensor(new_slots, device=device)
        self._groups = [_Group(members, device) for members in alike.values()]

    def attend(
        self,
        layer: int,
        query: Tensor,
        pairs: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """query [tokens, heads, d_head] -> the same shape."""
        self._pool.windows[layer] = window
        pool = self._pool.store(layer, self._new_slots, pairs)
        output, watch = torch.empty_like(query), self._watch
        if watch:
            watch.paid.append(query.new_empty(query.shape[:2], dtype=torch.float32))
        for group in self._groups:
            found = pool.index_select(0, group.slots).view(len(group.queries), -1, *pool.shape[1:])
            keys, values = found.permute(2, 0, 3, 1, 4)
            queries, mask = query[group.queries].transpose(1, 2), group.mask(window, query.dtype)
            if softcap is None and not watch:
                mixed = _fused(queries, keys, values, mask, scale)
            else:
                weights = _weights(queries, keys, mask, scale, softcap)
                mixed = (weights.to(values.dtype) @ values[:, :, None]).flatten(1, 2)
                if watch:
                    watch.paid[-1][group.queries] = weights[..., watch.position].flatten(1, 2).mT
            output[group.queries] = mixed.transpose(1, 2)
        return output


def _fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    if queries.shape[2] > 1:
        return scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )
    # The heads that share keys go in as rows of one head. In bfloat16 a CPU is three times as fast.
    rows = queries.reshape(*keys.shape[:2], -1, queries.shape[-1])
    mixed = scaled_dot_product_attention(rows, keys, values, mask, scale=scale)
    return mixed.reshape(*queries.shape[:3], -1)


def _weights(
    queries: Tensor, keys: Tensor, mask: Tensor, scale: float, cap: float | None
) -> Tensor:
    """No fused kernel in torch shows these, or squashes their logits as Gemma 2 does."""
    logits: Tensor = queries.unflatten(1, (keys.shape[1], -1)) @ keys[:, :, None].mT * scale
    if cap:
        logits = cap * torch.tanh(logits / cap)
    return (logits + mask[:, None]).softmax(-1, dtype=torch.float32)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    packed: PackedBatch,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_unused: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface. Its inputs are [1, heads, tokens, d_head]."""
    if s_aux is not None:
        raise NotImplementedError("attention sinks")
    queries = query[0].transpose(0, 1).contiguous()
    pairs = torch.cat([key, value]).permute(2, 0, 1, 3)
    return packed.attend(module.layer_idx, queries, pairs, scaling, sliding_window, softcap)[
        None
    ], None


AttentionInterface.register(NAME, _attention)
