"""What `last` takes after layers that run backwards in time."""

import dataclasses
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcrnn as fr
from funcrnn.storage import architecture, migration
from tests.layers.test_over_time import MASK, PADDED, XS
from tests.support import ORACLE, assert_close, random_params, value_and_gradients

BOTH = fr.bidirectional(fr.elman(2))


def run(model, params, xs=PADDED, **options):
    return fr.unroll(model, params, xs, **{"mask": MASK, **ORACLE, **options})


def final_states(state):
    return jnp.concatenate([state["forward"], state["backward"]], -1)


@dataclasses.dataclass(frozen=True)
class Doubling(fr.Layer):
    stepwise: bool = False

    def over_time(self, timeline, params, xs, state):
        return 2 * xs, None


@dataclasses.dataclass(frozen=True)
class OutputsOnly(fr.Layer):
    layer: fr.Layer

    def over_time(self, timeline, params, xs, state):
        return timeline.member(None, self.layer, params, xs, state)[0], None


@dataclasses.dataclass(frozen=True)
class Chain(fr.Layer):
    """Runs two members, with a function of the whole sequence between them."""

    first: fr.Layer
    between: object
    second: fr.Layer

    def init(self, key, xs):
        return self.first.init(key, xs)

    def over_time(self, timeline, params, xs, state):
        ys, _ = timeline.member("first", self.first, params, xs, None)
        return timeline.member("second", self.second, {}, self.between(ys), None)


def test_last_takes_each_directions_own_final_step():
    model = fr.stack(rnn=fr.stack(both=BOTH), end=fr.stack(fr.last()))
    params = random_params(model, XS)
    ys, state = run(model, params)
    assert_close(ys, final_states(state["rnn"]["both"]))
    backward = fr.stack(rnn=fr.reverse(fr.elman(2), running_order=True), end=fr.last())
    assert_close(run(backward, {"rnn": params["rnn"]["both"]["backward"]})[0], state["rnn"]["both"]["backward"])


ALIKE = {
    "dropout": fr.dropout(0.5),
    "function": lambda x: jnp.log(x * x),
    "stack": fr.stack(fr.layer_norm(), fr.affine(3), jax.nn.relu),
    "residual": fr.residual(fr.affine(4)),
    "graph": fr.graph({"a": fr.affine(4), "y": fr.elem_mul()}, ["x -> a", "x, a -> y"], outputs="y"),
    "causal": fr.conv1d(3, 1),
    "same": fr.residual(fr.conv1d(4, 1, padding="same")),
    "reverse": fr.reverse(fr.affine(3)),
    "own": fr.freeze(Doubling(stepwise=True)),
}


@pytest.mark.parametrize("between", ALIKE.values(), ids=ALIKE)
def test_a_layer_that_treats_each_step_alike_is_applied_to_the_final_steps(between):
    model = fr.stack(rnn=BOTH, between=between, end=fr.last())
    params = random_params(model, XS)
    ys, state = run(model, params, PADDED.swapaxes(0, 1), mask=MASK.T, time_major=True, checkpoint=4)
    alone = fr.stack(between=between)
    wanted = run(alone, {"between": params.get("between", {})}, final_states(state["rnn"])[:3, None], mask=None)[0]
    assert_close(ys[:3], wanted[:, 0])
    assert not ys[3].any()


def test_gradients_and_noise_are_those_of_taking_the_last_step_first():
    between = fr.stack(fr.dropout(0.3), fr.affine(3), lambda x: jnp.sqrt(jnp.abs(x)))
    late, early = fr.stack(rnn=BOTH, f=between, end=fr.last()), fr.stack(rnn=BOTH, end=fr.last(), f=between)
    params, options = random_params(late, XS), {"mask": MASK[:3], "key": jax.random.key(1), **ORACLE}
    models = (OutputsOnly(late), OutputsOnly(early))
    assert_close(*(value_and_gradients(model, params, PADDED[:3], **options) for model in models))


def test_each_branch_of_a_sum_gives_its_own_final_step():
    skip = {"sum": fr.combiner([1, 1]), "end": fr.last()}
    graph = fr.graph({"a": BOTH, "b": BOTH, **skip}, ["x -> a -> b", "a, b -> sum -> end"], outputs="end")
    params = random_params(graph, XS)
    ys, state = run(graph, params)
    assert_close(ys, final_states(state["a"]) + final_states(state["b"]))
    assert_close(run(fr.stack(a=BOTH, b=fr.residual(BOTH), end=fr.last()), params)[0], ys)
    ys, state = run(fr.stack(a=fr.residual(BOTH), end=fr.last()), {"a": params["a"]}, XS, mask=None, reverse=True)
    assert_close(ys, XS[:, 0] + final_states(state["a"]))


def test_a_recurrent_layer_in_between_gives_its_own_last_step():
    model = fr.stack(rnn=BOTH, later=fr.elman(3), f=fr.dropout(0.5), end=fr.last())
    ys, state = run(model, random_params(model, XS))
    assert_close(ys, state["later"])


