"""What the built-in recurrent cells share: their settings, their `w` and `b`, and the checks on a step."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Cell, Params, PyTree, State, check_key, member_key
from funcrnn.display import describe
from funcrnn.layers.activation import as_activation
from funcrnn.layers.base import Builtin, settings
from funcrnn.layers.checks import check_bound, check_params, check_width, features
from funcrnn.layers.initializers import Initializer, draw, glorot, zeros
from funcrnn.layers.products import DroppedRows, output_type, sum_type
from funcrnn.values import check_choice


class Parameter(NamedTuple):
    """How one array is drawn: `blocks` draws of `shape`, side by side."""

    initializer: Initializer
    shape: tuple[int, ...]
    blocks: int = 1


def one_of(*choices: Any) -> Any:
    """A setting with these values, of which the first is the default."""
    return dataclasses.field(default=choices[0], metadata={"choices": choices})


@settings
class Recurrent(Builtin, Cell):
    """A cell of `size` units that projects its input: `w` (D, GH) and `b` (GH), drawn one gate at a time."""

    size: int
    _: dataclasses.KW_ONLY
    dtype: Any = None
    bias: bool = True
    w_init: Initializer = glorot
    b_init: Initializer = zeros

    gates: ClassVar[Any] = 1
    state_type: ClassVar[Any] = None  # a named tuple, for a state of several arrays
    reads_input_itself: ClassVar[bool] = False  # other than as the product xW
    outputs_state = True
    sizes = ("size",)

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name in ("clip", "cell_clip", "max_gain"):
                check_bound(self, field.name, value)
            if field.name in ("activation", "gate_activation", "output_activation") and value is not field.default:
                as_activation(value)
            if "choices" in field.metadata:
                check_choice(field.name, value, field.metadata["choices"], self.constructor)

    @property
    def projects_input(self) -> bool:
        """Whether xW is all that the step needs of x. Nothing is known of a user's subclass."""
        return not self.reads_input_itself and type(self).__module__.startswith("funcrnn.cells.")

    def layout(self, width: int) -> dict[str, Parameter]:
        """Every parameter, for inputs of this width."""
        b = {"b": Parameter(self.b_init, (self.size,), self.gates)} if self.bias else {}
        return {"w": Parameter(self.w_init, (width, self.size), self.gates)} | b

    def recurrent_matrix(self, initializer: Initializer, rows: int | None = None) -> dict[str, Parameter]:
        """`u` (H, GH), for the layout of a cell whose gates read its last output."""
        return {"u": Parameter(initializer, (rows or self.size, self.size), self.gates)}

    def gate_offsets(self, key: Array) -> list[Any]:
        """What is added to each gate's block of `b` at init."""
        return []

    def init(self, key: Array, xs: PyTree) -> Params:
        check_key(key)
        params = {
            name: draw(initializer, member_key(key, name), self.dtype, *shape, blocks=blocks)
            for name, (initializer, shape, blocks) in self.layout(features(self, xs)).items()
        }
        if self.bias and (offsets := self.gate_offsets(key)):
            params["b"] += jnp.concatenate([jnp.full(self.size, offset, params["b"].dtype) for offset in offsets])
        return params

    def initial_state(self, params: Params, x: PyTree) -> State:
        self.check_input(params, x)
        return self.zero_state(lambda *sizes: jnp.zeros((*x.shape[:-1], *sizes), sum_type(x, params["w"])))

    def zero_state(self, zeros: Any) -> State:
        """The state's structure, from a function that makes a leaf with the given sizes after the batch axis."""
        named = self.state_type
        return named(*(zeros(self.size) for _ in named._fields)) if named else zeros(self.size)

    def with_dropout(self, params: Params, keep: Array) -> Params:
        if "u" in params and len(params["u"].shape) == 2:
            return {**params, "u": DroppedRows(params["u"], keep)}
        return with_keep(params, keep)

    def check_input(self, params: Params, x: PyTree) -> None:
        width = features(self, x)
        self.check_rank(x)
        layout = self.layout(width).items()
        shapes = {name: (*shape[:-1], blocks * shape[-1]) for name, (_, shape, blocks) in layout}
        w_shape = getattr(params.get("w"), "shape", ()) if isinstance(params, Mapping) else ()
        if len(w_shape) >= 2 and w_shape[-1] == shapes["w"][-1]:
            check_width(self, x, w_shape[-2])
        check_params(self, params, shapes)

    def check_rank(self, x: Array) -> None:
        if len(x.shape) != 2:
            few = "Add a missing axis with `x[None]` or `x[..., None]`."
            many = "Take one step of a sequence with `xs[:, 0]`, or flatten the features."
            raise ValueError(
                f"{self!r} takes steps of shape (B, D), from sequences of (B, T, D) or (T, D); received a step of "
                f"{describe(x)}. {few if len(x.shape) < 2 else many}"
            )

    def checked_state(self, params: Params, x: Array, state: State) -> Any:
        """Checks a step's arguments. Returns the state, or the initial one for None, in the type of the sums."""
        self.check_input(params, x)
        dtype = sum_type(x, params["w"])
        like = self.zero_state(lambda *sizes: jax.ShapeDtypeStruct((*x.shape[:-1], *sizes), dtype))
        expected, structure = jax.tree.flatten(like)
        state = self.initial_state(params, x) if state is None else state
        leaves = _parts(state, like)
        if [getattr(leaf, "shape", None) for leaf in leaves] != [leaf.shape for leaf in expected]:
            raise ValueError(
                f"{self!r} needs a state of {describe(like)} for a step of {describe(x)}; received {describe(state)}. "
                "Pass None to start, or the state that the last call returned for this batch."
            )
        return structure.unflatten(jnp.asarray(leaf).astype(dtype) for leaf in leaves)

    def output(self, params: Params, x: Array, h: Array) -> Array:
        """h, in the promoted type of the input and the weights."""
        return h.astype(output_type(x, params["w"]))


def _parts(state: State, like: State) -> list[Any]:
    """The arrays of a state, in which a plain tuple or list may stand for a named one."""
    if isinstance(state, tuple | list) and isinstance(like, tuple) and len(state) == len(like):
        return [leaf for pair in zip(state, like, strict=True) for leaf in _parts(*pair)]
    return [state]


def with_keep(params: Params, keep: Array) -> Params:
    """The parameters with recurrent dropout's mask beside them, for `dropped`."""
    return {**params, "keep": keep * params["keep"] if "keep" in params else keep}


def dropped(params: Params, a: Array) -> Array:
    """`a` under recurrent dropout, for a cell that has no plain recurrent matrix to take the mask."""
    return a * params["keep"].astype(a.dtype) if "keep" in params else a
