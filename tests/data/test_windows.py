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
    assert batch.data[0][:4, :, 1].tolist() == [[0, 10], [10, 10], [10, 30], [30, 40]] and batch.mask[:6].all()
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


def dated(dates):
    return pd.Series(np.arange(len(dates), dtype=float), dates, name="sales")


DAYS = pd.date_range("2021-03-01", periods=60)
TRADING = pd.bdate_range("2021-03-01", periods=60).delete([4, 20, 21])
HOURS = pd.date_range("2021-03-01", periods=400, freq="h")
OPEN_HOURS = HOURS[(HOURS.hour > 8) & (HOURS.hour < 16) & (HOURS.day_of_week < 5)]


@pytest.mark.parametrize(
    "dates",
    [
        *(
            pd.date_range("2019-01-01", periods=30, freq=step).tolist()
            for step in ("MS", "BME", "QE", "YS", "SME", "W")
        ),
        TRADING,
        TRADING[2:9],
        DAYS[DAYS.day_of_week != 6],
        DAYS.tz_localize("Europe/Paris"),
        OPEN_HOURS,
        HOURS + pd.to_timedelta(np.arange(400) % 7, "s"),
        pd.period_range("2020-01", periods=9, freq="M"),
        DAYS.strftime("%Y-%m-%d"),
        [5, 9, 2, 7],
    ],
)
def test_regular_dates_need_no_remedy(dates):
    assert len(fr.window_batches(dated(dates), 1, 2)) == len(dates) - 2


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (DAYS.delete(9), r'2021-03-11.* after 2021-03-09.*asfreq\("D"\)'),
        (DAYS[:10].delete(5), "missing"),
        (DAYS.delete(9).date, "missing"),
        (DAYS.delete(9).strftime("%Y-%m-%d"), "missing"),
        (TRADING.delete(range(30, 40)), r'asfreq\("B"\)'),
        (HOURS.delete(50), r'asfreq\("h"\)'),
        (HOURS.delete(47), "missing"),
        (HOURS[HOURS.day != 3], "missing"),
        (OPEN_HOURS.delete(10), "missing"),
        (DAYS[::7].delete(3), r'asfreq\("7D"\)'),
        (pd.period_range("2020-01", periods=9, freq="M").delete(4), r'asfreq\("MS"\)|resample'),
        (pd.date_range("2020-01-31", periods=9, freq="ME").delete(4), r'asfreq\("ME"\)'),
        (DAYS.append(DAYS), "^(?!.*sort_index).*repeated.*`by=`"),
        (DAYS.repeat(2), "repeated.*`by=`"),
        ([0, 1, 2, 0, 1, 2], "repeated.*`by=`"),
        (pd.MultiIndex.from_product([["a", "b"], DAYS]), "several levels.*`by=`"),
        (pd.Index([2003, 2002, 2001], name="year"), "must rise"),
        (DAYS.insert(3, pd.NaT), "no date"),
    ],
)
def test_dates_that_would_shift_time_or_mix_series_are_refused(dates, message):
    with pytest.raises(ValueError, match=message):
        fr.window_batches(dated(dates), 1, 2)


@pytest.mark.parametrize("series", [dated(DAYS), dated(range(60))])
def test_targets_must_have_the_inputs_dates(series):
    with pytest.raises(ValueError, match=r"same index.*reindex"):
        fr.window_batches(series.iloc[1:], 4, 2, targets=series.iloc[:-1])


@hypothesis.given(st.integers(0, 1000))
def test_gaps_are_filled_as_pandas_fills_each_series(seed):
    rng = np.random.default_rng(seed)
    series = [np.where(rng.random((n, 2)) < 0.5, np.nan, rng.normal(size=(n, 2))) for n in (9, 40)]
    (batch,) = fr.window_batches(series, 45, 3, horizon=0, seed=None)
    filled = [pd.DataFrame(each).ffill().to_numpy() for each in series]
    expected = np.array([each[t : t + 3] for each in filled for t in range(len(each) - 2)])
    np.testing.assert_array_equal(batch.data[0], expected)
    np.testing.assert_array_equal(batch.mask, ~np.isnan(expected).any(2))


SHOPS = pd.DataFrame(
    {
        "date": DAYS[:9].repeat(2),
        "shop": ["z", "a"] * 9,
        "sales": np.arange(18.0) ** 2 + 1e9 * (np.arange(18) % 2),
        "price": np.sqrt(np.arange(18.0)),
        "size": 7,
        "kind": pd.Categorical(["city", "town"] * 9, ["city", "town", "web"]),
    }
)


@pytest.mark.parametrize("index", [[], ["date"], ["shop", "date"], ["date", "shop"]], ids=str)
def test_a_long_frame_gives_the_windows_of_its_series(index):
    windows = fr.window_batches(
        SHOPS.set_index(index) if index else SHOPS, 4, 3, horizon=2, gap=1, by="shop", seed=None
    )
    plain = [SHOPS[SHOPS.shop == shop][["sales", "price", "size"]].to_numpy() for shop in "za"]
    expected = [
        (np.c_[each[t : t + 3], [np.eye(3)[k]] * 3].tolist(), each[t + 4 : t + 6].tolist())
        for k, each in enumerate(plain)
        for t in range(4)
    ]
    assert rows_of(windows) == expected
    assert windows.index.names == ["shop", "origin", "date"]
    assert windows.index.tolist() == [(s, DAYS[t + 2], DAYS[t + h]) for s in "za" for t in range(4) for h in (4, 5)]


