import functools
import importlib
import io
import itertools
import warnings

import jax
import numpy as np
import onnx
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnx.helper import make_node

import funcrnn as fr
from tests.interop.helpers import (
    XS,
    assert_same,
    in_onnxruntime,
    in_turn,
    onnx_graph,
    onnx_model,
    onnx_weights,
    run,
    torch_module,
    written,
)
from tests.support import assert_close

CONSTANTS = {"Tanh": 0, "Sigmoid": 0, "Relu": 0, "Softsign": 0, "Softplus": 0, "Elu": 1, "LeakyRelu": 1}
CONSTANTS |= {"ThresholdedRelu": 1, "Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model"
    return lambda model: fr.interop.load(written(path, model))


@functools.cache
def node_tests():
    for operator in ("rnn", "gru", "lstm"):
        importlib.import_module(f"onnx.backend.test.case.node.{operator}")
    cases = onnx.backend.test.case.node._NodeTestCases
    return [case for case in cases if case.model.graph.node[0].op_type in ("RNN", "GRU", "LSTM")]


def as_the_node(entry, xs, initial=(), lengths=None, layout=0):
    """Y, Y_h and, for an LSTM, Y_c, from arguments in the node's own shapes."""
    layer, params = entry
    both = "forward" in params
    rows = [tuple(np.swapaxes(part, 0, layout)[direction] for part in initial) for direction in range(1 + both)]
    states = [fr.LSTMState(*row) if len(row) == 2 else next(iter(row), None) for row in rows]
    state = dict(zip(["forward", "backward"], states, strict=True)) if both else states[0]
    ys, state = run(layer, params, np.swapaxes(xs, 0, 1 - layout), state if initial else None, lengths=lengths)
    ys = np.reshape(ys, (*ys.shape[:2], 1 + both, -1))
    final = [jax.tree.leaves(own) for own in ([state["forward"], state["backward"]] if both else [state])]
    return [ys if layout else ys.transpose(1, 2, 0, 3), *(np.stack(part, layout) for part in zip(*final, strict=True))]


def test_there_are_node_tests_for_every_operator():
    assert {case.model.graph.node[0].op_type for case in node_tests()} == {"RNN", "GRU", "LSTM"}


@pytest.mark.parametrize("case", node_tests(), ids=lambda case: case.name)
def test_onnxs_own_node_tests(case, load):
    ((inputs, expected),), (node,) = case.data_sets, case.model.graph.node
    given = dict(zip((value.name for value in case.model.graph.input), inputs, strict=True))
    (entry,) = load(onnx_model([node], {name: given[name] for name in "WRBP" if name in given})).values()
    layout = next((attribute.i for attribute in node.attribute if attribute.name == "layout"), 0)
    initial = [given[name] for name in ("initial_h", "initial_c") if name in given]
    results = as_the_node(entry, given["X"], initial, given.get("sequence_lens"), layout)
    assert_close([result for result, name in zip(results, node.output, strict=False) if name], list(expected))


@st.composite
def nodes(draw):
    operator = draw(st.sampled_from(["LSTM", "GRU", "RNN"]))
    attributes = {"hidden_size": 4, "direction": draw(st.sampled_from(["bidirectional", "reverse", "forward"]))}
    count = {"RNN": 1, "GRU": 2, "LSTM": 3}[operator] * (1 + (attributes["direction"] == "bidirectional"))
    names = draw(st.lists(st.sampled_from(list(CONSTANTS)), min_size=count, max_size=count))
    optional = {
        "activations": names,
        "clip": 0.75,
        **{"LSTM": {"input_forget": 1}, "GRU": {"linear_before_reset": 1}, "RNN": {}}[operator],
    }
    attributes |= {name: value for name, value in optional.items() if draw(st.sampled_from([True, True, False]))}
    for position, name in enumerate(["activation_alpha", "activation_beta"] * ("activations" in attributes)):
        if values := [0.3 + 0.1 * index for index, each in enumerate(names) if CONSTANTS[each] > position]:
            attributes[name] = values
    return operator, attributes, draw(st.sets(st.sampled_from("BP")))


@pytest.mark.long
@settings(max_examples=20)
@example(("LSTM", {"hidden_size": 4, "direction": "bidirectional", "clip": 0.5, "input_forget": 1}, set()))
@example(("GRU", {"hidden_size": 4, "direction": "reverse", "clip": 0.5, "linear_before_reset": 1}, set()))
@given(nodes())
def test_random_attribute_mixes_match_onnxruntime(load, drawn):
    operator, attributes, left_out = drawn
    directions, parts = 1 + (attributes["direction"] == "bidirectional"), "hc"[: 1 + (operator == "LSTM")]
    weights = {name: array for name, array in onnx_weights(operator, directions).items() if name not in left_out}
    inputs = ["X", "W", "R", "B" * ("B" in weights), "lengths", *parts, *"P" * ("P" in weights)]
    outputs = ["Y", *(f"Y_{part}" for part in parts)]
    model = onnx_model([make_node(operator, inputs, outputs, **attributes)], weights, ["X", "lengths", *parts], outputs)
    initial = np.random.default_rng(1).normal(size=(len(parts), directions, 2, 4)).astype(np.float32)
    xs, lengths = XS.swapaxes(0, 1), np.int32([3, 5])

    expected = in_onnxruntime(model, X=xs, lengths=lengths, **dict(zip(parts, initial, strict=True)))
    (entry,) = load(model).values()
    assert_close(as_the_node(entry, xs, list(initial), lengths), list(expected.values()), 1e-4)
    if "peephole" not in repr(entry[0]) and "coupled" not in repr(entry[0]):  # those are written as a Scan
        assert_same(*load(fr.interop.to_onnx(*entry)).values(), entry)


@pytest.mark.parametrize("name", ["LeakyRelu", "Elu", "HardSigmoid"])
def test_default_alphas_and_betas_match_onnxruntime(name, load):
    model = onnx_model([make_node("RNN", "XWR", "Y", hidden_size=4, activations=[name])], onnx_weights("RNN"))
    assert_close(as_the_node(load(model)["rnn_0"], XS)[0], in_onnxruntime(model, X=XS)["Y"])


def gru(name="", inputs="XWRB", **attributes):
    return make_node("GRU", inputs, [f"Y{name}"], name, **{"hidden_size": 4} | attributes)


def constant(name, array):
    return make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(array)))


