import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import funcrnn as fr
from tests.support import normal, random_params

HOSTILE = r"_$\nonsense{$ <b>"


@pytest.fixture
def ax():
    """Fresh axes. They are rendered afterwards, which is when matplotlib would choke on text read as maths."""
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()


def add(params, x, h):
    h = h + x
    return h, h


def norms(gradients):
    return np.sqrt((np.asarray(gradients, np.float64) ** 2).sum(axis=(0, 2)))


def lines(ax):
    return {line.get_label(): line.get_ydata() for line in ax.lines}


def picture(ax):
    return ax.images[0].get_array().filled(np.nan)


def band_names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_importing_funcrnn_gives_plot_without_matplotlib():
    script = "import sys, funcrnn; funcrnn.plot.text; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"funcrnn\[plot\]"):
        fr.plot.text("a", [1])


def test_history(ax):
    _, record = fr.fit(
        lambda w, x: (w - x) ** 2, 0.0, fr.rmsprop(0.1), [1.0], steps=4, validation=[2.0], progress=False
    )
    assert record.plot(ax) is ax
    assert lines(ax)["training"].tolist() == record.training["loss"]
    assert lines(ax)["validation"].tolist() == record.validation["loss"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [4, 3, 2, 1]),
        ({"reverse": True}, [1, 2, 3, 4]),
        ({"lengths": 2}, [2, 1, np.nan, np.nan]),
        ({"resets": np.array([0, 0, 1, 0], bool)}, [2, 1, 2, 1]),
        ({"d_state": 10.0}, [14, 13, 12, 11]),
    ],
)
def test_gradient_flow_includes_each_steps_own_output(ax, options, expected):
    assert fr.plot.gradient_flow(add, None, jnp.zeros(4), jnp.ones(4), 0.0, ax=ax, **options) is ax
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), expected)


@pytest.mark.parametrize("time_major", [False, True])
def test_gradient_flow_of_an_lstm_under_a_head_is_the_textbooks(ax, time_major):
    model, xs, d_outputs = fr.stack(cell=fr.lstm(3), head=fr.affine(2)), normal(0, 3, 3, 3), normal(1, 3, 3, 2)
    params = random_params(model, xs)

    def loss(nudges):
        h = c = jnp.zeros((3, 3))
        total, (b, u, w) = 0, jax.tree.leaves(params["cell"])
        for t in range(3):
            i, f, g, o = jnp.split(xs[:, t] @ w + h @ u + b, 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g) + nudges["cell/c"][:, t]
            h = jax.nn.sigmoid(o) * jnp.tanh(c) + nudges["cell/h"][:, t]
            total += jnp.vdot(h @ params["head"]["w"], d_outputs[:, t])
        return total

    expected = jax.jit(jax.grad(loss))(dict.fromkeys(["cell/h", "cell/c"], jnp.zeros((3, 3, 3))))
    given = [a.swapaxes(0, 1) if time_major else a for a in (xs, d_outputs)]
    fr.plot.gradient_flow(model, params, *given, time_major=time_major, ax=ax)
    assert lines(ax).keys() == expected.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(lines(ax)[name], norms(gradient), rtol=1e-5)


def test_gradient_flow_sees_into_a_jitted_step_and_along_a_delay(ax):
    @jax.jit
    def delayed(params, x, state):
        h = state["new"] + x
        return h + 10 * state["old"], {"new": h, "old": state["new"], "count": state["count"] + 1}

    fr.plot.gradient_flow(delayed, None, jnp.zeros(3), jnp.ones(3), {"new": 0.0, "old": 0.0, "count": 0}, ax=ax)
    assert lines(ax).keys() == {"new", "old"}
    np.testing.assert_array_equal(lines(ax)["new"], [13, 2, 1])
    np.testing.assert_array_equal(lines(ax)["old"], [10, 10, np.nan])


def test_gradient_flow_draws_the_noise_that_bptt_does(ax):
    cell, xs, d_outputs = fr.recurrent_dropout(fr.gru(4), 0.5), normal(0, 2, 3, 2), normal(1, 2, 3, 4)
    params, key = random_params(cell, xs), jax.random.key(3)
    fr.plot.gradient_flow(cell, params, xs, d_outputs, key=key, ax=ax)
    expected = fr.bptt(cell, params, xs, d_outputs, key=key, backend="scan").states + d_outputs
    np.testing.assert_allclose(ax.lines[0].get_ydata(), norms(expected), rtol=1e-5)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_norms_survive_squares_that_float32_cannot_hold(ax, size):
    fr.plot.gradient_flow(add, None, jnp.zeros((1, 4)), jnp.full((1, 4), size), jnp.zeros(4), ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [2 * size], rtol=1e-6)


