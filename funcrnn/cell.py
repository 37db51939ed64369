"""The protocol: what a layer is, what a cell is, and what they are handed when they run over time."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import warnings
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp

from funcrnn.built_in import compiled_outside_jit, members
from funcrnn.display import describe
from funcrnn.quantized import dequantized

PyTree = Any
Params = Any
State = Any


class Timeline(Protocol):
    """One call of `unroll`, as a layer sees it. Every sequence has a batch axis and a time axis, first and second.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> class Ramp(fr.Layer):
    ...     def over_time(self, timeline: fr.Timeline, params, xs, state):
    ...         return jnp.cumsum(xs, timeline.time_axis), None
    >>> fr.unroll(Ramp(), {}, jnp.ones((3, 1)))[0].tolist()
    [[1.0], [2.0], [3.0]]
    """

    @property
    def time_axis(self) -> int:
        """0 for (T, B, ...) and 1 for (B, T, ...), for sequences, `mask` and `resets` alike."""
        ...

    @property
    def reverse(self) -> bool: ...

    @property
    def mask(self) -> jax.Array | None:
        """The steps that count, with `lengths` folded in."""
        ...

    @property
    def resets(self) -> jax.Array | None: ...

    @property
    def has_time(self) -> bool:
        """False after `last()` or `pool()`. Sequences then keep a time axis of length one, which `unroll` removes."""
        ...

    @property
    def for_shapes(self) -> bool:
        """True when a composite runs one stand-in step, to learn the features that its next member receives."""
        ...

    @property
    def needs_every_state(self) -> bool:
        """True when a recurrence must go through `loop`, since its states are watched or checkpointed."""
        ...

    @property
    def streams(self) -> bool:
        """True when a later call may carry on from this one's state, so that a window must keep its last inputs."""
        ...

    def loop(
        self, cell: Cell, params: Params, xs: PyTree, state: State, chunked: Layer | None = None
    ) -> tuple[PyTree, State]:
        """Runs `cell.step` over time, with the call's mask, resets, key and backend.

        `chunked` is a layer with the same result, and no loop over single steps. `backend="auto"` runs it on a GPU or
        TPU. It must be hashable and draw no noise; it is traced once for equal settings and shapes.
        """
        ...

    def member(
        self,
        name: str | None,
        layer: Layer,
        params: Params,
        xs: PyTree,
        state: State,
        *,
        flip: bool = False,
        marks: bool = False,
    ) -> tuple[PyTree, State]:
        """Unrolls a member, in the other direction if `flip`.

        `name` is the member's key in the composite's state, or None where the two have one and the same state.
        A member that changes the steps, such as `pool`, gives marked sequences in place of arrays: pass them to the
        next member, or return them. With `marks`, so does one that has a final step of its own, for `last`.
        """
        ...

    def without_padding(self, xs: PyTree) -> PyTree:
        """`xs` with every masked step replaced by a gradient-free copy of a valid one: safe to compute on."""
        ...


