import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import assert_close, normal, random_params


def test_outside_jit_a_built_in_step_is_traced_once(monkeypatch):
    def model():
        return fr.stack(fr.mgu(11), fr.dropout(0.3), fr.lstm(3))

    x, key = normal(0, 2, 5), jax.random.key(0)
    params, state = random_params(model(), x), None
    expected = jax.jit(model().step)(params, x, key=key)
    _, state = model().step(params, x, state)
    model().step(params, x, state)
    assert_close(model().step(params, x, key=key), expected)
    monkeypatch.delattr(fr.lstm, "forward")
    model().step(params, 2 * x, state)
    model().step(params, x, key=jax.random.key(1))


def test_a_function_of_the_users_sees_values_and_its_changed_closure():
    gain, seen = [1.0], []
    model = fr.stack(fr.tanh(), lambda x: seen.append(np.asarray(x)) or gain[0] * x)
    first, _ = model.step({}, jnp.ones((1, 2)))
    gain[0] = 2.0
    assert_close(model.step({}, jnp.ones((1, 2)))[0], 2 * first)
    assert len(seen) >= 2


def test_an_embedding_anywhere_still_refuses_a_wrong_id():
    model = fr.stack(jnp.abs, fr.embedding(4, 2), fr.gru(2))
    params = random_params(model, jnp.zeros((1, 1), int))
    model.step(params, np.array([-3]))
    with pytest.raises(ValueError, match="token ids from 0 to 3; received 4"):
        model.step(params, np.array([-4]))
