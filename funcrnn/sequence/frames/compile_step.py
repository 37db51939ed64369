"""`compile_step`: one frame at a time, on NumPy arrays."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.display import describe
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.stream import FinalStep
from funcrnn.retiming import without_last_states
from funcrnn.sequence.arguments import has_batch_axis
from funcrnn.sequence.frames.stepping import FrameStep, final_params, frame_step
from funcrnn.sequence.mistakes import naming_the_cause
from funcrnn.sequence.states import as_named
from funcrnn.values import is_key, partition

_REMEMBERED_BYTES = 1 << 18


def compile_step(
    layer: Layer | Callable[..., Any], params: Params, x: PyTree, state: State = None
) -> Callable[..., tuple[PyTree, State]]:
    """The model's step as a function `(x, state) -> (y, state)` on NumPy arrays, with no JAX in the call.

    It is compiled once, with a copy of these parameters, and dropout is off. A state of None is the first one. It
    changes no argument, and several threads may call it at once. Where there is no C compiler, or the step has an
    operation with no form in C, there is a warning, and the function runs the step under `jit`.

    A model with a stride, a pool or "valid" padding does not give an output for every frame: `y` is None for a frame
    that completes no window. With `last()` in a model, each output is that for the sequence so far.

    Args:
        layer: any model that needs no later inputs, or a function `(params, x, state) -> (y, state)`.
        x: an example of one frame, (B, ...), which fixes the shapes and types. One without a batch axis, such as (D,)
            or a single token, gives outputs and states without one.
        state: the first state. None is the layer's initial state; a bare function has none. To carry on from
            `unroll` with a model that has windows, pass its state here, and None to the first call.

    >>> import funcrnn as fr, jax, numpy as np
    >>> model, x = fr.stack(fr.gru(8), fr.affine(2)), np.ones(3, np.float32)
    >>> step = fr.compile_step(model, model.init(jax.random.key(0), x), x)
    >>> y, state = step(x, None)
    >>> y, state = step(x, state)
    >>> y.shape, state["gru_0"].shape
    ((2,), (8,))
    """
    model = frame_step(layer, "compile_step")
    params = final_params("compile_step", params, x, state)
    if isinstance(x, list) and not all(hasattr(item, "shape") for item in x):
        raise TypeError(f"x must hold arrays; received {describe(x)}. Convert a list with np.asarray.")
    with naming_the_cause(params, x):
        x = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=jnp.shape(leaf), dtype=jnp.result_type(leaf)), x)
        leaves = jax.tree.leaves(x) or list(map(jnp.asarray, jax.tree.leaves(state)))
        batched = has_batch_axis(leaves, 0)
        rows = {leaf.shape[:1] for leaf in leaves} if batched else {(1,)}
        if len(rows) > 1:
            raise ValueError(f"Every leaf of x must start with the same batch axis; received {describe(x)}.")
        x, state = (x, state) if batched else jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), (x, state))
        state = model.first_state(params, x, state, rows.pop()[0])

    def plain(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: _plain(leaf) if batched else _plain(leaf)[0], tree)

    def step(params: Params, *given: PyTree) -> tuple[PyTree, State]:
        frame, before = jax.tree.map(lambda leaf, like: _like(leaf if batched else leaf[None], like), given, (x, state))
        return plain(model.step(params, frame, before))

    return _FrameFunction(model, step, params, plain(x), plain(state))


def _plain(leaf: Any) -> Any:
    """In one of NumPy's usual types."""
    if is_key(leaf):
        return jax.random.key_data(leaf)
    leaf = jnp.asarray(leaf)
    return leaf.astype(jnp.float32) if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4 else leaf


def _like(leaf: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like)) if is_key(like) else leaf.astype(like.dtype)


def _if_ready(y: PyTree, ready: np.ndarray) -> PyTree:
    count = np.count_nonzero(ready)
    if 0 < count < ready.size:
        raise ValueError(
            "The rows of this state stand at different places in their windows, so only some have an output. "
            "Start all rows together, or give each a call of its own."
        )
    return y if count else None


