import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnxruntime import InferenceSession

import funcrnn as fr
from funcrnn.interop.network.go_backwards import GoBackwards
from funcrnn.quantized import dequantized
from funcrnn.retiming import retimed
from tests.cells import catalog
from tests.interop.helpers import assert_onnx_agrees, run
from tests.support import normal, random_params

XS = np.asarray(normal(0, 3, 9, 4))
LENGTHS = np.int32([9, 5, 0])
VARIANTS = [
    fr.lstm(4, peephole="full", projection=2, cell_clip=0.3),
    fr.gru(4, activation=jnp.sin),
    fr.min_gru(4, parallel=True),
]
MIXERS = [
    fr.mamba(4),
    fr.mamba2(8, head_size=4),
    fr.gated_delta_net(4, heads=2),
    fr.gla(4, heads=2),
    fr.mlstm(4, heads=2),
    fr.rg_lru(4),
]


def loops(model):
    return [node.op_type for node in model.graph.node if node.op_type in ("RNN", "GRU", "LSTM", "Scan")]


@pytest.mark.long
@catalog.each(catalog.FAMILY + VARIANTS)
def test_every_cell(cell):
    params, xs, state = catalog.example(cell)
    model = fr.interop.to_onnx(cell, params, lengths=True)
    assert_onnx_agrees(model, cell, params, xs, state, lengths=np.int32([5, 2]))
    assert len(loops(model)) == 1


@catalog.each(MIXERS)
def test_every_mixing_layer(cell):
    params = random_params(cell, XS)
    state = jax.jit(cell.initial_state)(params, XS[:, 0])
    assert_onnx_agrees(fr.interop.to_onnx(cell, params), cell, params, XS, state)


@dataclasses.dataclass(frozen=True)
class Gaps(fr.Layer):
    def over_time(self, timeline, params, xs, state):
        return retimed(jnp.where(xs[..., :1] > 0, xs, 0), xs[..., 0] > 0), None


@dataclasses.dataclass(frozen=True)
class MyGRU(fr.gru):
    def step(self, params, x, state=None, *, key=None):
        return super().step(params, -x, state)


MODELS = {
    "forecaster": (
        fr.stack(fr.conv1d(4, 2, dilation=2), fr.pool(2), fr.bidirectional(fr.lstm(2)), fr.last(), fr.affine(2)),
        ["LSTM"],
    ),
    "layers before last": (
        fr.stack(fr.bidirectional(fr.gru(2)), fr.dropout(0.1), fr.residual(fr.affine(4)), fr.layer_norm(), fr.last()),
        ["GRU"],
    ),
    "strides": (
        fr.stack(
            fr.conv1d(4, 3, stride=2, groups=2, padding="same"),
            fr.pool(2, stride=1, kind="max", padding="same"),
            fr.reverse(fr.stack(fr.conv1d(4, 2, groups=4, padding="valid"), fr.sru(4))),
            fr.pool(),
        ),
        ["Scan"],
    ),
    "wrappers": (
        fr.stack(
            fr.learned_state(fr.zoneout(fr.gru(4), 0.1)),
            fr.residual(fr.stack(fr.rms_norm(), fr.recurrent_dropout(fr.lstm(4), 0.1))),
            lambda y: 2 * jax.nn.gelu(y),
            fr.bidirectional(fr.gru(2), fr.mgu(2), merge=jnp.maximum),
            fr.with_states(fr.gru(2)),
        ),
        ["GRU", "LSTM", "GRU", "Scan", "Scan"],
    ),
    "delayed wires": (
        fr.graph({"sum": fr.affine(3), "h": fr.tanh()}, ["x, h[t-2] -> sum -> h"], outputs=["h", "sum"]),
        ["Scan"],
    ),
    "go_backwards": (GoBackwards(fr.gru(2)), None),
    "a mask with gaps": (fr.stack(Gaps(), fr.gru(2), MyGRU(2)), ["Scan", "Scan"]),
}


@pytest.mark.parametrize(
    ("before", "root"),
    [
        (fr.conv1d(4, 3), "next_state"),
        (fr.conv1d(4, 3, stride=2), "final_state"),
        (fr.conv1d(4, 3, padding="valid"), "final_state"),
        (fr.pool(2), "final_state"),
    ],
)
def test_only_a_model_that_can_carry_on_has_a_next_state(before, root):
    layer = fr.stack(before, fr.gru(2))
    model = fr.interop.to_onnx(layer, random_params(layer, XS))
    assert {value.name.partition(".")[0] for value in model.graph.output} == {"y", root}


@pytest.mark.long
@pytest.mark.parametrize(("name", "ragged"), [*((name, True) for name in MODELS), ("strides", False)])
def test_whole_models_at_any_size(name, ragged):
    layer, expected = MODELS[name]
    params = random_params(layer, XS)
    model = fr.interop.to_onnx(layer, params, lengths=ragged, state=False)
    if ragged:
        padded = np.where(np.arange(9)[:, None] < LENGTHS[:, None, None], XS, np.float32("nan"))
        assert_onnx_agrees(model, layer, params, padded, lengths=LENGTHS)
    else:
        assert_onnx_agrees(model, layer, params, XS[:2, :8])
    assert expected in (None, loops(model))


