"""Numbers and arrays out of JSON, which may hold anything in their place."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from funcrnn.interop.errors import Refusal, printable


def array(name: str, value: Any) -> np.ndarray:
    try:
        numbers = np.array(value)
    except ValueError:
        raise Refusal(f"the rows of {name!r} differ in length; the file is damaged") from None
    if numbers.dtype.kind not in "iuf" or not np.all(np.abs(numbers) <= np.finfo(np.float32).max):
        raise Refusal(f"{name!r} holds something other than finite numbers, such as null, NaN or text; export it again")
    return numbers.astype(np.float32)


def field(record: Any, name: str, kind: type, default: Any = None) -> Any:
    """A flag counts as an integer, and an integer as a float."""
    value = record.get(name) if isinstance(record, dict) else None
    if value is None and default is None:
        raise Refusal(f"`{name}` is missing")
    value = default if value is None else value
    if not isinstance(value, (int, float) if kind is float else kind) or (kind is float and not math.isfinite(value)):
        wanted = {int: "an integer", float: "a number", str: "text", list: "a list", dict: "an object"}[kind]
        raise Refusal(f"`{name}` must be {wanted}, got {printable(repr(value), 40)}")
    return kind(value)


def count(record: Any, name: str, default: int | None = None) -> int:
    """A size. Keras writes some as a list of one."""
    value = record.get(name) if isinstance(record, dict) else None
    size = field({name: value[-1] if isinstance(value, list) and value else value}, name, int, default)
    if size < 1:
        raise Refusal(f"`{name}` must be 1 or more, got {size}")
    return size


def sample_rate(document: dict[str, Any]) -> float | None:
    """In hertz. Trainers differ in where they write it, some as text, and write null or −1 if they do not know it."""
    for record in (document, document.get("metadata"), document.get("model_data")):
        for name in ("sample_rate", "samplerate"):
            text = str(record.get(name)).strip() if isinstance(record, dict) else ""
            if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text) and (rate := float(text)):
                return int(rate) if rate.is_integer() else rate
    return None