class Layer:
    """Anything that `unroll` takes: a pure description of a map from a sequence to a sequence.

    A layer holds settings and no arrays. Write it as a frozen dataclass, so that equal settings give equal layers and
    share compiled code. Most layers are a `Cell`; one that needs the whole sequence defines `over_time` instead.
    A composite, which is a layer made of layers, also defines `map_members`.

    Attributes:
        wrap_members: Whether `zoneout`, `learned_state`, `recurrent_dropout` and `drop_connect` go around each member,
            and not around the whole. False for a `Cell`.
        takes_marks: Whether `over_time` gets its inputs with their marks (see `funcrnn.retiming`), and not as arrays.
        stepwise: Whether the layer treats each step alike, as long as it has no state. `last` then gets each
            direction's final step through it. True for a `Cell`.
        streams: Whether it can be fed one step at a time. Unlike a cell, it need not give an output for each.

    >>> import funcrnn as fr
    >>> layer = fr.bidirectional(fr.gru(8))
    >>> isinstance(layer, fr.Layer), isinstance(layer, fr.Cell)
    (True, False)
    """

    wrap_members: ClassVar[Any] = True
    takes_marks: ClassVar[Any] = False
    stepwise: Any = False
    streams: Any = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "step" in vars(cls) and cls.__module__.startswith("funcrnn."):
            cls.step = compiled_outside_jit(vars(cls)["step"])  # pyright: ignore[reportAttributeAccessIssue]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Only says what to do instead."""
        raise TypeError(
            f"A layer holds no parameters, so {self.kind} cannot be called as `model(x)`. Make them with "
            "`params = model.init(jax.random.key(0), xs)`. Then `fr.predict(model, params, xs)` gives the outputs, "
            "and `fr.unroll(model, params, xs)` the outputs and the final state. To join layers, use `fr.stack`."
        )

    @property
    def kind(self) -> str:
        """The stem of the layer's default name in a stack, as in `lstm_0`."""
        return type(self).__name__.lower().lstrip("_")

    def init(self, key: jax.Array, xs: PyTree) -> Params:
        """Draws parameters. Reads only the features of `xs`: the last axis of each floating leaf."""
        return {}

    def initial_state(self, params: Params, x: PyTree) -> State:
        """The state before any step. It reads the shapes and types of one batched step `x`, not its values.

        Every leaf starts with the batch axis.
        """
        return None

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        """Runs over whole sequences. `state` is None for the initial state."""
        raise NotImplementedError(f"{type(self).__name__} must define `over_time`, or subclass `funcrnn.Cell`.")

    def map_members(self, change: Callable[[Any], Any]) -> Self:
        """A copy with `change` applied to each layer inside. Wrappers and hand-written passes reach members so."""
        return self

    def check_values(self, xs: PyTree, mask: Any) -> None:
        """Refuses inputs that are wrong by value. `unroll` calls it where `xs` and `mask` are concrete."""

    def paces(self, incoming: PyTree) -> PyTree:
        """How the steps of its outputs follow from those of its inputs: see `funcrnn.retiming.Pace`."""
        if not self.stepwise:
            raise TypeError(
                f"It cannot be told how many steps {self!r} gives, since it may change them in any way. "
                "Use only the part of the model that is made of cells, convolutions and pools."
            )
        return frozenset().union(*jax.tree.leaves(incoming))


