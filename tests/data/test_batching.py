import collections

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcrnn as fr
from tests.support import assert_close, random_params

LENGTHS = st.lists(st.integers(0, 12), min_size=1, max_size=30)
SIZES, SEEDS = st.integers(1, 5), st.none() | st.integers(0, 5)


def numbered(lengths):
    """Example i is (100i + 1, 100i + 2, ...), with the label i + 1."""
    return [(100 * i + 1 + np.arange(length), i + 1) for i, length in enumerate(lengths)]


def as_lists(examples):
    return sorted((xs.tolist(), int(label)) for xs, label in examples)


@given(LENGTHS, SIZES, SIZES, SEEDS)
def test_buckets_hold_each_example_once_in_few_shapes(lengths, batch_size, buckets, seed):
    batches = fr.bucket_batches(iter(numbered(lengths)), batch_size, buckets=buckets, seed=seed)
    found = []
    for batch in batches.for_epoch(1):
        xs, labels = batch.data
        assert len(xs) == batch_size and not xs[~batch.mask].any()
        np.testing.assert_array_equal(batch.mask, np.arange(xs.shape[1]) < batch.lengths[:, None])
        found += [(row[:n], label) for row, label, n in zip(xs, labels, batch.lengths, strict=True) if label]
    assert as_lists(found) == as_lists(numbered(lengths))
    assert len({batch.mask.shape for epoch in range(3) for batch in batches.for_epoch(epoch)}) <= buckets
    assert len(batches) == -(-len(lengths) // batch_size)


def test_one_long_example_does_not_widen_the_rest():
    batches = fr.bucket_batches([np.ones(n) for n in [5] * 40 + [20] * 40 + [1000]], 4, buckets=3)
    assert collections.Counter(batch.data.shape[1] for batch in batches) == {5: 10, 20: 10, 1000: 1}


@given(LENGTHS, SIZES, st.integers(12, 30), SEEDS)
def test_packs_hold_each_example_once_and_whole(lengths, batch_size, steps, seed):
    found = []
    for batch in fr.pack_batches(numbered(lengths), batch_size, steps, seed=seed):
        xs, labels = batch.data
        assert xs.shape == (batch_size, steps) and not xs[~batch.mask].any()
        cuts = np.flatnonzero(batch.resets[batch.mask])[1:]
        for piece, own in zip(np.split(xs[batch.mask], cuts), np.split(labels[batch.mask], cuts), strict=True):
            (label,) = set(own)
            found.append((piece, label))
    assert as_lists(found) == [example for example in as_lists(numbered(lengths)) if example[0]]


def test_packing_wastes_little():
    lengths = np.random.default_rng(0).integers(1, 50, 2000)
    batches = fr.pack_batches([np.ones(n) for n in lengths], 4, 100)
    assert np.mean([batch.mask for batch in batches]) > 0.95


def test_packed_examples_get_the_outputs_that_they_get_padded():
    rng = np.random.default_rng(0)
    examples = [{"x": np.float32(rng.normal(size=(n, 2))), "id": i} for i, n in enumerate([3, 2, 4, 1])]
    (packed,), padded, cell = fr.pack_batches(examples, 2, 6), fr.pad_sequences(examples), fr.gru(3)
    params = random_params(cell, padded.data["x"])
    run = jax.jit(lambda b: fr.unroll(cell, params, b.data["x"], mask=b.mask, lengths=b.lengths, resets=b.resets)[0])
    together, alone = np.asarray(run(packed)), np.asarray(run(padded))
    for i in range(4):
        assert_close(together[packed.mask & (packed.data["id"] == i)], alone[i, padded.mask[i]])


@given(st.integers(1, 100), SIZES, SIZES)
def test_streams_continue_and_hold_each_step_once(count, batch_size, steps):
    tokens = np.arange(count + 1, dtype=np.uint8)
    batches = fr.stream_batches((tokens[:-1], tokens[1:]), batch_size, steps)
    (xs, ys), mask, _, resets = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *batches)
    assert xs[mask].tolist() == list(range(count)) and (ys == xs + 1)[mask].all() and xs.dtype == np.uint8
    assert resets[:, 0].all() and not resets[:, 1:].any()
    assert np.ptp(mask.sum(axis=1)) <= 1 and batches[-1].mask.any()