@pytest.mark.parametrize("time_major", [False, True])
def test_states_shows_one_row_with_masked_steps_left_out(ax, time_major):
    cell, xs = fr.lstm(3), normal(0, 3, 3, 3)
    params, mask = random_params(cell, xs), np.array([[1, 1, 1], [0, 1, 1], [1, 1, 1]], bool)
    (_, expected), _ = fr.unroll(fr.with_states(cell), params, xs[1, 1:2])
    xs, mask = (a.swapaxes(0, 1) if time_major else a for a in (xs, mask))
    fr.plot.states(cell, params, xs, row=1, mask=mask, lengths=np.array([3, 2, 3]), time_major=time_major, ax=ax)
    assert np.isnan(picture(ax)[:, [0, 2]]).all()
    np.testing.assert_allclose(picture(ax)[:, 1], np.concatenate([a[0] / abs(a).max() for a in expected]), rtol=1e-4)
    assert band_names(ax) == [f"{name} (max {abs(a).max():.3g})" for name, a in expected._asdict().items()]


@pytest.mark.parametrize(
    ("cell", "blocks"), [(fr.lstm(3), {"i": 0, "f": 1, "o": 3}), (fr.gru(3), {"r": 0, "z": 1})], ids=["lstm", "gru"]
)
def test_gates_are_those_of_the_equations(ax, cell, blocks):
    xs = normal(0, 4, 2)
    params = random_params(cell, xs)
    before = np.concatenate([np.zeros((1, 3)), fr.unroll(cell, params, xs)[0][:-1]])
    opened = jax.nn.sigmoid(xs @ params["w"] + before @ params["u"] + params["b"]).T.reshape(-1, 3, 4)
    fr.plot.gates(cell, params, xs, ax=ax)
    assert band_names(ax) == list(blocks)
    np.testing.assert_allclose(picture(ax), np.concatenate([opened[k] for k in blocks.values()]), rtol=1e-5)


def test_a_classifier_shows_each_direction(ax):
    cell, xs, lengths = fr.gru(2), normal(0, 2, 4, 3), np.array([4, 3])
    model = fr.stack(both=fr.bidirectional(cell), norm=fr.layer_norm(), end=fr.last(), head=fr.gate(1))
    params, (heat, opened, flow) = random_params(model, xs), ax.figure.subplots(3)
    own = params["both"]["backward"]

    fr.plot.states(model, params, xs, lengths=lengths, row=1, ax=heat)
    backward, _ = fr.unroll(cell, own, xs[1, :3], reverse=True, backend="scan")
    np.testing.assert_allclose(picture(heat)[2:, :3], backward.T / abs(backward).max(), rtol=1e-4)
    assert np.isnan(picture(heat)[:, 3]).all()

    fr.plot.gates(model, params, xs, ax=opened)
    assert band_names(opened) == ["both/forward/r", "both/forward/z", "both/backward/r", "both/backward/z"]

    joined = fr.stack(both=fr.bidirectional(cell), end=fr.last())
    fr.plot.gradient_flow(joined, {"both": params["both"]}, xs, jnp.ones((2, 4)), ax=flow)
    d_outputs = jnp.zeros((2, 4, 2)).at[:, 0].set(1)
    expected = fr.bptt(cell, own, xs, d_outputs, reverse=True, backend="scan").states + d_outputs
    np.testing.assert_allclose(lines(flow)["both/backward"], norms(expected), rtol=1e-5)


def test_shortened_steps_are_stretched_over_the_others(ax):
    model = fr.stack(fine=add, pool=fr.pool(2), coarse=add)
    first = {"fine": jnp.zeros(1), "coarse": jnp.zeros(1)}
    fr.plot.states(model, {}, jnp.ones((4, 1)), first, ax=ax)
    np.testing.assert_allclose(picture(ax), [[0.25, 0.5, 0.75, 1], [0.3, 0.3, 1, 1]])


def test_letters_follow_axes_that_are_resized(ax):
    fr.plot.text(["m" * 30], [1], ax=ax)
    ax.set_position((0, 0, 0.5, 1))
    ax.figure.draw_without_rendering()
    assert ax.texts[0].get_window_extent().width == pytest.approx(ax.bbox.width, rel=0.05)


def test_words_with_no_spaces_are_set_apart(ax):
    fr.plot.text(["ab", "c"], [1, 2], columns=4, ax=ax)
    np.testing.assert_array_equal(picture(ax), [[1, 1, np.nan, 2]])


def test_gates_of_a_bare_function(ax):
    def leaky(params, x, h):
        return h, jax.nn.sigmoid(x) * h * jax.nn.sigmoid(params)

    xs = normal(0, 4, 2)
    fr.plot.gates(leaky, jnp.ones(1), xs, jnp.ones(2), ax=ax)
    assert band_names(ax) == ["gate 1"]
    np.testing.assert_allclose(picture(ax), jax.nn.sigmoid(xs).T, rtol=1e-6)


