"""Losses of a model's outputs, their labels and weights, and metrics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcrnn as fr
from tests.support import assert_close

RNG = np.random.default_rng(1)
XS = RNG.normal(size=(21, 4, 3)).astype(np.float32)
LOGITS, CLASSES, WEIGHTS = XS[:, -1], RNG.integers(0, 3, 21), RNG.uniform(0, 2, 21)
LABELS, SOFT = (XS[:, 0] > 0).astype(np.float32), np.asarray(jax.nn.softmax(XS[:, 1]))
NATS = np.asarray(optax.softmax_cross_entropy_with_integer_labels(LOGITS, CLASSES))
IDENTITY = fr.last(), {}


def scores(loss, *data, model=IDENTITY, **options):
    """The last batch is short, so each test has rows that only fill it up."""
    return fr.evaluate(loss, model, (XS, *data), batch_size=8, **options)


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (optax.softmax_cross_entropy_with_integer_labels, CLASSES),
        (functools.partial(optax.softmax_cross_entropy_with_integer_labels, axis=-1), CLASSES),
        (optax.losses.multiclass_hinge_loss, CLASSES),
        (optax.softmax_cross_entropy, SOFT),
        (optax.losses.poly_loss_cross_entropy, SOFT),
        (optax.cosine_distance, XS[:, 0]),
        (optax.hinge_loss, 2 * LABELS - 1),
        (optax.sigmoid_focal_loss, LABELS),
        (optax.losses.ranking_softmax_loss, SOFT),
        (lambda y, t: (y[:, 0] - t) ** 2 * jnp.exp(-y[:, 1]) + y[:, 1], XS[:, 0, 0]),
    ],
)
def test_a_loss_works_as_it_is(loss, targets):
    assert scores(loss, targets)["loss"] == pytest.approx(float(loss(LOGITS, targets).mean()), 1e-5)


def test_ctc_takes_its_paddings_from_the_batch():
    sounds, words = [XS[0], XS[1, :3], XS[2, :2]], [np.array([1, 2]), np.array([2]), np.array([1])]
    alone = [
        optax.ctc_loss(x[None], 0 * x[None, :, 0], y[None], 0.0 * y[None]) for x, y in zip(sounds, words, strict=True)
    ]
    found = fr.evaluate(optax.ctc_loss, (fr.activation("identity"), {}), (sounds, words), batch_size=4)
    assert found["loss"] == pytest.approx(np.mean(alone), 1e-5)


@pytest.mark.parametrize(
    ("loss", "targets", "message"),
    [
        ("softmax_ce", CLASSES + 1, "classes are 0 to 2.*subtract 1"),
        ("softmax_ce", CLASSES - 1, "negative class.*NaN"),
        ("softmax_ce", CLASSES / 2, "no whole number"),
        ("softmax_ce", LABELS, "sums to 1.*'sigmoid_ce'"),
        ("sigmoid_ce", 2 * LABELS - 1, "labels > 0"),
        (optax.sigmoid_focal_loss, LABELS + 1, "labels of 0 and 1"),
        (optax.hinge_loss, LABELS, "−1 and 1"),
        (optax.losses.multiclass_hinge_loss, CLASSES + 1, "classes are 0 to 2"),
        ("mse", LOGITS * np.nan, "every target NaN"),
        (optax.l2_loss, XS[:, 0, 0], "3 numbers for 1 targets.*'softmax_ce'"),
        (lambda y, t: (y - t) ** 2, XS[:, 0, :1], "broadcast"),
        ("mse", XS, r"take `fr.last\(\)`.* out"),
        (fr.pinball([0.1, 0.9]), XS[:, 0, 0], "2 numbers for each target"),
    ],
)
def test_targets_that_the_loss_cannot_mean_are_refused(loss, targets, message):
    with pytest.raises(ValueError, match=message):
        scores(loss, targets)


def test_padding_may_hold_any_label():
    mask = np.arange(4) < RNG.integers(1, 5, (21, 1))
    batch = fr.Batch((XS, np.where(mask, 0, -100)), mask)
    expected = -float(jax.nn.log_softmax(XS)[..., 0][mask].mean())
    assert fr.evaluate("softmax_ce", (fr.activation("identity"), {}), batch)["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("sigmoid", fr.stack(fr.last(), jax.nn.sigmoid)),
        ("sigmoid", fr.stack(fr.stack(lambda x: 1 / (1 + jnp.exp(-x))), fr.last(), fr.dropout(0.1))),
        ("softmax", fr.graph({"a": fr.last(), "b": fr.softmax()}, ["x -> a -> b"], outputs="b")),
    ],
)
def test_a_model_that_ends_in_probabilities_is_not_squashed_twice(name, model):
    data = 10 * XS, LABELS if name == "sigmoid" else CLASSES  # so large that a probability rounds to 1
    found = fr.evaluate(f"{name}_ce", (model, {}), data, metrics={"mean": lambda y, t: y})
    assert found.pop("mean") == pytest.approx(float(getattr(jax.nn, name)(10 * LOGITS).mean()), 1e-5)
    assert found == pytest.approx(fr.evaluate(f"{name}_ce", IDENTITY, data), 1e-5)


def test_nor_is_a_mean_of_probabilities():
    p = np.asarray(jax.nn.sigmoid(XS)).mean(1)
    found = scores("sigmoid_ce", LABELS, model=(fr.stack(fr.sigmoid(), fr.pool()), {}))
    assert found["loss"] == pytest.approx(-np.log(np.where(LABELS, p, 1 - p)).mean(), 1e-5)


@pytest.mark.parametrize(
    ("loss", "targets", "ending"),
    [
        ("sigmoid_ce", LABELS, jax.nn.sigmoid),
        ("sigmoid_ce", LABELS, lambda z: 1 / (1 + jnp.exp(-z))),
        ("softmax_ce", CLASSES, jax.nn.softmax),
        ("softmax_ce", CLASSES, lambda z: z),
        ("sigmoid_ce", LABELS, lambda z: jnp.where(z > 0, z, jax.nn.sigmoid(z) * 0 + z)),
    ],
)
def test_nor_is_a_layer_of_ones_own(loss, targets, ending):
    class Head(fr.Cell):
        def step(self, params, x, state=None):
            return ending(x @ params["w"]), None

    model = fr.stack(Head(), fr.last(), lambda y: y[:, :3]), {"head_0": {"w": np.eye(3, dtype=np.float32)}}
    assert scores(loss, targets, model=model) == pytest.approx(scores(loss, targets), 1e-5)


def test_weights_multiply_the_terms_and_class_weights_only_those_of_training():
    model, data = fr.stack(fr.last(), fr.bias()), (XS, CLASSES, WEIGHTS)
    options = {"class_weight": {0: 3, 2: 0.5}, "validation": data, "progress": False}
    _, history = fr.fit("softmax_ce", model, optax.sgd(0.0), data, **options)
    assert history.training["loss"] == pytest.approx([(NATS * WEIGHTS * np.array([3, 1, 0.5])[CLASSES]).mean()], 1e-5)
    assert history.validation["loss"] == pytest.approx([(NATS * WEIGHTS).mean()], 1e-5)
    assert history.validation["accuracy"] == pytest.approx([(LOGITS.argmax(1) == CLASSES).mean()])


def test_weights_for_each_step_of_ragged_examples():
    xs = [x[: 1 + k % 4] for k, x in enumerate(XS)]
    data = xs, [0 * x for x in xs], [abs(x[:, 0]) for x in xs]
    steps = np.concatenate(xs)
    found = fr.evaluate("mae", (fr.activation("identity"), {}), data, batch_size=8)["loss"]
    assert found == pytest.approx(abs(steps * steps[:, :1]).mean(), 1e-5)
    with pytest.raises(ValueError, match="negative or NaN"):
        scores("softmax_ce", CLASSES, WEIGHTS - 1)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_metrics_are_those_of_the_whole_data(on_mesh):
    f1_score = pytest.importorskip("sklearn.metrics").f1_score
    metrics = {
        "f1": lambda y, t: f1_score(t, y.argmax(-1), average="macro"),
        "rms": lambda y, t: jnp.sqrt(jnp.mean(y**2)),
        "hits": lambda y, t: y.argmax(-1) == t,
    }
    mesh = jax.make_mesh((2,), ("data",)) if on_mesh else None
    found = scores("softmax_ce", np.where(np.arange(21) < 3, np.nan, CLASSES), metrics=metrics, mesh=mesh)
    expected = {name: float(np.mean(metric(LOGITS[3:], CLASSES[3:]))) for name, metric in metrics.items()}
    assert found == pytest.approx(expected | {"loss": NATS[3:].mean(), "accuracy": expected["hits"]}, 1e-5)


def test_a_function_of_y_true_gets_the_targets_first():
    scikit = pytest.importorskip("sklearn.metrics")
    targets = XS[:, 0]

    def relative(y_true, y_pred):
        return (y_true - y_pred) ** 2 / (1 + y_true**2)

    found = scores(relative, targets, metrics={"r2": scikit.r2_score, "relative": relative})
    mean = relative(targets, LOGITS).mean()
    assert found == pytest.approx({"loss": mean, "relative": mean, "r2": scikit.r2_score(targets, LOGITS)}, 1e-5)
    with pytest.raises(ValueError, match=r"metric 'f1'.*argmax"):
        scores("softmax_ce", CLASSES, metrics={"f1": scikit.f1_score})


def test_early_stopping_on_a_metric():
    # The bias goes as 1 − 0.9ⁿ, and is nearest to 0.5 at step 7. The loss falls for ever.
    model, data = fr.stack(fr.last(), fr.bias()), (np.zeros((3, 2, 1), np.float32), np.ones(3))
    options = {"metrics": {"near": lambda y, t: -np.abs(np.mean(y) - 0.5)}, "monitor": ("near", "max"), "patience": 2}
    params, history = fr.fit("mse", model, optax.sgd(0.05), data, validation=data, epochs=50, progress=False, **options)
    assert (history.stopped, history.step) == ("patience", 9) and "best_near=" in repr(history)
    assert_close(params["bias_0"]["b"], np.float32([1 - 0.9**7]))
    assert history.training["near"][1:] == pytest.approx(history.validation["near"][:-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "near"}, "higher 'near' better"),
        ({"monitor": "val_loss", "patience": 1, "epochs": 2}, r"entries are \['accuracy', 'loss'\]"),
        ({"monitor": "accuracy"}, "without `patience` a run returns its last parameters"),
        ({"metrics": ["accuracy"]}, "maps names to functions"),
        ({"metrics": {"odd": lambda y, t: y[:, :1] == t}}, "'odd' must give one number"),
        ({"class_weight": "balanced"}, "compute_class_weight"),
        ({"class_weight": {3: 2.0}}, "classes are 0 to 2"),
    ],
)
def test_mistaken_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        data = XS, CLASSES
        fr.fit("softmax_ce", IDENTITY, optax.sgd(0.1), data, validation=data, progress=False, **options)


def test_pinball_is_scikit_learns_with_the_quantiles_last_or_flattened():
    mean_pinball_loss = pytest.importorskip("sklearn.metrics").mean_pinball_loss
    quantiles, targets = (0.1, 0.5, 0.8), RNG.normal(size=(21, 4, 1))
    expected = np.mean([mean_pinball_loss(targets[..., 0], XS[..., k], alpha=q) for k, q in enumerate(quantiles)])
    assert scores(fr.pinball(quantiles), targets, model=(fr.activation("identity"), {}))["loss"] == pytest.approx(
        expected
    )
    flat = fr.evaluate(fr.pinball(quantiles), IDENTITY, (XS.reshape(21, 1, 12), targets))
    assert flat["loss"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="between 0 and 1"):
        fr.pinball([10, 50, 90])