def test_a_layer_of_ones_own_hands_final_steps_on_or_is_refused():
    params = random_params(BOTH, XS)
    wanted = final_states(run(BOTH, params)[1])
    assert_close(run(Chain(BOTH, lambda ys: ys, fr.last()), params)[0], wanted)
    assert_close(run(fr.stack(a=Chain(BOTH, lambda ys: ys, fr.tanh()), b=fr.last()), {"a": params})[0], np.tanh(wanted))
    for model in (Chain(BOTH, jnp.negative, fr.tanh()), fr.stack(BOTH, Doubling())):
        model = fr.stack(model, fr.dropout(0.1), fr.last())
        with pytest.raises(ValueError, match="cannot follow it through a layer of your own"):
            run(model, random_params(model, XS))
    in_time = fr.stack(a=BOTH, b=Doubling(), c=fr.last(through_layers=False))
    assert_close(run(in_time, {"a": params}, XS, mask=None)[0], 2 * run(BOTH, params, XS, mask=None)[0][:, -1])


def test_a_model_in_format_2_gives_what_it_gave_also_once_saved_again(tmp_path):
    path = pathlib.Path(__file__).parents[1] / "storage" / "format_2_last.safetensors"
    (model, params), notes = fr.load_model(path), fr.load(path).metadata
    ys, _ = fr.unroll(model, params, np.float32(notes["xs"]), lengths=notes["lengths"], **ORACLE)
    assert_close(ys, tuple(map(np.float32, notes["ys"])))
    fr.save_model(tmp_path / "again", model, params)
    assert fr.load_model(tmp_path / "again")[0] == model


@pytest.mark.parametrize(
    ("before", "is_same"),
    [
        ([fr.gru(2), lambda x: x], True),
        ([fr.bidirectional(fr.zoneout(fr.gru(2), 0.1))], True),
        ([BOTH, fr.gru(2), fr.dropout(0.1)], True),
        ([BOTH, fr.dropout(0.1)], False),
        ([Doubling(), fr.tanh()], False),
    ],
)
def test_an_old_model_is_changed_only_where_it_may_matter(before, is_same):
    stored = architecture.encode(fr.stack(*before, fr.last()))
    last = migration.upgraded(stored, 2)["settings"]["members"][-1][1]
    assert architecture.decode(last, {}) == fr.last(through_layers=is_same)


def test_a_row_that_has_ended_keeps_its_answer_through_later_chunks():
    model, xs = fr.stack(fr.elman(2), fr.last(), fr.affine(1)), XS[:2, :6]
    params, lengths, d_outputs = random_params(model, xs), jnp.array([[3, 2], [3, 0]]), jnp.ones((2, 1))
    chunks = jnp.stack([xs[:, :3], xs[:, 3:]])

    def whole(params):
        return run(model, params, xs, mask=None, lengths=lengths.sum(0))[0]

    def next_chunk(state, chunk):
        return run(model, params, chunk[0], mask=None, lengths=chunk[1], state=state)[::-1]

    first = model.initial_state(params, xs[:, 0])
    assert_close(jax.lax.scan(next_chunk, first, (chunks, lengths))[1][-1], whole(params))

    middle, _ = next_chunk(None, (chunks[0], lengths[0]))
    late = fr.bptt(model, params, chunks[1], d_outputs, middle, lengths=lengths[1], **ORACLE)
    early = fr.bptt(model, params, chunks[0], None, d_state=late.initial_state, lengths=lengths[0], **ORACLE)
    assert_close(jax.tree.map(jnp.add, early.params, late.params), jax.grad(lambda p: whole(p).sum())(params))


def test_a_state_needs_no_entry_for_it_and_may_have_one_to_spare():
    model, xs = fr.stack(fr.elman(2), fr.last()), XS[:2, :3]
    params = random_params(model, xs)
    h, state = run(model, params, xs, mask=None)
    decoder, bare = fr.stack(fr.elman(2)), {"elman_0": state["elman_0"]}
    assert_close(*(run(decoder, params, xs, mask=None, state=first) for first in (state, bare)))

    by_state = fr.bptt(model, params, xs, None, d_state={"elman_0": h}, **ORACLE)
    assert_close(by_state.params, fr.bptt(model, params, xs, h, **ORACLE).params)


def test_a_stream_that_format_2_saved_goes_on(tmp_path):
    model, xs = fr.stack(fr.gru(4), fr.last(), fr.affine(1)), jax.random.normal(jax.random.key(0), (4, 6, 3))
    path = shutil.copy(pathlib.Path(__file__).parents[1] / "storage" / "format_2_stream.safetensors", tmp_path)
    saved = fr.load(path)
    first = model.initial_state(saved.params, xs[:, 0])
    assert fr.load(path, state=jax.eval_shape(lambda: first)).state.keys() == first.keys() > saved.state.keys()

    def loss(params, xs, state):
        ys, state = fr.unroll(model, params, xs, state, **ORACLE)
        return ((ys - 1) ** 2).mean(), state

    def last_loss(batches, **options):
        return fr.fit(loss, saved.params, optax.sgd(0.1), batches, progress=False, **options)[1].training["loss"][-1]

    resumed = last_loss([xs, 2 * xs, 3 * xs], state=first, path=path, resume=True)
    assert [resumed, last_loss([3 * xs], state=saved.state)] == pytest.approx([0.3569746] * 2, 1e-5)  # as 0.1.0 gave
