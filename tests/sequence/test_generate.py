import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import assert_close, random_params

MODEL = fr.stack(fr.embedding(11, 6), fr.gru(8), fr.dropout(0.5), fr.affine(11))
PROMPT, LENGTHS = np.array([[3, 1, 4, 1], [5, 9, -1, 99], [6, -1, -1, -1]]), np.array([4, 2, 1])
PARAMS = jax.tree.map(lambda leaf: 2 * leaf, random_params(MODEL, PROMPT))
KEY = jax.random.key(0)


def test_ragged_prompts_continue_as_each_does_alone_in_a_python_loop():
    tokens, state = fr.generate(MODEL, PARAMS, PROMPT, 9, temperature=0, lengths=LENGTHS)
    step = jax.jit(MODEL.step)
    for row, length in enumerate(LENGTHS):
        text, own = PROMPT[row, :length].tolist(), None
        for time in range(length + 8):
            logits, own = step(PARAMS, np.array(text[time : time + 1]), own)
            text += [int(logits.argmax())] if time >= length - 1 else []
        assert tokens[row].tolist() == text[length:]
        assert_close(state["gru_0"][row], own["gru_0"][0])
    assert len(np.unique(tokens)) > 3


def test_padding_may_be_on_the_left_or_in_the_middle():
    prompt = np.array([[-1, 3, 1, 4, 1], [99, 99, 99, 5, 9], [-1, -1, 6, -1, -1]])
    holed = np.array([[3, -1, 1, 4, 1], [5, -1, -1, 9, 2], [6, 2, 2, 2, 2]])
    expected = fr.generate(MODEL, PARAMS, PROMPT, 9, key=KEY, lengths=LENGTHS)
    assert_close(fr.generate(MODEL, PARAMS, prompt, 9, key=KEY, mask=(prompt >= 0) & (prompt < 11)), expected)
    assert_close(fr.generate(MODEL, PARAMS, holed, 9, key=KEY, mask=holed >= 0, lengths=[5, 4, 1]), expected)


def test_one_sequence_goes_on_from_its_state_and_last_token():
    whole, _ = fr.generate(MODEL, PARAMS, [3], 8, temperature=0)
    none, state = fr.generate(MODEL, PARAMS, [3], 0, temperature=0)
    first, state = fr.generate(MODEL, PARAMS, [3], 4, state, temperature=0)
    second, _ = fr.generate(MODEL, PARAMS, first[-1:], 4, state, temperature=0)
    assert [*none.tolist(), *first.tolist(), *second.tolist()] == whole.tolist()


def test_a_model_that_ends_in_a_softmax_draws_what_its_logits_do():
    squashed, options = fr.stack(body=MODEL, end=fr.softmax()), {"key": KEY, "temperature": 0.7, "lengths": LENGTHS}
    tokens, _ = fr.generate(squashed, {"body": PARAMS}, PROMPT, 9, **options)
    assert tokens.tolist() == fr.generate(MODEL, PARAMS, PROMPT, 9, **options)[0].tolist()


# It reads the tokens 0 and 1, and whatever it has read, it prefers those that it cannot.
WIDE = fr.stack(fr.embedding(2, 4))
WIDE_PARAMS = {"embedding_0": {"w": np.log(np.array([[0.1, 0.2, 0.3, 0.4], [0.2, 0.1, 0.3, 0.4]], "f"))}}


@pytest.mark.parametrize("layer", [WIDE, lambda *arguments: jax.jit(WIDE.step)(*arguments)])
def test_of_the_tokens_that_the_embedding_lacks_only_a_stop_is_drawn(layer):
    def drawn(stop):
        return fr.generate(layer, WIDE_PARAMS, [0], 3, temperature=0, stop=stop)[0]

    with pytest.warns(UserWarning, match=r"4 logits.*only 2 tokens.*fr.affine\(2\)"):
        assert drawn(None).tolist() == [1, 0, 1]
        assert jax.jit(drawn)(2).tolist() == [2, 2, 2]
    assert drawn([2, 3]).tolist() == [3, 3, 3]


