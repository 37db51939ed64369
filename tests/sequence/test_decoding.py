"""`beam_search` and `ctc_decode`, against exhaustive searches and plain ones."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.sequence.test_generate import LENGTHS, MODEL, PARAMS, PROMPT, WIDE, WIDE_PARAMS
from tests.support import assert_close

RNG = np.random.default_rng(0)
# A model of 3 tokens whose logits depend on all that it has read, and on a context for each of 2 rows.
TABLE, CONTEXT = RNG.normal(size=(97, 3)).astype("f"), RNG.normal(size=(2, 3)).astype("f")


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def hashing(params, token, state):
    table, context = params
    state = (5 * state + token + 1) % 97
    return table[state] + context, state


def next_chances(row, text):
    state = 0
    for token in text:
        logits, state = hashing((TABLE, CONTEXT[row]), token, state)
    return log_softmax(logits.astype(float))


def plain_search(row, prompt, steps, beams, stop, penalty):
    """With enough beams it drops nothing, and so is exhaustive. It never ends early."""
    live, finished = [(0.0, [])], []
    for _ in range(steps):
        longer = [
            (score + chance, [*text, token])
            for score, text in live
            for token, chance in enumerate(next_chances(row, prompt + text))
        ]
        longer.sort(reverse=True)
        finished += [(score, text) for score, text in longer[:beams] if text[-1] in stop]
        live = [(score, text) for score, text in longer if text[-1] not in stop][:beams]
    return sorted(finished + live, key=lambda found: -found[0] / len(found[1]) ** penalty)[:beams]


@pytest.mark.parametrize(
    ("steps", "beams", "stop", "penalty"),
    [(4, 81, [], 0), (4, 40, [2], 1), (3, 12, [0, 2], -0.5), (12, 3, [1], 0), (12, 2, [1], 1.5)],
)
def test_beam_search_finds_what_a_plain_or_exhaustive_search_does(steps, beams, stop, penalty):
    prompts, mask = np.array([[0, 2, 1], [7, 1, 1]]), np.array([[1, 1, 1], [0, 1, 1]], bool)
    options = {"beams": beams, "stop": stop, "length_penalty": penalty, "mask": mask}
    params = jnp.asarray(TABLE), CONTEXT
    tokens, scores = fr.beam_search(hashing, params, prompts, steps, np.zeros(2, "i"), **options)
    for row in range(2):
        found = plain_search(row, prompts[row][mask[row]].tolist(), steps, beams, stop, penalty)
        assert tokens[row, : len(found)].tolist() == [text + text[-1:] * (steps - len(text)) for _, text in found]
        assert_close(scores[row], np.array([score for score, _ in found] + [-np.inf] * (beams - len(found))))


def test_one_beam_is_greedy_and_one_sequence_needs_no_batch_axis():
    greedy, _ = fr.generate(MODEL, PARAMS, PROMPT, 9, temperature=0, lengths=LENGTHS)
    stop = int(greedy[0, 3])
    greedy, _ = fr.generate(MODEL, PARAMS, PROMPT, 9, temperature=0, lengths=LENGTHS, stop=stop)
    tokens, scores = fr.beam_search(MODEL, PARAMS, PROMPT, 9, beams=1, lengths=LENGTHS, stop=stop)
    assert tokens[:, 0].tolist() == greedy.tolist()
    alone = jax.jit(lambda prompt: fr.beam_search(MODEL, PARAMS, prompt, 9, beams=1, stop=stop))(PROMPT[0])
    assert_close(alone, (tokens[0], scores[0]))


def test_beam_search_reads_probabilities_and_leaves_out_what_the_embedding_lacks():
    model, params = fr.stack(body=WIDE, end=fr.softmax()), {"body": WIDE_PARAMS}
    with pytest.warns(UserWarning, match="beam_search leaves out"):
        tokens, scores = fr.beam_search(model, params, [0], 2, beams=9, stop=2)
    assert tokens[:2].tolist() == [[2, 2], [1, 2]]
    assert_close(np.exp(scores), np.array([0.3, 0.06, 0.04, 0.03, 0.02, 0.02, 0.01, 0, 0]))


def test_the_search_ends_once_nothing_can_beat_the_finished_texts():
    calls = []

    def ending(params, token, state):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.log(jnp.array([[0.9, 0.1]])), state

    tokens, _ = fr.beam_search(ending, None, [1], 1000, beams=2, stop=0)
    assert tokens[:, :3].tolist() == [[0, 0, 0], [1, 0, 0]] and len(calls) < 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"beams": 0}, "beams must be"), ({"length_penalty": np.nan}, "length_penalty"), ({"layer": fr.pool()}, "beam_s")],
)
def test_bad_arguments_of_beam_search_are_explained(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.beam_search(**{"layer": MODEL, "params": PARAMS, "prompt": [[1, 2]], "steps": 3} | changes)


def labelling(path, blank):
    return tuple(symbol for symbol, _ in itertools.groupby(path) if symbol != blank)


def decoded(logits, lengths, **options):
    padded = np.where((np.arange(logits.shape[1]) < lengths[:, None])[..., None], logits, np.nan)
    labels, counts = map(np.asarray, fr.ctc_decode(padded, lengths, **options))
    assert (labels[np.arange(labels.shape[1]) >= counts[:, None]] == options["blank"] % logits.shape[2]).all()
    return [tuple(row[:count]) for row, count in zip(labels, counts, strict=True)]


@pytest.mark.parametrize("blank", [0, -1])
def test_ctc_decode_finds_the_best_path_and_with_enough_beams_the_best_labelling(blank):
    logits, lengths = RNG.normal(size=(21, 6, 3)).astype("f"), np.arange(21) % 7
    paths, likeliest = [], []
    for frames, length in zip(np.exp(log_softmax(logits)), lengths, strict=True):
        totals = collections.Counter()
        for path in itertools.product(range(3), repeat=length):
            totals[labelling(path, blank % 3)] += frames[np.arange(length), list(path)].prod()
        likeliest.append(totals.most_common(1)[0][0])
        paths.append(labelling(frames[:length].argmax(-1), blank % 3))
    assert paths != likeliest
    assert decoded(logits, lengths, blank=blank) == paths
    assert decoded(logits, lengths, blank=blank, beams=64) == likeliest


def test_ctc_decode_reads_probabilities_as_such_and_not_their_padding():
    # Two frames give no label with a chance of 0.8². As logits, the same numbers would favour label 1.
    frames = np.array([[0.8, 0.2, 0], [0.8, 0.2, 0], [9, 9, 9]], "f")
    decode = jax.jit(lambda outputs: fr.ctc_decode(outputs, [2, 2], beams=4)[1])
    assert decode(np.stack([frames, frames + 1])).tolist() == [0, 1]


def test_a_narrow_prefix_search_equals_a_plain_one():
    """Prefixes drop out and come back, and must still be merged with those that extend them."""
    logits, wanted = RNG.normal(size=(20, 30, 3)).astype("f"), []
    for frames in np.exp(log_softmax(logits.astype(float))):
        kept = {(): np.array([1.0, 0.0])}
        for chances in frames:
            new = collections.defaultdict(lambda: np.zeros(2))
            for prefix, (ends_blank, ends_label) in kept.items():
                new[prefix] += (ends_blank + ends_label) * chances[0], ends_label * chances[(0, *prefix)[-1]]
                for label in (1, 2):
                    new[*prefix, label][1] += (ends_blank + ends_label * (prefix[-1:] != (label,))) * chances[label]
            kept = dict(sorted(new.items(), key=lambda item: -item[1].sum())[:4])
        wanted.append(next(iter(kept)))
    assert decoded(logits, np.full(20, 30), blank=0, beams=4) == wanted
    labels, count = jax.jit(lambda x, n: fr.ctc_decode(x, n, beams=4))(logits[0], 30)
    assert tuple(labels[:count].tolist()) == wanted[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": np.zeros((2, 3), int)}, "must be floating"),
        ({"logits": np.full((2, 3), np.nan)}, "hold a NaN"),
        ({"blank": 3}, "blank must be"),
        ({"lengths": [-1]}, "between 0 and T"),
        ({"lengths": [5]}, "output_lengths"),
    ],
)
def test_bad_arguments_of_ctc_decode_are_explained(changes, message):
    with pytest.raises(ValueError, match=message):
        fr.ctc_decode(**{"logits": np.zeros((1, 4, 3))} | changes)


def test_types_need_no_implicit_promotion(float64):
    def decode(logits):
        texts = fr.beam_search(MODEL, PARAMS, PROMPT, 5, stop=0, length_penalty=1, lengths=LENGTHS)
        return texts, fr.ctc_decode(logits, [3, 1]), fr.ctc_decode(logits, beams=2)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        (tokens, scores), *labellings = jax.eval_shape(decode, np.zeros((2, 3, 4), "f"))
    assert scores.dtype == np.float64 and {leaf.dtype.name for leaf in jax.tree.leaves((tokens, labellings))} == {
        "int32"
    }