def test_a_convolution_streams():
    layer = fr.stack(fr.conv1d(2, 3), fr.slstm(2))
    params = random_params(layer, XS)
    _, state = run(layer, params, XS)
    assert_onnx_agrees(fr.interop.to_onnx(layer, params), layer, params, XS[:, :1], state)


def test_a_first_state_that_is_not_zero_is_in_the_metadata():
    layer = fr.stack(fr.learned_state(fr.gru(2)), fr.gru(2))
    params = random_params(layer, XS)
    (entry,) = fr.interop.to_onnx(layer, params).metadata_props
    assert (entry.key, json.loads(entry.value)) == ("state.gru_0", params["gru_0"]["initial_state"].tolist())


def oscillators(params, x, z):
    z = jnp.exp(params["rate"] * (-0.1 + 1j)) * z + x @ params["w"]
    return (z @ params["out"]).real, z


def joined(params, x, state):
    h = jnp.tanh(jnp.concatenate([x, state["h"]], -1) @ params)
    return {"h": h, "late": state["count"] > 2}, {"h": h, "count": state["count"] + 1}


def counts(table, token, h):
    return h + table[token], h + table[token]


def level(gain, x, total):
    return total, gain * total + x


def kalman(params, x, state):
    mean, covariance = state
    covariance = params["a"] @ covariance @ params["a"].T + jnp.eye(2)
    gain = jnp.linalg.solve(params["c"] @ covariance @ params["c"].T + jnp.eye(4), params["c"] @ covariance).mT
    mean = mean + jnp.einsum("bij,bj->bi", gain, x - mean @ params["c"].T)
    return mean, (mean, covariance - gain @ params["c"] @ covariance)


def complex_normal(seed, *shape):
    return normal(seed, *shape) + 1j * normal(seed + 1, *shape)


BARE = {
    oscillators: lambda: (
        {"rate": abs(normal(1, 5)), "w": complex_normal(2, 4, 5), "out": complex_normal(4, 5, 2)},
        XS,
        complex_normal(6, 3, 5),
    ),
    joined: lambda: (normal(1, 11, 7), XS, {"h": normal(2, 3, 7), "count": jnp.arange(3)}),
    counts: lambda: (normal(1, 6, 2), np.random.default_rng(0).integers(0, 6, (3, 9)), normal(2, 3, 2)),
    level: lambda: (0.5, XS[..., 0], normal(1, 3)),
    kalman: lambda: (
        {"a": normal(1, 2, 2) / 2, "c": normal(2, 4, 2)},
        XS,
        (normal(3, 3, 2), jnp.tile(jnp.eye(2), (3, 1, 1))),
    ),
}


@pytest.mark.parametrize("step", BARE)
def test_a_bare_function_takes_its_first_state(step):
    params, xs, state = BARE[step]()
    model = fr.interop.to_onnx(step, params, state=jax.tree.map(lambda leaf: leaf[:1], state))
    assert_onnx_agrees(model, step, params, xs, state)
    assert loops(model) == ["Scan"]


class Spinning(fr.Cell):
    def initial_state(self, params, x):
        return jnp.zeros_like(x)

    def step(self, params, x, state=None, *, key=None):
        return state.real, 1j * state + x


def test_a_cell_of_any_width_whose_state_turns_complex():
    model = fr.interop.to_onnx(Spinning(), {})
    assert_onnx_agrees(model, Spinning(), {}, XS, complex_normal(0, 3, 4))


def test_several_inputs_are_found_or_given():
    layers = {"tokens": fr.embedding(6, 2), "mix": fr.affine(3), "rnn": fr.gru(2)}
    layer = fr.graph(layers, ["ids -> tokens", "signal, tokens -> mix -> rnn"], inputs=["signal", "ids"], outputs="rnn")
    xs = XS, np.random.default_rng(0).integers(0, 6, (3, 9))
    params = random_params(layer, xs)
    assert_onnx_agrees(fr.interop.to_onnx(layer, params, state=False), layer, params, xs)
    named = {"signal": xs[0], "ids": xs[1]}
    assert_onnx_agrees(fr.interop.to_onnx(layer, params, state=False, xs=named), layer, params, named)


def test_a_size_that_the_step_needs_is_fixed_with_a_warning():
    def step(context, x, h):
        return h + x * context, h + x * context

    with pytest.warns(UserWarning, match="takes exactly 3 rows"):
        model = fr.interop.to_onnx(step, XS[:, 0], state=XS[:, 1], xs=XS)
    assert_onnx_agrees(model, step, XS[:, 0], XS[:, :4], XS[:, 1])


