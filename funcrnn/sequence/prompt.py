"""What `generate` and `beam_search` share: checking a model of tokens, and reading its prompt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.built_in import is_built_in
from funcrnn.cell import Cell, Layer, Params, State
from funcrnn.display import describe
from funcrnn.sequence.arguments import as_layer, check_arguments, check_values, counted_steps
from funcrnn.sequence.states import first_state
from funcrnn.sequence.unroll import unroll
from funcrnn.values import is_integer, is_traced


def stepping_cell(layer: Layer | Callable[..., Any], caller: str) -> Cell:
    cell = as_layer(layer)
    if not isinstance(cell, Cell):
        raise TypeError(
            f"{caller} needs a model that runs one step at a time; {cell!r} needs the whole sequence. "
            "Leave out the layers that look ahead or pool over time."
        )
    return cell


def compiles_once(cell: Cell, params: Params, state: State) -> bool:
    """Whether one `jit` can serve every call. A user's code may change between calls, and `jit` takes only arrays."""
    return is_built_in(cell) and all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves((params, state)))


def checked_prompt(cell: Cell, prompt: Any, lengths: Any, mask: Any) -> tuple[Array, Any]:
    """The token ids, and the mask with the lengths folded in. It is None if there is no padding."""
    rule = "prompt must be integer token ids of shape (B, T) or (T,), with T of 1 or more"
    try:
        prompt = prompt if isinstance(prompt, Array) else np.asarray(prompt)
    except ValueError:
        raise ValueError(f"{rule}; its rows differ in length. Pad them with `fr.pad_sequences`.") from None
    if prompt.ndim not in (1, 2) or not prompt.shape[-1] or not jnp.issubdtype(prompt.dtype, jnp.integer):
        raise ValueError(f"{rule}; received {describe(prompt)}. With no text to continue, pass a start token.")
    settings, arrays = check_arguments(prompt, None, lengths=lengths, mask=mask)
    check_values(cell, settings, arrays)
    has_values = not is_traced(arrays.lengths) and not is_traced(arrays.mask)
    mask = counted_steps(np if has_values else jnp, settings, arrays.lengths, arrays.mask)
    if mask is not None and has_values and not mask.any(-1).all():
        raise ValueError(
            "Each prompt needs at least one token; `lengths` or `mask` leaves a row with none. "
            "Begin each with a start token."
        )
    return jnp.asarray(prompt).astype(jnp.int32), mask


def checked_stop(stop: Any) -> Any:
    """The stop tokens as a vector, or None if there are none."""
    if stop is None:
        return None
    stop = stop if isinstance(stop, Array) else np.asarray(stop)
    if stop.ndim > 1 or (stop.size and not jnp.issubdtype(stop.dtype, jnp.integer)):
        raise ValueError(f"stop must be a token id, or a list of them; received {describe(stop)}.")
    return stop.astype("int32").ravel() if stop.size else None


def check_beams(beams: Any) -> int:
    if not is_integer(beams) or beams < 1:
        raise ValueError(f"beams must be a Python integer, 1 or more (static under jit); received {beams!r}.")
    return int(beams)


def read_prompt(cell: Cell, params: Params, prompt: Array, mask: Any, state: State) -> tuple[Array, State]:
    """Each row's last token, and the state that has read those before it."""
    rows, length = prompt.shape
    token, before = prompt[:, -1], None
    if mask is not None:
        times = jnp.arange(length, dtype=jnp.int32)[None]
        last = jnp.where(mask, times, 0).max(1, keepdims=True)
        token, before = jnp.take_along_axis(prompt, last, 1)[:, 0], (mask & (times < last))[:, :-1]
    if length > 1:
        state = unroll(cell, params, prompt[:, :-1], state, mask=before)[1]
    return token, first_state(cell, params, token, state, rows, None)