def test_nodes_in_subgraphs_see_the_weights_around_them_unless_shadowed(load):
    outer, inner = onnx_weights("GRU"), onnx_weights("GRU", seed=1)
    branches = {"then_branch": onnx_graph([gru("a")], {}), "else_branch": onnx_graph([gru("a")], inner)}
    body = onnx_graph([make_node("If", ["X"], ["Y"], **branches)], {})
    loaded = load(onnx_model([gru("z"), make_node("Loop", ["", ""], ["Y"], body=body), gru()], outer))
    first, second = (fr.interop.from_arrays("onnx", *weights.values()) for weights in (outer, inner))
    assert list(loaded) == ["z", "a", "a#2", "gru_3"]
    assert_same(list(loaded.values()), [first, second, first, first])


def test_nodes_in_the_models_functions(load):
    function = helper.make_function("local", "Layer", "XWRB", "Y", [gru()], [helper.make_opsetid("", 17)])
    weights = onnx_weights("GRU")
    model = onnx_model([make_node("Layer", "XWRB", "Y", domain="local")], weights, functions=[function])
    assert_same(*load(model).values(), fr.interop.from_arrays("onnx", *weights.values()))


def test_weights_that_are_computed_from_constants(load):
    rng = np.random.default_rng(0)
    constants = {"q": rng.integers(-99, 99, (3, 12), np.int8), "scale": np.float32(0.01), "zero": np.int64([0])}
    constants |= {"half": rng.normal(size=(1, 12, 8)).astype(np.float16), "shape": np.int64([1, 24])}
    computed = [
        make_node("DequantizeLinear", ["q", "scale"], ["w"]),
        make_node("Transpose", ["w"], ["wt"]),
        make_node("Unsqueeze", ["wt", "zero"], ["W"]),
        make_node("Cast", ["half"], ["full"], to=onnx.TensorProto.FLOAT),
        make_node("Split", ["full"], ["left", "right"], axis=2),
        make_node("Mul", ["left", "right"], ["R"]),
        constant("b", rng.normal(size=12).astype(np.float32)),
        make_node("Concat", ["b", "b"], ["bb"], axis=0),
        make_node("Reshape", ["bb", "shape"], ["B"]),
    ]
    model = onnx_model([*computed, gru()], constants)
    assert_close(as_the_node(load(model)["gru_0"], XS)[0], in_onnxruntime(model, X=XS)["Y"])


def test_weights_in_a_file_beside_the_model(tmp_path):
    weights = onnx_weights("GRU")
    onnx.save(onnx_model([gru()], weights), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_same(fr.interop.load(tmp_path / "m.onnx")["gru_0"], fr.interop.from_arrays("onnx", *weights.values()))


class WithFirstState(torch.nn.Module):
    """`state` repeats a learned (layers × directions, H) over the batch."""

    def __init__(self, state):
        super().__init__()
        self.rnn, self.state = torch_module("LSTM", 3, 4, 2, batch_first=True, bidirectional=True), state
        self.h, self.c = (torch.nn.Parameter(torch.randn(4, 4), requires_grad=False) for _ in "hc")

    def forward(self, xs):
        return self.rnn(xs, self.state and tuple(self.state(part, xs.shape[0]) for part in (self.h, self.c)))[0]

    def exported(self, free_axes=(0, 1), **options):
        file, axes = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": list(free_axes)} if free_axes else None}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(self, (torch.ones(7, 5, 3),), file, dynamo=False, **axes, **options)
        return file.getvalue()


FIRST_STATES = {
    "expand": lambda h, batch: h[:, None].expand(-1, batch, -1),
    "repeat": lambda h, batch: h.repeat(1, batch).view(4, batch, 4),
    "transpose": lambda h, batch: h.expand(batch, -1, -1).transpose(0, 1),
    "arithmetic": lambda h, batch: torch.tanh(torch.ones(4, batch, 4) * h[:, None]),
    "half zeros": lambda h, batch: torch.cat([h[:2, None].repeat(1, batch, 1), torch.zeros(2, batch, 4)]),
}


@pytest.mark.long
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("state", FIRST_STATES)
def test_a_learned_first_state_in_pytorchs_export(state, load):
    model = WithFirstState(FIRST_STATES[state])
    layer, params = in_turn(load(model.exported()))
    assert_close(run(layer, params)[0], model(torch.tensor(XS)).numpy())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("opset", "free_axes"), [(7, [0, 1]), (11, [0]), (20, [])])
