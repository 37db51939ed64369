"""The numbers below a count, in batches, shuffled without an array of them all."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

_BLOCK = 1 << 14
_ROUNDS = 8


class ShuffledGroups(Sequence[np.ndarray]):
    """Groups of `size` numbers, in which each number below `count` occurs once. With no `rng` they are in order.

    The order is a Feistel network's, which permutes a power of two; a result past `count` goes through it again.
    """

    def __init__(self, count: int, size: int, rng: np.random.Generator | None) -> None:
        self._count, self._size, self._per_block = count, size, max(1, _BLOCK // size)
        self._keys = None if rng is None else rng.integers(0, 2**64, _ROUNDS, np.uint64)
        self._block = functools.lru_cache(1)(self._made)

    def __len__(self) -> int:
        return -(-self._count // self._size)

    def __getitem__(self, index: int) -> np.ndarray:  # pyright: ignore[reportIncompatibleMethodOverride]
        block, group = divmod(range(len(self))[index], self._per_block)
        return self._block(block)[group * self._size : (group + 1) * self._size]

    def _made(self, block: int) -> np.ndarray:
        length = self._per_block * self._size
        numbers = np.arange(block * length, min((block + 1) * length, self._count), dtype=np.uint64)
        pending = np.arange(0 if self._keys is None else len(numbers))
        while pending.size:
            numbers[pending] = self._permuted(numbers[pending])
            pending = pending[numbers[pending] >= self._count]
        return numbers.astype(np.int64)

    def _permuted(self, numbers: np.ndarray) -> np.ndarray:
        half = np.uint64(max(4, (self._count.bit_length() + 1) // 2))
        left, right = numbers >> half, numbers & np.uint64((1 << int(half)) - 1)
        for key in () if self._keys is None else self._keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        return (left << half) | right
