"""Attention over packed tokens, with one key-value pool for all sequences."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "knowsteer_packed"


class KvPool:
    """Keys and values by slot, one slot a token. Slot 0 stays zero, for padding."""

    def __init__(self, capacity: int) -> None:
        """It grows as it is needed, and leaves no room to spare beyond `capacity` tokens."""
        self.size, self._capacity = 0, capacity
        self._free: list[int] = []
        self._layers: dict[int, Tensor] = {}
        self.windows: dict[int, int | None] = {}  # Of each layer that has attended.

    def take(self, count: int) -> list[int]:
        if (lacking := count - len(self._free)) > 0:
            roomy = min(self.size + max(self.size // 4, 256), self._capacity)
            grown = max(self.size + lacking, roomy)
            self._free[:0] = range(grown, self.size, -1)
            self.size = grown
        return [self._free.pop() for _ in range(count)]

    def give_back(self, slots: Sequence[int]) -> None:
        self._free += reversed(slots)  # They are next taken in order, which memory reads faster.

    def keep_only(self, slots: Sequence[int]) -> None:
        """Free all other memory. These become slots 1, 2, 3 and so on."""
        for layer, pool in self._layers.items():
            self._layers[layer] = pool[[0, *slots]]
        self.size, self._free = len(slots), []

    def bytes_per_token(self) -> int:
        return sum(pool[0].nbytes for pool in self._layers.values())

    def store(self, layer: int, slots: Tensor, pairs: Tensor) -> Tensor:
        """Write `pairs` [tokens, 2 * kv_heads, d_head], and return the layer's whole pool."""
        pool = self._layers.get(layer)
        if pool is None or pool.shape[0] <= self.size:
            old, pool = pool, pairs.new_zeros(self.size + 1, *pairs.shape[1:])
            if old is not None:
                pool[: len(old)] = old
            self._layers[layer] = pool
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
        self._n_sequences, self._n_keys = slots.shape
        self.writing = bool(count.max() == 1)
        self.queries = torch.tensor(first + steps, device=device)  # [sequences, queries]
        self._slots = torch.tensor(slots.flatten(), device=device)  # [sequences * keys]
        self._positions = length - count + steps
        self._masks: dict[int | None, Tensor | None] = {}

    def pairs(self, pool: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values, each [sequences, kv_heads, keys, d_head]."""
        found, (_, n_rows, d_head) = pool.index_select(0, self._slots), pool.shape
        shape, width = (self._n_sequences, n_rows // 2, self._n_keys, d_head), n_rows * d_head
        strides = self._n_keys * width, d_head, width, 1
        return found.as_strided(shape, strides), found.as_strided(shape, strides, width // 2)

    def mask(self, window: int | None, like: Tensor) -> Tensor | None:
        """[sequences, 1, queries, keys] Minus infinity where a query may not look, if anywhere."""
        if window not in self._masks:
            positions, keys = self._positions[:, None, :, None], np.arange(self._n_keys)
            hidden = (keys > positions) | (keys <= positions - (window or self._n_keys))
            mask = torch.from_numpy(hidden).to(like.device) if hidden.any() else None
            self._masks[window] = mask if mask is None else like.new_zeros(()).where(~mask, -inf)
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
        watch, plain = self._watch, softcap is None and not self._watch
        if plain and len(self._groups) == 1 and (only := self._groups[0]).writing:
            return _one_each(query, *only.pairs(pool), only.mask(window, query), scale)
        output = query.new_empty(query.shape)
        if watch:
            watch.paid.append(query.new_empty(query.shape[:2], dtype=torch.float32))
        for group in self._groups:
            (keys, values), mask = group.pairs(pool), group.mask(window, query)
            queries = query[group.queries].transpose(1, 2)
            if not plain:
                weights = _weights(queries, keys, mask, scale, softcap)
                mixed = (weights.to(values.dtype) @ values[:, :, None]).flatten(1, 2)
                if watch:
                    watch.paid[-1][group.queries] = weights[..., watch.position].flatten(1, 2).mT
            elif group.writing:
                mixed = _one_each(queries, keys, values, mask, scale)
            else:
                mixed = scaled_dot_product_attention(
                    queries, keys, values, mask, scale=scale, enable_gqa=True
                )
            output[group.queries] = mixed.transpose(1, 2)
        return output


def _one_each(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """For one query a sequence. The heads that share keys go in as rows, which is far faster."""
    n_sequences, n_shared, _, d_head = keys.shape
    rows = queries.reshape(n_sequences, n_shared, -1, d_head)
    return scaled_dot_product_attention(rows, keys, values, mask, scale=scale).reshape_as(queries)


def _weights(
    queries: Tensor, keys: Tensor, mask: Tensor | None, scale: float, cap: float | None
) -> Tensor:
    """No fused kernel in torch shows these, or squashes their logits as Gemma 2 does."""
    logits: Tensor = queries.unflatten(1, (keys.shape[1], -1)) @ keys[:, :, None].mT * scale
    if cap:
        logits = cap * torch.tanh(logits / cap)
    return (logits if mask is None else logits + mask[:, None]).softmax(-1, dtype=torch.float32)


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
    queries, pairs = query[0].transpose(0, 1), torch.cat([key, value], 1)[0].transpose(0, 1)
    mixed = packed.attend(module.layer_idx, queries, pairs, scaling, sliding_window, softcap)
    return mixed[None].contiguous(), None


AttentionInterface.register(NAME, _attention)
