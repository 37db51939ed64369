import jax
import jax.numpy as jnp
import numpy as np

import funcrnn as fr

ORACLE = {"backend": "scan", "backward": "autodiff"}
UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False


def jit(function, options):
    """`jax.jit`, for a function that unrolls with these options. An oracle is never worth optimising."""
    return jax.jit(function, compiler_options=UNOPTIMISED if ORACLE.items() <= options.items() else None)


def normal(seed, *shape, dtype=None):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def randomized(tree, seed=0, scale=0.5):
    """The same tree with every floating leaf random and non-zero: zero biases hide faults."""
    rng = np.random.default_rng(seed)

    def draw(leaf):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return jnp.asarray(scale * rng.normal(size=leaf.shape), leaf.dtype)

    return jax.tree.map(draw, tree)


def random_params(layer, xs, seed=0):
    """Random parameters for a layer, without compiling its initialisers."""
    return randomized(jax.eval_shape(layer.init, jax.random.key(0), xs), seed)


def weighted_sum(tree):
    """A loss in which every element has a weight of its own."""
    rng = np.random.default_rng(1)
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return sum(jnp.sum(leaf * rng.normal(size=leaf.shape).astype(leaf.dtype)) for leaf in leaves)


def assert_close(actual, expected, tolerance=2e-5, *, scale=None):
    """Same structure and shapes, no NaN, and each leaf within `tolerance` of its largest magnitude, however small.

    Where a value is what is left when larger terms cancel, `scale` gives the size of those terms.
    """
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), want in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        wide = np.complex128 if np.iscomplexobj(got) or np.iscomplexobj(want) else np.float64
        got, want = np.asarray(got, wide), np.asarray(want, wide)
        where = jax.tree_util.keystr(path)
        assert got.shape == want.shape, where
        bound = tolerance * np.abs(want[np.isfinite(want)]).max(initial=scale or 0)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, equal_nan=False, err_msg=where)


def value_and_gradients(layer, params, xs, state=None, **options):
    """What `unroll` returns, and the gradients of a weighted sum of it for the parameters, inputs and first state."""

    def loss(params, xs, state):
        results = fr.unroll(layer, params, xs, state, **options)
        return weighted_sum(results), results

    gradients, results = jit(jax.grad(loss, (0, 1, 2), has_aux=True, allow_int=True), options)(params, xs, state)
    return results, jax.tree.map(lambda leaf: None if leaf.dtype == jax.dtypes.float0 else leaf, gradients)
