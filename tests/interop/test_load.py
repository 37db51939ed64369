"""Arrays given directly, and the values that other libraries' importers have got wrong."""

import numpy as np
import pytest

import funcrnn as fr
from tests.interop.helpers import XS, assert_same, run, torch_module
from tests.support import random_params

ZERO, ONE = np.zeros((1, 1), np.float32), np.ones((1, 1), np.float32)


def one_step(entry, state=None):
    return np.ravel(run(*entry, ZERO[None], state)[1])


def test_a_pytorch_grus_second_bias_stays_inside_the_reset():
    gru = fr.interop.from_arrays("torch", np.zeros((3, 1)), np.zeros((3, 1)), np.zeros(3), [0.0, 0.0, 2.0])
    assert one_step(gru) == pytest.approx([0.3808], abs=1e-4)


@pytest.mark.parametrize(("reset", "h"), [("after", 0.3808), (None, 0.4820)])
def test_an_onnx_gru_resets_before_by_default(reset, h):
    gru = fr.interop.from_arrays("onnx", *np.zeros((2, 1, 3, 1)), [[0, 0, 0, 0, 0, 2.0]], reset=reset)
    assert one_step(gru) == pytest.approx([h], abs=1e-4)


def test_onnxs_gate_order():
    lstm = fr.interop.from_arrays("onnx", *np.zeros((2, 1, 4, 1)), [[1, 2, 3, 4.0, 0, 0, 0, 0]])
    assert one_step(lstm, fr.LSTMState(ZERO, ONE)) == pytest.approx([0.8220, 1.6831], abs=1e-4)


def test_haiku_adds_one_to_the_forget_gate():
    lstm = fr.interop.from_arrays("haiku", np.zeros((2, 4)), np.zeros(4))
    assert one_step(lstm, fr.LSTMState(ZERO, ONE))[1] == pytest.approx(0.7311, abs=1e-4)


@pytest.mark.parametrize("bias", [True, False])
def test_pytorchs_arrays_in_their_own_order(bias):
    module = torch_module("LSTM", 3, 4, bias=bias, proj_size=2)
    assert_same(fr.interop.from_arrays("torch", *module.parameters()), fr.interop.from_module(module))


def test_flaxs_packed_arrays_are_ours():
    cell = fr.gru(4, activation="relu")
    params = random_params(cell, XS)
    arrays = [params[name] for name in ("w", "u", "b", "b_hn")]
    assert_same(fr.interop.from_arrays("flax", *arrays, activation="relu"), (cell, params))


@pytest.mark.parametrize(
    ("layout", "shapes", "options", "message"),
    [
        ("caffe", [(4, 3), (4, 4)], {}, "must be one of torch, keras"),
        ("keras", [(3, 12)], {}, r"kernel, recurrent_kernel\[, bias\]; got 1"),
        ("keras", [(12, 3), (12, 4)], {}, "another layout"),
        ("keras", [(3, 16), (4, 16), (2, 16)], {}, r"bias must have shape \(16\)"),
        ("keras", [(3, 12), (4, 12)], {"reset": "never"}, '"after" or "before"'),
        ("keras", [(3, 12), (4, 12), (12,)], {"reset": "after"}, "none here does"),
        ("torch", [(16, 3), (16, 4)], {"activation": "relu"}, "none here does"),
        ("onnx", [(12, 3), (12, 4)], {}, r"\(directions, GH, H\)"),
        ("onnx", [(1, 12, 3), (1, 12, 4), (1, 24), (1, 12)], {}, "only an LSTM has peepholes"),
        ("equinox", [(16, 3), (16, 4), (16,), (4,)], {}, "only a GRU"),
        ("haiku", [(4, 16), (16,)], {}, "the input's part of w"),
    ],
)
def test_arrays_that_do_not_fit(layout, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        fr.interop.from_arrays(layout, *map(np.ones, shapes), **options)


def test_integer_weights_are_refused():
    with pytest.raises(ValueError, match="must be floating point, got int8"):
        fr.interop.from_arrays("torch", *np.ones((2, 4, 4), np.int8))


def test_load_says_what_it_assumed_and_nothing_of_what_it_was_told(recwarn):
    rnn, gru = torch_module("RNN", 3, 4, nonlinearity="relu"), torch_module("GRU", 3, 4)
    weights = {"a": rnn.state_dict(), "b": rnn.state_dict(), "c": gru.state_dict()}
    with pytest.warns(UserWarning, match="assumed: activation='tanh' for layer 'b'$"):
        fr.interop.load(weights, activation={"a": "relu"})
    with pytest.warns(UserWarning, match="activation='tanh'"):
        fr.interop.from_module(weights["a"])
    fr.interop.load(weights, activation="tanh")
    fr.interop.load(rnn)
    assert not recwarn
