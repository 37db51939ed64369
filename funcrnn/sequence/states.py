"""Finds the state that a loop starts from, and checks that the step maps it to one like it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from funcrnn.cell import Cell, FunctionCell, Params, PyTree, State, call_step
from funcrnn.display import describe

_STATE_RULE = "A step must return a state with the structure, shapes and dtypes of the one that it takes"


def first_state(cell: Cell, params: Params, x: PyTree, state: State, rows: int, key: jax.Array | None) -> State:
    """`state`, or the initial state, in the types that the step maps to themselves."""
    given = state is not None
    if given:
        expected = jax.eval_shape(lambda: cell.initial_state(params, x))
        state = as_named(expected, state)
        _check_against_initial(cell, expected, state)
    else:
        state = cell.initial_state(params, x)
    state = jax.tree.map(jnp.asarray, state)
    check_rows("state", state, rows)
    loose = jax.tree.map(lambda leaf: not given or jax.typeof(leaf).weak_type, state)
    y = None
    for _ in range(3):  # a promoted leaf can promote another
        try:
            y, new = _step_types(cell, params, x, state, key)
        except jax.errors.JAXTypeError:
            if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
                return state  # a step that is being debugged may look at its values
            raise
        _check_shapes(state, y, new)
        if all(a.dtype == b.dtype for a, b in zip(jax.tree.leaves(state), jax.tree.leaves(new), strict=True)):
            break
        state = jax.tree.map_with_path(_promoted, state, new, loose)
    check_rows("output", y, rows)
    return jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), state)


def check_rows(what: str, tree: PyTree, rows: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.shape(leaf)[:1] != (rows,):
            raise ValueError(
                f"Every leaf of a step's {what} starts with the batch axis, of size {rows}; "
                f"{what}{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}. "
                "Give it one entry for each row, for example with jnp.broadcast_to."
            )


def as_named(like: State, state: State) -> State:
    """`state`, with its plain tuples and lists turned into the named tuples that `like` has in their places."""
    if isinstance(like, dict) and type(state) is dict:
        return {name: as_named(like.get(name), part) for name, part in state.items()}
    if not isinstance(like, tuple | list) or type(state) not in (tuple, list, type(like)) or len(like) != len(state):
        return state
    return getattr(like, "_make", type(like))(map(as_named, like, state))


def _check_against_initial(cell: Cell, expected: State, state: State) -> None:
    """Catches a wrong state before the step can fail on it in some less telling way."""
    if expected is None or isinstance(expected, dict):
        return
    if jax.tree.structure(expected) != jax.tree.structure(state):
        fields = getattr(expected, "_fields", None)
        own = f"{type(expected).__name__}({', '.join(fields)}), " if fields else ""
        raise TypeError(
            f"The state of {cell.kind} is {describe(expected)}; received {describe(state)}. "
            f"Pass {own}a state that unroll or initial_state returned, or None."
        )
    for (path, leaf), like in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(expected), strict=True):
        if jnp.shape(leaf) != like.shape:
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} of {cell.kind} must have shape {like.shape}, batch axis first; "
                f"received {jnp.shape(leaf)}. Pass a state for this batch size and this layer, or None."
            )


def _step_types(cell: Cell, params: Params, x: PyTree, state: State, key: jax.Array | None) -> tuple[PyTree, State]:
    try:
        return jax.eval_shape(lambda x: call_step(cell, params, x, state, key), x)
    except (TypeError, ValueError, AttributeError) as error:
        if state is None and isinstance(cell, FunctionCell) and not isinstance(error, jax.errors.JAXTypeError):
            raise TypeError(
                f"A bare function needs its first state passed; {cell.kind} failed with state=None ({error}). "
                "Call unroll(function, params, xs, state), with state of shape (B, ...)."
            ) from error
        inherits_none = type(cell).initial_state is Cell.initial_state
        if state is None and inherits_none and not type(cell).__module__.startswith("funcrnn."):
            error.add_note(f"The state is None. If {cell.kind} needs one, define its `initial_state`.")
        error.add_note(f"Raised in the cell {cell.kind!r}, with input {describe(x)} and state {describe(state)}.")
        raise


def _check_shapes(state: State, y: PyTree, new: State) -> None:
    if jax.tree.structure(state) != jax.tree.structure(new):
        if state is not None and _layout(y) == _layout(state):
            raise TypeError(
                "A step must return (output, new state), with a state of one structure; it took "
                f"{describe(state)} and returned {describe((y, new))}. "
                "Swap the two, or use the same containers for both states."
            )
        fix = "Pass the first state to unroll" if state is None else "Use the same containers for both"
        raise TypeError(f"{_STATE_RULE}; it took {describe(state)} and returned {describe(new)}. {fix}.")
    for (path, old), leaf in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(new), strict=True):
        if old.shape != leaf.shape:
            raise ValueError(
                f"{_STATE_RULE}; state{jax.tree_util.keystr(path)} went in as {old.shape} and came out as "
                f"{leaf.shape}. Start from a state of shape {leaf.shape}, look for an unintended broadcast, "
                "or check that the step returns (output, new state) in that order."
            )


def _layout(tree: PyTree) -> tuple[Any, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]


def _promoted(path: Any, leaf: jax.Array, new: Any, loose: bool) -> jax.Array:
    if leaf.dtype != new.dtype and not loose:
        raise TypeError(
            f"{_STATE_RULE}; state{jax.tree_util.keystr(path)} went in as {leaf.dtype} and came out as {new.dtype}. "
            f"Pass the state as {new.dtype}."
        )
    return leaf if leaf.dtype == new.dtype else leaf.astype(new.dtype)
