import itertools
import signal
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcrnn as fr
from tests.support import assert_close

START = np.zeros(2, np.float32)
BATCHES = list(np.random.default_rng(0).normal(size=(4, 3, 2)).astype(np.float32))
SGD = optax.sgd(0.1)


def distance(w, x):
    return jnp.mean((w - x) ** 2)


def fit(loss=distance, optimizer=SGD, batches=BATCHES, params=START, **options):
    return fr.fit(loss, params, optimizer, batches, **{"progress": False, **options})


def by_hand(batches, clip=np.inf):
    w, losses = START, []
    for x in batches:
        grad = (w - x).mean(axis=0)
        losses.append(((w - x) ** 2).mean())
        w = w - 0.1 * grad * min(1, clip / np.linalg.norm(grad))
    return w, losses


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 4), ({"epochs": 3}, 12), ({"steps": 6, "clip": 0.3}, 6), ({"steps": 9, "epochs": 2}, 8)],
)
def test_it_is_the_obvious_loop(options, count):
    w, history = fit(**options)
    expected, losses = by_hand((BATCHES * 3)[:count], options.get("clip", np.inf))
    assert_close((w, history.training["loss"]), (expected, losses))
    assert history.training["step"] == list(range(1, count + 1)) and history.stopped == "finished"


def test_sources_of_batches():
    endless = itertools.cycle(BATCHES)
    assert_close(fit(batches=endless, steps=5)[0], by_hand([*BATCHES, BATCHES[0]])[0])
    assert next(endless) is BATCHES[1]
    assert_close(fit(batches=lambda epoch: iter(BATCHES[epoch:]), epochs=2)[0], by_hand(BATCHES + BATCHES[1:])[0])
    with pytest.warns(RuntimeWarning, match="ran out after 4 steps"):
        fit(batches=iter(BATCHES), steps=9)


def test_a_pytorch_loader():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(torch.tensor(np.concatenate(BATCHES)), batch_size=3)
    assert_close(fit(batches=loader, epochs=2)[0], by_hand(BATCHES * 2)[0])


def test_it_compiles_once_and_reads_from_the_device_only_to_report(monkeypatch):
    reads, device_get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda tree: reads.append(len(tree)) or device_get(tree))
    chex.clear_trace_counter()
    fit(chex.assert_max_traces(distance, n=1), fr.rmsprop(0.1, momentum=0.5), steps=50, report_every=20)
    assert [steps for steps in reads if steps] == [20, 20, 10]


def test_state_is_carried_and_keys_are_fresh():
    def loss(w, x, count, key):
        noise = 0.0 if key is None else jax.random.uniform(key, minval=1, maxval=2)
        return {"loss": distance(w, x), "count": count[0], "noise": noise}, count + 1

    _, history = fit(loss, state=np.zeros(3), key=jax.random.key(0), validation=BATCHES[:3], epochs=2)
    assert history.training["count"] == list(range(8)) and len(set(history.training["noise"])) == 8
    assert (history.validation["step"], history.validation["count"]) == ([4, 8], [1, 1])
    assert history.validation["noise"] == [0, 0]


def test_validation_weighs_batches_by_their_size():
    rows = np.concatenate(BATCHES)
    w, history = fit(validation=iter([rows[:1], rows[1:]]), validate_every=3)
    assert history.validation["step"] == [3, 4]
    assert history.validation["loss"][-1] == pytest.approx(((np.asarray(w) - rows) ** 2).mean())


def test_patience_returns_the_best_parameters():
    # w = 1 − 0.9ⁿ passes 0.5 at step 7.
    ones = np.ones((1, 2), np.float32)
    w, history = fit(batches=[ones], validation=[ones / 2], steps=100, patience=3)
    assert (history.stopped, history.step) == ("patience", 10)
    np.testing.assert_allclose(w, 1 - 0.9**7, rtol=1e-6)


def test_a_callback_sees_each_report_and_can_stop():
    seen = []

    def callback(w, history):
        seen.append(w)
        return history.step == 6 or "anything else goes on"

    w, history = fit(steps=100, callback=callback, report_every=3)
    assert (history.stopped, history.step) == ("callback", 6)
    assert_close(seen, [by_hand(BATCHES[:3])[0], w])


@pytest.mark.parametrize(
    ("loss", "bad", "cause"),
    [
        (distance, np.nan, "the loss is nan"),
        (lambda w, x: distance(w, x) + 0 * jnp.sqrt(jnp.abs(x - 7 + 0 * w)).sum(), 7, "the update is not finite"),
    ],
)
def test_a_non_finite_step_stops_it_and_keeps_the_last_good_parameters(loss, bad, cause, tmp_path):
    batches = [*BATCHES[:2], np.full((3, 2), bad, np.float32), *BATCHES * 9]
    with pytest.warns(RuntimeWarning, match=f"step 3: {cause}"):
        w, history = fit(loss, batches=batches, path=tmp_path / "run")
    saved = fr.load(tmp_path / "run")
    assert (history.stopped, history.step, saved.position) == ("non-finite", 2, {"step": 2, "epoch": 0, "batch": 2})
    assert_close([w, saved.params], [by_hand(BATCHES[:2])[0]] * 2)


