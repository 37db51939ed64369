"""Products whose factors both change, on the kernels, against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.passes import cost
from funcrnn.engine.stages import stages_of
from tests.support import assert_close, normal, weighted_sum

native_scan = functools.partial(fr.scan, backend="fused")


def descent(layers, batch):
    """Each factor comes both as it is stored and transposed."""

    def error(layers):
        return jnp.mean((jnp.tanh(jnp.tanh(batch @ layers[0]) @ layers[1]) - batch[:, :1]) ** 2)

    loss, slopes = jax.value_and_grad(error)(layers)
    return [layer - 0.3 * slope for layer, slope in zip(layers, slopes, strict=True)], loss


def heads(memory, x):
    """A matrix for each head, rows of two dimensions, and a factor that is a slice."""
    keys = jnp.tanh(memory + x)
    scores = jnp.einsum("ghik,hjk->ghij", keys, keys[0, :, 1:]) / keys.shape[-1]
    return jnp.einsum("ghij,hjk->ghik", jnp.sin(scores), keys[1, :, :-1]) / 8 + memory.mean(), scores[0, 0, 0]


def two_levels(levels, x):
    """The factors swap places, and their rows are no whole number of vectors."""
    old, now = levels
    return (now, jnp.tanh(now @ old.T / 9 + x)), old[0]


def in_an_inner_loop(matrix, x):
    def squared(_, matrix):
        return jax.lax.cond(x[0] > 0, lambda a: jnp.sin(a @ a / 9 + x), lambda a: a.T, matrix)

    return jax.lax.fori_loop(0, 3, squared, matrix), matrix[3]


CASES = {
    "descent": (descent, lambda: ([normal(0, 45, 131) / 7, normal(1, 131, 70) / 11], normal(2, 4, 101, 45))),
    "heads": (heads, lambda: (normal(0, 2, 3, 101, 50), normal(1, 3, 50))),
    "two levels": (two_levels, lambda: ((normal(0, 99, 99), normal(1, 99, 99)), normal(2, 5, 99))),
    "inner loop": (in_an_inner_loop, lambda: (normal(0, 97, 97), jnp.abs(normal(1, 3, 97)).at[1].mul(-1))),
}


@pytest.fixture(autouse=True)
def _threads_share_whatever_they_can(monkeypatch):
    monkeypatch.setattr(cost, "CYCLES_PER_LINE_HIDDEN", 0)
    monkeypatch.setattr(cost, "CYCLES_PER_LINE_MOVED", 0)


def calls_in(step, *arguments):
    return stages_of(functools.partial(native_scan, step), *arguments)[0]["changing"]


def results_and_gradients(scan, step, *arguments):
    def loss(*arguments):
        results = scan(step, *arguments)
        return weighted_sum(results), results

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(*arguments)


@pytest.mark.long
@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_equal_the_scan(name, cores, on_cores):
    on_cores(cores)
    step, make = CASES[name]
    assert "call multiply_once" in calls_in(step, *make())
    assert_close(*(results_and_gradients(scan, step, *make()) for scan in (native_scan, jax.lax.scan)), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_threads_take_bands_of_many_rows_and_several_slabs(dtype, instruction_set, float64, on_cores, monkeypatch):
    on_cores(2)
    monkeypatch.setattr(cost, "SLAB_BYTES", 1)
    layers = [normal(0, 33, 150).astype(dtype) / 6, normal(1, 150, 35).astype(dtype) / 12]
    batches = normal(2, 2, 2101, 33).astype(dtype)
    assert "call multiply_once" in calls_in(descent, layers, batches).partition("part ")[2]
    ours = jax.jit(functools.partial(native_scan, descent))
    first = ours(layers, batches)
    assert_close(first, jax.lax.scan(descent, layers, batches), 1e-12 if dtype == "float64" else 1e-5)
    jax.tree.map(np.testing.assert_array_equal, ours(layers, batches), first)


def test_each_member_of_a_vmap_has_its_own_factors(on_cores):
    on_cores(2)
    arguments = (normal(0, 3, 70, 70), normal(1, 3, 70, 70)), normal(2, 3, 4, 70)
    assert_close(*(jax.vmap(functools.partial(scan, two_levels))(*arguments) for scan in (native_scan, jax.lax.scan)))


def test_a_product_of_few_rows_stays_generated_code():
    layers = [normal(0, 128, 128), normal(1, 128, 128)]
    assert "call" not in calls_in(descent, layers, normal(2, 4, 8, 128))
