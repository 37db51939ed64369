"""Each library gives under `fr.accelerate` what it gives without. Run it with `make libraries-check`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from benchmarks.library_cases import WORK
from tests.support import assert_close
from tests.test_docs import LIBRARIES_PAGE, ROOT, run_examples

pytestmark = pytest.mark.optimised
# An adaptive solver or a search stops within its own tolerance of the answer, and rounding decides where.
TOLERANCE = 2e-3


@pytest.mark.parametrize("name", WORK)
def test_the_results_are_the_librarys_own(name):
    work = WORK[name]()
    derive = jax.value_and_grad if work.has_gradient else lambda function: function
    actual, expected = (jax.jit(derive(run))(*work.arguments) for run in (fr.accelerate(work.run), work.run))
    if work.chaos is None:
        # A gradient that is zero on paper, as that of attention's key bias, is judged at the scale of the others.
        scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected[1])) / 100 if work.has_gradient else None
        assert_close(actual, expected, TOLERANCE, scale=scale)
    if work.chaos in ("steps", "draws"):
        assert_close(actual[:3], expected[:3], TOLERANCE)
    if work.chaos in ("draws", "adapted draws"):
        # Five standard errors, if only one draw in four counts as independent.
        error = 5 * np.sqrt(2 * 4 / len(expected)) * expected.std(0)
        assert (abs(actual.mean(0) - expected.mean(0)) < error).all()
        assert (abs(actual.std(0) - expected.std(0)) < error).all()


@pytest.mark.parametrize("checkpoints", [None, 512])
def test_the_gradient_of_an_adaptive_solve_follows_the_steps_that_were_taken(checkpoints):
    """If the backward pass rounds a step otherwise, most of these are wrong in the first digit."""
    import diffrax

    def final_angle(gravity):
        term = diffrax.ODETerm(lambda t, y, _: jnp.stack([y[1], -gravity * jnp.sin(y[0])]))
        options = {
            "stepsize_controller": diffrax.PIDController(rtol=1e-5, atol=1e-5),
            "adjoint": diffrax.RecursiveCheckpointAdjoint(checkpoints),
            "max_steps": 512,
        }
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 20, 0.1, jnp.array([1.0, 0]), **options).ys[-1, 0]

    def slopes(function):
        return np.array(list(map(jax.jit(jax.grad(function)), np.linspace(9, 10.5, 100, dtype="float32"))))

    assert_close(slopes(fr.accelerate(final_angle)), slopes(final_angle), TOLERANCE)


@pytest.mark.parametrize("page", [LIBRARIES_PAGE, ROOT / "README.md"], ids=lambda page: page.name)
def test_the_recipes_in_the_manual_run(page):
    run_examples(page)
