"""A missing input takes its step: it gets the last value that its column had."""

from __future__ import annotations

import numpy as np

_CHUNK = 1 << 16


def carried_forward(xs: np.ndarray, valid: np.ndarray | None = None) -> np.ndarray:
    """`xs` of (B, T, ...), with each NaN replaced by the last value before it, of the `valid` steps. Some may stay."""
    known = ~np.isnan(xs)
    if valid is not None:
        known &= valid.reshape(*valid.shape, *[1] * (xs.ndim - 2))
    steps = np.arange(xs.shape[1]).reshape(-1, *[1] * (xs.ndim - 2))
    latest = np.maximum.accumulate(np.where(known, steps, -1), axis=1)
    return np.where(latest < 0, xs, np.take_along_axis(xs, latest, 1))


def complete_steps(xs: np.ndarray) -> np.ndarray:
    """(B, T) booleans, true where a step has no NaN."""
    missing = np.isnan(xs)
    return np.logical_not(missing.any(tuple(range(2, xs.ndim)))) if missing.any() else np.ones(xs.shape[:2], bool)


class LastValues:
    """The value before each gap in some series, for windows that start inside one. The series are not copied.

    All columns of all series are counted as one long line, so that one search serves a whole batch.
    """

    def __init__(self, arrays: list[np.ndarray]) -> None:
        lengths = np.array([len(array) for array in arrays])
        self._firsts, self._rows = np.cumsum(lengths) - lengths, int(lengths.sum())
        places, values = [np.array([-1])], [np.array([np.nan])]
        for array, first in zip(arrays, self._firsts, strict=True):
            for start in range(0, len(array) if array.dtype.kind in "fc" else 0, _CHUNK):
                chunk = array[start : start + _CHUNK + 1]
                chunk = chunk.reshape(len(chunk), -1)
                missing = np.isnan(chunk)
                rows, columns = np.nonzero(missing[1:] & ~missing[:-1])
                places.append(columns * self._rows + first + start + rows)
                values.append(chunk[rows, columns])
        order = np.argsort(np.concatenate(places))
        self._places, self._values = np.concatenate(places)[order], np.concatenate(values)[order]

    def filled(self, windows: np.ndarray, owners: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Windows that start at these rows of these series. Only what comes before a column's first value stays NaN."""
        if not np.isnan(windows).any():
            return windows
        flat = windows.reshape(*windows.shape[:2], -1).copy()
        rows, columns = np.nonzero(np.isnan(flat[:, 0]))
        column_starts = columns * self._rows + self._firsts[owners[rows]]
        before = np.searchsorted(self._places, column_starts + starts[rows]) - 1
        flat[rows, 0, columns] = np.where(self._places[before] >= column_starts, self._values[before], np.nan)
        return carried_forward(flat).reshape(windows.shape)
