"""Any mix of options, held against a plain Python loop over one sequence at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import funcrnn as fr
from tests.support import assert_close, normal, random_params, randomized, value_and_gradients, weighted_sum

CELLS = {
    "elman": fr.elman,
    "lstm": fr.lstm,
    "diagonal peephole": lambda n: fr.lstm(n, peephole="diagonal"),
    "full peephole": lambda n: fr.lstm(n, peephole="full"),
    "gru": fr.gru,
    "gru, reset before": lambda n: fr.gru(n, reset="before"),
    "stack": lambda n: fr.stack(fr.gru(n), fr.affine(2), fr.elman(n)),
    "every state": lambda n: fr.with_states(fr.lstm(n)),
}


def python_loop(cell, params, xs, state, counts, resets, reverse):
    step = jax.jit(cell.step)
    initial = cell.initial_state(params, xs[:1, 0])
    zeros = jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), jax.eval_shape(step, params, xs[:1, 0], initial)[0])
    outputs, last = [], []
    for b in range(len(xs)):
        h = initial if state is None else jax.tree.map(lambda leaf, b=b: leaf[b : b + 1], state)
        ys = [zeros] * xs.shape[1]
        for t in range(xs.shape[1])[:: -1 if reverse else 1]:
            h = initial if resets[b, t] and not reverse else h
            if counts[b, t]:
                ys[t], h = step(params, xs[b : b + 1, t], h)
            h = initial if resets[b, t] and reverse else h
        outputs.append(jax.tree.map(lambda *steps: jnp.stack(steps, 1), *ys))
        last.append(h)
    return tuple(jax.tree.map(lambda *rows: jnp.concatenate(rows), *part) for part in (outputs, last))


@given(
    name=st.sampled_from(list(CELLS)),
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 5), st.sampled_from([1, 3, 4, 9, 17])),
    ragged=st.sets(st.sampled_from(["lengths", "mask", "resets"])),
    has_state=st.booleans(),
    reverse=st.booleans(),
    time_major=st.booleans(),
    checkpoint=st.sampled_from([None, None, True, 1, 2]),
    backward=st.sampled_from(["auto", "autodiff"]),
    seed=st.integers(0, 1000),
)
def test_the_fused_loop_equals_a_python_loop(
    name, sizes, ragged, has_state, reverse, time_major, checkpoint, backward, seed
):
    B, T, D, H = sizes
    rng, cell, xs = np.random.default_rng(seed), CELLS[name](H), normal(seed, B, T, D)
    params = random_params(cell, xs, seed)
    state = randomized(jax.eval_shape(cell.initial_state, params, xs[:, 0]), seed) if has_state else None
    lengths = rng.integers(0, T + 1, B) if "lengths" in ragged else np.full(B, T)
    mask = rng.random((B, T)) < (0.7 if "mask" in ragged else 1)
    resets = rng.random((B, T)) < (0.3 if "resets" in ragged else 0)
    counts = mask & (np.arange(T) < lengths[:, None])

    def layout(tree):
        return jax.tree.map(lambda a: a.swapaxes(0, 1), tree) if time_major else tree

    def loss(params, xs, state):
        ys, last = python_loop(cell, params, layout(xs), state, counts, resets, reverse)
        return weighted_sum((layout(ys), last)), (layout(ys), last)

    padded = layout(np.where(counts[..., None], xs, np.nan))
    given = {"lengths": lengths, "mask": layout(mask), "resets": layout(resets)}
    options = {"reverse": reverse, "time_major": time_major, "checkpoint": checkpoint, "backward": backward}
    actual = value_and_gradients(
        cell, params, padded, state, backend="fused", **{k: given[k] for k in ragged}, **options
    )
    assert_close(actual, jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(params, padded, state)[::-1])
