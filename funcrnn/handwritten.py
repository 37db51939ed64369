"""Makes `jax.vjp` of a cell's step run the hand-written backward passes of the cell, or of its members."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.built_in import members
from funcrnn.cell import Cell, Layer, Params, PyTree, State, key_argument


def with_handwritten_passes(cell: Any) -> Any:
    """The same cell for reverse mode. The result has no forward-mode derivative."""
    if not isinstance(cell, Cell):  # a member that needs the whole sequence has loops of its own
        return cell
    return HandwrittenStep(cell) if cell.has_backward else cell.map_members(with_handwritten_passes)


def has_handwritten_pass(cell: Layer) -> bool:
    """Whether the cell has one, or any cell inside it."""
    return isinstance(cell, Cell) and (cell.has_backward or any(map(has_handwritten_pass, members(cell))))


@dataclasses.dataclass(frozen=True)
class HandwrittenStep(Cell):
    cell: Cell

    def initial_state(self, params: Params, x: PyTree) -> State:
        return self.cell.initial_state(params, x)

    def step(self, params: Params, x: PyTree, state: State = None, *, key: jax.Array | None = None) -> tuple[Any, Any]:
        cell = self.cell
        step_may_draw_alone = type(cell).step is not Cell.step and not key_argument(cell.forward, key)
        if key is not None and step_may_draw_alone:
            return cell.step(params, x, state, key=key)
        state = cell.initial_state(params, x) if state is None else state
        types = jax.tree.map(jax.typeof, (params, x, state))

        def forward(params: Params, x: PyTree, state: State, key: jax.Array | None) -> Any:
            result, residuals = cell.forward(params, x, state, **key_argument(cell.forward, key))
            return tuple(result), (params, residuals)

        def backward(saved: Any, cotangents: Any) -> Any:
            params, residuals = saved
            return (*_checked_gradients(cell, cell.backward(params, residuals, cotangents), types), None)

        paired = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
        paired.defvjp(forward, backward)
        return paired(params, x, state, key)


def _checked_gradients(cell: Cell, gradients: Any, types: tuple[Any, Any, Any]) -> tuple[Any, ...]:
    rule = f"{type(cell).__name__}.backward must return (dparams, dx, dstate), each shaped like its argument"
    if not isinstance(gradients, tuple | list) or len(gradients) != 3:
        raise TypeError(f"{rule}; it returned {jax.tree.structure(gradients)}.")

    def checked(name: str, tree: Any, like: Any) -> Any:
        def leaf(path: Any, aval: Any, gradient: Any) -> Any:
            if gradient is None or not jnp.issubdtype(aval.dtype, jnp.inexact):
                return None
            if jnp.shape(gradient) != aval.shape:
                raise ValueError(
                    f"{rule}; {name}{jax.tree_util.keystr(path)} has shape {jnp.shape(gradient)}, not {aval.shape}. "
                    "A parameter's gradient is summed over the batch."
                )
            return jnp.asarray(gradient).astype(aval.dtype)

        if tree is None or not jax.tree.leaves(like):
            return None
        try:
            jax.tree.structure(like).flatten_up_to(tree)
        except ValueError:
            raise TypeError(
                f"{rule}; {name} has structure {jax.tree.structure(tree)}, not {jax.tree.structure(like)}."
            ) from None
        return jax.tree.map_with_path(leaf, like, tree)

    return tuple(map(checked, ("dparams", "dx", "dstate"), gradients, types))
