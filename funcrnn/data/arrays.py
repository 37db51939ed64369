"""NumPy arrays from what people have: lists, masked arrays, and pandas frames and series."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "to_numpy")


def check_not_grouped(value: Any) -> None:
    """A `groupby` gives pairs of a key and a frame, which would be taken for examples with labels."""
    if hasattr(type(value), "ngroups"):
        raise TypeError(
            "Received a pandas `groupby`. To forecast many series, pass the frame itself and name their column: "
            '`fr.window_batches(frame, ..., by="shop")`. For one example a group, pass a list of frames: '
            "`[group[columns] for _, group in grouped]`."
        )


def as_array(value: Any, name: str) -> np.ndarray:
    """Copies nothing where it need not. A missing value becomes NaN, and a categorical column one for each category."""
    check_not_grouped(value)
    if is_pandas(value):
        return _from_pandas(value, name)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, value.data)
    array = np.asarray(value)
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"{name} must hold numbers; received an array of {array.dtype}. Convert or encode it.")
    return array


def as_floats(array: np.ndarray) -> np.ndarray:
    return array.astype(_float_type()) if array.dtype.kind in "iub" else array


def filled_up(array: np.ndarray, rows: int) -> np.ndarray:
    """With rows of zeros at the end."""
    return array if len(array) == rows else np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))


def column_types(table: Any) -> list[tuple[Any, Any]]:
    """The name and the type of each column of a frame, or of a series."""
    if table.ndim == 1:
        return [(table.name, _value_type(table))]
    types = enumerate(table.dtypes.items())
    return [(name, _value_type(table.iloc[:, k]) if dtype.kind == "O" else dtype) for k, (name, dtype) in types]


def _value_type(column: Any) -> Any:
    """pandas turns a column of booleans into one of objects as soon as it has a gap. Some may become 0.0 and 1.0."""
    if column.dtype.name != "object":
        return column.dtype
    import pandas as pd

    are_flags = all(isinstance(value, bool | np.bool_ | float) and value in (0, 1) for value in column.dropna())
    return pd.BooleanDtype() if are_flags else column.dtype


def is_categorical(dtype: Any) -> bool:
    return hasattr(dtype, "categories")


def _from_pandas(table: Any, name: str) -> np.ndarray:
    columns = column_types(table)
    for column, dtype in columns:
        if dtype.kind not in "fiub" and not is_categorical(dtype):
            raise TypeError(f"{name} must hold numbers; its column {column!r} is {dtype}. {_advice(column, dtype)}")
    has_objects = table.ndim == 2 and any(dtype.kind == "O" for dtype in table.dtypes)  # they convert one by one
    if has_objects or any(is_categorical(dtype) for _, dtype in columns):
        parts = [table.iloc[:, k] for k in range(len(columns))] if table.ndim == 2 else [table]
        return np.column_stack([_one_hot(p) if is_categorical(p.dtype) else _from_pandas(p, name) for p in parts])
    if all(isinstance(dtype, np.dtype) and dtype == columns[0][1] for _, dtype in columns):
        return table.to_numpy()
    has_doubles = any(dtype.itemsize > 4 for _, dtype in columns)  # kept, so that `scale` has all their digits
    return table.to_numpy(np.float64 if has_doubles else _float_type(), na_value=np.nan)


def _one_hot(column: Any) -> np.ndarray:
    codes = column.cat.codes.to_numpy()
    flags = (codes[:, None] == np.arange(len(column.cat.categories))).astype(_float_type())
    flags[codes < 0] = np.nan
    return flags


def _advice(column: Any, dtype: Any) -> str:
    if dtype.kind in "Mm":
        return "Make a column of dates the index, with `set_index`, or leave it out."
    return (
        f"If it names the series, pass `by={column!r}` to `fr.window_batches`. If it holds categories, convert it with "
        '`astype("category")` before you split the data, so that all parts have the same ones. If it holds numbers or '
        "dates, convert it with `pd.to_numeric` or `pd.to_datetime`. Or leave it out."
    )


def _float_type() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(float))
