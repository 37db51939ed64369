import functools
import json
import pathlib
import zipfile

import jax
import keras
import numpy as np
import pytest
from keras import layers

import funcrnn as fr
from tests.interop.helpers import assert_onnx_agrees, assert_same, run
from tests.interop.keras.models import PADDED, TOKENS, XS, catalogue, randomized
from tests.support import assert_close, weighted_sum

DATA = pathlib.Path(__file__).parents[1] / "data"
MODELS = catalogue(keras)
SIGNAL = (0.5 * np.sin(0.3 * np.arange(11) + 1)).astype(np.float32).reshape(1, -1, 1)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Layer .* with a mask attached")


@functools.cache
def made(name):
    return MODELS[name][0]()


def predicted(model, xs):
    variables = [[v.value for v in each] for each in (model.trainable_variables, model.non_trainable_variables)]
    return jax.tree.leaves(jax.jit(model.stateless_call)(*variables, list(xs) if isinstance(xs, tuple) else xs)[0])


@pytest.fixture(scope="module")
def keras2(tmp_path_factory):
    with zipfile.ZipFile(DATA / "whole_keras2.zip") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("keras2"))
    return folder


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_kerass_prediction_live_and_from_its_files(name, tmp_path):
    model, xs = made(name), MODELS[name][1]
    layer, params = fr.interop.load_model(model)
    assert_close(jax.tree.leaves(run(layer, params, xs)[0]), predicted(model, xs))
    assert jax.tree.map(np.shape, jax.eval_shape(layer.init, jax.random.key(0), xs)) == jax.tree.map(np.shape, params)
    for suffix in (".keras", ".h5"):
        model.save(path := tmp_path / f"model{suffix}")
        assert_same(fr.interop.load_model(path), (layer, params))


@pytest.mark.parametrize("name", MODELS)
def test_files_from_keras_2_give_its_predictions(name, keras2):
    layer, params = fr.interop.load_model(keras2 / f"{name}.h5")
    assert_close(jax.tree.leaves(run(layer, params, MODELS[name][1])[0]), [*np.load(keras2 / f"{name}.npz").values()])
    assert_same(fr.interop.load_model(keras2 / f"{name}.keras"), (layer, params))


@pytest.mark.parametrize("version", ["3.3.3", "3.15.0"])
def test_masks_follow_the_version_that_wrote_the_file(version):
    ys, _ = run(*fr.interop.load_model(DATA / "masks" / f"{version}.keras"), PADDED)
    assert_close(ys, np.load(DATA / "masks" / f"{version}.npy"))


@pytest.mark.parametrize("folder", ["tfjs", "whole_tfjs"])
def test_files_from_tensorflow_js_give_its_predictions(folder):
    recorded = json.loads((DATA / folder / "outputs.json").read_text())
    xs = np.array(recorded["xs"], np.float32 if folder == "tfjs" else np.int32)
    assert_close(run(*fr.interop.load_model(DATA / folder), xs)[0], np.array(recorded["ys"]))


@pytest.mark.parametrize(
    ("name", "steps", "expected"),
    [
        ("bitcoin_lstm.keras", 10, [0.0643593]),
        ("flight_delay_conv_lstm.h5", 11, [0.3582201, -0.1431756, 0.2008504, -0.6627253, 0.8658052]),
    ],
)
def test_trained_models(name, steps, expected, shared_data):
    ys, _ = fr.unroll(*fr.interop.load_model(shared_data / "models" / name), SIGNAL[:, :steps])
    assert_close(ys, np.array([expected]))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_can_be_saved_and_exported(name, keras2, tmp_path):
    (layer, params), xs = fr.interop.load_model(keras2 / f"{name}.h5"), MODELS[name][1]
    fr.save_model(tmp_path / "model", layer, params)
    assert_same(fr.load_model(tmp_path / "model"), (layer, params))
    xs = xs[None] if name == "without_a_time_axis" else xs
    assert_onnx_agrees(fr.interop.to_onnx(layer, params, state=False), layer, params, xs)


def test_the_oldest_sequential_config(shared_data):
    path, xs = (
        shared_data / "models" / "tfjs_char_lstm",
        np.eye(57, dtype=np.float32)[None, (7 * np.arange(40) + 3) % 57],
    )
    layer, params = fr.interop.load_model(path)
    ys, state = run(layer, params, xs)
    assert_close(state["lstm_2"].h[0, :4], np.array([-0.0271087, 0, 0.2669959, -0.0323852]))
    arrays = fr.interop.tensors(path)
    assert_close(ys, jax.nn.softmax(state["lstm_2"].h @ arrays["dense_3/kernel"] + arrays["dense_3/bias"]))


def test_a_chain_is_a_stack_that_keeps_kerass_names_and_streams():
    members = [layers.Conv1D(2, 2, padding="causal", name="a"), layers.GRU(2, return_sequences=True, name="b")]
    model = keras.Sequential([keras.Input((None, 4)), *members, layers.Dense(1, "relu", name="c")])
    layer, _ = fr.interop.load_model(model)
    assert layer == fr.stack(a=fr.conv1d(2, 2), b=fr.gru(2), c=fr.affine(1), c_relu=fr.activation("relu"))
    assert isinstance(layer, fr.Cell)


