"""Sliding windows over time series, each with the steps that follow it."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import warnings
from typing import Any, NamedTuple

import numpy as np

from funcrnn.data.arrays import filled_up
from funcrnn.data.batch import Batch, OrderedBatches, check_count, in_groups
from funcrnn.data.dates import dates_of, instants
from funcrnn.data.gaps import complete_steps
from funcrnn.data.series import Series, as_list, feature_names, read_beside, read_series
from funcrnn.data.shuffle import ShuffledGroups
from funcrnn.data.window_settings import WindowSettings

_CHUNK = 1 << 16
_CONSTANT = 8  # a deviation of up to so many roundings of the mean is no change


def window_batches(
    series: Any,
    batch_size: int,
    steps: int,
    *,
    horizon: int = 1,
    targets: Any = None,
    stride: int = 1,
    seed: int | None = 0,
    by: Any = None,
    future: Any = None,
    gap: int = 0,
    scale: bool = False,
) -> Windows:
    """Every window of `steps` rows, with the `horizon` rows after it as its target.

    A batch's `data` is `(inputs, targets)`, of shapes (batch_size, steps, D) and (batch_size, horizon, K). Windows are
    cut when a batch is asked for, so the series is not copied and may be a memory map. No window crosses from one
    series to the next. Each appears once in an epoch, and the last batch is filled up with rows that `mask` leaves out.
    The result's `index` has the series and the date of each forecast that `fr.predict` gives.

    A missing value is NaN. As an input, it gets the last value that its column had, so that the gap takes its step.
    Steps before a column's first value are left out by `mask`. The losses of `fit` skip a missing target.

    Dates in the index must rise evenly, with none repeated or missing. Calendar months are even. So are trading days
    and hours, with holidays of up to seven days. A categorical column becomes a column of 0 and 1 for each category.

    The parameters that `fit` returns, and any file that they are saved in, remember the columns, `targets`, `horizon`,
    `gap`, `future` and `scale`. `predict` and `evaluate` then refuse data that the model would misread. A copy of the
    parameters, as from `jax.tree.map`, `jax.device_get` or pickle, is not checked. Nor is an exported model, which
    takes a batch's inputs and gives its targets: with `scale`, both are in the scaled units.

    Args:
        series: An array (N, D) or (N,), a pandas frame or series, or a list of those, oldest row first. A NumPy array
            of integers (N,) holds tokens, and gets no feature axis.
        batch_size: The number of windows in a batch.
        steps: The number of rows in a window.
        horizon: The number of rows to forecast. With 0, there are windows up to the series' end.
        targets: The columns to forecast, by name or position; by default, all that are neither categorical nor in
            `future`. Or other values for the same rows: an array or a frame, or a list with one for each series.
        stride: The distance from one window to the next.
        seed: With None, windows come in order of time. `fr.predict` always takes them in that order.
        by: For many series in one frame, the column or index level that names them, or a list of those. The dates are
            then the index, or the frame's one column of dates. It is no input, unless you add a copy of it.
        future: Columns that are known ahead, such as holidays. Each step gets, as further features, their values over
            the horizon that would follow that step. So the last step sees them for all the rows to forecast.
        gap: The number of rows between a window and its targets.
        scale: Standardise each column of a window, and its targets, by the mean and deviation of the window's own rows.
            A constant column is only shifted; categorical and boolean ones stay as they are. Losses are then in those
            units, and `fr.predict` on these batches gives the original ones.

    >>> import funcrnn as fr, numpy as np
    >>> (batch,) = fr.window_batches(np.arange(5.0), 2, 3, seed=None)
    >>> batch.data[0][..., 0].tolist(), batch.data[1][..., 0].tolist()
    ([[0.0, 1.0, 2.0], [1.0, 2.0, 3.0]], [[3.0], [4.0]])
    """
    for name, count in {"batch_size": batch_size, "steps": steps, "stride": stride}.items():
        check_count(name, count)
    check_count("horizon", horizon, least=0)
    check_count("gap", gap, least=0)
    inputs = read_series(series, "series", by)
    known_ahead = [] if future is None else inputs.places_of(future, "future")
    outputs, places = _targets(inputs, targets, known_ahead, series)
    if known_ahead and not horizon:
        raise ValueError("`future` needs a `horizon`. To forecast past the end, add rows that have only those columns.")
    if (scale or known_ahead) and {inputs.arrays[0].ndim, outputs.arrays[0].ndim} != {2}:
        raise ValueError("`scale` and `future` need series of (N, D) numbers. For counts, pass `astype(float)`.")
    cutter = _Cutter(
        inputs=inputs,
        outputs=outputs,
        target_places=places,
        future_places=known_ahead,
        counts=_window_counts(inputs.arrays, steps + gap + horizon, stride),
        steps=steps,
        gap=gap,
        horizon=horizon,
        stride=stride,
        scale=bool(scale),
    )
    return Windows(cutter, batch_size, seed, by)


class Windows(OrderedBatches):
    """The batches of `window_batches`, which know each window's series, dates and scale."""

    def __init__(self, cutter: _Cutter, batch_size: int, seed: int | None, by: Any) -> None:
        self._cutter, self._by, self._count = cutter, by, int(cutter.counts.sum())
        plan = functools.partial(ShuffledGroups, self._count, batch_size)
        super().__init__(plan, functools.partial(cutter.batch, batch_size), seed)

    @property
    def index(self) -> Any:
        """A pandas index with an entry for each row that is forecast, in the order of `fr.predict`.

        Its levels are the series, if there are several; "origin", the date of the window's last row; and the date that
        is forecast, under the name that the series' dates have, or else "date".
        So `pd.DataFrame(forecasts.reshape(len(windows.index), -1), windows.index)` is a table of the forecasts.
        """
        import pandas as pd

        cutter, inputs = self._cutter, self._cutter.inputs
        owners, starts = (np.repeat(part, cutter.horizon or 1) for part in cutter.places(np.arange(self._count)))
        own = [pd.RangeIndex(len(a)) if i is None else i for a, i in zip(inputs.arrays, inputs.indexes, strict=True)]
        dates, firsts = own[0].append(own[1:]), np.cumsum([0, *map(len, own)])
        origins = firsts[owners] + starts + cutter.steps - 1
        names, levels = ["origin"], [dates[origins]]
        if cutter.horizon:
            ahead = np.tile(cutter.gap + 1 + np.arange(cutter.horizon), self._count)
            date = "date" if dates.name in (None, "origin") else dates.name
            names, levels = [*names, date], [*levels, dates[origins + ahead]]
        if inputs.keys is not None:
            keys = pd.Index(inputs.keys)[owners]
            names = [*(["series"] if self._by is None else as_list(self._by)), *names]
            levels = [*map(keys.get_level_values, range(keys.nlevels)), *levels]
        return pd.MultiIndex.from_arrays(levels, names=names)

    @property
    def settings(self) -> WindowSettings:
        """What a model that is trained on these windows relies on."""
        cutter, inputs = self._cutter, self._cutter.inputs
        every_place = [place for column in inputs.columns for place in column.places]
        are_inputs, other_names = cutter.outputs is inputs, feature_names(cutter.outputs.columns) or []
        return WindowSettings(
            features=feature_names(inputs.columns),
            scaled=inputs.quantities() if cutter.scale else [],
            future=cutter.future_places,
            horizon=int(cutter.horizon) or None,  # 0 asks for no targets, and so suits any model
            gap=int(cutter.gap) if cutter.horizon else None,
            targets=(cutter.target_places or every_place) if are_inputs else None,
            other_targets=other_names if not are_inputs and len(other_names) > 1 else None,
        )

    def unscaled(self, forecasts: Any) -> Any:
        """A model's outputs for all the windows, in order, in the units of the series."""
        cutter = self._cutter
        if not cutter.scale:
            return forecasts
        groups = in_groups(np.arange(self._count), max(1, _CHUNK // cutter.steps))
        scales = [cutter.target_scale(*cutter.places(windows)) for windows in groups]
        shift, unit = (np.concatenate(parts)[..., None] for parts in zip(*scales, strict=True))
        count = shift.shape[2]
        size = forecasts[0].size if isinstance(forecasts, np.ndarray) else -1
        is_known = size % (cutter.horizon * count) == 0 if cutter.horizon else count in (1, size)
        if size < 0 or not is_known:
            raise ValueError(
                f"To undo `scale`, the model must give the same number of outputs for each of the {cutter.horizon} × "
                f"{count} targets. To forecast past the end, keep `horizon` and add that many empty rows to the series."
            )
        by_target = forecasts.reshape(self._count, cutter.horizon or 1, count, -1)
        return (
            (by_target * unit + shift).reshape(forecasts.shape).astype(np.result_type(forecasts, cutter.outputs.dtype))
        )


class _Scale(NamedTuple):
    """(windows, 1, columns) each, in float64."""

    shift: np.ndarray
    unit: np.ndarray

    @classmethod
    def of(cls, windows: np.ndarray, quantities: list[int]) -> _Scale:
        """A column with no value in a window has a shift of NaN there."""
        known = ~np.isnan(windows)
        counts = known.sum(1, keepdims=True)
        counts = np.where(counts, counts, np.nan)
        mean = windows.sum(1, np.float64, keepdims=True, where=known) / counts
        deviation = np.sqrt(np.square(windows - mean).sum(1, keepdims=True, where=known) / counts)
        is_scaled = np.zeros(windows.shape[2], bool)
        is_scaled[quantities] = True
        varies = deviation > _CONSTANT * np.finfo(windows.dtype).eps * np.abs(mean)
        return cls(np.where(is_scaled, mean, 0), np.where(is_scaled & varies, deviation, 1))

    def of_columns(self, places: list[int] | None) -> _Scale:
        return self if places is None else _Scale(self.shift[..., places], self.unit[..., places])

    def applied(self, windows: np.ndarray) -> np.ndarray:
        return ((windows - self.shift) / self.unit).astype(windows.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Cutter:
    """Cuts windows, which are numbered through all the series. `counts` says how many each series has."""

    inputs: Series
    outputs: Series
    target_places: list[int] | None  # among the columns of `outputs`; None is all
    future_places: list[int]
    counts: np.ndarray
    steps: int
    gap: int
    horizon: int
    stride: int
    scale: bool

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.counts)

    def places(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's series, and its first row."""
        owners = np.searchsorted(self._ends, windows, side="right")
        return owners, (windows - self._ends[owners] + self.counts[owners]) * self.stride

    def batch(self, batch_size: int, windows: np.ndarray) -> Batch:
        owners, starts = self.places(windows)
        seen_ahead = self.gap + self.horizon if self.future_places else 0
        rows = self.inputs.cut_and_filled(owners, starts, self.steps + seen_ahead)
        ys = self.outputs.cut(owners, starts + self.steps + self.gap, self.horizon)
        ys = ys if self.target_places is None else ys[:, :, self.target_places]
        if self.scale:
            own = _Scale.of(rows[:, : self.steps], self.inputs.quantities())
            shared = self.outputs is self.inputs
            of_targets = own.of_columns(self.target_places) if shared else self.target_scale(owners, starts)
            rows, ys = own.applied(rows), of_targets.applied(ys)
        xs = rows[:, : self.steps]
        if self.future_places:
            ahead = self.gap + 1 + np.arange(self.steps)[:, None] + np.arange(self.horizon)
            xs = np.concatenate([xs, rows[:, :, self.future_places][:, ahead].reshape(*xs.shape[:2], -1)], axis=2)
        return Batch((filled_up(xs, batch_size), filled_up(ys, batch_size)), filled_up(complete_steps(xs), batch_size))

    def target_scale(self, owners: np.ndarray, starts: np.ndarray) -> _Scale:
        rows = self.outputs.cut_and_filled(owners, starts, self.steps)
        return _Scale.of(rows, self.outputs.quantities()).of_columns(self.target_places)


def _targets(inputs: Series, targets: Any, known_ahead: list[int], source: Any) -> tuple[Series, list[int] | None]:
    """The series that the targets come from, and which of its columns."""
    if targets is None:
        plain = [column.places[0] for column in inputs.columns if column.categories is None]
        places = [place for place in plain if place not in known_ahead]
        if inputs.columns and not places:
            raise ValueError("Every column is categorical or known ahead. Name what to forecast, with `targets=`.")
        return inputs, None if len(places) == len(inputs.columns) else places
    chosen = as_list(targets)
    if chosen and all(isinstance(column, str | numbers.Integral) for column in chosen):
        places = inputs.places_of(chosen, "targets")
        if set(places) & set(known_ahead):
            raise ValueError("A column cannot be in both `targets` and `future`: the model would be shown the answer.")
        return inputs, places
    if inputs.rows is not None:
        return read_beside(targets, "targets", inputs, source), None
    outputs = read_series(targets, "targets")
    lengths = [[len(array) for array in each.arrays] for each in (inputs, outputs)]
    if lengths[0] != lengths[1]:
        raise ValueError(
            f"`targets` are columns of the series, or values for each of its rows; the series has {lengths[0][:8]} "
            f"rows, and `targets` {lengths[1][:8]}. For columns, pass their names or positions in a list. For a frame "
            "with other dates, pass `targets.reindex(series.index)`."
        )
    if not all(map(_same_rows, inputs.indexes, outputs.indexes)):
        raise ValueError(
            "`targets` must have the same index as the series, or each window would get the targets of other dates. "
            "Align them with `targets.reindex(series.index)`. To forecast further ahead, use `gap`."
        )
    return outputs, None


def _same_rows(first: Any, second: Any) -> bool:
    """Whether nothing tells against it. Dates cannot be compared with row numbers."""
    if first is None or second is None or first.equals(second):
        return True
    dates = dates_of(first), dates_of(second)
    if dates[0] is None or dates[1] is None:
        return dates[0] is not dates[1]
    return bool((instants(dates[0]) == instants(dates[1])).all())


def _window_counts(arrays: list[np.ndarray], span: int, stride: int) -> np.ndarray:
    lengths = np.array([len(array) for array in arrays])
    counts = np.maximum((lengths - span) // stride + 1, 0)
    rule = f"A window and its horizon take {span} rows"
    if not counts.any():
        raise ValueError(
            f"{rule}, and the longest series has {lengths.max()}. Lower `steps`, or put time first. To forecast past "
            "the end of a series, add an empty row for each step of the horizon."
        )
    if not counts.all():
        warnings.warn(f"{rule}, so {(counts == 0).sum()} of the {len(counts)} series give none.", stacklevel=3)
    if not any(map(_has_every_column, arrays)):
        raise ValueError("Every row of the series has a missing value. Leave out the column that is empty, or fill it.")
    return counts


def _has_every_column(array: np.ndarray) -> bool:
    seen = np.zeros(array.shape[1:], bool)
    for start in range(0, len(array), _CHUNK):
        seen = seen | ~np.isnan(array[start : start + _CHUNK]).all(0)
        if seen.all():
            return True
    return False
