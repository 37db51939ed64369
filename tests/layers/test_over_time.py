"""conv1d, pool and last, and the mask that they hand on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.retiming import retimed

KEY = jax.random.key(0)
MASK = np.array([[1] * 11, [1] * 6 + [0] * 5, [0, 0, 1, 1, 0, 1, 1, 1, 1, 1, 0], [0] * 11], bool)
XS = np.random.default_rng(0).normal(size=(4, 11, 4)).astype(np.float32)
PADDED = np.where(MASK[..., None], XS, np.nan)


def random_params(layer, xs=XS):
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(layer.init, KEY, xs)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)


def close(a, b):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), a, b)


def windows(x, span, stride, padding):
    """Every window of one sequence, with NaN for padding."""
    total = max((-(-len(x) // stride) - 1) * stride + span - len(x), 0)
    pad = {"causal": (span - 1, 0), "valid": (0, 0), "same": (total // 2, total - total // 2)}[padding]
    x = np.pad(x, (pad, (0, 0)), constant_values=np.nan)
    return [x[t : t + span] for t in range(0, len(x) - span + 1, stride)]


def expected(layer, params, x):
    if layer.kind == "pool":
        statistic = {"mean": np.nanmean, "max": np.nanmax}[layer.statistic]
        return [statistic(w, 0) for w in windows(x, layer.window, layer.stride, layer.padding)]
    found = np.nan_to_num(windows(x, layer.span, layer.stride, layer.padding))[:, :: layer.dilation]
    blocks = zip(np.split(found, layer.groups, -1), np.split(params["w"], layer.groups, -1), strict=True)
    return np.concatenate([np.einsum("tkd,kdn->tn", *block) for block in blocks], -1) + params["b"]


@pytest.mark.parametrize(
    ("layer", "keeps_steps", "reverse"),
    [
        (fr.conv1d(6, 3, dilation=2), True, False),
        (fr.conv1d(4, 4, groups=4), True, True),
        (fr.conv1d(6, 4, padding="same", groups=2), True, False),
        (fr.conv1d(4, 4, padding="same", stride=3, groups=4), False, False),
        (fr.conv1d(3, 2, padding="valid", stride=2, dilation=2), False, True),
        (fr.conv1d(3, 3, stride=2), False, False),
        (fr.pool(2), False, True),
        (fr.pool(3, stride=2, padding="same"), False, False),
        (fr.pool(3, stride=1, kind="max", padding="same"), True, False),
    ],
    ids=repr,
)
def test_each_row_equals_the_definition_on_its_valid_steps(layer, keeps_steps, reverse):
    params, order = random_params(layer), slice(None, None, -1 if reverse else 1)
    ys = np.asarray(fr.unroll(layer, params, PADDED, mask=MASK, reverse=reverse)[0])
    for x, y, mask in zip(XS[:3], ys, MASK, strict=False):
        wanted = np.array(expected(layer, params, x[mask][order]))[order]
        valid = mask if keeps_steps else np.arange(len(y)) < len(wanted)
        close(y[valid], wanted)
        assert not y[~valid].any()
    assert not ys[3].any()
    close(fr.unroll(layer, params, XS[0], reverse=reverse, time_major=True)[0], ys[0])


@pytest.mark.parametrize("layer", [fr.conv1d(6, 3, dilation=2), fr.conv1d(4, 3, groups=4), fr.conv1d(6, 2, groups=2)])
def test_a_causal_convolution_streams_and_obeys_resets(layer):
    params = random_params(layer)
    whole, final = fr.unroll(layer, params, PADDED, mask=MASK)
    first, state = fr.unroll(layer, params, PADDED[:, :3], mask=MASK[:, :3])
    rest, state = fr.unroll(layer, params, PADDED[:, 3:], state, mask=MASK[:, 3:], resets=np.zeros((4, 8), bool))
    close((np.concatenate([first, rest], 1), state), (whole, final))
    after_reset = fr.unroll(
        layer, params, XS[:, 3:], final, mask=MASK[:, 3:], resets=np.tile(np.arange(8) == 0, (4, 1))
    )
    close(after_reset[0][0], expected(layer, params, XS[0, 3:]))


BRANCHES = fr.graph(
    {"short": fr.pool(2), "rnn": fr.bidirectional(fr.gru(2)), "end": fr.last(), "all": fr.pool(), "out": fr.affine(2)},
    ["x -> short -> rnn -> end", "x -> all", "end, all -> out"],
    outputs="out",
)
NESTED = fr.stack(
    fr.stack(fr.conv1d(4, 3, stride=2, padding="same"), fr.residual(fr.gru(4))),
    fr.bidirectional(fr.stack(fr.pool(2, kind="max"), fr.elman(3)), merge=lambda a, b: a * b),
    fr.pool(kind="max"),
    jnp.tanh,
    fr.affine(2),
)


@pytest.mark.long
@pytest.mark.parametrize("model", [BRANCHES, NESTED], ids=["graph", "nested"])
def test_a_padded_row_of_a_model_equals_that_row_alone_with_its_gradients(model):
    params = random_params(model)

    def row(params, xs, index, **options):
        ys = fr.unroll(model, params, xs, backend="scan", **options)[0][index]
        return ys.sum(), ys

    gradient = jax.grad(row, has_aux=True)
    padded = jax.jit(lambda p: gradient(p, PADDED.swapaxes(0, 1), 2, mask=MASK.T, time_major=True, checkpoint=4))
    close(padded(params), jax.jit(lambda p: gradient(p, XS[2][MASK[2]], ...))(params))


def test_a_layer_can_make_a_mask_from_its_input():
    class SkipNaN(fr.Layer):
        def over_time(self, timeline, params, xs, state):
            return retimed(jnp.nan_to_num(xs), ~jnp.isnan(xs).any(-1)), None

    model = fr.stack(fr.gru(3), fr.last())
    params = random_params(model)
    skipping = fr.stack(SkipNaN(), fr.gru(3), fr.last())
    close(fr.unroll(skipping, params, PADDED)[0], fr.unroll(model, params, XS, mask=MASK)[0])


@pytest.mark.parametrize("layer", [fr.conv1d(4, 3, padding="same"), fr.pool(2, padding="same"), fr.pool()])
def test_what_cannot_stream_or_reset_says_so(layer):
    model = fr.stack(layer, fr.affine(1))
    params = random_params(model)
    with pytest.raises(ValueError, match="cannot honour `resets`"):
        fr.unroll(model, params, XS, resets=MASK)
    with pytest.raises(ValueError, match="cannot stream"):
        jax.eval_shape(lambda: fr.unroll(model, params, XS, fr.unroll(model, params, XS)[1]))
    with pytest.raises(TypeError, match="has no step"):
        model.step(params, XS[:, 0])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (fr.stack(fr.last(), fr.gru(2)), "removed time"),
        (fr.stack(fr.pool(), fr.last()), "removed time"),
        (fr.residual(fr.pool(2)), "same number of steps"),
    ],
)
def test_steps_that_do_not_fit_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        fr.unroll(model, random_params(model), XS)


@pytest.mark.parametrize("end", [fr.last(), fr.pool()], ids=repr)
def test_a_sequence_shorter_than_the_window_gives_zeros_and_a_warning(end):
    with pytest.warns(UserWarning, match="received no step"):
        assert not fr.unroll(fr.stack(fr.pool(12), end), {}, XS)[0].any()


def test_wrappers_of_recurrent_cells_pass_a_convolution_by():
    assert fr.zoneout(fr.stack(fr.conv1d(2, 3), fr.gru(2)), 0.1) == fr.stack(
        fr.conv1d(2, 3), fr.zoneout(fr.gru(2), 0.1)
    )
