"""`unroll`: a layer over time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.sequence import call
from funcrnn.sequence.arguments import GUESSED_UNBATCHED, as_layer, check_arguments, check_values
from funcrnn.sequence.idle_noise import marking_idle_noise
from funcrnn.sequence.mistakes import naming_the_cause


def unroll(
    layer: Layer | Callable[..., Any],
    params: Params,
    xs: PyTree,
    state: State = None,
    *,
    reverse: bool = False,
    lengths: ArrayLike | Any = None,
    mask: ArrayLike | Any = None,
    resets: ArrayLike | Any = None,
    time_major: bool = False,
    batched: bool | None = None,
    steps: int | None = None,
    key: jax.Array | None = None,
    checkpoint: int | bool | None = None,
    backend: str = "auto",
    backward: str = "auto",
) -> tuple[PyTree, State]:
    """Runs a layer over time: `y[t], state = step(params, x[t], state)` for each t.

    Args:
        layer: a layer, or any pure function `(params, x, state) -> (y, state)` on a batch. A function with a `key`
            parameter gets a fresh key at each step, or None.
        params: the layer's parameters. Context that is fixed for a sequence, such as an encoder's memory, goes here
            too.
        xs: (B, T, ...), or (T, ...) for one sequence; or a pytree of such arrays.
        state: the first state, with leaves (B, ...). None is the layer's initial state; a bare function has none.
        reverse: run from the last step to the first. Outputs stay in input order.
        lengths: (B,) integers; only steps `t < lengths[b]` count. Concrete lengths outside [0, T] are an error. Traced
            ones cannot be checked, and act as if clipped to that range.
        mask: (B, T) booleans, true at the steps that count. At the others the state is held, outputs are zero, and
            the input has no effect on any value or gradient, even if it is NaN.
        resets: (B, T) booleans, true where a step starts an episode. The state that would cross from t - 1 to t, or
            in reverse from t to t - 1, is replaced by the initial state (zeros for a bare function).
        time_major: `xs`, the outputs, `mask` and `resets` are (T, B, ...).
        batched: whether there is a batch axis. By default there is none if every floating leaf of `xs` has rank 2 or
            less and every other leaf rank 1. Then `state`, `lengths`, `mask` and `resets` have none either.
        steps: with `xs=None`, the number of steps to run with `x=None`. B is taken from `state`.
        key: turns dropout and zoneout on. The same key gives the same draws on every backend, layout and checkpoint
            setting.
        checkpoint: keep the state only every so many steps, and recompute the rest in the backward pass. True is about
            √T.
        backend: "fused" is the native loop, or an error that says why not. "compiled" is the same, as generated code.
            "scan" is `lax.scan`. "hoisted" is a scan with every product that it can spare moved out of it. "auto"
            chooses; `explain` says what and why.
        backward: "autodiff" ignores hand-written backward passes. With `backend="scan"` it is a bare `lax.scan`.

    Returns:
        The outputs, laid out like `xs`, and the final state.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> def add(params, x, h):
    ...     return h + x, h + x
    >>> ys, last = fr.unroll(add, None, jnp.array([1.0, 2.0, 4.0, 8.0]), 0.0, lengths=3, reverse=True)
    >>> ys.tolist(), last.tolist()
    ([7.0, 6.0, 4.0, 0.0], 7.0)
    """
    layer = as_layer(layer)
    with naming_the_cause(params, xs):
        settings, arrays = check_arguments(
            xs,
            state,
            reverse=reverse,
            lengths=lengths,
            mask=mask,
            resets=resets,
            time_major=time_major,
            batched=batched,
            steps=steps,
            key=key,
            checkpoint=checkpoint,
            backend=backend,
            backward=backward,
        )
        check_values(layer, settings, arrays)
    guessed = batched is None and not settings.batched and xs is not None
    with naming_the_cause(params, xs, GUESSED_UNBATCHED if guessed else None), marking_idle_noise(layer, settings, key):
        return call.carry_out(call.run, layer, settings, params, arrays)