@pytest.mark.parametrize("columns", ["sales", ["shop", "date", "sales"]], ids=str)
def test_a_long_frames_targets_may_be_apart(columns):
    apart = fr.window_batches(SHOPS.drop(columns="sales"), 4, 3, by="shop", targets=SHOPS[columns], scale=True)
    inside = fr.window_batches(SHOPS, 4, 3, by="shop", targets="sales", scale=True)
    np.testing.assert_allclose(apart[1].data[1], inside[1].data[1])


def test_the_remedy_for_a_long_frame_works():
    frame = SHOPS.drop(index=6).set_index("date")
    with pytest.raises(ValueError, match=r"series 'z'.*groupby\('shop'\).resample\(\"D\"\).first\(\)"):
        fr.window_batches(frame, 4, 3, by="shop")
    assert len(fr.window_batches(frame.groupby("shop").resample("D").first(), 1, 3, by="shop")) == 12


def test_the_remedies_work_for_a_column_of_dates_and_the_index_has_its_name():
    frame = SHOPS.drop(index=6).rename(columns={"date": "day"}).assign(open=True)
    with pytest.raises(ValueError, match=r"set_index\('day'\).groupby\('shop'\).*drop\(columns='day'\)"):
        fr.window_batches(frame, 4, 3, by="shop")
    windows = fr.window_batches(frame.set_index("day").groupby("shop").resample("D").first(), 1, 3, by="shop")
    assert len(windows) == 12 and windows.index.names == ["shop", "origin", "day"]
    assert all((batch.data[0][..., -1] == 1).all() for batch in windows)  # the flag is carried across its gap
    assert len(fr.window_batches(frame.drop(columns="day"), 1, 3, by="shop")) == 11


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", ["h", "2D", "MS"])
def test_the_error_names_the_dates_around_a_missing_row(step):
    dates = pd.date_range("2024-03-01", periods=30, freq=step, tz="Europe/Paris")
    series = pd.Series(np.arange(30.0), dates).drop(dates[9])
    with pytest.raises(ValueError, match=f"{dates[10].date()}.* comes next after {dates[8].date()}"):
        fr.window_batches(series, 4, 3)


def test_each_step_sees_the_future_columns_over_its_own_horizon_and_nothing_else_ahead():
    rows = np.arange(20.0)[:, None] + [0, 100]
    xs, ys = fr.window_batches(rows, 1, 3, horizon=2, gap=1, future=[1], seed=None)[5].data
    assert xs[0].tolist() == [[5, 105, 107, 108], [6, 106, 108, 109], [7, 107, 109, 110]]
    assert ys[0].tolist() == [[9], [10]]


def test_each_window_is_scaled_by_its_own_rows_and_predict_undoes_it():
    windows = fr.window_batches(
        SHOPS, 16, 4, horizon=2, by="shop", targets="sales", future="price", scale=True, seed=None
    )
    xs, ys = (part[:8] for part in windows[0].data)
    sales = np.array([SHOPS.sales[k::2][t : t + 6] for k in (0, 1) for t in range(4)])
    scaled = (sales - sales[:, :4].mean(1, keepdims=True)) / sales[:, :4].std(1, keepdims=True)
    np.testing.assert_allclose(np.c_[xs[..., 0], ys[..., 0]], scaled, atol=1e-9)
    assert not xs[..., 2].any() and (xs[:4, :, 3:6] == [1, 0, 0]).all()
    np.testing.assert_allclose(xs[:, 0, 6:], xs[:, 1:3, 1])
    last_six_times = fr.stack(fr.last(), lambda x: x[:, :1].repeat(6, 1))
    np.testing.assert_allclose(fr.predict(last_six_times, {}, windows), sales[:, 3:4].repeat(6, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        (SHOPS.groupby("shop"), {}, "groupby.*by="),
        (SHOPS.drop(columns="date"), {}, "by='shop'.*category"),
        (list(SHOPS.groupby("shop")), {}, "groupby.*by="),
        (SHOPS[::-1], {"by": "shop"}, "sort_values"),
        (SHOPS, {"by": "shop", "targets": SHOPS["sales"][::-1]}, "frame's own index"),
        (SHOPS, {"by": "store"}, "received 'store'"),
        (SHOPS, {"by": "size"}, "column 'shop'"),
        (SHOPS.drop(columns="shop"), {"by": "size"}, "repeated in the series"),
        (SHOPS, {"by": "shop", "targets": "sales", "future": ["sales"]}, "shown the answer"),
        ([SHOPS[["kind"]], SHOPS[["kind"]].astype(str).astype("category")], {}, "other categories"),
    ],
)
def test_bad_tables_are_refused(series, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.window_batches(series, 4, 2, **options)
