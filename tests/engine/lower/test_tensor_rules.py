"""The rules and rewrites behind generated code, in the corners that random finite values never reach."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.engine.targets.c.steps import assert_none_wrong, in_generated_code, in_xla, pairs_of, wrong_ones
from tests.support import normal

NAN, INF = np.nan, np.inf
ROWS = np.float32([[1, NAN, 3, NAN, -INF], [0, -0.0, 0, -0.0, -1], [-INF] * 5, [INF, 2, INF, 2, -INF], [2, 1, 2, 1, 2]])


def assert_as_in_xla(function, *arguments, ulps=0, floor=0):
    actual, expected = (jax.tree.leaves_with_path(run(function, *arguments)) for run in (in_generated_code, in_xla))
    pairs = zip(actual, expected, strict=True)
    assert_none_wrong({jax.tree_util.keystr(p): wrong_ones(a, b, ulps=ulps, floor=floor) for (p, a), (_, b) in pairs})


def test_ties_nans_and_zeros_are_ordered_as_in_xla():
    def orderings(a):
        return {
            **{name: getattr(jnp, name)(a, 1) for name in ("argmax", "argmin", "sort", "argsort")},
            **{name: getattr(jnp, name)(a + 1, 1) for name in ("max", "min")},  # XLA takes either zero
            **{name: getattr(lax, name)(a, 1, True) for name in ("cummax", "cummin", "cumprod")},
            "cumsum": jnp.cumsum(a + 1, 1),
            "top_k": lax.top_k(a, 4),
            "two keys": lax.sort((a > 0, a, a[::-1]), num_keys=2),
            "searchsorted": jnp.searchsorted(np.float32([-INF, -0.0, 1, 2, NAN]), a),
        }

    assert_as_in_xla(orderings, ROWS)


def test_indices_out_of_range():
    def indexing(a, places, unsigned):
        results = {}
        for name, i in {"signed": places, "unsigned": unsigned}.items():
            for mode in ("clip", "fill"):
                results[name, mode] = a.at[i].get(mode=mode), a.at[i].add(1, mode=mode), a.at[i, i].max(9, mode=mode)
            windows = jax.vmap(lambda i: lax.dynamic_slice_in_dim(a, i, 2))(i)
            results[name, "windows"] = windows, jax.vmap(lambda i: lax.dynamic_update_slice_in_dim(a, -a[:2], i, 0))(i)
        results["fill", "16 bits"] = a.astype("bfloat16").at[places].get(mode="fill", fill_value=0.1).astype("float32")
        results["cond", ""] = [lax.switch(places[i], [jnp.negative, jnp.abs, jnp.floor], a) for i in (0, 1)]
        return results

    places = np.int32([-(2**31), 2**31 - 1, -7, -6, -1, 0, 5, 5, 6])
    assert_as_in_xla(indexing, normal(0, 6, 6), places, places.astype("uint32"))


def test_checks_on_indices_are_dropped_only_where_they_cannot_fail():
    def arithmetic(table, i):
        results = {}
        for period in (1, 5, 8):
            wrapped, cut = i % period, lax.rem(i, jnp.full_like(i, period))
            results[period] = wrapped, cut, table[wrapped], table[cut], wrapped < period - 1, (wrapped + 3) % 4
        narrow = (i % 100).astype("int8")
        results[0] = (
            narrow + narrow < 0,
            (i & 7) * 2**29 < 0,
            jnp.clip(i, -3, 3) - 3 <= -6,
            i % -8,
            jnp.minimum(i & 7, 6),
        )
        return results

    places = np.int32([-(2**31), 2**31 - 1, -17, -8, -5, -1, 0, 4, 5, 7, 8, 99])
    assert_as_in_xla(arithmetic, normal(0, 7), places)


def test_single_indices_in_range_and_out_of_it():
    def indexing(table, places):
        def at(i):
            return table[i], table.at[i].set(9), table.at[i].get(mode="fill"), table.at[i.astype("uint8"), i].add(1)

        return lax.map(at, places)

    assert_as_in_xla(indexing, normal(0, 6, 7), np.int32([-(2**31), 2**31 - 1, -8, -7, -6, -1, 0, 5, 6, 7, 256]))


def test_a_few_stacked_numbers():
    def reductions(a):
        stacked = [jnp.stack([row[0], row[1], -row[2]]) for row in a]
        return [(s.max(), s.min(keepdims=True), (s * s).sum(), s.argmax(), s + a[0, 2:]) for s in stacked]

    assert_as_in_xla(reductions, ROWS[np.array([0, 2, 4])])


def test_singular_and_indefinite_matrices():
    def factorisations(a):
        return {
            "lu": lax.linalg.lu(a),
            "slogdet": jnp.linalg.slogdet(a),
            "cholesky": lax.linalg.cholesky(a, symmetrize_input=False),
            "solved": jnp.isfinite(jnp.linalg.solve(a, jnp.ones((len(a), 4, 1)))).all((1, 2)),
        }

    matrices = [np.zeros((4, 4)), np.ones((4, 4)), np.diag([4, 1, -1, 1]), np.eye(4)[::-1], np.tri(4).T + 3 * np.eye(4)]
    assert_as_in_xla(factorisations, np.float32(matrices), ulps=4, floor=1)


def test_complex_numbers_on_the_axes_and_far_from_one():
    def functions(x, y):
        z = lax.complex(x, y)
        results = {name: getattr(lax, name)(z) for name in ("sqrt", "log", "abs", "sign")} | {"inverse": 1 / z}
        results["over infinity"] = z / lax.complex(abs(x) + INF, y)
        results["barrier"] = lax.optimization_barrier((x, z))[1]
        # XLA's versions differ in the signs of zeros.
        return {name: [jnp.where(part == 0, 1, part) for part in (a.real, a.imag)] for name, a in results.items()}

    assert_as_in_xla(functions, *pairs_of(np.float32([0, -0.0, 2, -3, 1e-15, -1e15, 1e30])), ulps=8)


def test_what_an_inner_loop_stacks_outlasts_its_other_arrays():
    def stacked(h, xs):
        def turn(h, x):
            u = jnp.sin(h + x)
            return (u[h.argmax()] + u) / 2, jnp.cos(u[u.argmin()])

        return lax.scan(turn, h, xs)

    assert_as_in_xla(stacked, normal(0, 12), normal(1, 12), ulps=16, floor=1)