def test_complex_parameters_descend():
    z, _ = fit(lambda z, x: jnp.abs(z - x) ** 2, fr.rmsprop(0.02), [1 + 2j], np.complex64(0), steps=200)
    assert abs(z - (1 + 2j)) < 0.05


def test_float16_is_clipped_without_overflow():
    w, _ = fit(lambda w, x: (w * x).sum(), SGD, [np.float16([300, 400])], np.float16(START), clip=1.0)
    np.testing.assert_allclose(w, [-0.06, -0.08], rtol=2e-3)


def noisy(w, batch, state, key):
    noise = 0 if key is None else jax.random.normal(key)
    total = batch.data.sum(axis=1)
    return distance(w + 0.1 * noise, total + state), 0.5 * state + total


@pytest.fixture
def foreground():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("cut", [6, 8])
def test_ctrl_c_saves_and_resuming_ends_where_an_unbroken_run_does(tmp_path, foreground, cut):
    batches = fr.bucket_batches(np.concatenate(BATCHES)[:, None], 4)
    options = {"steps": 14, "state": np.zeros((4, 2), np.float32), "key": jax.random.key(0), "report_every": 1}
    options |= {"validation": [batches[0]], "patience": 2, "resume": True}
    run = (noisy, fr.rmsprop(optax.linear_schedule(0.3, 0.1, 9), momentum=0.5), batches)

    def press(_, history):
        if history.step == cut:
            signal.raise_signal(signal.SIGINT)

    with pytest.warns(RuntimeWarning, match=f"interrupted after step {cut}"):
        fit(*run, path=tmp_path / "broken", callback=press, **options)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resumed, unbroken = (fit(*run, path=tmp_path / name, **options) for name in ("broken", "unbroken"))
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "unbroken").read_bytes()
    np.testing.assert_array_equal(resumed[0], unbroken[0])
    assert resumed[1].training == unbroken[1].training and resumed[1].step > cut


def test_an_interrupt_inside_a_loader_saves_and_a_plain_iterable_resumes(tmp_path):
    def stuck():
        yield from BATCHES[:3]
        raise KeyboardInterrupt

    with warnings.catch_warnings(action="ignore"):
        assert fit(batches=stuck(), path=tmp_path / "run")[1].stopped == "interrupted"
    assert_close(fit(epochs=2, path=tmp_path / "run", resume=True)[0], by_hand(BATCHES * 2)[0])
    with pytest.raises(ValueError, match="does not fit: it has no opt_state/count"):
        fit(optimizer=fr.rmsprop(0.1), path=tmp_path / "run", resume=True)


def test_a_loader_that_fails_loses_no_step_and_no_validation(tmp_path):
    class Unreadable:
        def __iter__(self):
            raise OSError("the disk is gone")

    options = {"validate_every": 3, "path": tmp_path / "run", "resume": True}
    with pytest.raises(OSError, match="the disk is gone"):
        fit(validation=Unreadable(), **options)
    assert fr.load(tmp_path / "run").position["step"] == 3
    assert fit(validation=BATCHES, **options)[1].validation["step"] == [3, 4]


