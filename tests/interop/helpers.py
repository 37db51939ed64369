import functools

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import funcrnn as fr
from funcrnn.layers.sliding import is_finished
from funcrnn.retiming import without_last_states
from funcrnn.sequence import call
from funcrnn.sequence.arguments import as_layer, check_arguments
from tests.support import ORACLE, assert_close

XS = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)


@functools.cache
def _compiled(layer, batched):
    return jax.jit(functools.partial(fr.unroll, layer, batched=batched, backend="scan", backward="autodiff"))


def run(layer, params, xs=XS, state=None, batched=None, **options):
    return _compiled(layer, batched)(params, xs, state, **options)


def in_turn(layers):
    """Loaded layers as one stack."""
    named = {f"layer_{index}": entry for index, entry in enumerate(layers.values())}
    return fr.stack(**{name: entry[0] for name, entry in named.items()}), {name: e[1] for name, e in named.items()}


def assert_same(actual, expected):
    """Equal layers, or dicts of them, with parameters that are equal bit for bit."""
    (got, got_structure), (want, want_structure) = jax.tree.flatten(actual), jax.tree.flatten(expected)
    assert got_structure == want_structure
    for a, b in zip(got, want, strict=True):
        assert a == b if isinstance(b, fr.Layer) else np.array_equal(a, b)


def assert_refused(path, message):
    with pytest.raises(ValueError, match=message) as caught:
        fr.interop.load(path)
    assert str(caught.value).startswith(str(path))
    assert str(caught.value).isprintable()


def torch_module(kind, *arguments, **options):
    torch.manual_seed(0)
    return getattr(torch.nn, kind)(*arguments, **options).requires_grad_(False)


def randomized_keras(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(size=weight.shape) / 2 for weight in model.get_weights()])
    return model


def onnx_graph(nodes, constants, inputs=(), outputs=("Y",)):
    def value(name):
        return helper.make_tensor_value_info(name, TensorProto.INT32 if name == "lengths" else TensorProto.FLOAT, None)

    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    return helper.make_graph(nodes, "test", list(map(value, inputs)), list(map(value, outputs)), tensors)


def onnx_model(nodes, constants, inputs=("X",), outputs=("Y",), functions=()):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    graph = onnx_graph(nodes, constants, inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8, functions=functions)


def onnx_weights(operator, directions=1, size=4, seed=0):
    rng, rows = np.random.default_rng(seed), {"RNN": 1, "GRU": 3, "LSTM": 4}[operator] * size
    shapes = {"W": (rows, 3), "R": (rows, size), "B": (2 * rows,)} | ({"P": (3 * size,)} if operator == "LSTM" else {})
    return {name: rng.normal(size=(directions, *shape)).astype(np.float32) / 2 for name, shape in shapes.items()}


def in_onnxruntime(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def by_name(tree, prefix="state"):
    """As an ONNX model names its inputs and outputs."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name, leaf = f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}".rstrip("."), np.asarray(leaf)
        if np.iscomplexobj(leaf):
            named |= {f"{name}.re": leaf.real.copy(), f"{name}.im": leaf.imag.copy()}
        elif leaf.size:
            named[name] = leaf.astype(np.int64) if prefix == "x" and leaf.dtype.kind == "i" else leaf
    return named


@functools.cache
def _as_one_call(layer):
    """`unroll`, without the state that lets a strided convolution, a pool or `last` go on. ONNX leaves that out."""

    def unrolled(params, xs, state, **lengths):
        batched = None if isinstance(layer, fr.Layer) else True
        settings, arrays = check_arguments(xs, state, batched=batched, **lengths, **ORACLE)
        ys, state = call.run(as_layer(layer), settings, params, arrays, streams=False)
        return ys, without_last_states(state)

    return jax.jit(unrolled)


def assert_onnx_agrees(model, layer, params, xs, state=None, tolerance=2e-5, **lengths):
    """The exported model passes the checker, and gives the outputs and the final state of `unroll`."""
    onnx.checker.check_model(model, full_check=True)
    ys, final = _as_one_call(layer)(params, xs, state, **lengths)
    results = in_onnxruntime(model, **by_name(xs, "x"), **by_name(state), **lengths)
    root = "final_state" if any(map(is_finished, jax.tree.leaves(final))) else "next_state"
    assert_close(results, by_name(ys, "y") | by_name(final, root), tolerance)


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return path


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call
