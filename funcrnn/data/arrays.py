"""NumPy arrays from what people have: lists, masked arrays, and pandas frames and series."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "to_numpy")


def as_array(value: Any, name: str) -> np.ndarray:
    """Copies nothing where it need not. A missing value becomes NaN."""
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


def _from_pandas(table: Any, name: str) -> np.ndarray:
    columns = list(table.dtypes.items()) if table.ndim == 2 else [(table.name, table.dtype)]
    if others := [(column, dtype) for column, dtype in columns if dtype.kind not in "fiub"]:
        raise TypeError(
            f"{name} must hold numbers; its column {others[0][0]!r} is {others[0][1]}. Make a column of dates the "
            "index, with `set_index`; convert text with `pd.to_numeric`; or leave the column out."
        )
    if all(isinstance(dtype, np.dtype) and dtype == columns[0][1] for _, dtype in columns):
        return table.to_numpy()
    return table.to_numpy(_float_type(), na_value=np.nan)


def _float_type() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(float))
