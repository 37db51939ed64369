"""A loss that takes a key gets one. Noise that the key does not reach is warned of, and nothing else is."""

import functools
import warnings

import jax
import numpy as np
import optax
import pytest

import funcrnn as fr
from tests.support import random_params

XS = np.ones((2, 3, 2), np.float32)
DROPPED = fr.stack(fr.affine(2), fr.dropout(0.1))


def mean_output(model, params, xs, key=None):
    return fr.unroll(model, params, xs, key=key, backend="scan")[0].mean()


def warnings_of(loss, model=DROPPED, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fr.fit(loss, random_params(model, XS), optax.identity(), [XS] * 2, progress=False, **options)
    return [str(warning.message) for warning in caught if warning.category is RuntimeWarning]


@pytest.mark.parametrize(
    "model", [DROPPED, fr.zoneout(fr.elman(2), (0.1,)), fr.stack(fr.reverse(fr.drop_connect(fr.elman(2), 0.1)))]
)
def test_a_noisy_model_whether_or_not_the_loss_takes_a_key(model):
    assert not warnings_of(functools.partial(mean_output, model), model)
    assert warnings_of(lambda params, xs, key: mean_output(model, params, xs), model)
    (said,) = warnings_of(lambda params, xs: mean_output(model, params, xs), model)
    assert "no key reaches it" in said and "0.1" in said


def test_a_model_that_is_a_global_behind_a_jit_or_an_attribute():
    class Task:
        def __init__(self):
            self.model = DROPPED

        def loss(self, params, xs):
            return mean_output(self.model, params, xs)

    assert warnings_of(jax.jit(lambda params, xs: mean_output(DROPPED, params, xs))) and warnings_of(Task().loss)


def test_the_default_key_is_that_of_seed_0_and_a_run_without_one_resumes_with_it(tmp_path):
    def draws(loss, steps, **options):
        return fr.fit(loss, 0.0, optax.identity(), [XS] * 3, steps=steps, progress=False, **options)[1].training["loss"]

    def noisy(_, xs, key=None):
        return jax.random.uniform(key)

    expected = [jax.random.uniform(jax.random.fold_in(jax.random.key(0), step)) for step in range(3)]
    assert draws(noisy, 3) == expected
    draws(lambda _, xs: 0.0, 1, path=tmp_path / "run")
    assert draws(noisy, 3, path=tmp_path / "run", resume=True) == [0, *expected[1:]]


def test_no_noise_or_a_key_gives_no_warning():
    quiet = fr.stack(fr.elman(2), fr.dropout(0.0))
    assert not warnings_of(functools.partial(mean_output, quiet), quiet)
    assert not warnings_of(functools.partial(mean_output, DROPPED), key=jax.random.key(0))
    assert not warnings_of(lambda params, xs: mean_output(DROPPED, params, xs, jax.random.key(1)))
