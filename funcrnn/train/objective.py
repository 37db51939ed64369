"""A user's loss, called by one convention and averaged over the devices of a mesh."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.cell import Params, PyTree, State, takes_key
from funcrnn.data.batch import Batch
from funcrnn.quantized import NO_GRADIENT, has_quantized
from funcrnn.retiming import without_last_states

Metrics = dict[str, Any]
RESERVED = ("step", "applied")

# A model's loss has entries that are for `fit`, and not for the history. Their names start so.
INTERNAL = "funcrnn:"
FAULT = f"{INTERNAL}fault:"  # before the wording of a rule for the data. It is above 0 if the batch breaks that
COUNT = f"{INTERNAL}count:"  # before the name of a mean that has its own number of terms, other than "weight"
EXAMPLES = f"{INTERNAL}examples"  # arrays with a row for each example, for the metrics that are computed in NumPy


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss on one batch. `axes` are those of the mesh that split the batch, inside `shard_map`.

    `note_weight` is told, while tracing, whether the loss gives a weight.
    """

    loss: Callable[..., Any]
    batch: PyTree
    state: State
    key: jax.Array | None
    axes: tuple[str, ...]
    note_weight: Callable[[bool], None]

    def evaluate(self, params: Params) -> tuple[Metrics, State]:
        metrics, state = self._on_this_device(params)[1]
        return self._pooled(metrics, ())[0], self._agreed(state, metrics)

    def differentiate(self, params: Params) -> tuple[Metrics, State, PyTree]:
        """Also gives the gradient, as `jax.grad` would."""
        if has_quantized(params):
            raise TypeError(NO_GRADIENT)
        grads, (metrics, state) = jax.grad(self._on_this_device, has_aux=True)(params)
        pooled, grads = self._pooled(metrics, grads)
        return pooled, self._agreed(state, metrics), grads

    def as_function(self) -> Callable[[Params], jax.Array]:
        """The whole batch's loss, for a line search. Differentiating the pooled value would give one device's part."""
        value = jax.custom_jvp(lambda params: self.evaluate(params)[0]["loss"])

        @value.defjvp
        def _(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Any, Any]:
            metrics, _, grads = self.differentiate(*primals)
            slopes = jax.tree.map(lambda grad, tangent: jnp.sum(grad * tangent).real, grads, *tangents)
            return metrics["loss"], jnp.asarray(sum(jax.tree.leaves(slopes)), metrics["loss"].dtype)

        return value

    def _on_this_device(self, params: Params) -> tuple[jax.Array, tuple[Metrics, State]]:
        if self.state is None:
            result, state = self._result(params), None
        else:
            result, state = _as_pair(self._result(params, self.state), self.state)
        self.note_weight(isinstance(result, Mapping) and "weight" in result)
        metrics = _as_metrics(result, self.batch)
        return metrics["loss"], (metrics, state)

    def _result(self, params: Params, *state: State) -> Any:
        try:
            return self.loss(params, self.batch, *state, **self._key_argument())
        except ValueError as error:
            if isinstance(self.batch, Batch) and str(error).startswith("too many values to unpack"):
                error.add_note("The batch is an `fr.Batch`. Take its arrays with `xs, ys = batch.data`.")
            raise

    def _key_argument(self) -> dict[str, Any]:
        if not takes_key(self.loss):
            if self.key is not None:
                raise TypeError("A key was given, so the loss must have a parameter named `key`.")
            return {}
        own = self.key is not None and self.axes
        return {"key": jax.random.fold_in(self.key, jax.lax.axis_index(self.axes)) if own else self.key}  # type: ignore

    def _agreed(self, state: State, metrics: Metrics) -> State:
        """A scalar has no rows to split, so where the devices' differ it is their mean."""

        def agreed(leaf: Any) -> Any:
            if not self.axes or jnp.ndim(leaf) or not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
                return leaf
            leaf = jax.lax.stop_gradient(jnp.asarray(leaf))
            same = jax.lax.pmax(leaf, self.axes) == jax.lax.pmin(leaf, self.axes)
            return jnp.where(same, leaf, self._pooled(metrics, leaf)[1])

        return jax.tree.map(agreed, state)

    def _pooled(self, metrics: Metrics, grads: PyTree) -> tuple[Metrics, PyTree]:
        """Means over the devices, each by its weight. One with only padding has a mean of 0/0, which is dropped."""

        def mean(x: jax.Array, weight: jax.Array) -> jax.Array:
            share = x * (weight / jax.lax.psum(weight, self.axes)) if self.axes else x
            return jax.lax.psum(jnp.where(weight == 0, 0, share).astype(x.dtype), self.axes)

        def pooled(name: str, value: Any) -> Any:
            if name == EXAMPLES:
                return jax.lax.all_gather(value, self.axes, tiled=True) if self.axes else value
            if name == "weight" or name.startswith(INTERNAL):
                return jax.lax.psum(value, self.axes)
            return mean(value, weight_of(name, metrics))

        grads = jax.tree.map(lambda grad: mean(grad, metrics["weight"]), grads)
        return {name: pooled(name, value) for name, value in metrics.items()}, grads


def weight_of(name: str, metrics: Metrics) -> Any:
    """The number of terms in one of the means."""
    return metrics.get(COUNT + name, metrics["weight"])


def recorded(metrics: Metrics) -> list[str]:
    """The names of the means, which go into a history."""
    return [name for name in metrics if name not in ("weight", *RESERVED) and not name.startswith(INTERNAL)]


def fault_in(metrics: Metrics) -> str | None:
    """The rule that a batch broke, if any."""
    return next((name.removeprefix(FAULT) for name in metrics if name.startswith(FAULT) and metrics[name]), None)


def _as_pair(result: Any, state: State) -> tuple[Any, State]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"A state was given, so the loss must return `(loss, state)`; got {type(result).__name__}.")
    loss, new_state = result
    structure = jax.tree.structure(state)
    if jax.tree.structure(new_state) != structure:  # a first state need not have an entry for `last`
        new_state = without_last_states(new_state)
    before, after = (jax.tree.map(jnp.shape, tree) for tree in (state, new_state))
    if jax.tree.structure(new_state) != structure or before != after:
        raise ValueError(f"The loss must return a state shaped like the one it was given, {before}; got {after}.")
    return loss, new_state


def _as_metrics(result: Any, batch: PyTree) -> Metrics:
    if isinstance(result, tuple | list):
        raise TypeError(
            'The loss returned a tuple. Return a scalar, or a dict such as {"loss": ..., "accuracy": ...}. '
            "To carry a state from batch to batch, pass the first one as `state=`."
        )
    rows = next((jnp.shape(leaf)[0] for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)), 1)
    metrics = {"weight": rows, **(result if isinstance(result, Mapping) else {"loss": result})}
    if "loss" not in metrics or any(name in metrics for name in RESERVED):
        raise ValueError(f"The loss's dict must have a 'loss', and neither of {RESERVED}; got {list(result)}.")
    examples = {EXAMPLES: metrics.pop(EXAMPLES)} if EXAMPLES in metrics else {}
    for name, value in metrics.items():
        if jnp.ndim(value) or jnp.iscomplexobj(value):
            raise ValueError(f"The loss's {name!r} must be a real scalar, such as a mean; got {jax.typeof(value)}.")
    return {name: jnp.asarray(value, jnp.result_type(value, jnp.float32)) for name, value in metrics.items()} | examples
