"""A model that was trained on windows refuses data that it would misread, in this process and from a file."""

import gc
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import funcrnn as fr
from funcrnn.storage import trained_on

RNG = np.random.default_rng(0)
TABLE: Any = pd.DataFrame(
    {
        "sold": RNG.normal(100, 20, 40),
        "price": RNG.normal(5, 1, 40),
        "offer": RNG.random(40) < 0.3,
        "kind": pd.Categorical(RNG.choice(["city", "village"], 40)),
    },
    pd.date_range("2024-01-01", periods=40),
)
PAIR = TABLE[["sold", "price"]]
SETTINGS = {"horizon": 2, "gap": 1, "targets": "sold", "future": "offer", "scale": True}
MODEL = fr.stack(fr.last(), fr.affine(2))


def windows(table=TABLE, steps=6, **changes):
    return fr.window_batches(table, 8, steps, **SETTINGS | changes)


def plain(table=PAIR, **changes):
    return fr.window_batches(table, 8, 6, **{"horizon": 2, "targets": 0} | changes)


def fit(batches, start: Any = MODEL, loss: Any = "mse", **options):
    return fr.fit(loss, start, optax.adam(0.01), batches, progress=False, **options)[0]


@pytest.fixture(scope="module", params=["returned", "save_model", "save", "run"])
def params(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.safetensors"
    params = fit(windows(), path=path, validation=windows(), epochs=2, patience=1)
    if request.param == "save_model":
        fr.save_model(path, MODEL, params)
    if request.param == "save":
        fr.save(path, params)
        return fr.load(path, params).result
    return params if request.param == "returned" else fr.load_model(path)[1]


MISTAKES = [
    (windows(scale=False), "with `scale=True`, and these have `scale=False`"),
    (windows(gap=0, horizon=1), "`horizon=2, gap=1`, and these have `horizon=1, gap=0`"),
    (windows(future="price"), r"future=\['offer'\].*future=\['price'\]"),
    (windows(targets="price"), r"targets=\['sold'\].*targets=\['price'\]"),
    (windows(TABLE[["price", "sold", "offer", "kind"]]), r"\['sold', 'price', .*\['price', 'sold', .*that order"),
    (windows(TABLE.rename(columns={"price": "heat"})), "'heat'.*rename"),
    (windows(TABLE.assign(kind=TABLE["kind"].cat.reorder_categories(["village", "city"]))), "kind=village"),
    (windows(TABLE.astype({"offer": int})), "Boolean columns are not scaled"),
]


def test_other_windows_are_refused(params):
    for batches, message in MISTAKES:
        with pytest.raises(ValueError, match=message):
            fr.predict(MODEL, params, batches)
    with pytest.raises(ValueError, match="scale=True"):
        fr.evaluate("mse", (MODEL, params), windows(scale=False))
    with pytest.raises(ValueError, match=r"future=\['offer'\].*window_batches"):
        fr.predict(MODEL, params, TABLE.tail(6))


def test_the_note_changes_neither_the_tree_nor_a_result(params):
    copies = jax.tree.map(np.array, params)
    assert type(params) is dict and jax.tree.structure(params) == jax.tree.structure({"affine_0": {"b": 0, "w": 0}})
    for batches in (windows(), windows(TABLE[10:], steps=9, stride=2, seed=None)):
        np.testing.assert_array_equal(fr.predict(MODEL, params, batches), fr.predict(MODEL, copies, batches))


def test_a_model_of_scaled_windows_takes_nothing_else():
    params, raw = fit(plain(scale=True)), plain(seed=None)[0].data
    for xs in (PAIR.tail(6), PAIR.to_numpy()[-6:], raw[0], [PAIR[:6], PAIR[:9]]):
        with pytest.raises(ValueError, match=r"scale=True.*no windows"):
            fr.predict(MODEL, params, xs)
    with pytest.raises(ValueError, match="no windows"):
        fr.evaluate("mse", (MODEL, params), raw)


def test_plain_windows_may_have_any_horizon_and_targets_for_a_forecast():
    params = fit(plain())
    expected = fr.predict(MODEL, params, plain())
    np.testing.assert_array_equal(fr.predict(MODEL, params, plain(horizon=1, targets=None))[:-1], expected)
    with pytest.raises(ValueError, match="gap=0"):
        fr.predict(MODEL, params, plain(gap=1))


def test_a_frame_needs_the_columns_in_order_unless_they_have_no_names():
    params = fit(plain())
    expected = fr.predict(MODEL, params, plain(horizon=0, targets=None))[-1]
    for xs in (PAIR.tail(6), PAIR.to_numpy()[-6:], pd.DataFrame(PAIR.to_numpy()[-6:])):
        np.testing.assert_allclose(fr.predict(MODEL, params, xs), expected, rtol=1e-5)
    for xs in (PAIR[["price", "sold"]], [PAIR, PAIR[["price", "sold"]]]):
        with pytest.raises(ValueError, match="that order"):
            fr.predict(MODEL, params, xs)


def test_a_single_series_may_have_any_name():
    assert fr.predict(MODEL, fit(plain(TABLE["sold"])), plain(TABLE["price"])).shape == (33, 2)


def test_targets_from_another_frame_keep_their_order():
    params = fit(plain(horizon=1, targets=PAIR))
    with pytest.raises(ValueError, match=r"targets=frame\[\['sold', 'price'\]\]"):
        fr.evaluate("mse", (MODEL, params), plain(horizon=1, targets=PAIR[["price", "sold"]]))


def test_validation_and_resuming_need_the_same_windows_and_fine_tuning_does_not(tmp_path):
    with pytest.raises(ValueError, match="those of `validation` have `scale=False`"):
        fit(plain(scale=True), validation=plain())
    first = fit(plain(), path=tmp_path / "run")
    with pytest.raises(ValueError, match=r"to resume.*`gap=3`"):
        fit(plain(gap=3), path=tmp_path / "run", resume=True, epochs=2)
    tuned = fit(plain(gap=3), (fr.freeze(MODEL, "b"), first))
    assert [trained_on.windows_of(each) for each in (first, tuned)] == [plain().settings, plain(gap=3).settings]


def test_a_loss_of_ones_own_may_take_any_horizon():
    def loss(level, batch):
        return {"loss": ((level - batch.data[1]) ** 2).mean((1, 2)).mean(where=batch.row_mask), "weight": 1.0}

    level = fit(plain(), 0.0, loss)
    assert fr.evaluate(loss, level, plain(horizon=5))["loss"] > 0
    with pytest.raises(ValueError, match="scale=False"):
        fr.evaluate(loss, level, plain(scale=True))


def test_the_note_outlasts_quantising_and_ends_with_the_arrays():
    gc.collect()
    before = set(trained_on._notes)
    params = {"head": {"w": jax.numpy.ones((128, 128)), "b": jax.numpy.ones(128)}, "other": np.ones(3)}
    trained_on.note_windows(params, plain().settings)
    assert trained_on.windows_of(fr.quantize(params)) == plain().settings
    assert trained_on.windows_of(params["head"]) is None
    assert trained_on.windows_of(params | {"other": np.ones(3)}) is None
    del params
    gc.collect()
    assert set(trained_on._notes) <= before
