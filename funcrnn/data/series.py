"""Reads time series, from arrays, frames or one long frame, into checked NumPy arrays with named columns."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from funcrnn.data.arrays import as_array, as_floats, check_not_grouped, column_types, is_categorical, is_pandas
from funcrnn.data.dates import check_index
from funcrnn.data.gaps import LastValues


@dataclasses.dataclass(frozen=True)
class SourceColumn:
    """One column as the user has it, and its `places` in the arrays. A categorical one has one for each category."""

    name: Any
    places: list[int]
    categories: tuple[Any, ...] | None = None
    is_flag: bool = False


@dataclasses.dataclass(frozen=True)
class Series:
    """Series of like rows.

    Attributes:
        arrays: One (N, D) for each series, or (N,) for tokens.
        indexes: Their pandas indexes, or None for an array.
        keys: What tells them apart: the values of `by`, or their places in the list. None for a single series.
        rows: With `by`, the rows of the frame that each one has.
    """

    arrays: list[np.ndarray]
    columns: list[SourceColumn]
    indexes: list[Any]
    keys: list[Any] | None
    rows: list[np.ndarray] | None = None

    @functools.cached_property
    def dtype(self) -> np.dtype:
        sample = np.zeros(0, np.result_type(*{array.dtype for array in self.arrays}))
        return (sample if self.arrays[0].ndim == 1 else as_floats(sample)).dtype

    @functools.cached_property
    def last_values(self) -> LastValues:
        return LastValues(self.arrays)

    def cut(self, owners: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
        """(windows, length, ...), from these rows of these series."""
        if len(self.arrays) == 1:
            return np.asarray(self.arrays[0][starts[:, None] + np.arange(length)], self.dtype)
        pairs = zip(owners.tolist(), starts.tolist(), strict=True)
        return np.array([self.arrays[owner][start : start + length] for owner, start in pairs], self.dtype)

    def cut_and_filled(self, owners: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
        return self.last_values.filled(self.cut(owners, starts, length), owners, starts)

    def places_of(self, chosen: Any, argument: str) -> list[int]:
        """For columns by name or by position."""
        names = [column.name for column in self.columns]
        places = []
        for column in as_list(chosen):
            if column is not None and names.count(column) == 1:
                places += self.columns[names.index(column)].places
            elif isinstance(column, numbers.Integral) and -len(names) <= int(column) < len(names):
                places += self.columns[int(column)].places
            else:
                has = f"{len(names)} columns, with no names" if self.indexes[0] is None else f"the columns {names}"
                raise ValueError(
                    f"`{argument}` must name single columns of the series; received {column!r}, and it has {has}."
                )
        return places

    def quantities(self) -> list[int]:
        """The places of the columns that are neither categories nor flags."""
        return [column.places[0] for column in self.columns if column.categories is None and not column.is_flag]


def as_list(chosen: Any) -> list[Any]:
    is_pandas_index = hasattr(chosen, "nlevels")
    return list(chosen) if isinstance(chosen, list | tuple | range) or is_pandas_index else [chosen]


def read_series(source: Any, name: str, by: Any = None) -> Series:
    check_not_grouped(source)
    if isinstance(source, Mapping | str | bytes) or not isinstance(source, Iterable):
        raise TypeError(
            f"{name} must be an array, a pandas frame, or a list of them; received {type(source).__name__}."
        )
    if by is not None:
        return _long_frame(source, name, by)
    items: list[Any] = [source] if hasattr(source, "shape") else list(source)
    if items and isinstance(items[0], tuple) and any(map(is_pandas, items[0])):
        raise TypeError(
            f"{name} holds pairs of a key and a frame, as from `groupby`. Pass the whole frame, with `by=`."
        )
    items = [items] if not items or isinstance(items[0], numbers.Number) else items
    names = [name] if len(items) == 1 else [f"{name}[{k}]" for k in range(len(items))]
    indexes = [item.index if is_pandas(item) else None for item in items]
    for index, own_name in zip(indexes, names, strict=True):
        if index is not None:
            check_index(index, own_name)
    arrays = list(map(_rows, items, names))
    columns = _columns(items[0], arrays[0])
    if is_pandas(items[0]):
        for item, array, own_name in zip(items[1:], arrays[1:], names[1:], strict=True):
            _check_same_columns(item, array, own_name, columns)
    if len(shapes := {array.shape[1:] for array in arrays}) > 1:
        raise ValueError(f"The rows of every series in {name} must be alike; received shapes {sorted(shapes)}.")
    return Series(arrays, columns, indexes, None if hasattr(source, "shape") else list(range(len(items))))


def _long_frame(frame: Any, name: str, by: Any) -> Series:
    """Each series is in the order of its rows, and the series are in the order in which they first appear."""
    if not is_pandas(frame):
        raise TypeError(f"`by` names a column of one pandas frame; received {type(frame).__name__}.")
    frame, by_names = frame.to_frame() if frame.ndim == 1 else frame, as_list(by)
    levels = [level for level in by_names if level in frame.index.names]
    if unknown := [column for column in by_names if column not in levels and column not in frame.columns]:
        raise ValueError(
            f"`by` must name a column or an index level; received {unknown[0]!r}, and {name} has the columns "
            f"{list(frame.columns)} and the levels {list(frame.index.names)}."
        )
    labels = [frame.index.get_level_values(n) if n in levels else frame[n].array for n in by_names]
    if any(np.any(label.isna()) for label in labels):
        raise ValueError(f"Some rows of {name} have no {by!r}, and so belong to no series. Drop them.")
    groups = frame.groupby(labels if len(labels) > 1 else labels[0], sort=False, observed=True).indices
    rows_by_key = dict(sorted(groups.items(), key=lambda group: group[1][0]))

    frame = frame.drop(columns=by_names, errors="ignore")
    frame = frame.reset_index(levels, drop=True) if levels else frame
    dated = [column for column, dtype in column_types(frame) if dtype.kind == "M" or dtype.name.startswith("period")]
    was_column = len(dated) == 1 and frame.index.dtype.kind in "iu"
    if was_column:
        frame = frame.set_index(dated[0])
    keys, rows = list(rows_by_key), list(rows_by_key.values())
    whole, indexes = _rows(frame, name), [frame.index[own] for own in rows]
    for key, index in zip(keys, indexes, strict=True):
        check_index(index, f"the series {key!r}", by, was_column=was_column)
    return Series([whole[own] for own in rows], _columns(frame, whole), indexes, keys, rows)


def read_beside(values: Any, name: str, series: Series, frame: Any) -> Series:
    """Values for each row of the long `frame`, as the same series that it was read into."""
    is_aligned = values.index.equals(frame.index) if is_pandas(values) else np.shape(values)[:1] == (len(frame),)
    if not is_aligned:
        raise ValueError(
            f"With `by`, {name} must have the frame's own index, with a value for each of its rows. "
            f"Align them with `{name}.reindex(frame.index)`, or name columns of the frame."
        )
    if is_pandas(values) and values.ndim == 2 and frame.ndim == 2:  # it may repeat the names and the dates
        inputs = [column.name for column in series.columns]
        values = values.drop(columns=[label for label in frame if label not in inputs], errors="ignore")
    whole = _rows(values, name)
    return dataclasses.replace(
        series, arrays=[whole[own] for own in series.rows or []], columns=_columns(values, whole)
    )


def _rows(item: Any, name: str) -> np.ndarray:
    if is_pandas(item) and item.ndim == 2 and not len(item.columns):
        raise ValueError(f"{name} is a frame with no columns. If it came from `pd.read_csv`, check its `sep`.")
    array = as_array(item, name)
    if not array.ndim or not all(array.shape[1:]):
        raise ValueError(f"{name} must be (N, D) or (N,), with time first; received the shape {array.shape}.")
    holds_tokens = array.dtype.kind in "iu" and not is_pandas(item)
    return array[:, None] if array.ndim == 1 and not holds_tokens else array


def _columns(item: Any, array: np.ndarray) -> list[SourceColumn]:
    if not is_pandas(item):
        return [SourceColumn(None, [k]) for k in range(array.shape[1] if array.ndim > 1 else 0)]
    return source_columns(item)


def source_columns(table: Any) -> list[SourceColumn]:
    columns, place = [], 0
    for name, dtype in column_types(table):
        categories = tuple(dtype.categories) if is_categorical(dtype) else None
        width = 1 if categories is None else len(categories)
        columns.append(SourceColumn(name, list(range(place, place + width)), categories, is_flag=dtype.kind == "b"))
        place += width
    return columns


def feature_names(columns: list[SourceColumn]) -> list[str] | None:
    """A name for each place, as "load" or "kind=city". None if the columns have no names, or are only numbered."""
    if all(column.name in (None, position) for position, column in enumerate(columns)):
        return None
    names = []
    for column in columns:
        # A column of whole numbers turns into floats as soon as it has a gap.
        categories = [f"={str(category).removesuffix('.0')}" for category in column.categories or ()]
        names += [f"{column.name}{category}" for category in categories or [""]]
    return names


def _check_same_columns(item: Any, array: np.ndarray, name: str, first: list[SourceColumn]) -> None:
    if not is_pandas(item):
        return
    own = _columns(item, array)
    names, own_names = ([column.name for column in columns] for columns in (first, own))
    if item.ndim == 2 and own_names != names:
        raise ValueError(f"Every frame needs the first one's columns, {names}; {name} has {own_names}.")
    if [column.categories for column in own] != [column.categories for column in first]:
        raise ValueError(
            f'{name} has other categories than the first frame. Call `astype("category")` before you split the data.'
        )
