"""The whole model: its inputs and outputs, which of their sizes are free, and the trace that joins them."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import json
import warnings
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from funcrnn.built_in import is_built_in, members
from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.compose.members import masked
from funcrnn.interop.errors import Refusal, warn
from funcrnn.interop.network.example import Signature
from funcrnn.interop.network.sample_rate import sample_rate_of
from funcrnn.interop.onnx.write.convert import Converter, Value
from funcrnn.interop.onnx.write.graph import OnnxValue
from funcrnn.interop.onnx.write.rules.complex import Pair
from funcrnn.interop.onnx.write.timeline import OnnxTimeline
from funcrnn.layers.sliding import is_finished
from funcrnn.retiming import Steps, steps_of, unmarked, without_last_states

OPSET, IR_VERSION = 17, 8
MAX_BYTES = 2**31 - 2**20  # of a protocol buffer
_LEAST_LENGTHS = [8**power for power in range(7)]

with warnings.catch_warnings(action="ignore"):  # JAX 0.10.0 has it only in `jax.core`, where it is deprecated.
    _NAME = "InconclusiveDimensionOperation"
    Inconclusive: type[Exception] = getattr(jax.errors, _NAME, None) or getattr(jax.core, _NAME)

Trace = tuple[Any, tuple[PyTree, Any, State], tuple[PyTree, State]]
"""A jaxpr, with the shapes and types of its arguments and of its results."""


@dataclasses.dataclass(frozen=True)
class Export:
    layer: Layer
    params: Params
    signature: Signature
    takes_lengths: bool
    takes_state: bool
    only_scans: bool

    def first_state(self, xs: PyTree) -> State:
        x = jax.tree.map(lambda leaf: jnp.zeros((leaf.shape[0], *leaf.shape[2:]), leaf.dtype), xs)
        own = without_last_states(self.layer.initial_state(self.params, x))
        if self.signature.state is None:
            return own
        rows = jax.tree.leaves(xs)[0].shape[0]
        given = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf[:1], (rows, *leaf.shape[1:])), self.signature.state)
        given = without_last_states(given)
        return own | given if isinstance(own, dict) and isinstance(given, dict) else given

    def __call__(self, xs: PyTree, lengths: Any, state: State) -> tuple[PyTree, State]:
        rows, steps = jax.tree.leaves(xs)[0].shape[:2]
        mask = None if lengths is None else jnp.arange(steps, dtype=lengths.dtype)[:, None] < lengths[None]
        settings = {"resets": None, "key": None, "checkpoint": None, "backend": "scan", "backward": "autodiff"}
        own: dict[str, Any] = {"has_gaps": _may_mask(self.layer), "only_scans": self.only_scans}
        timeline = OnnxTimeline(rows, steps, 0, False, mask, **settings, **own)
        xs = masked(timeline, jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), xs))
        ys, state = timeline.run(self.layer, self.params, xs, state)
        return jax.tree.map(_batch_first, ys), without_last_states(state)


def onnx_model(
    layer: Layer, params: Params, signature: Signature, *, lengths: bool, takes_state: bool, scan: bool
) -> Any:
    export = Export(layer, _in_float32(params), signature, lengths, takes_state, scan)
    graph = Converter({id(leaf): name.lstrip(".") for name, leaf in _by_name("", export.params).items()})
    jaxpr, arguments, (ys, last) = _traced(export)

    named = (
        _by_name("x", arguments[0]) | ({"lengths": arguments[1]} if lengths else {}) | _by_name("state", arguments[2])
    )
    inputs: list[Any] = []
    results = graph.run(jaxpr, [_input(graph, name, like, inputs) for name, like in named.items()])
    outputs = []
    # A state that cannot be passed on has another name, so that a program which tries to stream gets an error.
    root = "final_state" if any(map(is_finished, jax.tree.leaves(last))) else "next_state"
    for name, result in zip([*_by_name("y", ys), *_by_name(root, last)], results, strict=True):
        for own, value in _by_name(name, result).items():
            if not (own.startswith(root) and 0 in value.shape):
                graph.nodes.append(graph.onnx.helper.make_node("Identity", [value.name], [own]))
                outputs.append(graph.declared(own, value.shape, value.dtype))

    helper = graph.onnx.helper
    options = {"opset_imports": [helper.make_opsetid("", OPSET)], "ir_version": IR_VERSION, "producer_name": "funcrnn"}
    model = helper.make_model(graph.finish(inputs, outputs), **options)
    metadata = _first_values(export) if takes_state else {}
    if rate := sample_rate_of(layer):
        metadata["sample_rate"] = str(rate)
    helper.set_model_props(model, metadata)
    return model


def _traced(export: Export) -> Trace:
    """With a free batch size and length if the model allows, or else with those of the example."""
    signature, errors = export.signature, []
    for rows, steps in itertools.product(dict.fromkeys([None, signature.rows]), dict.fromkeys([None, signature.steps])):
        try:
            trace = _trace(export, signature.symbolic(rows, steps)) if steps else _with_free_length(export, rows)
        except (TypeError, ValueError, IndexError, NotImplementedError, AssertionError, Inconclusive) as error:
            errors.append(error)
            continue
        if errors:
            fixed = " and ".join(f"{n} {what}" for n, what in ((rows, "rows"), (steps, "steps")) if n is not None)
            warn(f"the ONNX model takes exactly {fixed}, since the layer needs to know that size: {errors[0]}")
        return trace
    if signature.steps is None:
        errors[-1].add_note("It was traced with a free batch size and length. To fix them, pass an example as `xs=`.")
    raise errors[-1]


def _with_free_length(export: Export, rows: int | None) -> Trace:
    """After a convolution or a pool, JAX must be told that a step is left. This finds the least such length."""

    @functools.cache
    def attempt(least_steps: int) -> Trace | Exception:
        try:
            return _trace(export, export.signature.symbolic(rows, None, least_steps))
        except Inconclusive as error:
            return error

    def works(least_steps: int) -> bool:
        return not isinstance(attempt(least_steps), Exception)

    enough = next(filter(works, _LEAST_LENGTHS), 1)
    trace = attempt(bisect.bisect_left(range(enough), True, enough // 8 + 1, key=works))
    if isinstance(trace, Exception):
        raise trace
    return trace


def _trace(export: Export, xs: PyTree) -> Trace:
    lengths = jax.ShapeDtypeStruct(jax.tree.leaves(xs)[0].shape[:1], jnp.int32) if export.takes_lengths else None
    state = jax.eval_shape(export.first_state, xs) if export.takes_state else None
    if state is not None and export.signature.state is None and not is_built_in(export.layer):
        # A step may promote the types of its initial state, as from real to complex.
        last = jax.eval_shape(lambda xs: export(xs, None, None)[1], xs)
        state = last if jax.tree.structure(last) == jax.tree.structure(state) else state
    jaxpr, results = jax.make_jaxpr(export, return_shape=True)(xs, lengths, state)
    return jaxpr, (xs, lengths, state), results


def _input(graph: Converter, name: str, like: Any, declared: list[Any]) -> Value:
    if jnp.issubdtype(like.dtype, jnp.complexfloating):
        part = jax.ShapeDtypeStruct(like.shape, jnp.finfo(like.dtype).dtype)
        return Pair(*(_input(graph, f"{name}.{field}", part, declared) for field in Pair._fields))
    is_tokens = name.startswith("x") and jnp.issubdtype(like.dtype, jnp.integer)
    declared.append(graph.declared(name, like.shape, np.int64 if is_tokens else like.dtype))
    for axis, size in enumerate(like.shape):
        if not isinstance(size, int):
            graph.define_size(str(size), name, axis)
    return OnnxValue(graph.cast(name, like.dtype) if is_tokens else name, like.shape, like.dtype)


def _first_values(export: Export) -> dict[str, str]:
    """One row of each part of the first state that is not zero, as JSON."""
    state = jax.jit(lambda: export.first_state(jax.tree.map(jnp.zeros_like, export.signature.example())))()
    parts = jax.tree.map(
        lambda leaf: Pair(leaf.real, leaf.imag) if np.iscomplexobj(leaf) else leaf, jax.device_get(state)
    )
    return {name: json.dumps(leaf[0].tolist()) for name, leaf in _by_name("state", parts).items() if leaf.any()}


def _in_float32(params: Params) -> Params:
    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        return jnp.asarray(leaf, jnp.float32 if jnp.issubdtype(leaf.dtype, jnp.floating) else None)

    def stored_size(array: Any) -> int:
        return 4 if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype.itemsize

    arrays = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array | np.ndarray)]
    if any(jax.dtypes.result_type(array) == np.float64 for array in arrays):
        warn("the ONNX model computes in float32, not float64; cast the parameters to float32 to get the same outputs")
    if (size := sum(array.size * stored_size(array) for array in arrays)) > MAX_BYTES:
        raise Refusal(f"one ONNX file holds at most 2 GiB, and the model's parameters take {size:,} bytes")
    return jax.tree.map(converted, params)


def _by_name(root: str, tree: PyTree) -> dict[str, Any]:
    paths = (
        (jax.tree_util.keystr(path, simple=True, separator="."), leaf) for path, leaf in jax.tree.leaves_with_path(tree)
    )
    named = {f"{root}.{path}" if path else root: leaf for path, leaf in paths}
    if root and len(named) != len(jax.tree.leaves(tree)):
        raise Refusal(f"two parts of `{root}` have one name, among {list(named)}; leave dots out of their keys")
    return named


def _batch_first(y: Any) -> jax.Array:
    return jnp.swapaxes(unmarked(y), 0, 1) if (steps_of(y) or Steps()).has_time else unmarked(y)[0]


def _may_mask(layer: Layer) -> bool:
    """Whether it holds a layer of the user's own that could mask any step. Ours only ever shorten a row."""
    is_ours = type(layer).over_time.__module__.startswith("funcrnn.")
    return not is_ours or any(map(_may_mask, members(layer)))