CHANCES = np.array([0.1, 0.4, 0.05, 0.0, 0.25, 0.2], "f")


def fixed(params, token, state):
    return jnp.broadcast_to(jnp.log(CHANCES) + 7, (len(token), 6)), state


@jax.jit
def draws(**options):
    return fr.generate(fixed, None, np.zeros((100, 1), int), 200, key=KEY, **options)[0]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "kept"),
    [
        (1.0, 99, 1.0, [0, 1, 2, 4, 5]),
        (2.0, 3, 1.0, [1, 4, 5]),
        (1.0, 6, 0.66, [1, 4, 5]),
        (1.0, 6, 0.64, [1, 4]),
        (1.0, 3, 0.7, [1, 4]),
        (0.5, 6, 0.5, [1]),
        (1.0, 6, 1e-9, [1]),
        (0.0, 6, 1.0, [1]),
    ],
)
def test_tokens_have_the_right_frequencies(temperature, top_k, top_p, kept):
    tokens = np.asarray(draws(temperature=temperature, top_k=top_k, top_p=top_p))
    expected = CHANCES[kept] ** (1 / (temperature or 1))
    assert np.unique(tokens).tolist() == kept
    assert_close(np.bincount(tokens.ravel())[kept] / tokens.size, expected / expected.sum(), 0.012, scale=1)
    if len(kept) > 1:
        assert len(np.unique(tokens, axis=0)) == 100 and np.unique(tokens, axis=1).shape[1] == 200


def counting(params, token, count):
    return jnp.zeros((len(token), 200)), count + 1


def test_a_row_that_stops_repeats_the_token_and_holds_its_state():
    arguments = counting, None, np.zeros((30, 1), int), 150, np.zeros(30, "i")
    free = np.asarray(fr.generate(*arguments, key=KEY)[0])
    tokens, counts = fr.generate(*arguments, key=KEY, stop=[7, 8])
    ends = np.array([np.argmax(np.append(np.isin(row[:-1], [7, 8]), True)) for row in free])
    assert ends.min() < 64 and ((ends > 64) & (ends < 149)).any() and ends.max() == 149
    assert (tokens == np.take_along_axis(free, np.minimum(np.arange(150), ends[:, None]), 1)).all()
    assert counts.tolist() == (ends + 1).tolist()


def test_the_work_ends_once_every_row_has_stopped():
    calls = []

    def noisy(params, token, state):
        jax.debug.callback(lambda: calls.append(1))
        return jax.nn.one_hot(token + 1, 9), state

    tokens, _ = fr.generate(noisy, None, [2], 10_000, temperature=0, stop=5)
    assert tokens.tolist() == [3, 4] + [5] * 9998 and len(calls) < 100


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": None}, "needs a key"),
        ({"key": 0}, "one JAX random key"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": np.nan}, "temperature must be"),
        ({"temperature": None}, "temperature must be"),
        ({"top_k": 0}, "top_k must be"),
        ({"top_k": 0.9}, "top_k must be"),
        ({"top_p": 40}, "top_p must be"),
        ({"stop": "."}, "stop must be a token id"),
        ({"stop": [3, 11]}, "0 to 10; received 11"),
        ({"stop": -1}, "can never give"),
        ({"steps": -1}, "steps must be"),
        ({"prompt": []}, "start token"),
        ({"prompt": "The"}, "integer token ids"),
        ({"prompt": [[1, 2], [3]]}, "pad_sequences"),
        ({"prompt": [[1, 11]]}, "from 0 to 10; received 11"),
        ({"lengths": [0]}, "at least one token"),
        ({"mask": [[0, 0]]}, "at least one token"),
        ({"mask": [[1, 1, 1]]}, "mask must have"),
        ({"lengths": [3]}, "between 0 and T"),
        ({"layer": fr.bidirectional(fr.gru(2))}, "needs the whole sequence"),
        ({"layer": lambda params, token, state: (token, state)}, "logits of shape"),
    ],
)
def test_bad_arguments_are_explained(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.generate(**{"layer": MODEL, "params": PARAMS, "prompt": [[1, 2]], "steps": 3, "key": KEY} | changes)
