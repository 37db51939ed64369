"""Changes the jaxprs that an equation holds: its branches and bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


def is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def bodies_in(params: Mapping[str, Any]) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(list(params.values())) if is_jaxpr(leaf)]


def with_bodies(params: Mapping[str, Any], change: Callable[[Any], Any]) -> Mapping[str, Any]:
    """The parameters with `change` applied to each jaxpr. They are the very same object if it changes none."""

    def changed(value: Any) -> Any:
        if is_jaxpr(value):
            return change(value)
        if not isinstance(value, tuple):
            return value
        items = list(map(changed, value))
        if _are_same(items, value):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)

    values = list(map(changed, params.values()))
    return params if _are_same(values, list(params.values())) else dict(zip(params, values, strict=True))


def with_equations(jaxpr: Any, equations: Sequence[Any], **changes: Any) -> Any:
    """A new jaxpr, which is closed if this one is."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)  # Later versions of JAX have only one kind.
    new = inner.replace(eqns=list(equations), **changes)
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(one is other for one, other in zip(these, those, strict=True))
