"""What a model takes as its input, from an example or, without one, from what its parameters allow."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.built_in import members
from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.compose.graph import LayerGraph
from funcrnn.compose.stack import Stack
from funcrnn.interop.errors import Refusal
from funcrnn.interop.network.tensors import InputShape, Shape, TimeDistributed
from funcrnn.sequence.arguments import has_batch_axis
from funcrnn.sequence.unroll import unroll

_FREE_SIZE = 12  # stands in for a size that is free
_MAX_TRIALS = 500
_PASS_XS = "pass an example of the input as `xs=`"


@dataclasses.dataclass(frozen=True)
class InputType:
    """One step of one row. None is a size that is free."""

    shape: Shape
    dtype: Any = np.float32


@dataclasses.dataclass(frozen=True)
class Signature:
    """`inputs` is a pytree of `InputType`, and `state` a first state with a batch axis, if one was given.

    `rows` and `steps` are sizes that are known to work. With `fixed_steps`, no other number of steps does.
    """

    inputs: PyTree
    state: State = None
    rows: int | None = None
    steps: int | None = None
    fixed_steps: bool = False

    def example(self) -> PyTree:
        """Sequences of (B, T, ...), as shapes and types."""
        leading = self.rows or 1, self.steps or _FREE_SIZE
        return self._sequences(leading, lambda _: _FREE_SIZE)

    def symbolic(self, rows: int | None, steps: int | None, least_steps: int = 1) -> PyTree:
        """The same with a symbol for each free size, and for `rows` and `steps` if they are None."""
        scope = jax.export.SymbolicScope([f"time >= {least_steps}"] if least_steps > 1 else [])

        def symbol(name: str) -> Any:
            return jax.export.symbolic_shape(name, scope=scope)[0]

        leading = rows or symbol("batch"), (self.steps if self.fixed_steps else steps) or symbol("time")
        return self._sequences(leading, lambda axis: symbol(f"size_{axis}"))

    def _sequences(self, leading: tuple[Any, Any], free: Any) -> PyTree:
        def sequence(x: InputType) -> Any:
            shape = (free(axis) if size is None else size for axis, size in enumerate(x.shape, 2))
            return jax.ShapeDtypeStruct((*leading, *shape), jax.dtypes.canonicalize_dtype(x.dtype))

        return jax.tree.map(sequence, self.inputs)


def signature_of(layer: Layer, params: Params, xs: PyTree = None, state: State = None) -> Signature:
    """`xs` and `state` are as for `unroll`. Floating inputs and states are taken to be float32."""
    state, declared = jax.tree.map(lambda leaf: jnp.asarray(leaf, _usual_type(leaf)), state), _declared(layer)
    if xs is not None:
        return dataclasses.replace(_from_example(xs, state), fixed_steps=bool(declared and declared.fixed_steps))
    rows = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(state)}
    if len(rows) > 1 or () in rows:
        raise Refusal("every part of `state` must start with the batch axis; add one with `state[None]`")
    known = Signature(None, state, next((size for shape in rows for size in shape), None))
    if declared:
        return dataclasses.replace(declared, state=state, rows=known.rows)
    return dataclasses.replace(known, inputs=_inferred(layer, params, known))


def _usual_type(leaf: Any) -> Any:
    dtype = jnp.result_type(leaf)
    return np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype


def _from_example(xs: PyTree, state: State) -> Signature:
    leaves = jax.tree.leaves(xs)
    batched = has_batch_axis(xs, 1)
    leading = {np.shape(leaf)[: 1 + batched] for leaf in leaves}
    if len(leading) != 1 or len(sizes := leading.pop()) != 1 + batched:
        raise Refusal(f"`xs` must be sequences of (B, T, ...) or (T, ...); got the shapes {[*map(np.shape, leaves)]}")
    inputs = jax.tree.map(lambda leaf: InputType(np.shape(leaf)[1 + batched :], _usual_type(leaf)), xs)
    if batched:
        return Signature(inputs, state, *sizes)
    return Signature(inputs, jax.tree.map(lambda s: s[None], state), 1, *sizes)


def _declared(layer: Layer) -> Signature | None:
    """An imported model may start with the shapes of its inputs."""
    if isinstance(layer, TimeDistributed) and layer.shapes:
        types = [InputType(shape) for shape in layer.shapes]
        return Signature(tuple(types) if len(types) > 1 else types[0])
    firsts: list[Any] = [layer.members[0][1]] if isinstance(layer, Stack) else [layer]
    if isinstance(layer, LayerGraph):
        readers = [(sources[0].node, dict(layer.members)[name]) for name, sources in layer.wiring.feeds]
        found = {source: reader for source, reader in readers if isinstance(reader, InputShape)}
        firsts = [found.get(name) for name in layer.wiring.inputs]
    if not firsts or not all(isinstance(first, InputShape) for first in firsts):
        return _declared(firsts[0]) if isinstance(layer, Stack) else None
    inputs = [InputType(first.shape[1:], np.int32 if first.tokens else np.float32) for first in firsts]
    steps = max(first.shape[0] or 0 for first in firsts) or None
    return Signature(tuple(inputs) if len(inputs) > 1 else inputs[0], steps=steps, fixed_steps=bool(steps))


def _inferred(layer: Layer, params: Params, known: Signature) -> PyTree:
    """Tries inputs of the sizes that the parameters and the state mention."""
    errors: list[Exception] = []

    def fits(inputs: PyTree) -> bool:
        def run(xs: PyTree) -> Any:
            return unroll(layer, params, xs, known.state, batched=True, backend="scan", backward="autodiff")

        try:
            with warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", ".*integer", DeprecationWarning)  # floats as indices
                jax.eval_shape(run, dataclasses.replace(known, inputs=inputs).example())
        except Exception as error:  # a step of the user's own can fail in any way
            errors.append(error)
            return False
        return True

    sizes = list(dict.fromkeys([*sizes_in(params), *sizes_in(known.state)]))
    sizes += [size * groups for groups in _groups(layer) for size in sizes]
    if (count := _input_count(layer)) > 1:
        choices = [*(InputType((size,)) for size in sorted(sizes, key=lambda size: size == 1)), InputType((), np.int32)]
        found = next(filter(fits, itertools.islice(itertools.product(choices, repeat=count), _MAX_TRIALS)), None)
    else:
        found = _one_input(fits, sizes)
    if found is None:
        errors[0].add_note(f"No input was found that fits these parameters. If they are the layer's own, {_PASS_XS}.")
        raise errors[0]
    return found


def _one_input(fits: Callable[[InputType], bool], sizes: list[int]) -> InputType | None:
    def vector(widths: list[int], space: int = 0) -> InputType | None:
        """A width of 1 comes last, since it also fits wherever it broadcasts."""
        candidates = (InputType((*[None] * space, width)) for width in dict.fromkeys(widths) if width != 1)
        narrow, wide = (InputType((*[None] * space, width)) for width in (1, max(widths, default=1) + 1))
        found = next(filter(fits, candidates), None)
        if (found and not fits(wide)) or not fits(narrow):
            return found
        return InputType((None,) * (space + 1)) if found or fits(wide) else narrow

    joined = sorted({a - b for a in sizes for b in sizes if a > b})  # where the input is joined to a state
    return (
        vector(sizes)
        or next(filter(fits, [InputType(()), InputType((), np.int32)]), None)
        or vector([*joined[:_MAX_TRIALS], *range(2, 17)])
        or next(filter(None, (vector(sizes, space) for space in (1, 2, 3))), None)
    )


def sizes_in(tree: PyTree) -> Iterator[int]:
    """The rows of an input matrix come first, so that the first error is the one for the likeliest width."""
    leaves = sorted(jax.tree.leaves_with_path(tree), key=lambda pair: pair[0][-1:] != (jax.tree_util.DictKey("w"),))
    for _, leaf in leaves:
        yield from filter(None, (*np.shape(leaf)[-2:], *np.shape(leaf)[:-2]))


def _groups(layer: Layer) -> set[int]:
    return {getattr(layer, "groups", 1)}.union(*map(_groups, members(layer))) - {1}


def _input_count(layer: Layer) -> int:
    if isinstance(layer, Stack):
        return _input_count(layer.members[0][1])
    return getattr(layer, "arity", (1,))[0]
