"""Plain functions as layers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from jax import Array

from funcrnn.cell import FunctionCell, Layer, Params, PyTree, State, key_argument
from funcrnn.layers.base import Stateless, settings, shown

LayerLike = Layer | Callable[..., Any]

_CONSTRUCTOR_MODULES = ("funcrnn.layers.", "funcrnn.compose.")


@settings
class Function(Stateless):
    """y = f(x), for one batched step. A function of several arguments is given the items of a tuple."""

    function: Callable[..., Any]

    @property
    def kind(self) -> str:
        return FunctionCell(self.function).kind

    @property
    def arity(self) -> tuple[int, int | None]:  # pyright: ignore[reportIncompatibleVariableOverride]
        count = argument_count(self.function)
        return (1, None) if count in (None, 1) else (count, count)

    def __repr__(self) -> str:
        return shown(self.function)

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, None]:
        inputs = x if isinstance(x, tuple) and argument_count(self.function) != 1 else (x,)
        return self.function(*inputs, **key_argument(self.function, key)), None


def argument_count(function: Callable[..., Any]) -> int | None:
    """How many positional arguments a function needs, apart from a key. None if it takes any number."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.name != "key"]
    return max(1, sum(p.default is p.empty for p in positional))


def as_layer(layer: LayerLike, owner: str, *, bare_cells: bool = True) -> Layer:
    """A function of (params, x, state) is a cell, if `bare_cells`; any other function is a stateless layer."""
    if isinstance(layer, Layer):
        return layer
    is_ours = str(getattr(layer, "__module__", "")).startswith(_CONSTRUCTOR_MODULES) and shown(layer) != "<lambda>"
    if isinstance(layer, type) or is_ours:
        raise TypeError(f"{owner} takes layers, and received the constructor {shown(layer)}. Call it to make a layer.")
    if not callable(layer):
        fix = " To pass several, unpack them: `*layers`." if isinstance(layer, list | tuple) else ""
        raise TypeError(f"{owner} takes layers or functions; received {type(layer).__name__}.{fix}")
    is_cell = bare_cells and _is_bare_cell(layer)
    return FunctionCell(layer) if is_cell else Function(layer)


def _is_bare_cell(function: Callable[..., Any]) -> bool:
    count = argument_count(function)
    return count == 3 or (count == 2 and "state" in inspect.signature(function).parameters)
