import json

import jax
import numpy as np
import pytest
import torch

import funcrnn as fr
from tests.interop.helpers import assert_onnx_agrees, assert_same, run, torch_module
from tests.support import assert_close

SIGNAL = (0.5 * np.sin(0.3 * np.arange(100) + 1)).astype(np.float32).reshape(1, 100, 1)
WITH_KNOBS = np.random.default_rng(0).normal(size=(2, 9, 3)).astype(np.float32)


@pytest.fixture
def saved(tmp_path):
    def save(document, encoding="utf-8"):
        (tmp_path / "model").write_text(json.dumps(document, default=lambda array: array.tolist()), encoding)
        return tmp_path / "model"

    return save


def guitarml(unit="LSTM", layers=1, skip=1, outputs=1, bias=True):
    rec, lin = torch_module(unit, 3, 4, layers, batch_first=True), torch_module("Linear", 4, outputs, bias)
    config = {"model": "SimpleRNN", "input_size": 3, "skip": skip, "output_size": outputs, "unit_type": unit}
    state_dict = torch.nn.ModuleDict({"rec": rec, "lin": lin}).state_dict()
    document = {"model_data": config | {"num_layers": layers, "hidden_size": 4}, "state_dict": dict(state_dict)}
    return document, lin(rec(torch.tensor(WITH_KNOBS))[0]).numpy() + (WITH_KNOBS[..., :skip] if skip else 0)


def nam():
    rnn, head = torch_module("LSTM", 3, 4, 2, batch_first=True), torch_module("Linear", 4, 1)
    h, c = torch.randn(2, 2, 1, 4)
    weights = []
    for index, (w, u, b, second) in enumerate(rnn.all_weights):
        weights += [torch.cat([w, u], 1), b + second, h[index], c[index]]
    flat = torch.cat([each.ravel() for each in (*weights, head.weight, head.bias)])
    document = {"architecture": "LSTM", "config": {"input_size": 3, "hidden_size": 4, "num_layers": 2}, "weights": flat}
    return document, head(rnn(torch.tensor(WITH_KNOBS), (h.repeat(1, 2, 1), c.repeat(1, 2, 1)))[0]).numpy()


def rtneural(**plug_in):
    lstm, gru = torch_module("LSTM", 3, 4, batch_first=True), torch_module("GRU", 4, 2, batch_first=True)
    head, (gamma, beta, mean, variance, alpha) = torch_module("Linear", 2, 1), torch.rand(5, 2)
    (w, u, b, second), update_first = lstm.all_weights[0], [2, 3, 0, 1, 4, 5]
    gru_w, gru_u, *biases = (each[update_first] for each in gru.all_weights[0])
    layers = [
        {"type": "lstm", "activation": "relu", "weights": [w.T, u.T, b + second]},
        {"type": "activation", "activation": "elu", "weights": []},
        {"type": "gru", "activation": "tanh", "weights": [gru_w.T, gru_u.T, torch.stack(biases)]},
        {"type": "batchnorm", "epsilon": 0.1, "weights": [gamma, beta - 1, mean, variance]},
        {"type": "prelu", "weights": [alpha[None]]},
        {"type": "batchnorm", "epsilon": 0, "weights": [mean, variance]},
        {"type": "time-distributed-dense", "activation": "sigmoid", "weights": [head.weight.T, head.bias]},
    ]
    x = torch.tensor(WITH_KNOBS) * torch.tensor([10 ** (plug_in.get("in_gain", 0) / 20), 1, 1])
    y = gamma * (gru(torch.nn.functional.elu(lstm(x)[0]))[0] - mean) / (variance + 0.1).sqrt() + beta - 1
    y = head((torch.where(y < 0, alpha * y, y) - mean) / variance.sqrt()).sigmoid()
    y = (y + plug_in.get("in_skip", 0) * x[..., :1]) * 10 ** (plug_in.get("out_gain", 0) / 20)
    return {"in_shape": [None, None, 3], "layers": layers} | plug_in, y.numpy()


MADE = {
    "guitarml": guitarml,
    "guitarml, two layers and no skip": lambda: guitarml("GRU", 2, skip=0, bias=False),
    "guitarml, stereo": lambda: guitarml("RNN", skip=2, outputs=2),
    "nam": nam,
    "rtneural": rtneural,
    "aida-x": lambda: rtneural(in_skip=1, in_gain=-3.5, out_gain=6),
}


@pytest.mark.parametrize("name", MADE)
def test_a_model_gives_what_pytorch_computes_from_its_definition(name, saved):
    document, expected = MADE[name]()
    layer, params = fr.interop.load_model(saved(document, "utf-16" if name == "nam" else "utf-8-sig"))
    assert_close(run(layer, params, WITH_KNOBS)[0], expected)
    assert isinstance(layer, fr.Cell)
    assert jax.tree.map(np.shape, jax.eval_shape(layer.init, jax.random.key(0), WITH_KNOBS)) == jax.tree.map(
        np.shape, params
    )