def test_complex_states_are_drawn_as_magnitudes(ax):
    fr.plot.states(add, None, jnp.array([3j, 4]), jnp.complex64(0), ax=ax)
    np.testing.assert_allclose(picture(ax), [[0.6, 1]])


def test_text_wraps_and_colours_each_token(ax):
    fr.plot.text(["ab", "c\n", "d", "efgh", "\x1b"], [1, -2, 3, 4, 5], columns=4, ax=ax)
    np.testing.assert_array_equal(picture(ax), [[1, 1, -2, -2], [3, *[np.nan] * 3], [4] * 4, [5] * 4])
    assert [piece.get_text() for piece in ax.texts] == ["ab", "c ", "d", "efgh", r"\x1b"]
    assert ax.images[0].get_clim() == (-5, 5)


def test_names_and_text_are_never_maths(ax):
    def step(params, x, state):
        return x, {HOSTILE: state[HOSTILE] + x}

    flow, heat, words = ax.figure.subplots(3)
    arguments = step, None, jnp.ones(3)
    fr.plot.gradient_flow(*arguments, None, {HOSTILE: 0.0}, d_state={HOSTILE: 1.0}, label=HOSTILE, ax=flow)
    fr.plot.states(*arguments, {HOSTILE: 0.0}, ax=heat)
    with matplotlib.rc_context({"text.usetex": True}):
        assert not fr.plot.text([HOSTILE], [1], ax=Figure().subplots()).texts[0].get_usetex()
    assert fr.plot.text([HOSTILE], [1], ax=words).texts[0].get_text() == HOSTILE
    (entry,) = flow.get_legend().get_texts()
    assert entry.get_text().replace(r"\$", "$") == f"{HOSTILE} {HOSTILE}"


def test_wiring_has_every_node_and_wire(ax):
    def squash(a):
        return jnp.tanh(a)

    squash.__name__ = r"$\no{$"
    graph = fr.graph({"sum": fr.affine(8), "h": squash}, ["x, h[t-1] -> sum -> h"], outputs="h")
    assert fr.plot.wiring(graph, ax) is ax
    assert {"x", "sum", "affine(8)", "h", "h[t-1]"} <= {label.get_text() for label in ax.texts}
    boxes = [patch.get_bbox().padded(6) for patch in ax.patches if hasattr(patch, "get_boxstyle")]
    wires = [patch for patch in ax.patches if not patch.get_facecolor()[3]]

    def ends(wire):
        return tuple([box.contains(*wire.get_path().vertices[k]) for box in boxes].index(True) for k in (0, -1))

    assert {ends(wire): wire.get_linestyle() for wire in wires} == {(0, 1): "-", (2, 1): "--", (1, 2): "-", (2, 3): "-"}


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: fr.plot.history(({}, None)), "second result"),
        (lambda: fr.plot.wiring(fr.lstm(2)), "fr.graph"),
        (lambda: fr.plot.text("abc", np.ones((3, 2))), "one row and one unit"),
        (lambda: fr.plot.text([1, 2], [1, 2]), "Decode"),
        (lambda: fr.plot.text("a" * 5001, np.ones(5001)), "5,000"),
        (lambda: fr.plot.gates(add, None, jnp.ones(2), 0.0), "has none"),
        (lambda: fr.plot.states(add, None, jnp.ones(2), 0.0, row=1), "1 rows"),
        (lambda: fr.plot.states(add, None, jnp.ones(0), 0.0), "at least one step"),
        (lambda: fr.plot.states(fr.tanh(), {}, jnp.ones((2, 2))), "no state"),
    ],
)
def test_bad_input_gets_a_clear_error(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()


def test_history_draws_any_metric():
    def loss(w, x):
        return {"loss": w * x, "$x$": x}

    history = fr.fit(loss, 0.0, fr.rmsprop(0.1), [1.0, 3.0], validation=[5.0], progress=False)[1]
    assert [list(line.get_ydata()) for line in history.plot(metric="$x$").lines] == [[1, 3], [5]]
    with pytest.raises(ValueError, match=r"no metric 'accuracy'; it has \['\$x\$', 'loss'\]"):
        history.plot(metric="accuracy")
    with pytest.raises(TypeError, match="by keyword"):
        history.plot("$x$")


def test_gates_are_found_inside_a_steps_own_loop():
    def twice(_, x, h):
        h = jax.lax.fori_loop(0, 2, lambda _, h: jax.nn.sigmoid(x + h), h)
        return h, h

    assert len(fr.plot.gates(twice, None, jnp.ones((3, 2)), jnp.zeros(2)).get_yticklabels()) == 2
