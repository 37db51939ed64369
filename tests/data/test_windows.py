import tracemalloc

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

import funcrnn as fr
from funcrnn.data.shuffle import ShuffledGroups

FRAME = pd.DataFrame(
    {"load": np.arange(8.0), "count": pd.array([0, 10, None, 30, 40, 50, 60, 70], "Int64")},
    pd.date_range("2020-01-01", periods=8),
)


def rows_of(batches):
    return [(x.tolist(), y.tolist()) for b in batches for x, y, real in zip(*b.data, b.row_mask, strict=True) if real]


@hypothesis.given(st.lists(st.integers(7, 30), min_size=1, max_size=3), *[st.integers(1, 4)] * 3, st.integers(0, 3))
def test_every_window_comes_once_and_stays_in_its_series(lengths, batch_size, steps, stride, horizon):
    series = [1000.0 * k + np.arange(2 * n).reshape(n, 2) for k, n in enumerate(lengths)]
    expected = [
        (s[t : t + steps].tolist(), s[t + steps : t + steps + horizon, [1]].tolist())
        for s in series
        for t in range(0, len(s) - steps - horizon + 1, stride)
    ]
    options = {"horizon": horizon, "stride": stride, "targets": 1}
    assert rows_of(fr.window_batches(series, batch_size, steps, seed=None, **options)) == expected
    assert sorted(rows_of(fr.window_batches(series, batch_size, steps, **options).for_epoch(3))) == expected


def test_the_order_follows_from_the_seed_and_the_epoch():
    batches = fr.window_batches(np.arange(200.0), 8, 3)
    assert rows_of(batches) == rows_of(batches.for_epoch(0)) != rows_of(batches.for_epoch(1))
    order = np.concatenate(list(ShuffledGroups(40_000, 100, np.random.default_rng(0))))
    assert (np.sort(order) == np.arange(40_000)).all()
    assert abs(np.corrcoef([order[:-1], order[1:], np.arange(39_999)]) - np.eye(3)).max() < 0.02


def test_a_frame_with_a_gap():
    batch = fr.window_batches(FRAME, 8, 2, targets="count", seed=None)[0]
    np.testing.assert_array_equal(batch.data[1][:, 0, 0], [np.nan, 30, 40, 50, 60, 70, 0, 0])
    assert batch.mask[:4].tolist() == [[True, True], [True, False], [False, True], [True, True]]
    apart = fr.window_batches(FRAME["load"], 8, 2, targets=FRAME[["count"]], seed=None)[0]
    np.testing.assert_array_equal(apart.data[1], batch.data[1])
    assert apart.data[0].shape == (8, 2, 1) and apart.mask[:6].all()


def test_counts_in_pandas_are_features_and_integers_in_numpy_are_tokens():
    counts, tokens = (fr.window_batches(s, 2, 3)[0].data[0] for s in (pd.Series(range(9)), np.arange(9)))
    assert (counts.shape, counts.dtype.kind, tokens.shape, tokens.dtype.kind) == ((2, 3, 1), "f", (2, 3), "i")


def test_windows_copy_neither_the_series_nor_their_order():
    series = np.zeros(2_000_000, np.float32)
    tracemalloc.start()
    fr.window_batches(series, 32, 100).for_epoch(1)[-1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < series.nbytes / 4


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        (FRAME.reset_index(), {}, "column 'index' is datetime.*set_index"),
        (FRAME.assign(load="1,5"), {}, "column 'load'.*to_numeric"),
        (FRAME[[]], {}, "no columns"),
        (FRAME[::-1], {}, "sort_index"),
        ([FRAME, FRAME[["count", "load"]]], {}, "first one's columns"),
        (FRAME.assign(load=np.nan), {}, "Every row"),
        (FRAME, {"targets": "lod"}, "received 'lod'.*'load'"),
        (FRAME, {"targets": np.ones(3)}, "values for each of its rows"),
        (FRAME, {"horizon": 7}, "take 9 rows, and the longest series has 8"),
        ("data.csv", {}, "must be an array"),
    ],
)
def test_bad_series_are_refused(series, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.window_batches(series, 4, 2, **options)


def test_a_series_that_is_too_short_is_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="1 of the 2 series give none"):
        fr.window_batches([np.ones(9), np.ones(2)], 4, 2)