def test_pytorchs_export_with_weights_left_unfolded(opset, free_axes, load):
    model = WithFirstState(None)
    loaded = load(model.exported(free_axes, opset_version=opset, do_constant_folding=False))
    layer, params = fr.interop.from_module(model.rnn)
    assert_same(list(loaded.values()), [(member, params[name]) for name, member in layer.members])


def test_weights_may_take_a_fixed_size_from_a_state_but_none_from_the_batch(load):
    weights = onnx_weights("GRU")
    constants = weights | {"wide": np.tile(weights["R"], 2), "row": np.ones((1, 4), "f")}
    constants |= {"zero": np.int64([0]), "one": np.int64([1]), "two": np.int64([2])}

    def model(axis):
        nodes = [
            make_node("Shape", ["X"], ["batch"], start=1, end=2),
            make_node("Concat", ["batch", "one"], ["repeats"], axis=0),
            make_node("Tile", ["row", "repeats"], ["h"]),
            make_node("Shape", ["h"], ["size"], start=axis, end=axis + 1),
            make_node("Slice", ["wide", "zero", "size", "two"], ["V"]),
        ]
        return onnx_model([*nodes, gru(inputs="XWVB")], constants)

    assert_same(load(model(axis=1))["gru_0"], fr.interop.from_arrays("onnx", *weights.values()))
    with pytest.raises(ValueError, match="'V' depends on the size of an input"):
        load(model(axis=0))


@pytest.mark.parametrize(("operator", "reason"), [("Identity", "for all rows"), ("Atan", "from a Atan node")])
def test_a_first_state_that_cannot_be_kept_is_refused(operator, reason, load):
    nodes = [make_node(operator, "e", "h"), gru(inputs=[*"XWRB", "", "h"])]
    with pytest.raises(ValueError, match=f"first state 'h' cannot be kept.*{reason}.*from_arrays"):
        load(onnx_model(nodes, onnx_weights("GRU") | {"e": np.eye(2, 4, dtype="f")[None]}))


@pytest.mark.parametrize("source", ["X", "e"])
def test_a_first_state_from_far_back_is_the_callers_only_if_it_comes_from_an_input(source, load):
    names = [source, *(f"h{k}" for k in range(120))]
    nodes = [make_node("Tanh", [a], [b]) for a, b in itertools.pairwise(names)]
    model = onnx_model([*nodes, gru(inputs=[*"XWRB", "", names[-1]])], onnx_weights("GRU") | {"e": np.ones((1, 1, 4))})
    if source == "X":
        assert load(model)["gru_0"][0] == fr.gru(4, reset="before")
    else:
        with pytest.raises(ValueError, match="cannot be kept"):
            load(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([gru(zoneout=0.1)], r"attributes \['zoneout'\]"),
        ([gru(input_forget=1)], r"attributes \['input_forget'\]"),
        ([gru(direction="up")], "direction must be"),
        ([gru(direction="bidirectional")], r"R must have shape \(2, GH, H\)"),
        ([gru(hidden_size=5)], r"must have shape \(1, 15, "),
        ([gru(clip=-1.0)], "clip must be positive"),
        ([gru(activations=["Tanh"])], "must list 2 for each direction"),
        ([gru(activations=["Tanh", "Swish"])], "'Swish' is not one of ONNX's"),
        ([gru(activations=["Tanh", "ScaledTanh"])], "no default alpha"),
        ([gru(inputs="XXRB")], "'X' is an input of the graph"),
        ([gru(inputs="XW")], "not those of an ONNX GRU"),
        ([make_node("RandomNormalLike", "W", "V"), gru(inputs="XVR")], "comes from a RandomNormalLike node"),
        ([make_node("Neg", "V", "V"), gru(inputs="XVR")], "from a cycle"),
        ([constant("n", [10**5] * 3), make_node("ConstantOfShape", "n", "V"), gru(inputs="XVR")], "passes the limit"),
        ([make_node("DynamicQuantizeLSTM", "XWR", "Y", domain="com.microsoft")], "before it was quantised"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(nodes, message, load):
    with pytest.raises(ValueError, match=message):
        load(onnx_model(nodes, onnx_weights("GRU")))