class _FrameFunction:
    def __init__(self, model: FrameStep, step: Callable[..., Any], params: Params, x: PyTree, state: State) -> None:
        self._layer, self._skips_outputs = model.layer, model.skips_outputs
        self._first = jax.tree.map(np.array, state)
        self._example = self._first, jax.tree.map(np.array, x)
        leaves, self._arguments = jax.tree.flatten(self._example)
        self._types = [(leaf.shape, leaf.dtype) for leaf in leaves]
        self._results = jax.tree.structure(jax.eval_shape(lambda: step(params, x, state)[::-1]))
        self._x_start = len(jax.tree.leaves(state))
        self._has_ids = any(dtype.kind in "iu" for _, dtype in self._types[self._x_start :])
        self._valid_ids: set[bytes] = set()
        try:
            self._run = FinalStep(step, params, x, state).compiled()
        except Unfit as unfit:
            warnings.warn(f"compile_step runs this step under `jit`, which is slower: {unfit}", stacklevel=3)
            self._run = self._under_jit(step, params)

    def __call__(self, x: PyTree, state: State = None) -> tuple[PyTree, State]:
        try:
            leaves = self._arguments.flatten_up_to((self._first if state is None else state, x))
        except (TypeError, ValueError):
            leaves = self._leaves_of(x, state)
        given = [
            leaf.tobytes()
            if type(leaf) is np.ndarray and leaf.shape == shape and leaf.dtype == dtype
            else self._converted(leaf, i).tobytes()
            for i, (leaf, (shape, dtype)) in enumerate(zip(leaves, self._types, strict=True))
        ]
        if self._has_ids:
            self._check_ids(given)
        state, y = self._results.unflatten(self._run(given))
        return _if_ready(*y) if self._skips_outputs else y, state

    def _leaves_of(self, x: PyTree, state: State) -> list[Any]:
        own = self._first if state is None else as_named(self._first, without_last_states(state))
        try:
            return self._arguments.flatten_up_to((own, x))
        except (TypeError, ValueError):
            raise TypeError(
                f"This step takes (x, state) like {describe(self._example[::-1])}; received {describe((x, state))}. "
                "Pass None to start, or the state that the last call returned."
            ) from None

    def _converted(self, leaf: Any, place: int) -> np.ndarray:
        (shape, dtype), array = self._types[place], np.asarray(_plain(leaf) if isinstance(leaf, jax.Array) else leaf)
        if array.shape == shape and (np.can_cast(array.dtype, dtype, "same_kind") or array.dtype.kind in "iu"):
            converted = array.astype(dtype)
            if dtype.kind in "fc" or converted.tolist() == array.tolist():
                return converted
        path = jax.tree.leaves_with_path(self._example)[place][0]
        name = ("state" if place < self._x_start else "x") + jax.tree_util.keystr(path[1:])
        raise ValueError(
            f"This step was compiled for {name} of {dtype}{list(shape)}; received {describe(array)}"
            + (", whose values do not fit that type. " if array.shape == shape else ". ")
            + "Pass one like the example, or call `compile_step` again with another."
        )

    def _arrays(self, given: Sequence[bytes]) -> tuple[State, PyTree]:
        pairs = zip(given, self._types, strict=True)
        return self._arguments.unflatten(np.ndarray(shape, dtype, data) for data, (shape, dtype) in pairs)

    def _check_ids(self, given: Sequence[bytes]) -> None:
        """The check takes longer than a small step, so what has passed is remembered."""
        if (frame := b"".join(given[self._x_start :])) not in self._valid_ids:
            self._layer.check_values(self._arrays(given)[1], None)
            if len(self._valid_ids) * len(frame) < _REMEMBERED_BYTES:
                self._valid_ids.add(frame)

    def _under_jit(self, step: Callable[..., Any], params: Params) -> Callable[[Sequence[bytes]], list[np.ndarray]]:
        arrays, rebuilt = partition(params, lambda leaf: isinstance(leaf, jax.Array | np.ndarray))
        arrays = list(map(jnp.array, arrays))
        flat = jax.jit(lambda arrays, state, x: jax.tree.leaves(step(rebuilt(arrays), x, state)[::-1]))
        compiled = flat.lower(arrays, *self._example).compile()
        return lambda given: [np.array(leaf) for leaf in compiled(arrays, *self._arrays(given))]
