"""Checks for the cells that you write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.sequence.unroll import unroll

__all__ = ["check_gradients"]


def check_gradients(
    layer: Layer | Callable[..., Any],
    params: Params,
    xs: PyTree,
    state: State = None,
    *,
    tolerance: float = 1e-8,
    seed: int = 0,
    **options: Any,
) -> None:
    """Compares a layer's hand-written backward passes with `jax.grad` of its step, in float64.

    It checks the values, and the gradients for the parameters, the inputs and the first state, under random
    cotangents. Parameters that are all zero, as fresh biases are, are first moved a little, since zeros hide mistakes.
    The layer runs under `unroll`, so stacks, graphs and wrappers are checked as wholes.

    Args:
        layer: as in `unroll`.
        params: as in `unroll`.
        xs: as in `unroll`.
        state: the first state. By default, a random one near the initial state.
        tolerance: the largest difference allowed in a leaf, relative to that leaf's largest magnitude.
        seed: for the cotangents and the first state.
        **options: any of `unroll`'s but `backward`. The backend is "scan" unless one is given.

    Raises:
        AssertionError: it names each leaf that differs, as in `params['u']`.

    >>> import funcrnn as fr, jax
    >>> cell, xs = fr.gru(4), jax.random.normal(jax.random.key(0), (2, 5, 3))
    >>> fr.testing.check_gradients(cell, cell.init(jax.random.key(1), xs), xs)
    """
    rng = np.random.default_rng(seed)
    with jax.enable_x64():
        # Copies: JAX may remember a NumPy array that it has already seen as float32.
        params, xs, state = jax.tree.map(lambda a: np.array(a, np.float64) if _is_real(a) else a, (params, xs, state))
        params = jax.tree.map(lambda a: 0.1 * rng.normal(size=a.shape) if _is_real(a) and not a.any() else a, params)
        ys, last = jax.eval_shape(lambda: unroll(layer, params, xs, state, **{**options, "backend": "scan"}))
        if state is None and all(map(_is_real, jax.tree.leaves(last))):
            state = jax.tree.map(lambda leaf: rng.uniform(0.1, 0.9, leaf.shape).astype(leaf.dtype), last)
        weights = [
            rng.normal(size=leaf.shape).astype(leaf.dtype) for leaf in jax.tree.leaves((ys, last)) if _is_real(leaf)
        ]
        arguments = {"params": params, "xs": xs, "state": state}
        actual = _values_and_gradients(layer, arguments, weights, {"backend": "scan", **options, "backward": "auto"})
        expected = _values_and_gradients(
            layer, arguments, weights, {**options, "backend": "scan", "backward": "autodiff"}
        )
    overall = max((np.abs(leaf).max(initial=0) for leaf in expected.values()), default=0)
    faults = [
        fault for name in expected if (fault := _difference(name, actual[name], expected[name], tolerance, overall))
    ]
    if faults:
        raise AssertionError("The hand-written pass differs from jax.grad of the step:\n  " + "\n  ".join(faults))


def _is_real(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _values_and_gradients(
    layer: Any, arguments: dict[str, Any], weights: list[Any], options: Any
) -> dict[str, np.ndarray]:
    leaves, structure = jax.tree.flatten_with_path(arguments)

    def loss(moving: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = structure.unflatten(moving.get(_name(path), leaf) for path, leaf in leaves)
        ys, last = unroll(layer, given["params"], given["xs"], given["state"], **options)
        results = jax.tree.leaves_with_path({"outputs": ys, "final state": last})
        by_name = {_name(path): a for path, a in results if _is_real(a)}
        flat = [a for a in jax.tree.leaves((ys, last)) if _is_real(a)]
        return sum((jnp.vdot(a, weight) for a, weight in zip(flat, weights, strict=True)), 0.0), by_name

    gradients, values = jax.jit(jax.grad(loss, has_aux=True))({_name(p): leaf for p, leaf in leaves if _is_real(leaf)})
    named = {**{f"the gradient of {name}": leaf for name, leaf in gradients.items()}, **values}
    return {name: np.asarray(leaf) for name, leaf in named.items()}


def _name(path: Any) -> str:
    return path[0].key + jax.tree_util.keystr(path[1:])


def _difference(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float, overall: float) -> str | None:
    if not np.isfinite(expected).all():
        return f"{name} is not finite under jax.grad either, so it cannot be checked; try other inputs or another state"
    errors = np.nan_to_num(np.abs(actual - expected), nan=np.inf)
    # A gradient that is zero in theory holds only the rounding of the others.
    if errors.max(initial=0) <= tolerance * np.abs(expected).max(initial=0) + 1e-13 * overall:
        return None
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    return f"{name}: at {worst} it is {actual[worst]:.9g}, and should be {expected[worst]:.9g}"
