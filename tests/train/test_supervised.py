"""`fit` with a model, `predict` and `evaluate`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import funcrnn as fr
from funcrnn.interop.network.state_wires import StateWires
from tests.support import assert_close, random_params

RNG = np.random.default_rng(0)
XS = RNG.normal(size=(21, 6, 2)).astype(np.float32)
LENGTHS = RNG.integers(2, 7, 21)
RAGGED = [x[:n] for x, n in zip(XS, LENGTHS, strict=True)]
MODEL = fr.stack(fr.elman(4), fr.dropout(0.2), fr.last(), fr.affine(2))
PARAMS = random_params(MODEL, XS)
IDENTITY = fr.last(), {}


def test_one_line_trains_saves_and_resumes(tmp_path):
    data, path = (XS, pd.DataFrame(XS[:, -1])), tmp_path / "run.safetensors"
    options = {"batch_size": 8, "validation": data, "patience": 9, "progress": False}
    params, history = fr.fit("mse", MODEL, optax.adam(0.05), data, epochs=20, **options)
    error = ((fr.predict(MODEL, params, XS) - XS[:, -1]) ** 2).mean()
    assert error < 0.15 and error == pytest.approx(min(history.validation["loss"]), 1e-4)
    for epochs in (7, 20):
        fr.fit("mse", MODEL, optax.adam(0.05), data, epochs=epochs, path=path, resume=True, **options)
    assert fr.load_model(path)[0] == MODEL
    assert_close(fr.load_model(path)[1], params, 0)


def test_several_steps_in_a_call_equal_one_at_a_time_up_to_a_step_that_fails():
    series = XS.reshape(-1, 2)
    windows = fr.window_batches(
        series, 8, 3, targets=np.where(np.arange(126)[:, None] == 107, np.inf, series), seed=None
    )
    runs = []
    for batches in (windows, list(windows)):
        with pytest.warns(RuntimeWarning, match="step 14: the loss is inf"):
            _, history = fr.fit("mse", (MODEL, PARAMS), optax.adam(0.1), batches, report_every=12, progress=False)
        runs.append((history.training["loss"], history.checkpoint._replace(key=None)))
    assert_close(*runs, 1e-4)


def test_dropout_is_on_in_training_and_off_in_validation():
    data = [(XS, XS[:, -1])]
    _, history = fr.fit(fr.mse(), (MODEL, PARAMS), optax.sgd(0.0), data, epochs=2, validation=data, progress=False)
    assert len({*history.training["loss"], *history.validation["loss"]}) == 3


@pytest.mark.parametrize(
    ("loss", "by_entry"),
    [
        ("mse", lambda y, t: (y - t) ** 2),
        ("mae", lambda y, t: abs(y - t)),
        ("huber", lambda y, t: np.where(abs(y - t) < 1, (y - t) ** 2 / 2, abs(y - t) - 0.5)),
        ("sigmoid_ce", lambda y, t: np.logaddexp(0, y) - y * t),
        (optax.log_cosh, lambda y, t: np.log(np.cosh(y - t))),
    ],
)
def test_missing_targets_are_skipped_entry_by_entry(loss, by_entry):
    targets = np.where(XS[:, 0] > 0.3, np.nan, XS[:, 1] > 0)
    targets[:8] = np.nan
    found = fr.evaluate(loss, IDENTITY, (XS, targets), batch_size=8)["loss"]
    assert found == pytest.approx(np.nanmean(by_entry(XS[:, -1], targets)), 1e-5)


def test_a_missing_target_sends_no_gradient():
    targets, model = np.stack([XS[:, 0, 0], np.full(21, np.nan)], 1), fr.stack(fr.last(), fr.bias())
    params, _ = fr.fit("mse", model, optax.sgd(0.5), (XS, targets), progress=False)
    assert_close(params["bias_0"]["b"], np.float32([(XS[:, 0, 0] - XS[:, -1, 0]).mean(), 0]))


def test_the_mse_layer_takes_a_mask_of_entries():
    target = jnp.array([[1.0, jnp.nan, 3.0], [jnp.nan] * 3])
    inputs = jnp.zeros((2, 3)), target, ~jnp.isnan(target)
    (loss, _), residuals = fr.mse().forward({}, inputs, None)
    assert loss.tolist() == [5, 0]
    assert fr.mse().backward({}, residuals, (jnp.ones(2), None))[1][0].tolist() == [[-1, 0, -3], [0, 0, 0]]


def test_classes_may_be_missing_or_distributions():
    classes, logits = (XS[:, 0, 0] > 0).astype(int), XS[:, -1]
    losses = np.logaddexp(*logits.T) - logits[np.arange(21), classes]
    for targets in (classes, np.eye(2)[classes], pd.Series(classes, dtype="Int64").mask(np.arange(21) < 5)):
        there = np.arange(21) >= (5 if isinstance(targets, pd.Series) else 0)
        expected = {"loss": losses[there].mean(), "accuracy": (logits.argmax(1) == classes)[there].mean()}
        assert fr.evaluate("softmax_ce", IDENTITY, (XS, targets)) == pytest.approx(expected, 1e-5)


def test_a_loss_at_each_step_follows_the_shortened_mask():
    targets = [np.ones((len(x) // 2, 2)) for x in RAGGED]
    pooled = [x[: len(x) // 2 * 2].reshape(-1, 2, 2).mean(1) for x in RAGGED]
    batch = fr.pad_sequences(zip(RAGGED, targets, strict=True), length=lambda example: len(example[0]))
    assert fr.evaluate("mae", (fr.pool(2), {}), batch)["loss"] == pytest.approx(abs(np.concatenate(pooled) - 1).mean())
    assert_close(fr.predict(fr.pool(2), {}, RAGGED, batch_size=8), pooled)


def test_the_state_is_carried_through_streams():
    model, series = fr.elman(2), XS.reshape(-1, 2)
    params = random_params(model, XS)
    found = fr.evaluate("mse", (model, params), fr.stream_batches((series, series), 1, 50))["loss"]
    assert found == pytest.approx(((fr.predict(model, params, series) - series) ** 2).mean(), 1e-5)


def test_what_runs_backwards_starts_afresh_in_each_window():
    cell, series = fr.elman(2), XS.reshape(-1, 2)[:12]
    model = fr.stack(both=fr.bidirectional(cell, merge="sum"), back=fr.reverse(cell))
    params = random_params(model, XS)

    def backwards(params, xs):
        return np.asarray(fr.unroll(cell, params, xs.reshape(4, 3, 2), reverse=True)[0]).reshape(12, 2)

    both = fr.unroll(cell, params["both"]["forward"], series)[0] + backwards(params["both"]["backward"], series)
    found = fr.evaluate("mse", (model, params), fr.stream_batches((series, series), 1, 3))["loss"]
    assert found == pytest.approx(((backwards(params["back"], both) - series) ** 2).mean(), 1e-5)


@dataclasses.dataclass(frozen=True)
class MyReverse(fr.Layer):
    layer: fr.Layer

    def initial_state(self, params, x):
        return self.layer.initial_state(params, x)

    def over_time(self, timeline, params, xs, state):
        return timeline.member(None, self.layer, params, xs, state, flip=True)


@pytest.mark.parametrize("reverse", [fr.reverse, MyReverse])
def test_the_direction_in_which_a_cell_finally_runs_decides_whether_it_is_carried(reverse):
    cell, series = fr.elman(2), XS.reshape(-1, 2)[:12]
    own = random_params(cell, XS)

    def loss(model, params=own):
        return fr.evaluate("mse", (model, params), fr.stream_batches((series, series), 1, 3))["loss"]

    assert loss(reverse(cell)) == pytest.approx(loss(fr.reverse(cell)), 1e-5)
    assert loss(reverse(fr.reverse(cell))) == pytest.approx(loss(cell), 1e-5)
    both, params = fr.bidirectional(cell, merge="sum"), {"forward": own, "backward": own}
    assert loss(reverse(both), params) == pytest.approx(loss(both, params), 1e-5)


@pytest.mark.parametrize("given", [False, True])
def test_a_state_on_a_wire_still_enters_and_leaves_what_runs_backwards(given):
    series = XS.reshape(-1, 2)[:6]
    nodes = {
        "ahead": fr.elman(2),
        "encoder": StateWires(fr.bidirectional(fr.elman(2))),
        "decoder": StateWires(fr.bidirectional(fr.elman(2), merge="sum") if given else fr.elman(2)),
    }
    wires = ["x -> ahead -> encoder", f"x, {'encoder.1, ' * given}encoder.2 -> decoder"]
    wires += ["encoder.0, decoder.1 -> _", "decoder.2 -> _" if given else "encoder.1 -> _"]
    model = fr.graph(nodes, wires, outputs="decoder.0")
    params = random_params(model, XS)
    first, state = fr.unroll(model, params, series[:3], resets=jnp.arange(3) == 0)
    del state["encoder"]["backward"]
    ys = np.concatenate([first, fr.unroll(model, params, series[3:], state)[0]])
    found = fr.evaluate("mse", (model, params), fr.stream_batches((series, series), 1, 3))["loss"]
    assert found == pytest.approx(((ys - series) ** 2).mean(), 1e-5)


def test_predict_takes_every_form_and_keeps_the_order():
    expected = np.asarray(fr.unroll(MODEL, PARAMS, XS, lengths=LENGTHS)[0])
    assert_close(fr.predict(MODEL, PARAMS, XS, lengths=LENGTHS, batch_size=8), expected)
    assert_close(fr.predict(MODEL, PARAMS, list(map(pd.DataFrame, RAGGED)), batch_size=8), expected)
    assert_close(fr.predict(MODEL, PARAMS, pd.DataFrame(RAGGED[3])), expected[3])
    assert fr.predict(MODEL, PARAMS, XS[:0]).shape == (0, 2)
    labelled = fr.evaluate("mse", (MODEL, PARAMS), (RAGGED, expected + 2), batch_size=21)
    assert labelled["loss"] == pytest.approx(4)
    series = np.float32([0, 1, 2, np.nan, np.nan, 5, 6, 7])
    assert fr.predict(*IDENTITY, fr.window_batches(series, 4, 2))[:, 0].tolist() == [1, 2, 2, 2, 5, 6]


def test_any_number_of_examples_compiles_once(caplog):
    model = fr.stack(fr.tanh(), fr.last())
    with jax.log_compiles():
        for count in (3, 8, 21):
            fr.predict(model, {}, XS[:count], batch_size=8)
            fr.evaluate("mse", (model, {}), (XS[:count], XS[:count, 0]), batch_size=8)
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 2


def test_evaluate_takes_a_loss_function():
    def loss(w, x):
        return {"loss": (w * x).mean(), "weight": x.size}

    assert fr.evaluate(loss, 2.0, [np.ones(3), np.zeros(1)]) == {"loss": 1.5}


@pytest.mark.parametrize(
    ("loss", "model", "data", "message"),
    [
        ("rmse", MODEL, (XS, XS[:, 0]), "one of 'mse'"),
        (MODEL, PARAMS, (XS, XS[:, 0]), "a loss's name and a model"),
        ("mse", PARAMS, (XS, XS[:, 0]), r"\(model, params\)"),
        ("mse", IDENTITY, (XS, XS[:5, 0]), "same number of examples"),
        ("mse", IDENTITY, (XS[..., 0], XS[:, 0]), r"xs\[..., None\]"),
        ("mse", IDENTITY, pd.DataFrame(XS[0]), "window_batches"),
        ("mse", IDENTITY, (XS, XS[:, 0, 0]), "does not fit"),
        ("mse", IDENTITY, (XS, (XS[:, 0], XS[:, 1])), r"targets are one array; received \(float32\[21, 2\], "),
        ("mse", IDENTITY, (XS, {"a": XS[:, 0], "b": XS[:, 1]}), "targets are one array"),
        ("mse", IDENTITY, ((XS, XS), (XS[:, 0], XS[:, 1])), "targets are one array"),
        ("mse", IDENTITY, (RAGGED, (XS[:, 0], XS[:, 1])), "targets are one array"),
        ("mse", IDENTITY, [(XS, (XS[:, 0], XS[:, 1]))], "targets are one array"),
        ("mse", fr.tanh(), (XS, XS[:, 0]), r"fr.last\(\)"),
        (lambda y, t: (y - t).mean(), IDENTITY, (XS, XS[:, 0]), "each entry"),
    ],
)
def test_mistakes_are_named(loss, model, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.fit(loss, model, optax.sgd(0.1), data, progress=False)


def test_a_tuple_of_two_batches_is_not_a_pair():
    batches = (XS[:8], XS[:8, -1] + 1), (XS[8:], tuple(XS[8:, -1] + 1))
    assert fr.evaluate("mae", IDENTITY, batches)["loss"] == pytest.approx(1)


def test_predict_refuses_batches_that_have_lost_their_order():
    with pytest.raises(TypeError, match="order"):
        fr.predict(MODEL, PARAMS, fr.bucket_batches(RAGGED, 4))


@pytest.mark.optimised
@pytest.mark.parametrize("cell", [fr.lstm(5), fr.bidirectional(fr.gru(3))], ids=["lstm", "bidirectional"])
def test_fit_with_xlas_optimisations_is_the_plain_loop(cell):
    model, optimizer = fr.stack(cell, fr.last(), fr.affine(2)), optax.sgd(0.1, momentum=0.9)
    start, classes = random_params(model, XS), (XS[:, 0, 0] > 0).astype(int)
    found, _ = fr.fit("softmax_ce", (model, start), optimizer, (RAGGED, classes), epochs=3, progress=False)

    @jax.jit
    @jax.grad
    def gradient(params):
        logits, _ = fr.unroll(model, params, XS, lengths=LENGTHS, backend="scan", backward="autodiff")
        return optax.softmax_cross_entropy_with_integer_labels(logits, classes).mean()

    params, opt_state = start, optimizer.init(start)
    for _ in range(3):
        updates, opt_state = optimizer.update(gradient(params), opt_state)
        params = optax.apply_updates(params, updates)
    assert_close(found, params, 1e-4)


@pytest.mark.parametrize("data", [(XS, XS[:, 0]), fr.window_batches(XS.reshape(-1, 2), 32, 3)], ids=["pair", "windows"])
def test_the_key_changes_the_shuffle(data):
    def losses(**key):
        return fr.fit("mse", IDENTITY, optax.sgd(0.0), data, batch_size=8, progress=False, **key)[1].training["loss"]

    assert losses() == losses(key=jax.random.key(0)) != losses(key=jax.random.key(1)) == losses(key=jax.random.key(1))


def test_what_is_frozen_stays_under_weight_decay_and_has_no_part_in_the_clipped_norm():
    model = fr.stack(fr.last(), body=fr.freeze(fr.affine(3)), head=fr.affine(2))
    start, optimizer = random_params(model, XS), optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0))
    params, _ = fr.fit("mse", (model, start), optimizer, (XS, 100 * XS[:, 0]), clip=0.1, progress=False)
    assert_close(params["body"], start["body"], 0)
    descent = jax.tree.map(lambda new, old: new - old / 2, params["head"], start["head"])
    assert optax.tree.norm(descent) == pytest.approx(0.1, 1e-4)
    with pytest.raises(ValueError, match="Every parameter"):
        fr.fit("mse", fr.freeze(model), optimizer, (XS, XS[:, 0]))


@pytest.mark.parametrize("ragged", [False, True])
def test_inputs_with_no_time_join_each_step_or_the_last(ragged):
    size, kind = RNG.normal(size=(21, 2)).astype(np.float32), RNG.integers(0, 3, 21)
    nodes = {"scaled": fr.elem_mul(), "end": fr.last(), "table": fr.embedding(3, 2), "sum": fr.combiner((1.0, 1.0))}
    wires = ["x, size -> scaled -> end", "kind -> table", "end, table -> sum"]
    model = fr.graph(nodes, wires, inputs=["x", "size", "kind"], outputs="sum")
    inputs = {"x": RAGGED if ragged else XS, "size": size, "kind": kind}
    params, history = fr.fit("mse", model, optax.sgd(0.0), (inputs, 0 * size), progress=False)
    (table,) = params["table"].values()
    expected = XS[np.arange(21), LENGTHS - 1 if ragged else -1] * size + np.asarray(table)[kind]
    assert history.training["loss"] == pytest.approx([(expected**2).mean()], 1e-5)
    assert_close(fr.predict(model, params, inputs), expected)
    assert_close(fr.predict(model, params, {name: part[4] for name, part in inputs.items()}), expected[4])


@pytest.mark.parametrize("columns", [(), (1, XS.shape[1])], ids=["one number", "as many as steps"])
def test_an_input_with_no_time_of_an_awkward_shape(columns):
    model = fr.graph(
        {"end": fr.last(), "head": fr.affine(1)}, ["x -> end", "end, age -> head"], inputs=["x", "age"], outputs="head"
    )
    age = RNG.normal(size=(21, *columns)).astype(np.float32)
    targets = XS[:, 0, 0]
    params, _ = fr.fit("mse", model, optax.sgd(0.0), ({"x": XS, "age": age}, targets), progress=False)
    expected, _ = fr.unroll(fr.affine(1), params["head"], (XS[:, -1], age.reshape(21, -1)))
    assert_close(fr.predict(model, params, {"x": XS, "age": age}), expected)
    if columns:
        with pytest.raises(ValueError, match=r"\['age'\] was taken for a sequence.*x\[:, None\]"):
            fr.fit("mse", model, optax.sgd(0.0), ({"x": XS, "age": age[:, 0]}, targets), progress=False)


def test_predict_carries_each_column_across_its_gaps():
    frame = pd.DataFrame(XS[0], pd.date_range("2020-01-01", periods=6))
    frame.iloc[0, 0] = frame.iloc[2, 1] = frame.iloc[4:, 0] = np.nan
    expected = np.asarray(fr.unroll(MODEL, PARAMS, frame.ffill().to_numpy()[1:])[0])
    assert_close(fr.predict(MODEL, PARAMS, frame), expected)
    assert_close(fr.predict(MODEL, PARAMS, fr.window_batches(frame, 4, 6, horizon=0))[0], expected)
    with_an_empty_one = fr.predict(MODEL, PARAMS, [frame, frame * np.nan])
    assert_close(with_an_empty_one[0], expected)
    assert np.isnan(with_an_empty_one[1]).all()
    (each_step,) = fr.predict(fr.activation("identity"), {}, [frame])
    np.testing.assert_array_equal(each_step, np.where(np.arange(6)[:, None], frame.ffill(), np.nan))
    with pytest.raises(ValueError, match="Dates are missing"):
        fr.predict(MODEL, PARAMS, frame.drop(frame.index[3]))


def test_a_model_that_reads_nan_itself_gets_it():
    assert fr.predict(fr.stack(jnp.nan_to_num), {}, np.float32([1, np.nan]))[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize(
    "model",
    [
        fr.stack(fr.conv1d(2, 3, stride=2, padding="same"), fr.reverse(fr.elman(2))),
        fr.stack(fr.conv1d(2, 2, padding="valid"), fr.pool(2, kind="max")),
    ],
)
def test_sequences_of_like_lengths_share_a_compiled_program(model, caplog):
    params = random_params(model, XS)
    with jax.log_compiles():
        found = [fr.predict(model, params, XS[0, :steps]) for steps in (5, 6)]
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1
    assert_close(found, [fr.unroll(model, params, XS[0, :steps])[0] for steps in (5, 6)])
