"""Each library gives under `fr.accelerate` what it gives without. Run it with `make libraries-check`."""

import jax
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


@pytest.mark.parametrize("page", [LIBRARIES_PAGE, ROOT / "README.md"], ids=lambda page: page.name)
def test_the_recipes_in_the_manual_run(page):
    run_examples(page)
