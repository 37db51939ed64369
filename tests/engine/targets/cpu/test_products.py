"""The products around a generated loop, against NumPy's and against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.targets.cpu import products
from tests.support import assert_close, normal, weighted_sum

SIZES = {"t": 37, "b": 6, "g": 3, "k": 19, "n": 33}
FORMS = ["tbk,tbn->kn", "tk,tn->kn", "tbgk,tbgn->gkn", "tkb,tgnb->kgn", "tbk,kn->tbn", "tbk,nk->tbn", "nk,tkb->ntb"]


def numbers_of(form):
    (a, b), result = form.split("->")[0].split(","), form.split("->")[1]
    groups = ([axis for axis in a if axis in b and (axis in result) == kept] for kept in (False, True))
    return tuple(tuple(tuple(map(axes.index, group)) for axes in (a, b)) for group in groups)


def operands_of(form, dtype):
    rng, shapes = np.random.default_rng(0), ([SIZES[axis] for axis in axes] for axes in form.split("->")[0].split(","))
    arrays = (rng.normal(size=shape) + 1j * rng.normal(size=shape) for shape in shapes)
    return [jnp.asarray(array if dtype.startswith("complex") else array.real, dtype) for array in arrays]


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("form", FORMS)
def test_a_product_equals_numpys(form, dtype, float64, monkeypatch):
    monkeypatch.setattr(products, "_LEAST_WORK", 0)
    a, b = operands_of(form, dtype)
    result = jax.jit(functools.partial(products.multiply, numbers=numbers_of(form)))(a, b)
    assert_close(result, np.einsum(form, a, b), 1e-13 if dtype == "float64" else 2e-6)


@pytest.mark.parametrize(
    ("form", "dtype"), [("tbgk,gkn->gtbn", "float32"), (FORMS[0], "bfloat16"), (FORMS[0], "int32")]
)
def test_the_rest_are_left_to_xla(form, dtype):
    assert products.multiply(*operands_of(form, dtype), numbers_of(form)) is None


def with_a_matrix_state(params, state, x):
    """Its large state sends every product with weights out of the loop."""
    key, value = jnp.tanh(x @ params["key"]), jnp.tanh(params["value"] @ x.T).T
    state = 0.9 * state + key[:, :, None] * value[:, None]
    return state, jnp.einsum("vhn,bv->hbn", params["out"], jnp.einsum("bkv,bk->bv", state, key))


@pytest.mark.parametrize("members", [False, True])
def test_a_scan_uses_them_and_equals_lax_scan(members, monkeypatch):
    taken, multiply = [], products.multiply
    monkeypatch.setattr(products, "multiply", lambda *arguments: taken.append(multiply(*arguments)) or taken[-1])
    shapes = {"key": (40, 32), "value": (48, 40), "out": (48, 2, 16)}
    params = {name: normal(seed, *shape) / 6 for seed, (name, shape) in enumerate(shapes.items())}

    def results(scan):
        def loss(params, xs):
            run = functools.partial(scan, functools.partial(with_a_matrix_state, params), normal(5, 3, 32, 48))
            both = jax.vmap(run)(xs) if members else run(xs[0])
            return weighted_sum(both), both

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, normal(4, 2, 53, 3, 40))

    assert_close(results(fr.scan), results(jax.lax.scan))
    assert sum(result is not None for result in taken) >= 9
