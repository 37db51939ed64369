"""Tells our own code from the user's. Ours reads nothing but its settings, so what is compiled for it can be kept."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from funcrnn.values import is_traced

Step = TypeVar("Step", bound=Callable[..., Any])
_may_compile_cache: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def is_built_in(part: Any) -> bool:
    """Whether a layer, or a part of one, is made of nothing but plain values and code of JAX's or ours."""
    if part is None or isinstance(part, str | int | float | complex | np.dtype):
        return True
    if isinstance(part, tuple | frozenset):
        return all(map(is_built_in, part))
    if (getattr(part, "__module__", None) or "").partition(".")[0] not in ("jax", "jaxlib", "numpy", "funcrnn"):
        return False
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        return all(field.compare and is_built_in(getattr(part, field.name)) for field in dataclasses.fields(part))
    if inspect.isfunction(part):
        return is_built_in(tuple(cell.cell_contents for cell in part.__closure__ or ()))
    # Any other object, such as a `Partial` or a `custom_vjp`, may hold the user's code, unless it is the library's own.
    return getattr(sys.modules[part.__module__], getattr(part, "__name__", ""), None) is part


def compiled_outside_jit(step: Step) -> Step:
    """Makes the `step` of a built-in layer one compiled call, where its arguments have values."""
    compiled = jax.jit(step, static_argnums=0, inline=True)

    @functools.wraps(step)
    def either(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        leaves = jax.tree.leaves((arguments, keywords))
        at_once = leaves and all(map(_has_values, leaves)) and _may_compile(layer)
        x = arguments[1] if len(arguments) > 1 else keywords.get("x")
        return (compiled if at_once and _accepts(layer, x) else step)(layer, *arguments, **keywords)

    return cast(Step, either)


def _has_values(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc" and leaf.dtype.isnative
    return isinstance(leaf, jax.Array) and not is_traced(leaf)


def _may_compile(layer: Any) -> bool:
    """A member such as an embedding must see the values of its input, so a model with one compiles member by member."""
    try:
        if layer not in _may_compile_cache:
            _may_compile_cache[layer] = is_built_in(layer) and not any(map(_holds_check, members(layer)))
        return _may_compile_cache[layer]
    except TypeError:  # a layer of the user's need not be hashable
        return False


def members(layer: Any) -> list[Any]:
    found: list[Any] = []
    layer.map_members(lambda member: found.append(member) or member)
    return found


def _holds_check(layer: Any) -> bool:
    inside = members(layer)
    return any(map(_holds_check, inside)) if inside else _has_check(type(layer))


@functools.cache
def _has_check(kind: type) -> bool:
    return sum("check_values" in vars(owner) for owner in kind.__mro__) > 1


def _accepts(layer: Any, x: Any) -> bool:
    """If not, the step itself says why."""
    try:
        layer.check_values(x, None)
    except (TypeError, ValueError):
        return False
    return True
