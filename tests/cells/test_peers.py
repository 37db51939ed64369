"""Cells against PyTorch, Flax, Keras and onnxruntime, on random weights."""

import jax
import numpy as np
import pytest

import funcrnn as fr
from tests.cells.catalog import each, example
from tests.cells.torch_oracle import cell_tree, leaf, pull_back, torch
from tests.support import assert_close, randomized


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("cell", "module", "options"),
    [
        (fr.lstm(4), "LSTM", {}),
        (fr.gru(4), "GRU", {}),
        (fr.lstm(4, projection=2, bias=False), "LSTM", {"proj_size": 2, "bias": False}),
        (fr.elman(4, activation="relu"), "RNN", {"nonlinearity": "relu"}),
    ],
    ids=["lstm", "gru", "projected", "elman"],
)
def test_values_and_gradients_equal_pytorchs(cell, module, options, backend):
    torch.manual_seed(0)
    module = getattr(torch.nn, module)(3, 4, batch_first=True, **options)
    _, xs, state = example(cell)
    cotangents = randomized(jax.eval_shape(lambda: fr.unroll(cell, cell_tree(module), xs)), 2)

    @jax.jit
    def ours(*arguments):
        result, pullback = jax.vjp(lambda *a: fr.unroll(cell, *a, backend=backend), *arguments)
        return result, pullback(cotangents)

    inputs, first = leaf(xs), jax.tree.map(leaf, state)
    ys, last = module(inputs, jax.tree.map(lambda s: s[None], first))
    outputs = [ys, *(s[0] for s in jax.tree.leaves(last))]
    pull_back(outputs, jax.tree.leaves(cotangents))
    result, gradients = ours(cell_tree(module), xs, state)
    assert_close(jax.tree.leaves(result), [output.detach().numpy() for output in outputs])
    expected = cell_tree(module, gradients=True), *jax.tree.map(lambda t: t.grad.numpy(), (inputs, first))
    assert_close(gradients, expected)


def test_an_mgu_equals_flaxs():
    nn, cell = pytest.importorskip("flax.linen"), fr.mgu(4, variant="flax")
    p, xs, h = example(cell)
    theirs = {
        "if": {"kernel": p["w"][:, :4], "bias": p["b"][:4]},
        "in": {"kernel": p["w"][:, 4:], "bias": p["b"][4:]},
        "hf": {"kernel": p["u"][:, :4]},
        "hn": {"kernel": p["u"][:, 4:], "bias": p["b_hn"]},
    }
    expected = jax.jit(nn.MGUCell(4).apply)({"params": theirs}, h, xs[:, 0])
    assert_close(jax.jit(cell.step)(p, xs[:, 0], h), expected[::-1])


def test_a_conv_lstm_equals_flaxs():
    nn, cell = pytest.importorskip("flax.linen"), fr.conv_lstm(2, (2, 3))
    p, xs, (h, c) = example(cell)
    order = [0, 1, 4, 5, 2, 3, 6, 7]  # i, g, f, o, and 1 is added to f as it runs
    theirs = {
        "ih": {"kernel": np.asarray(p["w"])[..., order], "bias": np.asarray(p["b"])[order]},
        "hh": {"kernel": np.asarray(p["u"])[..., order], "bias": -np.repeat([0.0, 0, 1, 0], 2)},
    }
    (c_new, h_new), y = jax.jit(nn.ConvLSTMCell(2, (2, 3)).apply)({"params": theirs}, (c, h), xs[:, 0])
    assert_close(jax.jit(cell.step)(p, xs[:, 0], (h, c)), (y, fr.LSTMState(h_new, c_new)))


@each(
    [
        fr.conv_lstm(2, (3, 1, 2)),
        fr.lstm(4, activation="softsign", gate_activation="hard_sigmoid"),
    ]
)
def test_sequences_equal_kerass(cell):
    layers = pytest.importorskip("keras").layers
    params, xs, _ = example(cell)
    options = {"return_sequences": True, "kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    if isinstance(cell, fr.conv_lstm):
        theirs = getattr(layers, f"ConvLSTM{len(cell.kernel)}D")(2, cell.kernel, padding="same", **options)
    else:
        theirs = layers.LSTM(4, activation="softsign", recurrent_activation="hard_sigmoid", **options)
    theirs.build(xs.shape)
    theirs.set_weights([params[name] for name in "wub"])
    assert_close(fr.unroll(cell, params, xs)[0], jax.jit(theirs)(xs))


def run_onnx(operator, tensors, **attributes):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    constants = [onnx.numpy_helper.from_array(np.asarray(t, "float32"), name) for name, t in tensors.items() if name]
    inputs = [name if name in tensors else "" for name in ("X", "W", "R", "B", "lengths", "h", "c", "P")]
    node = onnx.helper.make_node(operator, inputs if "P" in tensors else inputs[:4], ["Y"], hidden_size=4, **attributes)
    output = onnx.helper.make_tensor_value_info("Y", onnx.TensorProto.FLOAT, None)
    graph = onnx.helper.make_graph([node], "cell", [], [output], constants)
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 14)])
    return runtime.InferenceSession(model.SerializeToString()).run(None, {})[0][:, 0].swapaxes(0, 1)


@pytest.mark.parametrize(
    ("cell", "order", "attributes"),
    [
        (fr.lstm(4, peephole="diagonal", clip=0.6), [0, 3, 1, 2], {"clip": 0.6}),
        (fr.lstm(4, peephole="diagonal", coupled=True), [0, 2, 0, 1], {"input_forget": 1}),
        (
            fr.lstm(4, gate_activation=fr.activation("hard_sigmoid", 0.3, 0.4), output_activation="softsign"),
            [0, 3, 1, 2],
            {"activations": ["HardSigmoid", "Tanh", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]},
        ),
        (fr.gru(4, reset="before", clip=0.6), [1, 0, 2], {"clip": 0.6}),
        (
            fr.elman(4, activation=fr.activation("scaled_tanh", 1.7, 0.6), clip=0.6),
            [0],
            {"activations": ["ScaledTanh"], "activation_alpha": [1.7], "activation_beta": [0.6], "clip": 0.6},
        ),
    ],
    ids=["clip", "coupled", "activations", "gru", "elman"],
)
def test_options_equal_onnxruntimes(cell, order, attributes):
    p, xs, _ = example(cell)

    def reordered(array, order):
        return np.concatenate([array[..., 4 * k : 4 * k + 4] for k in order], -1).T[None]

    b = reordered(p["b"], order)
    tensors = {"X": xs.swapaxes(0, 1), "W": reordered(p["w"], order), "R": reordered(p["u"], order)}
    tensors |= {"B": np.hstack([b / 4, 3 * b / 4])}
    tensors |= {"P": reordered(p["p"], [0, 1, 0] if cell.coupled else [0, 2, 1])} if "p" in p else {}
    operator = {"lstm": "LSTM", "gru": "GRU", "elman": "RNN"}[cell.kind]
    assert_close(fr.unroll(cell, p, xs)[0], run_onnx(operator, tensors, **attributes))