def test_a_model_has_kerass_gradients():
    """Keras's would differ only for batch normalisation, which is frozen here."""
    model, xs = made("forecaster"), XS
    layer, params = fr.interop.load_model(model)
    state = [[v.value for v in each] for each in (model.trainable_variables, model.non_trainable_variables)]

    theirs = jax.jit(jax.grad(lambda xs: weighted_sum(model.stateless_call(*state, xs)[0])))(xs)
    gradients, ours = jax.jit(jax.grad(lambda *given: weighted_sum(fr.unroll(layer, *given)[0]), (0, 1)))(params, xs)
    assert_close(ours, theirs)
    frozen = {name for name, own in gradients.items() if not any(leaf.any() for leaf in jax.tree.leaves(own))}
    assert frozen == {name for name in params if name.startswith("batch_normalization")}


def test_dropout_is_kept_for_training():
    members = [layer for _, layer in fr.interop.load_model(made("forecaster"))[0].members]
    assert members[3:5] == [fr.dropout(0.1, variational=True), fr.recurrent_dropout(fr.lstm(3), 0.2)]
    assert fr.dropout(0.5) in members


def test_a_model_that_needs_its_own_length_says_so():
    layer, params = fr.interop.load_model(made("convolutions"))
    assert jax.eval_shape(lambda: fr.unroll(layer, params, XS, checkpoint=3))[0].shape == (3, 2)
    with pytest.raises(ValueError, match=r"built for sequences of shape \(8, 4\); received \(7, 4\)"):
        fr.unroll(layer, params, XS[:, :7])


def test_output_lengths_names_the_layer_that_it_cannot_count():
    model, _ = fr.interop.load_model(keras.Sequential([keras.Input((None, 3)), layers.UpSampling1D(2)]))
    with pytest.raises(TypeError, match=r"how many steps upsample\(2\)"):
        fr.output_lengths(model, 5)


def test_operators_and_a_mask_passed_by_hand():
    tokens = keras.Input((None,), dtype="int32")
    embedded = layers.Embedding(9, 2)(tokens)
    ys = layers.GRU(2, return_sequences=True)(embedded, mask=keras.ops.not_equal(tokens, 0))
    model = randomized(keras.Model(tokens, ys * embedded - ys))
    assert_close([run(*fr.interop.load_model(model), TOKENS)[0]], predicted(model, TOKENS))


class Dense(layers.Layer):
    def call(self, x):
        return x


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda x: layers.Lambda(lambda x: x, name="odd")(x), "layer 'odd': funcrnn has no counterpart of Lambda"),
        (lambda x: Dense(name="odd")(x), "layer 'odd': funcrnn has no counterpart of a custom Dense"),
        (lambda x: layers.Attention(name="odd")([x, x]), "layer 'odd': funcrnn has no counterpart of Attention"),
        (lambda x: x[:, -1], "funcrnn has no counterpart of GetItem"),
        (lambda x: layers.GRU(1, name="odd")(x, mask=x[..., 0] > 0), "layer 'odd': it is given a mask"),
        (lambda x: x * 2.0, "operation Multiply"),
        (lambda x: layers.Dense(2, keras.ops.sin, name="odd")(x), "layer 'odd': its activation .*sin"),
        (lambda x: layers.BatchNormalization(axis=1, name="odd")(x), "layer 'odd': its axis is 1"),
        (lambda x: layers.BatchNormalization(name="odd")(x, training=True), "layer 'odd'.*training=True"),
        (lambda x: layers.MaxPooling1D(data_format="channels_first", pool_size=2, name="odd")(x), "'odd'.*data_format"),
        (lambda x: layers.PReLU(name="odd")(x), "layer 'odd': it has a slope for each step"),
        (lambda x: layers.TimeDistributed(layers.UnitNormalization(name="odd"), name="a")(x), "layer 'a/odd'"),
    ],
)
def test_anything_else_is_named(apply, message, tmp_path):
    x = keras.Input((8, 4))
    with pytest.raises(ValueError, match=rf"{message}.*`fr\.interop\.load`"):
        fr.interop.load_model(keras.Model(x, apply(layers.GRU(2, return_sequences=True)(x))))


def test_what_has_no_architecture_or_inputs_that_unroll_cannot_take(tmp_path):
    made("tagger").save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="weights but no architecture"):
        fr.interop.load_model(tmp_path / "m.weights.h5")
    xs, static = keras.Input((None, 4)), keras.Input((2,))
    with pytest.raises(ValueError, match="layer 'odd': it reads an input that has no time axis"):
        fr.interop.load_model(keras.Model([xs, static], layers.Add(name="odd")([layers.GRU(2)(xs), static])))


@pytest.mark.parametrize("shape", [(41,), (5, 19), (5, 4, 3)])
def test_a_model_whose_weights_do_not_tell_its_inputs_shape_exports_with_no_example(shape, tmp_path):
    x = keras.Input(shape)
    y = layers.GRU(2)(layers.Reshape((41, 1))(x)) if len(shape) == 1 else layers.Dense(2)(layers.Concatenate()([x, x]))
    fr.save_model(tmp_path / "ours", *fr.interop.load_model(randomized(keras.Model(x, y))))
    layer, params = fr.load_model(tmp_path / "ours")
    xs = np.random.default_rng(0).normal(size=(2, *[1] * (len(shape) == 1), *shape)).astype(np.float32)
    assert_onnx_agrees(fr.interop.to_onnx(layer, params, state=False), layer, params, xs)
