from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.cells.catalog import example
from tests.compose.nerv_graphs import gru_graph, gru_graph_params, lstm_graph, lstm_graph_params
from tests.support import ORACLE, assert_close, normal, random_params, value_and_gradients, weighted_sum

KEY = jax.random.key(0)
XS = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")
POWERS = np.array([[1.0], [2], [4], [8], [16]], "float32")
RNN = fr.graph({"sum": fr.affine(4), "h": fr.tanh()}, ["x, h[t-1] -> sum -> h"], outputs="h")


def shapes(tree):
    return jax.tree.map(jnp.shape, tree)


def first_state(graph, xs=XS):
    return jax.eval_shape(lambda x: graph.initial_state(graph.init(KEY, xs), x), xs[:, 0])


@pytest.mark.parametrize(
    ("graph", "cell", "converted", "held"),
    [
        (gru_graph(4), fr.gru(4, reset="before"), gru_graph_params, ["h[t-1]"]),
        (lstm_graph(4), fr.lstm(4, peephole="full"), lstm_graph_params, ["h[t-1]", "c[t-1]"]),
    ],
    ids=["gru", "lstm"],
)
def test_nervs_graphs_equal_the_cells(graph, cell, converted, held):
    def through_graph(params, xs, state):
        first = dict(zip(held, jax.tree.leaves(state), strict=True))
        ys, last = fr.unroll(graph, converted(params), xs, first, backend="fused")
        return [ys, *(last[name] for name in held)]

    def through_cell(*arguments):
        return jax.tree.leaves(fr.unroll(cell, *arguments, backend="scan", backward="autodiff"))

    def results(run, *arguments):
        return jax.grad(lambda *a: (weighted_sum(result := run(*a)), result), (0, 1, 2), has_aux=True)(*arguments)

    assert_close(*jax.jit(lambda *a: [results(run, *a) for run in (through_graph, through_cell)])(*example(cell)))
    assert shapes(jax.eval_shape(graph.init, KEY, XS)) == shapes(converted(example(cell)[0]))


def test_the_backward_pass_is_the_members_in_reverse_order_summed_at_fan_outs():
    calls = []

    class Marked(fr.Cell):
        def __init__(self, slope):
            self.slope = slope

        def forward(self, params, x, state):
            return (x, None), None

        def backward(self, params, residuals, cotangents):
            calls.append(self.slope)
            return {}, self.slope * cotangents[0], None

    layers = {"a": Marked(2), "b": Marked(3), "c": Marked(5), "y": fr.combiner([1, 1, 1])}
    graph = fr.graph(layers, ["x -> a -> b, c", "b, c, y[t-1] -> y"], outputs="y")
    gradient = jax.grad(lambda xs: fr.unroll(graph, {}, xs)[0].sum())(POWERS)
    assert gradient.ravel().tolist() == [2 * (3 + 5) * later for later in (5, 4, 3, 2, 1)]
    assert calls[-3:] == [5, 3, 2]


def test_wires_may_be_delayed_by_several_steps(backend):
    graph = fr.graph({"y": fr.combiner([1, 1])}, ["x, y[t-2] -> y"], outputs=["y", "x[t-3]"])
    (ys, late), state = fr.unroll(graph, {}, POWERS, backend=backend)
    assert ys.ravel().tolist() == [1, 2, 5, 10, 21] and late.ravel().tolist() == [0, 0, 0, 1, 2]
    assert jax.tree.map(lambda leaf: leaf.item(), state) == {
        **{"y[t-1]": 21, "y[t-2]": 10},
        **{"x[t-1]": 16, "x[t-2]": 8, "x[t-3]": 4},
    }
    (ys, _), _ = fr.unroll(graph, {}, POWERS, state, resets=np.arange(5) == 3, backend=backend)
    assert ys.ravel().tolist() == [11, 23, 15, 8, 16]


def test_graphs_nest_with_named_ports_and_several_inputs_and_outputs():
    inner = fr.graph(
        {"sum": jnp.add, "difference": lambda a, b: a - b},
        ["a, b -> sum, difference"],
        inputs=["a", "b"],
        outputs=["sum", "difference"],
    )
    wires = ["q -> pair.a", "p -> pair.b", "pair.1 -> rnn", "rnn.1 -> state", "state.c -> out", "state.h, rnn.0 -> _"]
    layers = {"out": fr.tanh(), "state": lambda s: s, "rnn": fr.with_states(fr.lstm(2)), "pair": inner}
    graph = fr.graph(layers, wires, inputs=["p", "q"], outputs=["pair.0", "out"])
    params = random_params(graph, (XS, XS))
    (total, out), _ = fr.unroll(graph, params, {"p": XS, "q": 3 * XS})
    (_, states), _ = fr.unroll(layers["rnn"], params["rnn"], 2 * XS)
    assert_close((total, out), (4 * XS, np.tanh(states.c)))


