"""Keeps a model compiled from one `predict` to the next, though it holds functions of the user's.

Such a function may read something that has changed. Tracing the whole model again would find that out, but takes far
longer than a small prediction. So the first trace notes the arguments that each function gets, and later calls trace
only the functions, on those arguments, and compare.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax

from funcrnn.built_in import is_built_in
from funcrnn.cell import Layer, PyTree
from funcrnn.train.reuse import fingerprint, reusing_jit
from funcrnn.values import is_array, partition

_MODELS_KEPT = 32


def compiled_for(function: Callable[..., PyTree], layer: Layer, *arguments: PyTree) -> Callable[..., PyTree]:
    """`function(layer, *arguments)`, compiled for the layer as it behaves now and for arguments of these shapes."""
    if is_built_in(layer):
        return functools.partial(_with_static_layer(function), layer)
    if not _has_only_own_functions(layer):
        return reusing_jit(functools.partial(function, layer))
    leaves, structure = jax.tree.flatten(arguments)
    watched = _watched(function, layer, (structure, *map(jax.typeof, leaves)))
    return watched.up_to_date()


@functools.cache
def _with_static_layer(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return jax.jit(function, static_argnums=0)


@functools.lru_cache(_MODELS_KEPT)
def _watched(function: Callable[..., PyTree], layer: Layer, signature: Hashable) -> _Watched:
    return _Watched(function, layer)


class _Watched:
    """A compiled model, and what each call of the user's functions computed when it was traced."""

    def __init__(self, function: Callable[..., PyTree], layer: Layer) -> None:
        self._function, self._layer = function, layer
        self._start_afresh()

    def up_to_date(self) -> Callable[..., PyTree]:
        if any(trace() != before for trace, before in list(self._calls.values())):
            self._start_afresh()
        return self._compiled

    def _start_afresh(self) -> None:
        self._calls: dict[Hashable, tuple[Callable[[], Hashable], Hashable]] = {}
        self._compiled = jax.jit(functools.partial(self._function, _with_functions(self._layer, self._noting)))

    def _noting(self, own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own, updated=())
        def noting(*arguments: Any, **keywords: Any) -> Any:
            result = own(*arguments, **keywords)
            arrays, rebuilt = partition((arguments, keywords), is_array)
            types = tuple(map(jax.typeof, arrays))
            call = own, jax.tree.structure((arguments, keywords)), types
            if call not in self._calls:
                trace = functools.partial(_traced, own, rebuilt, types)
                self._calls[call] = trace, trace()
            return result

        return noting


def _traced(own: Callable[..., Any], rebuilt: Callable[..., Any], types: tuple[Any, ...]) -> Hashable:
    def call(*arrays: Any) -> Any:
        arguments, keywords = rebuilt(arrays)
        return own(*arguments, **keywords)

    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype, weak_type=each.weak_type) for each in types]
    traced = jax.jit(call).trace(*shapes)
    return fingerprint(traced.jaxpr), traced.out_tree


def _is_our_record(part: Any) -> bool:
    return dataclasses.is_dataclass(type(part)) and type(part).__module__.startswith("funcrnn.")


def _has_only_own_functions(part: Any) -> bool:
    """Whether all that is the user's in it can be watched. A layer has too many methods for that."""
    if isinstance(part, tuple):
        return all(map(_has_only_own_functions, part))
    if _is_our_record(part):
        return all(_has_only_own_functions(getattr(part, field.name)) for field in dataclasses.fields(part))
    has_identity = type(part).__eq__ is object.__eq__ or inspect.ismethod(part)  # so that it can be looked up
    is_function = callable(part) and has_identity and not isinstance(part, Layer | type)
    return is_function or is_built_in(part)


def _with_functions(part: Any, change: Callable[[Any], Any]) -> Any:
    """A copy with `change` applied to each function of the user's."""
    if is_built_in(part):
        return part
    if isinstance(part, tuple):
        return tuple(_with_functions(item, change) for item in part)
    if not _is_our_record(part):
        return change(part)
    changed = copy.copy(part)
    for field in dataclasses.fields(part):
        object.__setattr__(changed, field.name, _with_functions(getattr(part, field.name), change))
    return changed
