"""Backpropagation through time, as an explicit pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.sequence import call
from funcrnn.sequence.arguments import CallArrays, CallSettings, as_layer, check_arguments, check_values
from funcrnn.sequence.course import Probes
from funcrnn.sequence.states import as_named
from funcrnn.values import partition, vary, varying_axes


class Gradients(NamedTuple):
    """What `bptt` returns. Each field is shaped like what it is the gradient of, with None for integer leaves.

    Attributes:
        params: summed over rows and steps.
        inputs: laid out like `xs`.
        initial_state: for the state that the first step to run takes.
        states: the state's leaves with a time axis. `states[:, t]` is what the steps run after t, and `d_state`, send
            to the state that leaves step t. That step's own output is not in it.
    """

    params: Params
    inputs: PyTree
    initial_state: State
    states: State


def bptt(
    layer: Layer | Callable[..., Any],
    params: Params,
    xs: PyTree,
    d_outputs: PyTree,
    state: State = None,
    *,
    d_state: State = None,
    **options: Any,
) -> Gradients:
    """The backward pass of `unroll`, with the gradient that reaches every step's state.

    These are the gradients of Σ ⟨d_outputs, outputs⟩ + ⟨d_state, final state⟩. It composes over chunks: going from the
    last chunk to the first, pass each one's `initial_state` as `d_state` of the one before, and add up `params`.

    Args:
        layer: as in `unroll`.
        params: as in `unroll`.
        xs: as in `unroll`.
        d_outputs: shaped like the outputs. None, for the whole or a part, is zeros.
        state: as in `unroll`. With None, the gradient of a learned first state is in `params` too.
        d_state: shaped like the state. None, for the whole or a part, is zeros, and so is a member with no entry.
        **options: any of `unroll`'s.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> def add(params, x, h):
    ...     return h + x, h + x
    >>> gradients = fr.bptt(add, None, jnp.zeros(4), jnp.ones(4), 0.0)
    >>> gradients.inputs.tolist(), gradients.states.tolist(), gradients.initial_state.tolist()
    ([4.0, 3.0, 2.0, 1.0], [3.0, 2.0, 1.0, 0.0], 4.0)
    """
    layer = as_layer(layer)
    settings, arrays = check_arguments(xs, state, **options)
    check_values(layer, settings, arrays)
    return call.carry_out(_backward_pass, layer, settings, params, arrays, (d_outputs, d_state))


def _backward_pass(
    layer: Layer, settings: CallSettings, params: Params, arrays: CallArrays, cotangents: Any, **hooks: Any
) -> Gradients:
    _, state = jax.eval_shape(lambda: call.run(layer, settings, params, arrays, streams=False, **hooks))
    time_axis = int(settings.batched and not settings.time_major)

    # Inside `shard_map`, the gradient of a probe that is the same on every device would be summed over them.
    axes = varying_axes((params, arrays))

    def zeros(leaf: Any, steps: tuple[int, ...] = ()) -> jax.Array | None:
        shape = (*leaf.shape[:time_axis], *steps, *leaf.shape[time_axis:])
        return vary(jnp.zeros(shape, leaf.dtype), axes) if _has_gradient(leaf) else None

    probes = jax.tree.map(zeros, state), jax.tree.map(lambda leaf: zeros(leaf, (settings.steps,)), state)
    wrt = params, arrays.xs, *probes
    moving, rebuilt = partition(wrt, _has_gradient)

    def forward(moving: list[Any]) -> Any:
        params, xs, *probes = rebuilt(moving)
        results = call.run(layer, settings, params, arrays._replace(xs=xs), Probes(*probes), streams=False)
        pairs = paired_with_cotangents("d_outputs", results[0], cotangents[0])
        pairs += paired_with_d_state(results[1], cotangents[1])
        return [result for result, _ in pairs], [cotangent for _, cotangent in pairs]

    _, pull_back, given = jax.vjp(forward, moving, has_aux=True)
    gradients = iter(pull_back(given)[0])
    return Gradients(*jax.tree.map(lambda leaf: next(gradients) if _has_gradient(leaf) else None, wrt))


def paired_with_d_state(state: State, d_state: State) -> list[tuple[jax.Array, jax.Array]]:
    return paired_with_cotangents("d_state", state, _with_every_entry(state, as_named(state, d_state)))


def _with_every_entry(state: State, d_state: State) -> State:
    """`d_state`, with None for each member that it leaves out."""
    if not isinstance(state, dict) or not isinstance(d_state, dict):
        return d_state
    return d_state | {name: _with_every_entry(part, d_state.get(name)) for name, part in state.items()}


def _has_gradient(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact))


def paired_with_cotangents(name: str, results: PyTree, cotangents: PyTree) -> list[tuple[jax.Array, jax.Array]]:
    """Each result that has a cotangent, with that cotangent."""
    given, structure = jax.tree.flatten_with_path(cotangents, is_leaf=lambda part: part is None)
    try:
        parts = structure.flatten_up_to(results)
    except ValueError:
        raise TypeError(
            f"{name} must have the structure {jax.tree.structure(results)}, with None for any part that is zero; "
            f"received {jax.tree.structure(cotangents)}."
        ) from None
    pairs = []
    for (path, cotangent), part in zip(given, parts, strict=True):
        if cotangent is not None and jnp.shape(cotangent) != getattr(part, "shape", None):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} must be shaped like what unroll returns there, "
                f"{jax.tree.map(jnp.shape, part)}; received {jnp.shape(cotangent)}."
            )
        if cotangent is not None and _has_gradient(part):
            pairs.append((part, jnp.asarray(cotangent).astype(part.dtype)))
    return pairs
