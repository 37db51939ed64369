"""JAX's primitives that only move elements, on arrays of column numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from funcrnn.engine.targets.cuda.rows.columns import one_row

Rule = Callable[..., Iterable[np.ndarray]]
"""`(the node's parameters, the shape of one row of its first result, *operands) -> results`."""


def _broadcast(params: Mapping[str, Any], shape: tuple[int, ...], a: np.ndarray) -> list[np.ndarray]:
    places = params["broadcast_dimensions"]
    expanded = np.expand_dims(a.transpose(np.argsort(places)), [i for i in range(len(shape)) if i not in places])
    return [np.broadcast_to(expanded, shape)]


def _slice(params: Mapping[str, Any], shape: tuple[int, ...], a: np.ndarray) -> list[np.ndarray]:
    strides = params["strides"] or [1] * a.ndim
    return [a[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]]


def _pad(params: Mapping[str, Any], shape: tuple[int, ...], a: np.ndarray, filler: np.ndarray) -> list[np.ndarray]:
    for along, (low, high, interior) in enumerate(params["padding_config"]):
        size = a.shape[along]
        sources = np.full(low + high + size + max(size - 1, 0) * interior, size)
        places = low + np.arange(size) * (interior + 1)
        kept = (places >= 0) & (places < len(sources))
        sources[places[kept]] = np.arange(size)[kept]
        extra = np.broadcast_to(filler, one_row(a.shape, along))
        a = np.concatenate([a, extra], along).take(sources, along)
    return [a]


RULES: dict[str, Rule] = {
    "reshape": lambda params, shape, a: [a.reshape(shape)],
    "squeeze": lambda params, shape, a: [a.reshape(shape)],
    "transpose": lambda params, shape, a: [a.transpose(params["permutation"])],
    "split": lambda params, shape, a: np.split(a, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "unstack": lambda params, shape, a: np.moveaxis(a, params["axis"], 0),
    "rev": lambda params, shape, a: [np.flip(a, tuple(params["dimensions"]))],
    "tile": lambda params, shape, a: [np.tile(a, params["reps"])],
    "concatenate": lambda params, shape, *pieces: [np.concatenate(pieces, params["dimension"])],
    "stack": lambda params, shape, *pieces: [np.stack(pieces, params["axis"])],
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
}
