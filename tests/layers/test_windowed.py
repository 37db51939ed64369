"""Strides and pools in a stream, and `output_lengths`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.layers.test_over_time import MASK, PADDED, XS
from tests.support import ORACLE, assert_close, random_params

WINDOWS = [
    fr.conv1d(3, 2, padding="valid", dilation=2),
    fr.conv1d(4, 3, stride=2, groups=4),
    fr.conv1d(2, 1, stride=3, padding="same", groups=2),
    fr.pool(2, stride=5, kind="max"),
    fr.pool(3, stride=2),
]
BRANCHES = fr.graph(
    {"conv": fr.conv1d(4, 2, stride=2, padding="valid"), "pool": fr.pool(2), "rnn": fr.elman(4), "y": fr.elem_mul()},
    ["x -> conv, pool", "conv -> rnn", "rnn, pool -> y"],
    outputs="y",
)
DEEP = fr.stack(BRANCHES, fr.residual(fr.conv1d(4, 1, padding="valid")), fr.pool(2, stride=1), fr.elman(2))


def in_chunks(model, params, xs, cuts, masks=None, **options):
    """Each chunk's outputs, in running order."""
    state, pieces = None, list(itertools.pairwise([0, *cuts, xs.shape[1]]))
    for start, end in pieces[:: -1 if options.get("reverse") else 1]:
        mask = None if masks is None or masks[:, start:end].all() else masks[:, start:end]
        ys, state = fr.unroll(model, params, xs[:, start:end], state, mask=mask, **ORACLE, **options)
        yield np.asarray(ys)


@pytest.mark.parametrize(("model", "reverse"), list(zip([*WINDOWS, DEEP], itertools.cycle([False, True]))), ids=repr)
def test_chunks_of_any_length_give_exactly_the_outputs_of_the_whole(model, reverse):
    params = random_params(model, XS)
    chunks = list(in_chunks(model, params, XS, [1, 1, 2, 7], reverse=reverse))
    whole, _ = fr.unroll(model, params, XS, reverse=reverse, **ORACLE)
    assert_close(np.concatenate(chunks[:: -1 if reverse else 1], 1), whole)


@pytest.mark.long
@pytest.mark.parametrize("model", [*WINDOWS, DEEP], ids=repr)
def test_under_a_mask_each_row_keeps_its_own_place(model):
    """The first and the last chunk have no mask, and two have a single step."""
    mask = MASK.copy()
    mask[:, [0, 1, 10]] = True
    xs, params, cuts = np.where(mask[..., None], XS, np.nan), random_params(model, XS), [2, 3, 7, 10]
    whole, _ = fr.unroll(model, params, xs, mask=mask, **ORACLE)
    so_far = np.asarray(fr.output_lengths(model, mask.cumsum(1)[:, np.array([*cuts, 11]) - 1]))
    chunks = list(in_chunks(model, params, xs, cuts, mask))
    for row, counts in enumerate(np.diff(so_far, prepend=0)):
        found = np.concatenate([ys[row, :count] for ys, count in zip(chunks, counts, strict=True)])
        assert_close(found, whole[row, : counts.sum()], scale=1)
        assert not any(ys[row, count:].any() for ys, count in zip(chunks, counts, strict=True))
        assert not whole[row, counts.sum() :].any()


def test_gradients_pass_from_chunk_to_chunk_under_jit():
    params = random_params(DEEP, XS)

    def total(params, xs, cut):
        first, state = fr.unroll(DEEP, params, xs[:, :cut], mask=MASK[:, :cut], **ORACLE)
        return (
            jnp.sin(first).sum()
            + jnp.sin(fr.unroll(DEEP, params, xs[:, cut:], state, mask=MASK[:, cut:], **ORACLE)[0]).sum()
        )

    gradients = jax.jit(jax.grad(total, (0, 1)), static_argnums=2)
    assert_close(gradients(params, PADDED, 5), gradients(params, PADDED, 11))


def test_last_holds_its_output_through_a_chunk_that_completes_no_window():
    model = fr.stack(fr.pool(3), fr.elman(2), fr.last())
    params = random_params(model, XS)
    whole, _ = fr.unroll(model, params, XS, **ORACLE)
    assert_close(list(in_chunks(model, params, XS, [4, 10]))[-1], whole)


def test_what_a_stream_cannot_do_is_refused():
    early_and_late = fr.graph(
        {"a": fr.conv1d(4, 2, stride=2), "b": fr.pool(2), "y": fr.elem_mul()}, ["x -> a, b", "a, b -> y"], outputs="y"
    )
    params, xs = random_params(early_and_late, XS), XS[:, :10]
    _, state = fr.unroll(early_and_late, params, xs)
    with pytest.raises(ValueError, match="'y' cannot stream"):
        fr.unroll(early_and_late, params, xs, state)
    with pytest.raises(ValueError, match="cannot honour `resets`"):
        fr.unroll(fr.pool(2), {}, XS, resets=MASK)
    with pytest.raises(ValueError, match="state with its last inputs"):
        fr.unroll(fr.pool(3), {}, XS, state["b"])
    with pytest.raises(ValueError, match="cannot stream"):
        fr.bptt(fr.pool(2), {}, XS, None, state["b"])


def test_output_lengths_count_the_steps_that_a_model_gives():
    model = fr.stack(
        fr.conv1d(4, 3, stride=2, padding="same"),
        fr.bidirectional(fr.stack(fr.conv1d(2, 2, dilation=2, padding="valid"), fr.elman(2))),
        fr.reverse(fr.pool(2, stride=3)),
        fr.graph({"h": fr.affine(2)}, "x, h[t-1] -> h", outputs="h"),
    )
    xs, lengths = np.ones((24, 23, 4), "f"), np.arange(24)
    ys, _ = fr.unroll(model, random_params(model, xs), xs, lengths=lengths, **ORACLE)
    assert jax.jit(lambda n: fr.output_lengths(model, n))(lengths).tolist() == ys.any(-1).sum(1).tolist()
    outputs = fr.graph({"a": fr.pool(2), "b": fr.last()}, "x -> a, b", outputs=["a", "b", "x"])
    assert fr.output_lengths(outputs, 7) == (3, None, 7)


@pytest.mark.parametrize(
    ("model", "lengths", "message"),
    [
        (fr.stack(fr.gru(2), fr.last()), [3], "removes time"),
        (fr.stack(type("Own", (fr.Layer,), {})()), [3], "cannot be told"),
        (fr.pool(2), MASK, "mask.sum"),
        (fr.pool(2), [-1], "0 or more"),
    ],
)
def test_output_lengths_refuses_what_it_cannot_count(model, lengths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.output_lengths(model, lengths)
