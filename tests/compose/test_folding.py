import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.compose.folding import OneHot, with_embeddings_folded
from tests.cells.catalog import FAMILY, each
from tests.support import ORACLE, assert_close, random_params, value_and_gradients

TOKENS = np.random.default_rng(0).integers(0, 5, (4, 9))


def is_folded(model, params, tokens=TOKENS):
    return any(isinstance(layer, OneHot) for _, layer in with_embeddings_folded(model.members, params, tokens)[0])


def models(cell, vocabulary=5):
    """The second has a member between the two, so it is never folded."""
    table = fr.embedding(vocabulary, 8)
    return fr.stack(table=table, cell=cell), fr.stack(table=table, same=jnp.asarray, cell=cell)


@each([cell for cell in FAMILY if not isinstance(cell, fr.conv_lstm)])
def test_outputs_are_those_of_the_layers_apart(cell):
    together, apart = models(cell)
    params = random_params(together, TOKENS)
    assert is_folded(together, params) == (not isinstance(cell, fr.sru | fr.lru))
    assert_close(*jax.jit(lambda: [fr.unroll(model, params, TOKENS, **ORACLE) for model in (together, apart)])())


def test_gradients_under_a_mask_with_anything_in_the_padding():
    together, apart = models(fr.lstm(4))
    params, lengths = random_params(together, TOKENS), np.array([9, 0, 3, 6])
    tokens = np.where(np.arange(9) < lengths[:, None], TOKENS, -7).astype(np.int8)
    expected = value_and_gradients(apart, params, tokens, lengths=lengths, **ORACLE)
    assert_close(value_and_gradients(together, params, tokens, lengths=lengths), expected)


def test_a_bad_id_is_an_error_or_nan():
    model, tokens = models(fr.gru(4))[0], jnp.asarray(TOKENS).at[2, 6].set(5)
    params = random_params(model, tokens)
    with pytest.raises(ValueError, match=r"embedding\(5, 8\) takes token ids from 0 to 4"):
        fr.unroll(model, params, tokens)
    ys = jax.jit(lambda tokens: fr.unroll(model, params, tokens)[0])(tokens)
    assert np.argwhere(np.isnan(ys).any(-1)).tolist() == [[2, 6], [2, 7], [2, 8]]


def test_nothing_is_folded_where_that_is_more_work_or_the_cell_is_unknown():
    @dataclasses.dataclass(frozen=True)
    class Own(fr.gru):
        pass

    for model, tokens in [
        (models(fr.gru(4))[0], TOKENS[:1, :2]),
        (fr.stack(fr.embedding(50, 8), fr.gru(4)), TOKENS),
        (models(Own(4))[0], TOKENS),
    ]:
        assert not is_folded(model, random_params(model, tokens), tokens)


def test_an_mlstm_is_not_folded_since_its_gates_read_the_input_too():
    together, apart = models(fr.mlstm(8, heads=1, key_size=2, value_size=2), vocabulary=8)
    tokens = np.random.default_rng(0).integers(0, 8, (4, 24))
    params = random_params(together, tokens)
    assert params["cell"]["w"].shape == (8, 8)
    assert_close(*jax.jit(lambda: [fr.unroll(model, params, tokens, **ORACLE) for model in (together, apart)])())
