"""Noise that is off for want of a key is warned of, and nothing else is."""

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
    (said,) = warnings_of(functools.partial(mean_output, model), model)
    assert "`fit` was given none" in said and "key=jax.random.key(0)" in said
    (said,) = warnings_of(lambda params, xs: mean_output(model, params, xs), model)
    assert "no key reaches it" in said and "0.1" in said


def test_a_model_that_is_a_global_behind_a_jit_or_an_attribute():
    class Task:
        def __init__(self):
            self.model = DROPPED

        def loss(self, params, xs):
            return mean_output(self.model, params, xs)

    assert warnings_of(jax.jit(lambda params, xs: mean_output(DROPPED, params, xs))) and warnings_of(Task().loss)


def test_noise_in_a_step_of_ones_own():
    def shaken(params, x, h, key=None):
        return (x if key is None else x + jax.random.normal(key, x.shape)), h

    assert warnings_of(lambda params, xs, key=None: fr.unroll(shaken, None, xs, xs[:, 0], key=key)[0].mean())


def test_no_noise_or_a_key_gives_no_warning():
    quiet = fr.stack(fr.elman(2), fr.dropout(0.0))
    assert not warnings_of(functools.partial(mean_output, quiet), quiet)
    assert not warnings_of(functools.partial(mean_output, DROPPED), key=jax.random.key(0))
    assert not warnings_of(lambda params, xs: mean_output(DROPPED, params, xs, jax.random.key(1)))
