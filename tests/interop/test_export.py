import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch

import funcrnn as fr
from tests.interop.helpers import XS, assert_same, by_name, in_onnxruntime, run
from tests.support import assert_close, random_params, randomized

TOKENS = np.random.default_rng(0).integers(0, 7, (3, 5))
LAYERS = {
    "lstm": fr.lstm(4, peephole="diagonal", coupled=True, clip=1.0),
    "language model": fr.stack(
        fr.embedding(7, 3), fr.zoneout(fr.lstm(4), 0.1), fr.dropout(0.5), fr.gru(3), fr.affine(7), fr.softmax()
    ),
    "tagger": fr.stack(
        fr.affine(2, bias=False),
        fr.activation("leaky_relu", 0.3),
        fr.bidirectional(fr.lstm(3, bias=False)),
        fr.bidirectional(fr.gru(2, reset="before"), fr.elman(2, activation="identity"), merge="product"),
        fr.affine(2),
    ),
    "nested": fr.stack(
        fr.reverse(fr.bidirectional(fr.stack(fr.gru(2), fr.elman(3, activation=jax.nn.relu)), merge="mean")),
        fr.reverse(fr.gru(2, gate_activation="hard_sigmoid"), running_order=True),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_onnxruntime_runs_an_export_as_we_do(name, ragged):
    layer = LAYERS[name]
    xs = TOKENS.copy() if name == "language model" else np.concatenate([XS, XS[:1]])
    params = random_params(layer, xs)
    state = randomized(jax.eval_shape(layer.initial_state, params, xs[:, 0]))
    lengths = {"lengths": np.int32([5, 2, 0])} if ragged else {}
    if ragged:
        xs[1, 2:] = 99 if name == "language model" else np.nan
    model = fr.interop.to_onnx(layer, params, lengths=ragged)
    onnx.checker.check_model(model, full_check=True)

    ys, final = run(layer, params, xs, state, lengths=lengths.get("lengths", np.int32([5, 5, 5])))
    assert_close(in_onnxruntime(model, x=xs, **by_name(state), **lengths), {"y": ys} | by_name(final, "next_state"))


def test_an_export_is_made_of_real_nodes_and_streams_at_any_size(tmp_path):
    layer = LAYERS["language model"]
    fr.interop.to_onnx(layer, random_params(layer, TOKENS), tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    assert [node.op_type for node in model.graph.node if node.name] == ["LSTM", "GRU"]

    def zeros(batch):
        return {
            v.name: np.zeros((batch, v.type.tensor_type.shape.dim[1].dim_value), "f") for v in model.graph.input[1:]
        }

    state, ys = zeros(1), []
    for chunk in np.split(TOKENS[:1], [1, 2], axis=1):
        results = in_onnxruntime(model, x=chunk, **state)
        state = {name: results[f"next_{name}"] for name in state}
        ys.append(results["y"])
    assert_close(np.concatenate(ys, 1), in_onnxruntime(model, x=TOKENS, **zeros(3))["y"][:1])


@pytest.mark.parametrize("cell", [fr.elman(4), fr.gru(4), fr.gru(4, bias=False), fr.lstm(4)], ids=repr)
def test_round_trips_are_exact(cell, tmp_path):
    params = random_params(cell, XS)
    assert_same(fr.interop.from_module(fr.interop.to_torch(cell, params)), (cell, params))
    assert_same(fr.interop.from_arrays("keras", *fr.interop.to_keras(cell, params)), (cell, params))
    fr.interop.to_onnx(cell, params, tmp_path / "m")
    assert_same(fr.interop.load(tmp_path / "m"), {cell.kind: (cell, params)})


def test_a_whole_model_loads_into_pytorch():
    rnn = fr.stack(fr.bidirectional(fr.gru(4)), fr.dropout(0.1), fr.bidirectional(fr.gru(4)))
    layer = fr.stack(embed=fr.embedding(7, 3), rnn=rnn, head=fr.affine(2))
    params, nn = random_params(layer, TOKENS), torch.nn
    gru = nn.GRU(3, 4, 2, batch_first=True, bidirectional=True)
    model = nn.ModuleDict({"embed": nn.Embedding(7, 3), "rnn": gru, "head": nn.Linear(8, 2)})
    model.load_state_dict(fr.interop.to_torch(layer, params))
    theirs = model.head(model.rnn(model.embed(torch.tensor(TOKENS)))[0])
    assert_close(run(layer, params, TOKENS)[0], theirs.detach().numpy())


def test_unequal_cells_become_modules_of_their_own():
    layer = fr.stack(fr.lstm(4), fr.lstm(2))
    params = random_params(layer, XS)
    loaded = fr.interop.load(fr.interop.to_torch(layer, params, numpy=True))
    assert_same(loaded, {name: (member, params[name]) for name, member in layer.members})


@dataclasses.dataclass(frozen=True)
class MyGRU(fr.gru):
    pass


@pytest.mark.parametrize(
    ("layer", "targets", "named"),
    [
        (fr.lstm(4, projection=2), "keras", "a projection"),
        (fr.lstm(4, peephole="full"), "keras torch", "full peepholes"),
        (fr.lstm(4, peephole="diagonal"), "keras torch", "diagonal peepholes"),
        (fr.lstm(4, coupled=True), "keras torch", "coupled gates"),
        (fr.lstm(4, cell_clip=3.0), "keras torch", "cell_clip=3.0"),
        (fr.lstm(4, layer_norm=True), "keras torch", "layer_norm=True"),
        (fr.lstm(4, output_activation="relu"), "keras torch", "activations"),
        (fr.gru(4, clip=1.0), "keras torch", "clipped gates"),
        (fr.stack(fr.affine(2), rnn=fr.gru(4, reset="before")), "torch", "member 'rnn'.*reset=\"before\""),
        (fr.elman(4, activation=jnp.sin), "torch", "sin"),
        (fr.reverse(fr.gru(4)), "keras torch", "reverse"),
        (fr.bidirectional(fr.gru(4), merge="sum"), "torch", "merge='sum'"),
        (fr.bidirectional(fr.gru(4), merge=jnp.maximum), "keras torch", "maximum"),
        (fr.bidirectional(fr.gru(4), fr.lstm(4)), "torch", "same settings"),
        (fr.stack(fr.bidirectional(fr.gru(4)), fr.last()), "torch", "`last` after `bidirectional`"),
        (fr.stack(fr.gru(4), fr.last(through_layers=False)), "keras torch", "through_layers"),
        (fr.stack(fr.gru(4), fr.layer_norm()), "keras torch", "layer_norm"),
        (fr.learned_state(fr.gru(4)), "keras torch", "learned_state"),
        (MyGRU(4), "keras torch", "MyGRU"),
    ],
)
def test_what_a_target_cannot_express_is_named(layer, targets, named):
    params = random_params(layer, XS)
    for target in ("keras", "torch"):
        export = getattr(fr.interop, f"to_{target}")
        if target not in targets:
            assert export(layer, params)
            continue
        with pytest.raises(ValueError, match="cannot express") as caught:
            export(layer, params)
        assert caught.match(named)


def test_a_model_that_takes_the_last_step_goes_back_to_pytorch_and_keras():
    model = fr.stack(rnn=fr.gru(4), last=fr.last(), head=fr.affine(2))
    params = random_params(model, XS)
    theirs = torch.nn.ModuleDict({"rnn": torch.nn.GRU(3, 4, batch_first=True), "head": torch.nn.Linear(4, 2)})
    theirs.load_state_dict(fr.interop.to_torch(model, params))
    found = theirs["head"](theirs["rnn"](torch.tensor(XS))[0][:, -1])
    assert_close(found.detach().numpy(), run(model, params)[0])
    assert_same(
        fr.interop.to_keras(model, params), fr.interop.to_keras(fr.stack(rnn=fr.gru(4), head=fr.affine(2)), params)
    )


def test_another_layers_parameters_are_refused():
    with pytest.raises(ValueError, match=r"lstm\(4\)"):
        fr.interop.to_keras(fr.lstm(4), random_params(fr.gru(4), XS))
    params = {name: random_params(fr.gru(4), XS) for name in "ab"}
    with pytest.raises(ValueError, match="the layer comes first"):
        fr.interop.to_torch(params["a"], fr.gru(4))
    with pytest.raises(ValueError, match="parameters for 3 input features; received 4"):
        fr.interop.to_onnx(fr.stack(a=fr.gru(4), b=fr.gru(4)), params)


@pytest.mark.parametrize("lengths", [None, np.int32([5, 0])])
def test_an_export_with_no_state_and_with_jaxs_own_activations(lengths):
    model = fr.stack(fr.bidirectional(fr.lstm(2)), jax.nn.relu, fr.gru(3), jnp.tanh)
    params = random_params(model, XS)
    exported = fr.interop.to_onnx(model, params, lengths=lengths is not None, state=False)
    onnx.checker.check_model(exported, full_check=True)
    ragged = {} if lengths is None else {"lengths": lengths}
    results = in_onnxruntime(exported, x=XS, **ragged)
    ys, state = run(model, params, **ragged)
    assert_close([results["y"], results["next_state.gru_0"]], [ys, state["gru_0"]])


def test_what_an_export_would_leave_out_is_named():
    cell = fr.gru(3)
    with pytest.raises(ValueError, match=r"the function <lambda>.*fr\.activation"):
        fr.interop.to_keras(fr.stack(cell, lambda y: 2 * y), {"gru_0": random_params(cell, XS)})
    with pytest.warns(UserWarning, match="gru_1"):
        fr.interop.to_torch(fr.stack(cell), random_params(fr.stack(cell, cell), XS))


OLD_SIGMOID = fr.activation("hard_sigmoid", 0.2)


@pytest.mark.parametrize(
    ("target", "layer", "message"),
    [
        ("keras", fr.bidirectional(fr.lstm(2, gate_activation=OLD_SIGMOID)), r"clip\(0.2 \* x \+ 0.5, 0, 1\)"),
        ("keras", fr.elman(2, activation="leaky_relu"), r"leaky_relu\(0.01\) is not Keras 3's leaky_relu\(0.2\)"),
        ("keras", fr.gru(2, activation=jax.nn.gelu), "gelu"),
        ("keras", fr.stack(fr.gru(2), fr.activation("tanh", clip=1.0)), "clip=1"),
        ("keras", fr.reverse(fr.gru(2), running_order=True), "go_backwards"),
        ("torch", fr.stack(fr.gru(2), OLD_SIGMOID), "not PyTorch's hard_sigmoid"),
        ("keras", fr.stack(fr.lstm(2, gate_activation="hard_sigmoid"), fr.activation("leaky_relu", 0.2)), None),
        ("torch", fr.stack(fr.gru(2), fr.activation("gelu")), None),
        ("onnx", fr.lstm(2, gate_activation=OLD_SIGMOID), None),
    ],
)
def test_an_export_warns_where_the_target_would_compute_something_else(target, layer, message):
    params = random_params(layer, XS)
    with pytest.warns(UserWarning, match=message) if message else warnings.catch_warnings(action="error"):
        assert getattr(fr.interop, f"to_{target}")(layer, params)


def test_onnx_warns_of_lost_precision(float64):
    with pytest.warns(UserWarning, match="float32, not float64"):
        fr.interop.to_onnx(fr.elman(1, bias=False), {"w": np.ones((1, 1)), "u": np.ones((1, 1))})