@given(LENGTHS, SIZES, st.tuples(st.integers(0, 3), st.integers(0, 3)), SEEDS)
def test_frames_come_once_each_with_their_own_neighbours(lengths, batch_size, context, seed):
    examples = [(xs[:, None], -xs, label) for xs, label in numbered(lengths)]
    expected = [
        (np.pad(xs[:, 0], context, "edge")[t : t + sum(context) + 1].tolist(), negated[t], label)
        for xs, negated, label in examples
        for t in range(len(xs))
    ]
    found = []
    for (windows, negated, labels), mask, _, _ in fr.frame_batches(examples, batch_size, context=context, seed=seed):
        assert windows.shape == (batch_size, sum(context) + 1, 1)
        found += zip(windows[mask, :, 0].tolist(), negated[mask], labels[mask], strict=True)
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(
    "make", [fr.bucket_batches, fr.frame_batches, lambda *given, seed: fr.pack_batches(*given, 20, seed=seed)]
)
def test_the_order_follows_from_the_seed_and_the_epoch(make):
    def order(seed, epoch):
        return [batch.data[0].tolist() for batch in make(numbered(range(1, 20)), 2, seed=seed).for_epoch(epoch)]

    assert order(0, 0) == order(0, 0) != order(1, 0) != order(0, 1) != order(0, 0)


def test_arrays_of_another_length_are_padded_to_their_own():
    examples = [{"sound": np.ones((n, 2)), "words": [7] * m, "count": m} for n, m in [(5, 0), (3, 2)]]
    batch = fr.pad_sequences(examples, 6, length=lambda example: len(example["sound"]))
    assert batch.data["sound"].shape == (2, 6, 2) and batch.lengths.tolist() == [5, 3]
    assert batch.data["words"].tolist() == [[0, 0], [7, 7]] and batch.data["words"].dtype.kind == "i"


def test_a_pytorch_loader_is_a_source_of_examples():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader([(torch.ones(n, 2), n) for n in (1, 3)], batch_size=None)
    xs, labels = fr.pad_sequences(loader).data
    assert xs.sum(axis=(1, 2)).tolist() == [2, 6] and labels.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fr.pad_sequences([]), "no examples"),
        (lambda: fr.pad_sequences([1, 2, 3]), "only scalars"),
        (lambda: fr.pad_sequences(["ab", "c"]), "must hold numbers"),
        (lambda: fr.pad_sequences({"x": [[1]]}), "one entry for each example"),
        (lambda: fr.pad_sequences([[1, 2, 3]], 2), "at least 3; got 2"),
        (lambda: fr.pad_sequences([np.ones((2, 3)), np.ones((2, 4))]), r"example 1 is \(2, 4\)"),
        (lambda: fr.pad_sequences([{"x": [1]}, {"y": [1]}]), "must be alike: example 1"),
        (lambda: fr.pad_sequences([([1], [1]), ([1], [1, 2])]), r"example 1\[0\] has 1 steps"),
        (lambda: fr.bucket_batches([[1]], 0), "batch_size must be at least 1"),
        (lambda: fr.bucket_batches([[1]], 2.5), "whole number"),
        (lambda: fr.bucket_batches([[1]], 1, seed=jax.random.key(0)), "seed must be a whole number"),
        (lambda: fr.pack_batches([[1, 2, 3]], 1, 2), "must hold the longest example"),
        (lambda: fr.stream_batches(np.zeros(0), 1, 2), "N > 0"),
        (lambda: fr.frame_batches([{"x": [1]}], 1), "a tuple that starts with them"),
        (lambda: fr.frame_batches([[1]], 1, context=-1), "context"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
