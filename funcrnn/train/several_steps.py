"""Several steps of training in one compiled call. For a small model, a call costs a good part of a step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Params, PyTree, State
from funcrnn.data.batch import Batch, OrderedBatches
from funcrnn.train.objective import Metrics
from funcrnn.train.reuse import reusing_jit

_MOST_STEPS, _MOST_BYTES = 10, 1 << 21


def steps_in_a_call(batches: Any, first: Batch | None) -> int:
    """More than one only for batches of our own that are small, and all of one shape."""
    if first is None or not isinstance(batches, OrderedBatches):
        return 1
    return _MOST_STEPS if _MOST_STEPS * sum(leaf.nbytes for leaf in jax.tree.leaves(first)) <= _MOST_BYTES else 1


def over_batches(step: Callable[..., Any], most: int) -> Callable[..., tuple[Params, PyTree, State, Metrics, Any]]:
    """`step`, for a list of up to `most` batches. A last result is `enabled`.

    Unless `most` is 1, each metric gains a first axis.
    Any number of batches runs the same compiled loop, so the result does not depend on where a run pauses.
    """

    def one(params: Params, opt_state: PyTree, batches: list[PyTree], *rest: Any) -> Any:
        *results, metrics = step(params, opt_state, batches[0], *rest)
        return *results, metrics, metrics["applied"]

    @reusing_jit
    def loop(count: Any, stacked: PyTree, key: Any, carry: Any) -> Any:
        def take(k: Any, params: Params, opt_state: PyTree, state: State, enabled: Any) -> Any:
            own = key and dataclasses.replace(key, step=key.step + jnp.uint32(k))
            return one(params, opt_state, [jax.tree.map(lambda leaf: leaf[k], stacked)], state, own, enabled)

        def body(k: Any, so_far: Any) -> Any:
            *results, metrics, enabled = take(k, *so_far[0])
            return (*results, enabled), jax.tree.map(lambda column, value: column.at[k].set(value), so_far[1], metrics)

        *results, metrics, enabled = jax.eval_shape(take, count, *carry)
        carry = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), carry, (*results, enabled))
        columns = jax.tree.map(lambda like: jnp.zeros((most, *like.shape), like.dtype), metrics)
        (*results, enabled), columns = jax.lax.fori_loop(jnp.zeros_like(count), count, body, (carry, columns))
        return *results, columns, enabled

    def several(params: Params, opt_state: PyTree, batches: list[PyTree], state: State, key: Any, enabled: Any) -> Any:
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *batches, *batches[:1] * (most - len(batches)))
        return loop(np.int32(len(batches)), stacked, key, (params, opt_state, state, enabled))

    return one if most == 1 else several