@pytest.mark.parametrize("scan", [False, True])
def test_quantised_matrices_stay_in_eight_bits(scan, tmp_path):
    both = fr.bidirectional(fr.lstm(48))
    layer, xs = fr.stack(fr.embedding(50, 48), fr.gru(48), both, fr.mgu(48), fr.affine(64)), np.int32([[3, 49, 0]])
    params = fr.quantize(jax.tree.map(lambda leaf: leaf / 4, random_params(layer, xs)))
    model = fr.interop.to_onnx(layer, params, tmp_path / "model.onnx", state=False, scan=scan)
    in_floats = fr.interop.to_onnx(layer, dequantized(params), state=False, scan=scan)
    assert_onnx_agrees(model, layer, dequantized(params), xs)
    assert loops(model) == loops(in_floats)
    assert model.ByteSize() < 0.35 * in_floats.ByteSize()


@pytest.mark.parametrize("lengths", [None, LENGTHS])
@pytest.mark.parametrize("layer", [fr.bidirectional(fr.lstm(2)), fr.reverse(fr.gru(2)), fr.elman(2, activation="relu")])
def test_a_node_keeps_a_nan_from_its_input_or_its_state(layer, lengths):
    params, xs = random_params(layer, XS), XS.copy()
    xs[0, 3, 1], xs[1, 7, 0] = np.nan, np.nan
    session = InferenceSession(fr.interop.to_onnx(layer, params, lengths=lengths is not None).SerializeToString())
    names = [each.name for each in session.get_inputs() if each.name.startswith("state")]
    state, given = layer.initial_state(params, XS[:, 0]), {} if lengths is None else {"lengths": lengths}
    for chunk in (xs, XS):
        found = session.run(
            None, {"x": chunk, **given, **dict(zip(names, map(np.asarray, jax.tree.leaves(state)), strict=True))}
        )
        ys, state = run(layer, params, chunk, state, **given)
        for array, expected in zip(found, jax.tree.leaves((ys, state)), strict=True):
            np.testing.assert_allclose(array, expected, atol=1e-5)


def test_no_node_is_one_that_openvino_misreads(tmp_path):
    layer = fr.stack(fr.lstm(3, peephole="diagonal"), fr.lstm(3, coupled=True), fr.gru(2))
    model = fr.interop.to_onnx(layer, random_params(layer, XS), lengths=True)
    assert loops(model) == ["Scan", "Scan", "GRU"]
    assert "clip" in [each.name for node in model.graph.node for each in node.attribute]
    fr.interop.to_onnx(fr.gru(2), random_params(fr.gru(2), XS), tmp_path / "gru.onnx", lengths=True)
    assert [cell for cell, _ in fr.interop.load(tmp_path / "gru.onnx").values()] == [fr.gru(2)]


def test_every_cell_is_a_scan_on_request():
    layer = fr.stack(fr.lstm(3, peephole="diagonal", coupled=True), fr.bidirectional(fr.gru(2)), fr.elman(2))
    params = random_params(layer, XS)
    model = fr.interop.to_onnx(layer, params, lengths=True, state=False, scan=True)
    assert loops(model) == ["Scan"] * 4
    assert_onnx_agrees(model, layer, params, XS, lengths=LENGTHS)


def centred_state(_, x, h):
    h = jnp.tanh(x + h - h.mean(0))
    return h, h


def centred_output(_, x, h):
    return x + h - (x + h).max(0), x + h


@pytest.mark.parametrize("step", [centred_state, centred_output])
def test_a_step_that_mixes_rows_gives_the_same_with_lengths(step):
    model = fr.interop.to_onnx(step, None, state=XS[:, 0], xs=XS, lengths=True)
    assert_onnx_agrees(model, step, None, XS, XS[:, 0], lengths=np.int32([4, 9, 0]))


def test_a_function_that_mixes_rows_gives_the_same_with_lengths():
    layer = fr.stack(fr.gru(3), lambda h: h - h.mean(0), fr.reverse(fr.gru(2)))
    params = random_params(layer, XS)
    model = fr.interop.to_onnx(layer, params, state=False, lengths=True)
    assert_onnx_agrees(model, layer, params, XS, lengths=np.int32([4, 8, 2]))


@pytest.mark.parametrize(
    ("step", "state", "message"),
    [
        (level, True, "pass its first state"),
        (level, 0.0, "batch axis"),
        (lambda p, x, h: (jax.lax.digamma(h + x), h), np.ones((1, 2)), "the operation `digamma`"),
        (lambda p, x, h: (h.at[:, 0].apply(jnp.sin) + x, h), np.ones((1, 2)), "`scatter` with.*update_jaxpr"),
        (lambda p, x, h: (jax.pure_callback(np.sin, h[0], h[0]) + x, h), np.ones((1, 2)), "pure_callback"),
    ],
)
def test_what_cannot_be_written_is_named(step, state, message):
    with pytest.raises(ValueError, match=message):
        fr.interop.to_onnx(step, 0.5, state=state)
