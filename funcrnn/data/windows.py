"""Sliding windows over time series, each with the steps that follow it."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from funcrnn.data.arrays import as_array, as_floats, is_pandas
from funcrnn.data.batch import Batch, Batches, OrderedBatches, check_count
from funcrnn.data.shuffle import ShuffledGroups

_CHUNK = 1 << 16


def window_batches(
    series: Any,
    batch_size: int,
    steps: int,
    *,
    horizon: int = 1,
    targets: Any = None,
    stride: int = 1,
    seed: int | None = 0,
) -> Batches:
    """Every window of `steps` rows, with the `horizon` rows after it as its target.

    A batch's `data` is `(inputs, targets)`, of shapes (batch_size, steps, D) and (batch_size, horizon, K). Windows are
    cut when a batch is asked for, so the series is not copied and may be a memory map. No window crosses from one
    series to the next. Each appears once in an epoch, and the last batch is filled up with rows that `mask` leaves out.

    A missing value is NaN. `mask` is false at an input step that has one, so that `unroll` skips that step, and the
    named losses of `fit` skip a missing target.

    Args:
        series: An array (N, D) or (N,), a pandas frame or series, or a list of those. Rows are taken to be evenly
            spaced, oldest first. A NumPy array of integers (N,) holds tokens, and gets no feature axis.
        batch_size: The number of windows in a batch.
        steps: The number of rows in a window.
        horizon: The number of rows to forecast. With 0, there are windows up to the series' end.
        targets: The columns to forecast, by name or position; by default, all. Or other values for the same rows: an
            array or a frame, or a list with one for each series.
        stride: The distance from one window to the next.
        seed: With None, windows come in order of time. `fr.predict` always takes them in that order.

    >>> import funcrnn as fr, numpy as np
    >>> (batch,) = fr.window_batches(np.arange(5.0), 2, 3, seed=None)
    >>> batch.data[0][..., 0].tolist(), batch.data[1][..., 0].tolist()
    ([[0.0, 1.0, 2.0], [1.0, 2.0, 3.0]], [[3.0], [4.0]])
    """
    for name, count in {"batch_size": batch_size, "steps": steps, "stride": stride}.items():
        check_count(name, count)
    check_count("horizon", horizon, least=0)
    inputs = _read(series, "series")
    outputs, columns = _targets(inputs, targets)
    counts = _window_counts(inputs.arrays, steps + horizon, stride)
    ends = np.cumsum(counts)

    def build(windows: np.ndarray) -> Batch:
        owners = np.searchsorted(ends, windows, side="right")
        starts = (windows - (ends - counts)[owners]) * stride
        xs, ys = inputs.cut(owners, starts, steps, batch_size), outputs.cut(owners, starts + steps, horizon, batch_size)
        mask = _complete(xs.reshape(batch_size * steps, -1)).reshape(batch_size, steps)
        mask[len(windows) :] = False
        return Batch((xs, ys if columns is None else ys[:, :, columns]), mask)

    return OrderedBatches(lambda rng: ShuffledGroups(int(ends[-1]), batch_size, rng), build, seed)


class _Series(NamedTuple):
    """Series of like rows. `names` are those of their columns, if they have any."""

    arrays: list[np.ndarray]
    names: list[Any] | None
    dtype: np.dtype

    def cut(self, owners: np.ndarray, starts: np.ndarray, length: int, rows: int) -> np.ndarray:
        windows = np.zeros((rows, length, *self.arrays[0].shape[1:]), self.dtype)
        if len(self.arrays) == 1:
            windows[: len(starts)] = self.arrays[0][starts[:, None] + np.arange(length)]
        else:
            for window, owner, start in zip(windows, owners.tolist(), starts.tolist(), strict=False):
                window[...] = self.arrays[owner][start : start + length]
        return windows


def _read(source: Any, name: str) -> _Series:
    if isinstance(source, Mapping | str | bytes) or not isinstance(source, Iterable):
        raise TypeError(
            f"{name} must be an array, a pandas frame, or a list of them; received {type(source).__name__}."
        )
    items = [source] if hasattr(source, "shape") else list(source)
    items = [items] if not items or isinstance(items[0], numbers.Number) else items
    names = _column_names(items[0])
    arrays = [_rows(item, names, name if len(items) == 1 else f"{name}[{k}]") for k, item in enumerate(items)]
    if len(shapes := {array.shape[1:] for array in arrays}) > 1:
        raise ValueError(f"The rows of every series in {name} must be alike; received shapes {sorted(shapes)}.")
    sample = np.zeros(0, np.result_type(*{array.dtype for array in arrays}))
    return _Series(arrays, names, (sample if arrays[0].ndim == 1 else as_floats(sample)).dtype)


def _column_names(item: Any) -> list[Any] | None:
    return None if not is_pandas(item) else list(item.columns) if item.ndim == 2 else [item.name]


def _rows(item: Any, names: list[Any] | None, name: str) -> np.ndarray:
    if is_pandas(item):
        if item.index.dtype.kind == "M" and not item.index.is_monotonic_increasing:
            raise ValueError(f"The dates of {name} must rise, with none missing. Call `sort_index()` on it.")
        if item.ndim == 2 and not len(item.columns):
            raise ValueError(f"{name} is a frame with no columns. If it came from `pd.read_csv`, check its `sep`.")
        if item.ndim == 2 and names is not None and list(item.columns) != names:
            raise ValueError(f"Every frame needs the first one's columns, {names}; {name} has {list(item.columns)}.")
    array = as_array(item, name)
    if not array.ndim or not all(array.shape[1:]):
        raise ValueError(f"{name} must be (N, D) or (N,), with time first; received the shape {array.shape}.")
    holds_tokens = array.dtype.kind in "iu" and not is_pandas(item)
    return array[:, None] if array.ndim == 1 and not holds_tokens else array


def _targets(inputs: _Series, targets: Any) -> tuple[_Series, list[int] | None]:
    """The series that the targets come from, and which of its columns."""
    if targets is None:
        return inputs, None
    chosen = list(targets) if isinstance(targets, list | tuple | range) else [targets]
    if chosen and all(isinstance(column, str | numbers.Integral) for column in chosen):
        return inputs, [_position(inputs, column) for column in chosen]
    outputs = _read(targets, "targets")
    lengths = [[len(array) for array in each.arrays] for each in (inputs, outputs)]
    if lengths[0] != lengths[1]:
        raise ValueError(
            f"`targets` are columns of the series, or values for each of its rows; the series has {lengths[0][:8]} "
            f"rows, and `targets` {lengths[1][:8]}. For columns, pass their names or positions in a list."
        )
    return outputs, None


def _position(inputs: _Series, column: Any) -> int:
    width = inputs.arrays[0].shape[1] if inputs.arrays[0].ndim > 1 else 0
    if inputs.names is not None and inputs.names.count(column) == 1:
        return inputs.names.index(column)
    if isinstance(column, str) or not -width <= column < width:
        has = f"{width} columns, with no names" if inputs.names is None else f"the columns {inputs.names}"
        raise ValueError(f"`targets` must name single columns of the series; received {column!r}, and it has {has}.")
    return column


def _window_counts(arrays: list[np.ndarray], span: int, stride: int) -> np.ndarray:
    lengths = np.array([len(array) for array in arrays])
    counts = np.maximum((lengths - span) // stride + 1, 0)
    rule = f"A window and its horizon take {span} rows"
    if not counts.any():
        raise ValueError(f"{rule}, and the longest series has {lengths.max()}. Lower `steps`, or put time first.")
    if not counts.all():
        warnings.warn(f"{rule}, so {(counts == 0).sum()} of the {len(counts)} series give none.", stacklevel=3)
    if not any(_complete(a[start : start + _CHUNK]).any() for a in arrays for start in range(0, len(a), _CHUNK)):
        raise ValueError("Every row of the series has a missing value. Leave out the column that is empty, or fill it.")
    return counts


def _complete(rows: np.ndarray) -> np.ndarray:
    missing = np.isnan(rows).reshape(len(rows), -1)
    return np.logical_not(missing.any(1)) if missing.any() else np.ones(len(rows), bool)