def test_tied_nodes_share_parameters_and_sum_gradients_but_keep_their_own_states():
    cell = fr.elman(3)
    graph = fr.graph({"a": cell, "b": cell}, ["x -> a -> b"], outputs="b", tied={"a": "b"})
    params = random_params(graph, XS)
    assert list(params) == ["b"]

    def twice(params):
        ys, a = fr.unroll(cell, params["b"], XS)
        ys, b = fr.unroll(cell, params["b"], ys)
        return ys, {"a": a, "b": b}

    runs = (lambda params: fr.unroll(graph, params, XS), twice)
    assert_close(*(jax.jit(jax.value_and_grad(lambda p, run=run: weighted_sum(run(p))))(params) for run in runs))


def test_an_input_passed_straight_on_is_masked_too():
    graph = fr.graph({"y": jnp.cos}, ["x -> y"], outputs=["x", "y"])
    (xs, ys), _ = fr.unroll(graph, {}, POWERS, lengths=2)
    assert not xs[2:].any() and not ys[2:].any()


BODY = fr.graph(
    {"r": fr.gate(6), "h_new": fr.elem_mul()}, ["x, h -> r", "r, h -> h_new"], inputs=["x", "h"], outputs="h_new"
)


@pytest.mark.parametrize(
    ("layers", "wires", "shape"),
    [
        ({"join": lambda xs: jnp.concatenate(xs, -1), "h": fr.gru(7)}, ["x, h[t-1] -> join -> h"], (2, 7)),
        ({"a": fr.affine(5), "r": fr.affine_recurrent(), "h": fr.tanh()}, ["x -> a", "a, h[t-1] -> r -> h"], (2, 5)),
        ({"w": fr.window(), "h": jnp.add}, ["h[t-1] -> w", "x, w -> h"], (2, 3)),
        ({"h": BODY}, ["x, h[t-1] -> h"], (2, 6)),
        (
            {"e": fr.embedding(9, 2), "a": fr.affine(9), "h": lambda a: a.argmax(-1)},
            ["h[t-1] -> e", "x, e -> a -> h"],
            (2,),
        ),
    ],
    ids=["through a concatenation", "affine_recurrent", "from the input", "an inner graph", "token ids"],
)
def test_widths_are_inferred(layers, wires, shape):
    assert first_state(fr.graph(layers, wires, outputs="h"))["h[t-1]"].shape == shape


def test_a_width_that_cannot_be_inferred_is_asked_for():
    def shift(x, h):
        return jnp.concatenate([x, h[:, :-3]], -1)

    arguments = {"h": lambda x, h: shift(x, h).reshape(-1, 3, 3).reshape(len(x), 9)}, ["x, h[t-1] -> h"]
    with pytest.raises(ValueError, match=r'widths=\{"h": \.\.\.\}'):
        first_state(fr.graph(*arguments, outputs="h"))
    _, state = fr.unroll(fr.graph(*arguments, outputs="h", widths={"h": 9}), {}, XS)
    assert_close(state["h[t-1]"], XS[:, :1:-1].reshape(2, 9))


def test_delayed_wires_hold_float32_for_16_bit_inputs():
    assert first_state(RNN, XS.astype(jnp.bfloat16))["h[t-1]"].dtype == "float32"


def test_recurrent_dropout_reaches_a_graphs_weights_by_path():
    noisy, params = fr.recurrent_dropout(gru_graph(4), 0.5, weights="*/w_1"), random_params(gru_graph(4), XS)
    state = {"h[t-1]": normal(0, 2, 4)}
    fr.testing.check_gradients(noisy, params, XS, key=KEY, backend="fused")
    closed = fr.replace_params(params, {"z/b": np.full(4, -200)})
    assert_close(fr.unroll(noisy, closed, XS, state, key=KEY, backend="fused")[1], state, 0)


def test_token_ids_are_checked_at_the_nodes_that_read_them():
    graph = fr.graph({"e": fr.embedding(3, 2)}, ["x -> e"], outputs="e")
    with pytest.raises(ValueError, match="from 0 to 2; received 3"):
        fr.unroll(graph, random_params(graph, np.arange(3)), np.arange(4))


