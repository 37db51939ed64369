"""Errors for bad settings and bad inputs. Each gives the rule, what was received and the likely fix."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, Protocol

import chex
import jax
import jax.numpy as jnp

from funcrnn.cell import Params, PyTree
from funcrnn.display import describe
from funcrnn.values import is_integer


class Checked(Protocol):
    """What the messages need of a built-in layer."""

    @property
    def constructor(self) -> str: ...


def check_sizes(layer: Checked, **sizes: Any) -> None:
    for name, size in sizes.items():
        rule = f"{layer.constructor}: `{name}` must be an integer of 1 or more; received {size!r}."
        if not is_integer(size):
            raise TypeError(rule)
        if int(size) < 1:
            raise ValueError(rule)


def check_bound(layer: Checked, name: str, bound: Any) -> None:
    if bound is not None and not (is_number(bound) and bound > 0):
        raise ValueError(
            f"{layer.constructor}: `{name}` must be a number above 0, or None for no limit; received {bound!r}."
        )


def check_rate(layer: Checked, rate: Any) -> None:
    rule = f"{layer.constructor}: `rate` is the probability of dropping, a plain number in [0, 1); received {rate!r}."
    if not is_number(rate):
        raise TypeError(rule)
    if not 0 <= rate < 1:
        raise ValueError(f"{rule} For 10%, pass 0.1.")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def features(layer: Checked, x: PyTree) -> int:
    """The width of an input that has to be one floating array."""
    if not hasattr(x, "shape"):
        raise TypeError(f"{layer!r} takes one array; received {describe(x)}. {_instead_of(x)}")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"{layer!r} takes floating-point features; received {describe(x)}. "
            "Put `fr.embedding` before it for token ids, or convert with `x.astype(float)`."
        )
    if not x.shape or x.shape[-1] == 0:
        raise ValueError(
            f"{layer!r} needs at least one feature on the last axis; received {describe(x)}. "
            "For a single feature, pass `x[..., None]`."
        )
    return x.shape[-1]


def _instead_of(x: PyTree) -> str:
    if x is None:
        return "To run with no input, write a step that feeds the layer from its state."
    if all(map(is_number, jax.tree.leaves(x))):
        return "Pass an example input, such as `jnp.zeros((1, D))`, not a size, a shape or a list of numbers."
    return "To join several inputs, put `lambda xs: jnp.concatenate(xs, -1)` before it."


def several(layer: Any, x: PyTree) -> tuple[Any, ...]:
    """The inputs of a layer that takes a tuple of arrays."""
    least, most = layer.arity
    inputs = tuple(x) if isinstance(x, tuple | list) else (x,)
    if not least <= len(inputs) <= (most or len(inputs)) or not all(hasattr(x_k, "shape") for x_k in inputs):
        count = f"{least} or more" if most is None else str(least) if least == most else f"{least} or {most}"
        raise TypeError(f"{layer!r} takes a tuple of {count} arrays; received {describe(x)}.")
    return inputs


def check_same_shapes(layer: Checked, inputs: tuple[Any, ...]) -> None:
    for port, x in enumerate(inputs):
        features(layer, x)
        if x.shape != inputs[0].shape:
            raise ValueError(
                f"{layer!r} needs inputs of one shape and width; input {port} is {describe(x)}, and input 0 is "
                f"{describe(inputs[0])}. Bring them to one width, for example with `fr.affine`."
            )


def check_width(layer: Checked, x: PyTree, expected: int) -> None:
    if features(layer, x) != expected:
        raise ValueError(
            f"{layer!r} has parameters for {expected} input features; received {x.shape[-1]}, in a step of "
            f"{describe(x)}. Features go on the last axis (`x[..., None]` for a single one); "
            "for another width, call `init` with these inputs."
        )


def check_params(layer: Checked, params: Params, shapes: Mapping[str, tuple[int | None, ...]]) -> None:
    """`shapes` gives every parameter, with None for a size that depends on the input."""
    if not isinstance(params, Mapping) or params.keys() - {"keep"} != shapes.keys():
        received = sorted(params) if isinstance(params, Mapping) else describe(params)
        raise ValueError(
            f"{layer!r} has the parameters {sorted(shapes)}; received {received}. "
            "Pass what this layer's `init` returned, before the input."
        )
    for name, shape in shapes.items():
        try:
            chex.assert_shape(params[name], shape)
        except AssertionError:
            raise ValueError(
                f"{layer!r} needs `{name}` of shape {str(shape).replace('None', 'D')}; received {params[name].shape}. "
                "These parameters may be transposed, or belong to a layer of another size."
            ) from None
