"""Finds dropout, or other noise, that is off because `fit` was given no key."""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from funcrnn.cell import Layer, takes_key


def warn_of_missing_key(loss: Callable[..., Any], *arguments: Any) -> None:
    """`arguments` are those of one call of a loss that gets no key."""
    if takes_key(loss) and (_requires_key(loss) or _draws_from_key(loss, arguments)):
        cause, fix = "The loss uses a `key`, but `fit` was given none", ""
    elif (layer := next(_noisy_layers(loss, {}), None)) is not None and not _has_its_own_key(loss, arguments):
        cause, fix = f"The model has {layer!r}, but no key reaches it", ", and hand the loss's `key` on to `unroll`"
    else:
        return
    message = f"{cause}, so dropout is off, as is any other noise. Pass `key=jax.random.key(0)` to `fit`{fix}."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _requires_key(loss: Callable[..., Any]) -> bool:
    return inspect.signature(loss).parameters["key"].default is inspect.Parameter.empty


def _draws_from_key(loss: Callable[..., Any], arguments: Any) -> bool:
    """Drawing from an "rbg" key is one operation of XLA's, which splitting the key does not use."""
    try:
        lowered = jax.jit(lambda arguments, key: loss(*arguments, key=key)).lower(
            arguments, jax.random.key(0, impl="rbg")
        )
    except Exception:  # a loss need not work with a key that it will never get
        return False
    return "rng_bit_generator" in lowered.as_text()


def _has_its_own_key(loss: Callable[..., Any], arguments: Any) -> bool:
    try:
        return "key<" in str(jax.make_jaxpr(loss)(*arguments))
    except Exception:  # the step itself reports what is wrong with the loss
        return True


def _noisy_layers(value: Any, seen: dict[int, Any], depth: int = 16) -> Iterator[Layer]:
    """The layers with a rate of noise that `value` refers to. Without a key they leave no mark on a trace."""
    if id(value) in seen or not depth:
        return
    seen[id(value)] = value
    if isinstance(value, Layer) and type(value).__module__.startswith("funcrnn.") and np.any(getattr(value, "rate", 0)):
        yield value
    for part in _parts(value):
        yield from _noisy_layers(part, seen, depth - 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        if (value.__module__ or "").partition(".")[0] in ("jax", "optax", "numpy", "funcrnn"):
            return []
        named = [value.__globals__.get(name) for name in _global_names(value.__code__)]
        return [*named, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, types.CellType):
        return gc.get_referents(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, tuple | list | dict):  # a long one holds data
        return [*(value.values() if isinstance(value, dict) else value)] if len(value) <= 256 else []
    return [] if isinstance(value, type | types.ModuleType) else [getattr(value, "__dict__", None)]


def _global_names(code: types.CodeType) -> list[str]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return own + [
        name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in _global_names(inner)
    ]