@pytest.mark.parametrize("name", ["nam", "aida-x"])
def test_a_model_can_be_saved_and_exported(name, saved, tmp_path):
    layer, params = fr.interop.load_model(saved(MADE[name]()[0]))
    fr.save_model(tmp_path / "ours", layer, params)
    assert_same(fr.load_model(tmp_path / "ours"), (layer, params))
    model = fr.interop.to_onnx(layer, params, state=False)
    assert_onnx_agrees(model, layer, params, WITH_KNOBS)
    assert "Scan" not in [node.op_type for node in model.graph.node]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rtneural_conv_gru.json", [-0.0096635, 0.0014782, 0.0078651, 0.0140754]),
        ("amp_lstm.nam", [0.0240742, 0.0319290, 0.0343090, -0.0264600]),
        ("guitarml_ts9_gru.json", [-0.1758211, -0.3609462, -0.3482180, 0.2867459]),
    ],
)
def test_trained_models(name, expected, shared_data):
    ys, _ = run(*fr.interop.load_model(shared_data / "models" / name), SIGNAL)
    assert_close(ys[0, [0, 1, 2, 99], 0], np.array(expected), 5e-5)


def test_the_recurrent_layers_and_the_arrays_can_be_had_alone(saved):
    path = saved(rtneural()[0])
    assert {name: layer for name, (layer, _) in fr.interop.load(path).items()} == {
        "lstm_0": fr.lstm(4),
        "gru_0": fr.gru(2),
    }
    assert fr.interop.tensors(path)["dense_0/kernel"].shape == (2, 1)
    assert "'dense_0': not read (dense: kernel, bias)" in fr.interop.describe(path)
    assert list(fr.interop.load(saved(nam()[0]))) == ["lstm_0", "lstm_1"]
    assert list(fr.interop.load(saved(guitarml()[0]))) == ["rec"]


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("nam", ["architecture"], "WaveNet", "architecture 'WaveNet'"),
        ("nam", ["config", "hidden_size"], 5, "calls for a flat list of 426 weights"),
        ("nam", ["config", "hidden_size"], 10**12, "calls for a flat list"),
        ("nam", ["config", "num_layers"], 10**12, "limit"),
        ("nam", ["config", "num_layers"], "2", "`num_layers` must be an integer, got '2'"),
        ("nam", ["weights", 3], None, "other than finite numbers"),
        ("nam", ["weights", 3], float("nan"), "other than finite numbers"),
        ("guitarml", ["model_data", "model"], "GatedConvNet", "GatedConvNet"),
        ("guitarml", ["model_data", "unit_type"], "GRU", r"'rec.weight_ih_l0' must have shape \(12, 3\)"),
        ("guitarml", ["model_data", "skip"], 2, "`skip` is 2"),
        ("guitarml", ["state_dict", "clip.gain"], [1], "also holds.*clip.gain.*interop.load"),
        ("guitarml", ["state_dict", "rec.weight_ih_l0", 1], [1], "differ in length"),
        ("rtneural", ["layers", 1, "type"], "conv2d", "layer 'conv2d_0'.*interop.load"),
        ("rtneural", ["layers", 1, "activation"], "swish", "layer 'activation_0'.*swish"),
        ("rtneural", ["layers", 2, "weights"], [], "layer 'gru_0': it has 0 arrays"),
        ("rtneural", ["in_shape"], [None, 2], r"layer 'lstm_0': the kernel must have shape \(2, 16\)"),
        ("rtneural", ["layers", 1, "type"], "unknown", "layer 'unknown_0'.*activation 'elu'"),
        ("rtneural", ["layers", 0, "type"], "unknown", "layer 'unknown_0': its type is 'unknown'"),
        ("rtneural", ["layers", 1], {"type": "unknown", "shape": [None, 8]}, "makes 8 features of 4"),
        ("rtneural", ["in_skip"], 2, "in_skip"),
        ("rtneural", ["out_gain"], 1e9, "out_gain"),
    ],
)
def test_what_cannot_be_read_is_named(name, path, value, message, saved):
    inner = document = json.loads(saved(MADE[name]()[0]).read_text())
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    with pytest.raises(ValueError, match=message):
        fr.interop.load_model(saved(document))


def test_rtneurals_entries_for_an_input_layer_and_a_dropout_change_nothing(saved):
    document = rtneural()[0]
    expected = fr.interop.load_model(saved(document))
    document["layers"].insert(1, {"type": "unknown", "activation": "", "shape": [None, None, 4], "weights": []})
    document["layers"].insert(0, {"type": "unknown", "shape": [[None, None, 3]]})
    assert_same(fr.interop.load_model(saved(document)), expected)


@pytest.mark.parametrize(
    ("name", "recorded"),
    [
        ("nam", {"sample_rate": 44100.0}),
        ("aida-x", {"metadata": {"samplerate": "44100"}}),
        ("guitarml", {"samplerate": 44100}),
    ],
)
def test_the_sample_rate_stays_with_the_model(name, recorded, saved, tmp_path):
    document, expected = MADE[name]()
    assert "Hz" not in fr.interop.describe(saved(document | {"sample_rate": -1}))
    path = saved(document | recorded)
    assert "sample rate: 44100 Hz" in fr.interop.describe(path)
    fr.save_model(tmp_path / "ours", *fr.interop.load_model(path))
    layer, params = fr.load_model(tmp_path / "ours")
    assert_close(run(layer, params, WITH_KNOBS)[0], expected)
    header, _ = fr.interop.to_c(layer, params, WITH_KNOBS, tmp_path, name="amp")
    assert "#define AMP_SAMPLE_RATE 44100\n" in header.read_text()
    metadata = {entry.key: entry.value for entry in fr.interop.to_onnx(layer, params).metadata_props}
    assert metadata["sample_rate"] == "44100"