TWO = {"a": fr.affine(4), "m": fr.elem_mul()}


@pytest.mark.parametrize(
    ("layers", "wires", "options", "message"),
    [
        (TWO, ["x -> a", "a, aa -> m"], {}, "starts at 'aa', which is not a node or an input.*Did you mean 'a'"),
        (TWO, ["x -> b"], {}, "ends at 'b', which is not a node"),
        (TWO, ["x -> a", "a, a -> m"], {"outputs": "y"}, "outputs name 'y'"),
        (TWO, ["x -> a -> m"], {}, "Input 1 of the node 'm', elem_mul.., is left open"),
        (TWO, ["x -> a.1", "a, a -> m"], {}, "Input 0 of the node 'a'.* is left open"),
        (TWO, ["x -> a -> m", "x -> m"], {}, "Input 0 of the node 'm' is wired twice, from a and from x"),
        (TWO, ["x -> a", "a, x -> m"], {}, r"node 'm' \(input 0 is a, float32\[1, 4\]; input 1 is x, float32\[1, 3\]"),
        (TWO, ["x -> a", "x, x -> m"], {}, "uses output 0 of the node 'a'"),
        (TWO, ["x -> a", "a, a -> m"], {"inputs": ["x", "y"]}, "uses the input 'y'"),
        (TWO, ["x, m -> a", "a, a -> m"], {}, r"cycle with no delay: a -> m -> a.*a\[t-1\] -> m.0"),
        (TWO, ["x, m[t-0] -> a"], {}, "k ≥ 1"),
        (TWO, ["x -> a[t-1]"], {}, "on the source"),
        (TWO, [("x", "a")], {}, "A wire is text"),
        (TWO, ["x -> a", "a.1, a -> m"], {}, "'a' has no output '1'"),
        (TWO, ["x -> a.left"], {}, "'a' has no input 'left'"),
        (TWO, ["x -> a", "a, a -> m"], {"tied": {"a": "b"}}, "`tied` names 'b'"),
        (TWO, ["x, m[t-1] -> a", "a, a -> m"], {"widths": {"m": 5}}, r"widths differ on the wire m\[t-1\]"),
        ({"m": fr.tanh()}, ["x, x -> m"], {}, "'m' has no input 1"),
        ({"x": fr.tanh()}, [], {}, "names that differ"),
        ({"s": lambda x: (x, x), "m": fr.tanh()}, ["x -> s", "s.0 -> m"], {}, "uses output 1 of the node 's'"),
        ({"m": fr.reverse(fr.affine(2))}, ["x, m[t-1] -> m"], {}, "node 'm'.*needs the whole sequence"),
        ({"a": TWO["a"], "m": TWO["a"]}, ["x -> a -> m"], {"tied": {"m": "a"}}, "node 'm'.*for 3 input features"),
    ],
)
def test_errors_name_the_node_and_the_port(layers, wires, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(fr.graph(layers, wires, **{"outputs": "m"} | options).init, KEY, XS)


def test_equal_graphs_compare_equal_and_print_as_a_table():
    assert gru_graph(4) == gru_graph(4) != gru_graph(5) and hash(gru_graph(4)) == hash(gru_graph(4))
    assert str(RNN).splitlines() == [
        "node  layer      inputs",
        "x     (input)",
        "sum   affine(4)  x, h[t-1]",
        "h     tanh()     sum",
        "      (output)   h",
    ]


def test_the_drawing_has_every_node_and_wire_and_keeps_names_as_text():
    def function(x):
        return x

    function.__name__ = "<b>&\x1b"
    graph = fr.graph({"f": function, "rnn": RNN}, ["x[t-2] -> f -> rnn"], outputs="rnn")
    drawing = ElementTree.fromstring(graph._repr_svg_())
    assert {"x", "f", "rnn", "x[t-2]", r"<b>&\x1b"} <= {text.text for text in drawing.findall(".//{*}text")}
    assert len(drawing.findall(".//{*}path[@class='wire']")) == 3 and "\x1b" not in str(graph)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_gradient_of_a_delayed_wire_under_resets(reverse):
    model, xs = fr.with_states(fr.stack(RNN, fr.affine(2))), normal(0, 2, 5, 3)
    arguments, options = (model, random_params(model, xs), xs), {"resets": np.eye(2, 5, 2, bool), "reverse": reverse}
    assert_close(value_and_gradients(*arguments, **options), value_and_gradients(*arguments, **options, **ORACLE))