class Cell(Layer):
    """A layer that runs one step at a time: `y, state = cell.step(params, x, state)`.

    A subclass defines `init`, `initial_state` and `step`. In place of `step`, or beside it, it may define a
    hand-written pair, which `unroll` then uses for reverse-mode derivatives:

        forward(params, x, state) -> ((y, state), residuals)
        backward(params, residuals, (dy, dstate)) -> (dparams, dx, dstate)

    `backward` is the true derivative, with `dparams` summed over the batch and None for an integer input. A `forward`
    that draws noise takes a keyword `key`.

    Attributes:
        outputs_state: Whether the output is the state's first leaf, so that `zoneout` holds both.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> class Total(fr.Cell):
    ...     def initial_state(self, params, x):
    ...         return jnp.zeros_like(x)
    ...
    ...     def step(self, params, x, state=None, *, key=None):
    ...         total = x if state is None else state + x
    ...         return total, total
    >>> fr.unroll(Total(), {}, jnp.ones((3, 1)))[0].tolist()
    [[1.0], [2.0], [3.0]]
    """

    wrap_members = False
    stepwise = True
    streams = True
    outputs_state: Any = False

    def step(self, params: Params, x: PyTree, state: State = None, *, key: jax.Array | None = None) -> tuple[Any, Any]:
        """One step for a batch. `state=None` is the initial state; noise is on only with a `key`."""
        state = self.initial_state(params, x) if state is None else state
        return self.forward(params, x, state, **key_argument(self.forward, key))[0]

    def forward(self, params: Params, x: PyTree, state: State) -> tuple[tuple[Any, Any], Any]:
        """`step`, and whatever `backward` needs."""
        raise NotImplementedError(f"{type(self).__name__} must define `step`, or `forward` and `backward`.")

    def backward(self, params: Params, residuals: Any, cotangents: tuple[Any, Any]) -> tuple[Any, Any, Any]:
        """The gradients of `forward`'s three arguments, from those of its output and its new state."""
        raise NotImplementedError(f"{type(self).__name__} has no hand-written backward pass.")

    @property
    def has_backward(self) -> bool:
        """Whether `backward` describes this cell: it does not once a subclass has changed the step without it."""
        for owner in type(self).__mro__:
            if "backward" in vars(owner):
                return owner is not Cell
            if "step" in vars(owner) or "forward" in vars(owner):
                return False
        return False

    def draw_noise(self, key: jax.Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        """Draws the noise that is fixed for a sequence; returns the cell and parameters to run in this one's place.

        `unroll` calls it once, before the loop, when it is given a key. Noise that is fresh at each step comes from
        `step`'s own key. By default, each member that draws such noise is given a key to hold.
        """
        positions = itertools.count()

        def holding(member: Layer) -> Layer:
            noisy = isinstance(member, Cell) and (member.draws_noise or (self.wrap_members and members(member)))
            return HeldNoise(member, jax.random.fold_in(key, next(positions)), self) if noisy else member

        return (self if self.has_backward else self.map_members(holding)), params

    @property
    def draws_noise(self) -> bool:
        """Whether `draw_noise` may draw anything."""
        return overrides(self, "draw_noise") or any(isinstance(m, Cell) and m.draws_noise for m in members(self))

    def with_dropout(self, params: Params, keep: jax.Array) -> Params:
        """The parameters to run with under `recurrent_dropout`, whose mask `keep` is shaped like the first state leaf.

        A cell that does not define this has the mask put on its recurrent matrices.
        """
        raise NotImplementedError

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        return timeline.loop(self, params, xs, state)


@dataclasses.dataclass(frozen=True)
class FunctionCell(Cell):
    """A bare function `(params, x, state) -> (y, state)`. Its initial state is zeros, shaped like the state passed."""

    function: Callable[..., Any]

    @property
    def kind(self) -> str:
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "function"

    def step(self, params: Params, x: PyTree, state: State = None, *, key: jax.Array | None = None) -> tuple[Any, Any]:
        noise = {"key": key} if takes_key(self.function) else {}
        return self.function(params, x, state, **noise)


@dataclasses.dataclass(frozen=True, eq=False)
class HeldNoise(Cell):
    """A member whose parameters are known only inside its owner's step: it draws from one key at every step."""

    cell: Any
    key: jax.Array
    owner: Cell

    def initial_state(self, params: Params, x: PyTree) -> State:
        return self.cell.initial_state(params, x)

    def step(self, params: Params, x: PyTree, state: State = None, *, key: jax.Array | None = None) -> tuple[Any, Any]:
        cell, state = self.cell, self.initial_state(params, x) if state is None else state
        if key is None and self.owner.wrap_members:
            warnings.warn(f"{self.owner.kind} does not pass its `key` on, so {cell!r} has no noise.", stacklevel=1)
        if key is not None and cell.draws_noise:
            cell, params = cell.draw_noise(self.key, params, x, state)
        return call_step(cell, params, x, state, key)

    def draw_noise(self, key: jax.Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        return self.cell.draw_noise(self.key, params, x, state)

    def map_members(self, change: Callable[[Any], Any]) -> Self:
        return self if self.cell.draws_noise else dataclasses.replace(self, cell=change(self.cell))


def overrides(layer: Layer, method: str) -> bool:
    """Whether the layer's class has its own version of one of the protocol's methods."""
    return getattr(type(layer), method) is not getattr(Cell, method)


def is_function(value: Any) -> bool:
    """Like `callable`, but false for a layer whose call only gives advice."""
    return overrides(value, "__call__") if isinstance(value, Layer) else callable(value)


def call_step(cell: Cell, params: Params, x: PyTree, state: State, key: jax.Array | None) -> tuple[PyTree, State]:
    """Calls a step that may have been written to take neither a key nor a state of None, and insists on a pair."""
    params = dequantized(params)
    state = cell.initial_state(params, x) if state is None else state
    result = cell.step(params, x, state, **key_argument(cell.step, key))
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"A step must return the pair (output, new state); {cell.kind} returned {jax.tree.structure(result)}. "
            "If the output is the state, return it twice."
        )
    return result[0], result[1]


def member_key(key: jax.Array | None, name: str) -> jax.Array | None:
    """The key of a composite's member. It depends on the name alone, so adding a member changes no other's draws."""
    return None if key is None else jax.random.fold_in(check_key(key), jnp.uint32(zlib.crc32(name.encode())))


def check_key(key: Any) -> jax.Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = str(dtype).startswith("key<") and shape == ()
    if not typed and not (dtype == jnp.uint32 and shape in ((2,), (4,))):
        raise TypeError(
            f"key must be one JAX random key; received {describe(key)}. "
            "Make one with jax.random.key(seed). `init` takes it first."
        )
    return key


def key_argument(function: Callable[..., Any], key: jax.Array | None) -> dict[str, jax.Array]:
    """`{"key": key}` if there is a key and `function` takes one."""
    return {"key": key} if key is not None and takes_key(function) else {}


def takes_key(function: Callable[..., Any]) -> bool:
    try:
        return "key" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
