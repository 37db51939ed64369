"""One compiled step of training or of validation, on one device or on a mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from funcrnn.cell import Params, PyTree, State
from funcrnn.train.batch_step import BatchStep, Jit
from funcrnn.train.objective import Metrics, Objective


def train_step(
    loss: Callable[..., Any], optimizer: Any, *, clip: float | None = None, mesh: Mesh | None = None
) -> Callable[..., tuple[Params, PyTree, State, Metrics]]:
    """Makes the pure, compiled step that `fit` repeats:

        params, opt_state, state, metrics = step(params, opt_state, batch, state=None, key=None, enabled=True)

    `metrics` holds the loss's entries, and "applied". That is false, and the arguments come back unchanged, if the loss
    or a new parameter is not finite, or if `enabled` is false. Passing it on as the next `enabled` halts a loop at the
    first such step without waiting for the device. `loss`, `clip` and `mesh` are as in `fit`.

    >>> import funcrnn as fr, optax
    >>> optimizer = optax.sgd(0.25)
    >>> step = fr.train_step(lambda w, x: (w - x) ** 2, optimizer)
    >>> w, _, _, metrics = step(0.0, optimizer.init(0.0), 4.0)
    >>> float(w), float(metrics["loss"])
    (2.0, 16.0)
    """
    if not callable(loss):
        raise TypeError(f"`train_step` takes a function of (params, batch); got {loss!r}. A named loss is for `fit`.")
    return descent_step(loss, optimizer, clip=clip, mesh=mesh, trainable=None, jit=jax.jit)


def descent_step(
    loss: Callable[..., Any], optimizer: Any, *, clip: float | None, mesh: Mesh | None, trainable: PyTree, jit: Jit
) -> Callable[..., tuple[Params, PyTree, State, Metrics]]:
    """`train_step`. `trainable` is None, or has a flag for each parameter: those that are False stay as they are."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax one, such as `fr.rmsprop(1e-3)`; got {type(optimizer).__name__}.")
    if clip is not None and not clip > 0:
        raise ValueError(f"clip must be a positive norm, or None for no clipping; got {clip}.")
    takes_extras = isinstance(optimizer, optax.GradientTransformationExtraArgs)

    def if_trainable(these: Params, others: Params) -> Params:
        return (
            these if trainable is None else jax.tree.map(lambda flag, a, b: a if flag else b, trainable, these, others)
        )

    @functools.wraps(loss, updated=())
    def with_frozen(params: Params, *arguments: Any, **keywords: Any) -> Any:
        """So a frozen parameter costs no gradient, and has no part in the norm that `clip` bounds."""
        return loss(if_trainable(params, jax.lax.stop_gradient(params)), *arguments, **keywords)

    def descend(objective: Objective, params: Params, opt_state: PyTree, enabled: Any) -> tuple[Any, State]:
        metrics, state, grads = objective.differentiate(params)
        grads = jax.tree.map(jnp.conj, grads if clip is None else _clipped(grads, clip))
        extras = {"value": metrics["loss"], "grad": grads, "value_fn": objective.as_function()} if takes_extras else {}
        updates, next_opt_state = optimizer.update(grads, opt_state, params, **extras)
        next_params = if_trainable(optax.apply_updates(params, updates), params)  # weight decay needs no gradient
        chex.assert_trees_all_equal_shapes(*jax.tree.map(jnp.asarray, (params, next_params)))
        applied = enabled & jnp.isfinite(metrics["loss"]) & _still_finite(params, next_params)
        params, opt_state, state = optax.tree.where(
            applied, (next_params, next_opt_state, state), (params, opt_state, objective.state)
        )
        return (params, opt_state, metrics | {"applied": applied}), state

    compiled = BatchStep(descend, loss if trainable is None else with_frozen, mesh, jit)

    def step(
        params: Params, opt_state: PyTree, batch: PyTree, state: State = None, key: Any = None, enabled: Any = np.True_
    ) -> tuple[Params, PyTree, State, Metrics]:
        (params, opt_state, metrics), state = compiled((params, opt_state, enabled), batch, state, key)
        return params, opt_state, state, metrics

    return step


def validation_step(loss: Callable[..., Any], mesh: Mesh | None, jit: Jit) -> Callable[..., tuple[Metrics, State]]:
    """`metrics, state = step(params, batch, state)`, with no key."""
    compiled = BatchStep(Objective.evaluate, loss, mesh, jit)
    return lambda params, batch, state: compiled((params,), batch, state, None)


def _clipped(grads: PyTree, limit: float) -> PyTree:
    """Scaled to a global norm of at most `limit`. The norm is taken in 32 bits or more, as float16 overflows at 256."""
    norm = optax.tree.norm(jax.tree.map(lambda g: g.astype(jnp.promote_types(g.dtype, jnp.float32)), grads))
    return jax.tree.map(lambda g: (g * jnp.minimum(1, limit / norm)).astype(g.dtype), grads)


def _still_finite(before: Params, after: Params) -> Any:
    kept = jax.tree.map(lambda old, new: jnp.all(jnp.isfinite(new) | (new == old)), before, after)
    return jnp.all(jnp.array(jax.tree.leaves(kept)))