def test_the_bar_and_the_plot(capsys):
    figure = pytest.importorskip("matplotlib.figure")
    _, history = fit(epochs=2, validation=BATCHES, progress=True)
    out, err = capsys.readouterr()
    assert not out and "8/8" in err and f"validation {history.validation['loss'][-1]:#.4g}" in err
    training, validation = history.plot(figure.Figure().subplots()).lines
    assert list(training.get_ydata()) == history.training["loss"] and list(validation.get_xdata()) == [4, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda w, x: (distance(w, x), 0.5)}, "returned a tuple"),
        ({"loss": lambda w, x: w - x}, r"real scalar, such as a mean; got float32\[3,2\]"),
        ({"loss": lambda w, x: {"cost": 1.0}}, "must have a 'loss'"),
        ({"loss": lambda w, x, s: distance(w, x), "state": START}, r"must return `\(loss, state\)`"),
        ({"loss": lambda w, x, s: (distance(w, x), x), "state": START}, "a state shaped like"),
        ({"key": jax.random.key(0)}, "parameter named `key`"),
        ({"optimizer": fr.RMSPropConfig(0.1)}, "fr.rmsprop"),
        ({"batches": fr.pad_sequences([[1]])}, r"pass \[batch\]"),
        ({"batches": iter(BATCHES), "epochs": 2}, "An iterator gives one epoch"),
        ({"steps": 1e3}, "steps must be a whole number"),
        ({"clip": 0}, "clip must be a positive norm"),
        ({"patience": 2}, "`patience` needs `validation`"),
        ({"validation": []}, "Is it empty"),
        ({"resume": True}, "needs `path`"),
        ({"path": "no/such/folder"}, "there is no folder"),
        ({"mesh": 2}, "jax.make_mesh"),
    ],
)
def test_errors(options, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        fit(**options)


def plain_mean(w, batch):
    return jnp.mean((w - batch.data[1]) ** 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "batches",
    [
        fr.bucket_batches([(np.ones(2), 1.0)] * 6, 4),
        fr.bucket_batches([(np.ones(2), 1.0)] * 3, 4),
        fr.window_batches(np.ones(8), 4, 2),
    ],
)
def test_a_loss_with_no_weight_does_not_see_the_rows_that_fill_a_batch(batches):
    w, history = fit(plain_mean, params=1.0, batches=batches, validation=batches)
    assert w == 1 and not any(history.training["loss"] + history.validation["loss"])


def test_a_loss_that_needs_the_rows_which_fill_a_batch_is_asked_for_a_weight():
    batches = fr.bucket_batches([(np.ones(2), 1.0)] * 6, 4)
    with pytest.warns(RuntimeWarning, match="empty rows.*row_mask"):
        fit(lambda w, batch: plain_mean(w * np.ones(4), batch), params=1.0, batches=batches)


def test_the_file_gives_back_what_fit_returned_after_early_stopping(tmp_path):
    best, history = fit(batches=[START + 1], validation=[START + 0.3], epochs=20, patience=2, path=tmp_path / "run")
    saved = fr.load(tmp_path / "run")
    assert history.stopped == "patience" and "best_step=3," in repr(history)
    assert (saved.result == best).all() and (saved.params != best).all()


def test_what_would_go_wrong_in_silence_is_warned_of():
    with pytest.warns(RuntimeWarning, match="validation loss was not finite"):
        fit(validation=[START * np.nan])


def test_a_first_try_at_a_loss_of_ones_own_is_told_the_form():
    def named(params, batch):
        xs, ys = batch
        return (xs - ys).sum()

    for loss in (named, lambda p, b: named(p, b), lambda p, x, y: 0.0):
        with pytest.raises((ValueError, TypeError), match=r"xs, ys = batch\.data"):
            fr.fit(loss, fr.affine(1), optax.sgd(0.1), (np.ones((4, 3, 1)),) * 2, progress=False)
    with pytest.raises(TypeError, match="named loss is for `fit`"):
        fr.train_step("mse", optax.sgd(0.1))


def test_swapped_or_unbatched_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"pass \[\(xs, ys\)\]"):
        fit(batches=(np.ones((4, 5, 2)), np.ones(4)))
    with pytest.raises(TypeError, match="path first"):
        fr.save({"w": START}, tmp_path / "model")
    with pytest.raises(TypeError, match="mask would be lost"):
        fr.pad_sequences([np.ma.masked_equal([1.0, -999.0], -999)])


@pytest.mark.parametrize("schedule", [{"validate_every": 4}, {}], ids=str)
def test_extending_a_run_uses_up_no_patience(schedule, tmp_path):
    options = {"batches": [START + 1] * 4, "validation": [START], "patience": 3, **schedule}
    for steps in (6, 10, 40):
        extended = fit(**options, steps=steps, path=tmp_path / "run", resume=True)[1]
    assert extended.validation == fit(**options, steps=40)[1].validation
    assert extended.validation["step"] == [4, 8, 12, 16]


def test_patience_may_be_dropped_on_resuming_but_not_added(tmp_path):
    options = {"validation": [START], "path": tmp_path / "run", "resume": True}
    fit(**options, steps=2, patience=5)
    last, _ = fit(**options, steps=9)
    assert (fr.load(tmp_path / "run").result == last).all()
    with pytest.raises(ValueError, match="best parameters were not kept"):
        fit(**options, steps=12, patience=5)


def test_patience_with_no_limit_is_warned_of():
    with pytest.warns(RuntimeWarning, match="ends after one epoch.*`epochs=1000`"):
        fit(validation=BATCHES, patience=2)


@pytest.mark.parametrize("wrap", [np.asarray, jax.device_put])
def test_a_loader_may_fill_one_buffer_again_and_again(wrap):
    memory = np.zeros(128 * 128 + 16, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][: 128 * 128].reshape(128, 128)  # aligned, so JAX reads it in place

    def refilled():
        for number in range(12):
            buffer.fill(number)
            yield wrap(buffer)

    def slow(w, x):
        return {"loss": (jnp.linalg.matrix_power(w, 32) * x).mean(), "batch": x.max()}

    _, history = fit(slow, batches=refilled(), params=np.eye(128, dtype=np.float32) / 2, validation=refilled())
    assert history.training["batch"] == list(range(12)) and history.validation["batch"] == [5.5]


def test_an_exported_training_step_can_be_serialised():
    pytest.importorskip("flatbuffers")
    optimizer = fr.rmsprop(0.1)
    step = jax.jit(fr.train_step(lambda w, batch: distance(w, batch.data), optimizer))
    arguments = START, optimizer.init(START), fr.pad_sequences(BATCHES)
    restored = jax.export.deserialize(jax.export.export(step)(*arguments).serialize())
    assert_close(restored.call(*arguments), step(*arguments))
