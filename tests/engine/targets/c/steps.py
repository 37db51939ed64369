import jax
import jax.numpy as jnp
import numpy as np

import funcrnn as fr
from tests.support import UNOPTIMISED

LANES = 16


def _at_each_step(function, sequences):
    """`function` of each step's inputs, from one carry to the next, where none of it can be left to XLA."""
    first = [sequence[0] for sequence in sequences]
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *first))
    later = [jnp.concatenate([sequence[1:], sequence[:1], sequence[:1]]) for sequence in sequences]
    _, results = fr.scan(lambda c, x: ((x, function(*c[0])), c[1]), (first, blank), later, backend="compiled")
    return jax.tree.map(lambda result: result[1:], results)


def in_generated_code(function, *arguments):
    results = in_xla(lambda *arrays: _at_each_step(function, [a[None] for a in arrays]), *arguments)
    return jax.tree.map(lambda result: result[0], results)


def on_each_element(function, *arguments):
    """The same for an elementwise function of vectors of one length. A few at each step keep the code short."""
    (length,) = {len(a) for a in arguments}
    sequences = [np.resize(a, (-(-length // LANES), LANES)) for a in arguments]
    results = in_xla(lambda sequences: _at_each_step(function, sequences), sequences)
    return jax.tree.map(lambda result: result.ravel()[:length], results)


def in_xla(function, *arguments):
    options = UNOPTIMISED | {"xla_allow_excess_precision": False}
    return jax.tree.map(np.asarray, jax.jit(function, compiler_options=options)(*arguments))


def pairs_of(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def wrong_ones(actual, expected, *arguments, ulps=0, floor=0):
    """A few of the places that differ. NaN, infinity and the sign of a zero must match; subnormals count as zeros."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    right = actual == expected
    if jnp.issubdtype(actual.dtype, jnp.floating):
        info, (a, b) = jnp.finfo(actual.dtype), (array.astype("float64") for array in (actual, expected))
        with np.errstate(all="ignore"):
            near = abs(a - b) <= ulps * float(info.eps) * np.maximum(abs(b), floor) + 2 * float(info.tiny) * (ulps > 0)
        right = (right | (near & np.isfinite(b))) & ~((a == 0) & (b == 0) & (np.signbit(a) != np.signbit(b)))
        right |= np.isnan(a) & np.isnan(b)
    places = [tuple(place.tolist()) for place in np.argwhere(~right)[:3]]
    return [f"{[a[at].item() for a in arguments] or at}: {actual[at]}, not {expected[at]}" for at in places]


def assert_none_wrong(found):
    assert not any(found.values()), "\n".join(f"{name}: {wrong}" for name, wrong in found.items() if wrong)
