import io
import json
import pathlib
import shutil
import zipfile

import h5py
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers

import funcrnn as fr
from tests.interop.helpers import XS, assert_same, in_turn, randomized_keras, run, written
from tests.support import assert_close

DATA = pathlib.Path(__file__).parents[1] / "data"
EVERY_STEP = {"return_sequences": True}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Layer .* with a mask attached")


def sequential(*members):
    return randomized_keras(keras.Sequential([keras.Input((None, 3)), *members]))


def outputs(model):
    variables = [[v.value for v in each] for each in (model.trainable_variables, model.non_trainable_variables)]
    return jax.jit(model.stateless_call)(*variables, XS)[0]


@pytest.fixture(scope="module")
def with_settings():
    backward = layers.GRU(3, "elu", go_backwards=True, name="own", **EVERY_STEP)
    inner = [layers.GRU(3, name="frozen", trainable=False, **EVERY_STEP), layers.GRU(3, name="free", **EVERY_STEP)]
    return sequential(
        layers.LSTM(3, "softsign", "hard_sigmoid", recurrent_dropout=0.5, name="z_first", **EVERY_STEP),
        layers.GRU(3, reset_after=False, use_bias=False, go_backwards=True, name="backwards", **EVERY_STEP),
        layers.Bidirectional(layers.SimpleRNN(3, None, **EVERY_STEP), "mul", backward_layer=backward, name="both"),
        keras.Sequential(inner, name="inner"),
        layers.RNN([layers.LSTMCell(3), layers.GRUCell(3), layers.LSTMCell(2)], name="cells", **EVERY_STEP),
    )


@pytest.fixture(scope="module")
def keras2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras2")
    for name in ("keras2.zip", "keras213.zip"):
        shutil.unpack_archive(DATA / name, folder)
    return folder


def test_a_live_model_gives_kerass_outputs_and_goes_back(with_settings):
    loaded = fr.interop.load(with_settings)
    expected = outputs(with_settings)
    assert list(loaded) == ["z_first", "backwards", "both", "inner/frozen", "inner/free", "cells"]
    assert_close(run(*in_turn(loaded))[0], expected)

    with_settings.set_weights([0 * weight for weight in with_settings.get_weights()])
    with_settings.set_weights(fr.interop.to_keras(*in_turn(loaded)))
    assert_close(outputs(with_settings), expected)


@pytest.mark.parametrize(("name", "options"), [("m.keras", {}), ("m.h5", {}), ("folder", {"zipped": False})])
def test_a_saved_model_equals_the_live_one(with_settings, name, options, tmp_path):
    with_settings.save(tmp_path / name, **options)
    loaded, live = fr.interop.load(tmp_path / name), fr.interop.load(with_settings)
    assert list(loaded) == list(live)
    assert_same(loaded, live)


def test_a_weights_file_takes_defaults_or_the_callers_choices(tmp_path):
    model = sequential(
        layers.SimpleRNN(3, "relu", name="plain", **EVERY_STEP),
        layers.Bidirectional(layers.LSTM(3, recurrent_activation="hard_sigmoid", **EVERY_STEP), "sum", name="both"),
        layers.GRU(3, use_bias=False, reset_after=False, go_backwards=True, name="last"),
    )
    model.save_weights(path := tmp_path / "m.weights.h5")
    defaults = [fr.elman(3), fr.bidirectional(fr.lstm(3)), fr.gru(3, bias=False)]
    assert [layer for layer, _ in fr.interop.load(path).values()] == defaults
    assert "assumed: reset='after', activation='tanh'" in fr.interop.describe(path)
    choices = {"activation": {"plain": "relu"}, "gate_activation": {"both": "hard_sigmoid"}, "merge": "sum"}
    assert_same(fr.interop.load(path, reset="before", go_backwards={"last": True}, **choices), fr.interop.load(model))


def test_mixed_stacked_cells_need_a_config(with_settings, tmp_path):
    with_settings.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="order of the stacked cells"):
        fr.interop.load(tmp_path / "m.weights.h5")


@pytest.mark.parametrize("merge", ["concat", "ave", None])
def test_a_bidirectional_layer_that_starts_backwards(merge):
    forward, backward = layers.GRU(2, go_backwards=True, **EVERY_STEP), layers.GRU(2, **EVERY_STEP)
    layer = layers.Bidirectional(forward, merge, backward_layer=backward)
    layer.build(XS.shape)
    assert_close(run(*fr.interop.from_module(randomized_keras(layer)))[0], outputs(layer))


def test_functional_models_with_shared_and_wrapped_layers(tmp_path):
    shared, tokens = layers.GRU(3, name="shared", **EVERY_STEP), keras.Input((2, 4), dtype="int32")
    x = layers.TimeDistributed(layers.LSTM(3, "relu", name="word"), name="each")(
        layers.Embedding(5, 3, name="e")(tokens)
    )
    x = keras.Sequential([shared], name="inner")(shared(x))
    model = randomized_keras(keras.Model(tokens, layers.Dense(2, name="head")(x)))
    model.save(path := tmp_path / "m.keras")
    loaded, tensors = fr.interop.load(path), fr.interop.tensors(path)
    assert list(loaded) == ["each/word", "shared"]
    assert_same(loaded["each/word"], fr.interop.from_module(model.get_layer("each").layer))
    own = model.get_layer("e").get_weights() + model.get_layer("head").get_weights()
    assert_same([tensors[name] for name in ("e/embeddings", "head/kernel", "head/bias")], own)


def test_a_subclassed_model(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = layers.GRU(3, name="reads"), layers.LSTMCell(3)

        def call(self, xs):
            h = self.encoder(xs)
            return self.decoder(h, [h, h])

    model = Model()
    model(keras.Input((5, 3)))
    randomized_keras(model).save_weights(tmp_path / "m.weights.h5")
    assert_same(fr.interop.load(tmp_path / "m.weights.h5"), fr.interop.load(model))


def test_a_custom_activation_must_be_given(tmp_path):
    def ripple(x):
        return jnp.sin(x)

    model = sequential(layers.SimpleRNN(3, ripple, **EVERY_STEP))
    model.save(path := tmp_path / "m.keras")
    with pytest.raises(ValueError, match=r"'ripple' is not one that funcrnn knows.*activation="):
        fr.interop.load(path)
    assert_close(run(*in_turn(fr.interop.load(path, activation=jnp.sin)))[0], outputs(model))


@pytest.mark.parametrize("gelu", [keras.ops.gelu, keras.activations.gelu], ids=["operation", "activation"])
def test_kerass_two_gelus_are_told_apart(gelu):
    (layer := layers.SimpleRNN(3, activation=gelu)).build((None, None, 2))
    a = np.linspace(-3, 3, 13, dtype=np.float32)
    np.testing.assert_allclose(fr.interop.from_module(layer)[0].activations[0](a), gelu(a), atol=1e-6)


def test_a_live_layers_activation_is_not_taken_by_its_name():
    def hard_sigmoid(x):
        return jnp.clip(0.2 * x + 0.5, 0, 1)

    model = sequential(layers.GRU(3, jax.nn.gelu, hard_sigmoid), layers.Reshape((1, 3)), layers.SimpleRNN(3, jnp.tanh))
    with pytest.raises(ValueError, match="gate_activation 'hard_sigmoid' is not one"):
        fr.interop.load(model)
    loaded = [layer for layer, _ in fr.interop.load(model, gate_activation=hard_sigmoid).values()]
    assert loaded == [fr.gru(3, activation=jax.nn.gelu, gate_activation=hard_sigmoid), fr.elman(3)]


def test_a_layer_inside_a_custom_one_keeps_its_place(tmp_path):
    class RNN(layers.Layer):
        def build(self, shape):
            self.inner = layers.LSTM(3, name="inner", **EVERY_STEP)
            self.inner.build(shape)

        def call(self, xs):
            return self.inner(xs)

        def compute_output_shape(self, shape):
            return shape

    model = sequential(RNN(name="block"), layers.GRU(3, name="last"))
    model.save(tmp_path / "m.keras")
    assert list(fr.interop.load(tmp_path / "m.keras")) == ["block/inner", "last"]
    assert_same(fr.interop.load(tmp_path / "m.keras"), fr.interop.load(model))


def test_every_named_activation_is_kerass():
    from funcrnn.interop.keras.versions import KERAS_3

    def everything(get):
        return jax.jit(lambda x: {name: get(name)(x) for name in KERAS_3})(np.linspace(-7, 7, 30, dtype="float32"))

    assert_close(everything(KERAS_3.get), everything(keras.activations.get))


def test_other_recurrent_layers_are_refused_by_name(tmp_path):
    class Peephole(layers.LSTMCell):
        pass

    class GRUCell(layers.GRUCell):
        pass

    convolutional = keras.Sequential([keras.Input((2, 4, 1)), layers.ConvLSTM1D(2, 2)])
    custom = [(sequential(layers.RNN(Peephole(3))), "Peephole"), (sequential(layers.RNN(GRUCell(3))), "custom GRUCell")]
    for model, name in [*custom, (convolutional, "ConvLSTM1D")]:
        model.save(tmp_path / "m.keras")
        for source in (model, tmp_path / "m.keras"):
            with pytest.raises(ValueError, match=f"it is a {name}"):
                fr.interop.load(source)
    with pytest.raises(ValueError, match="was the model built"):
        fr.interop.from_module(layers.LSTM(3))


@pytest.mark.parametrize(
    ("name", "extra"),
    [("defaults.h5", "z_first/lstm_cell/peephole:0"), ("settings.keras", "layers/lstm/cell/norm/vars/0")],
)
def test_a_cell_with_further_weights_is_refused(keras2, name, extra, tmp_path):
    if name.endswith(".keras"):
        with zipfile.ZipFile(keras2 / name) as archive:
            path = archive.extract("model.weights.h5", tmp_path)
    else:
        path = shutil.copy(keras2 / name, tmp_path)
    with h5py.File(path, "r+") as file:
        group = file.get("z_first", file)
        group[extra] = np.ones(4)
        group.attrs["weight_names"] = [*group.attrs.get("weight_names", ()), extra]
    with pytest.raises(ValueError, match="custom cells cannot be read"):
        fr.interop.load(path)


@pytest.mark.parametrize("name", ["settings.h5", "settings.keras", "defaults.h5", "cudnn.h5", "cudnn_weights.h5"])
def test_files_from_keras_2_give_its_outputs(keras2, name):
    recorded = np.load(keras2 / "outputs.npz")
    expected = recorded[name.partition(".")[0].removesuffix("_weights")]
    assert_close(run(*in_turn(fr.interop.load(keras2 / name)), recorded["xs"])[0], expected)


def test_keras_2_13_numbers_its_layers_in_twos(keras2):
    loaded, expected = fr.interop.load(keras2 / "twos.keras"), fr.interop.load(keras2 / "twos.h5")
    assert list(loaded) == list(expected)
    assert_same(loaded, expected)
    assert_same(*(fr.interop.tensors(keras2 / name)["head/kernel"] for name in ("twos.keras", "twos.h5")))


def test_keras_2_13_on_windows_names_each_group_by_its_whole_path(keras2, tmp_path):
    def copy(name, node):
        if name.endswith("/vars"):
            flat.create_group(layer := name.removesuffix("/vars").replace("/", "\\"))
            nested.copy(node, flat[layer])

    with zipfile.ZipFile(keras2 / "twos.keras") as usual, zipfile.ZipFile(tmp_path / "windows.keras", "w") as windows:
        weights = io.BytesIO()
        with h5py.File(io.BytesIO(usual.read("model.weights.h5"))) as nested, h5py.File(weights, "w") as flat:
            nested.visititems(copy)
            assert all("\\" in name for name in flat if name.startswith("_layer"))
        windows.writestr("model.weights.h5", weights.getvalue())
        for name in ("config.json", "metadata.json"):
            windows.writestr(name, usual.read(name))
    assert_same(fr.interop.load(tmp_path / "windows.keras"), fr.interop.load(keras2 / "twos.keras"))


def test_weights_are_matched_by_position_where_scopes_were_renumbered(keras2, tmp_path):
    path = shutil.copy(keras2 / "settings.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        group = file["model_weights/inner"]
        for name in ("free", "frozen"):
            group.move(name, f"{name}_1")
        group.attrs["weight_names"] = [name.replace("/", "_1/", 1) for name in group.attrs["weight_names"]]
    assert_same(fr.interop.load(path), fr.interop.load(keras2 / "settings.h5"))


@pytest.mark.parametrize(("version", "gate"), [("2.1.5", 0.7), ("2.2.4-tf", 0.7311), ("2.3.1", 0.7311)])
def test_the_default_gate_follows_the_version_that_wrote_the_weights(keras2, version, gate, tmp_path):
    path = shutil.copy(keras2 / "defaults.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = version
    assert fr.interop.load(path)["z_first"][0].activations[0](1.0) == pytest.approx(gate, abs=1e-4)


def test_hard_sigmoid_has_the_slope_of_the_files_version(keras2, with_settings, tmp_path):
    with_settings.save(tmp_path / "m.keras")
    for path, expected in [(keras2 / "settings.h5", 0.7), (DATA / "tfjs", 0.7), (tmp_path / "m.keras", 0.6667)]:
        layer, _ = next(iter(fr.interop.load(path).values()))
        assert layer.activations[0](1.0) == pytest.approx(expected, abs=1e-4)


def test_a_keras_file_that_was_unpacked_and_zipped_again(keras2, tmp_path):
    with zipfile.ZipFile(keras2 / "settings.keras") as original, zipfile.ZipFile(tmp_path / "m.zip", "w") as again:
        for name in original.namelist():
            again.writestr(f"__MACOSX/model/._{name}", b"")
            again.writestr(f"model/{name}", original.read(name), zipfile.ZIP_DEFLATED)
    assert_same(fr.interop.load(tmp_path / "m.zip"), fr.interop.load(keras2 / "settings.keras"))


def test_a_file_from_tensorflow_js_gives_its_outputs():
    recorded = {name: np.float32(value) for name, value in json.loads((DATA / "tfjs/outputs.json").read_text()).items()}
    assert_close(run(*in_turn(fr.interop.load(DATA / "tfjs/model.json")), recorded["xs"])[0], recorded["ys"])


def test_a_tensorflow_js_model_saved_with_its_optimiser(tmp_path):
    model, data = json.loads((DATA / "tfjs/model.json").read_text()), (DATA / "tfjs/weights.bin").read_bytes()
    weights = model["weightsManifest"][0]["weights"]
    weights += [weight | {"name": weight["name"] + "/rms", "group": "optimizer"} for weight in weights]
    written(tmp_path / "weights.bin", data + bytes(len(data)))
    written(tmp_path / "model.json", json.dumps(model).encode())
    assert_same(fr.interop.load(tmp_path), fr.interop.load(DATA / "tfjs"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("uint8", 1e-2), ("uint16", 4e-5), ("float16", 1e-3)])
def test_quantised_shards_that_split_a_tensor(dtype, tolerance, encoding, tmp_path):
    model, exact = json.loads((DATA / "tfjs/model.json").read_text()), fr.interop.tensors(DATA / "tfjs")
    (group,), data = model["weightsManifest"], b""
    for weight in group["weights"]:
        array, weight["quantization"] = exact[weight["name"]], {"dtype": dtype}
        if dtype != "float16":
            low, scale = float(array.min()), float(np.ptp(array)) / np.iinfo(dtype).max
            weight["quantization"] |= {"min": low, "scale": scale}
            array = np.round((array - low) / scale)
        data += array.astype(dtype).tobytes()
    group["paths"] = [written(tmp_path / "b", data[:101]).name, written(tmp_path / "a", data[101:]).name]
    (tmp_path / "model.json").write_text(json.dumps(model, indent=1), encoding, newline="\r\n")
    assert_close(fr.interop.tensors(tmp_path), exact, tolerance)


MASKS = np.array([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1]], bool)
BACKWARDS = {"go_backwards": True, **EVERY_STEP}


@pytest.mark.long
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(3, **BACKWARDS),
        lambda: layers.SimpleRNN(3, zero_output_for_mask=True, **BACKWARDS),
        lambda: layers.RNN([layers.GRUCell(2), layers.LSTMCell(3)], **BACKWARDS),
        lambda: layers.Bidirectional(layers.GRU(2, **BACKWARDS), backward_layer=layers.GRU(2, **EVERY_STEP)),
    ],
)
def test_go_backwards_under_padding_and_the_layer_after_it(make):
    xs, model = XS * MASKS[..., None], sequential(layers.Masking(), make(), layers.GRU(2))
    first, second = model.layers[1:]
    between, last = jax.jit(lambda: (ys := first(xs, mask=MASKS), second(ys, mask=MASKS)))()
    assert_close(run(*fr.interop.from_module(first), xs, mask=MASKS)[0], between)
    assert_close(run(*in_turn(fr.interop.load(model)), xs, mask=MASKS)[1]["layer_1"], last)


def test_go_backwards_repeats_a_given_state_and_runs_time_major():
    theirs, h = sequential(layers.GRU(3, **BACKWARDS)).layers[0], XS[:, 0]
    expected = jax.jit(lambda: theirs(XS, initial_state=[h], mask=MASKS))()
    ys, _ = fr.unroll(*fr.interop.from_module(theirs), XS.swapaxes(0, 1), h, mask=MASKS.T, time_major=True)
    assert_close(ys.swapaxes(0, 1), expected)


@pytest.mark.parametrize("name", ["live", "m.keras", "m.h5", "m.weights.h5"])
def test_describe_lists_every_layer_with_weights(name, tmp_path):
    each = layers.TimeDistributed(layers.Dense(3), name="each")
    model = sequential(layers.Conv1D(3, 1, name="conv"), layers.GRU(3, name="gru", **EVERY_STEP), each)
    model.add(layers.LayerNormalization(name="norm"))
    if name != "live":
        (model.save_weights if "weights" in name else model.save)(tmp_path / name)
    lines = fr.interop.describe(model if name == "live" else tmp_path / name).split("\n")
    unread = [line for line in lines if "not read" in line]
    assert [sum(layer in line for line in unread) for layer in ("conv", "each", "norm")] == [1, 1, 1]
    assert len(unread) == 3


def test_describe_lists_the_layers_of_a_model_that_load_refuses():
    members = [layers.ConvLSTM1D(2, 2, name="video"), layers.Dense(1, name="head")]
    text = fr.interop.describe(keras.Sequential([keras.Input((2, 4, 1)), *members]))
    assert all(part in text for part in ("it is a ConvLSTM1D", "'video': not read", "'head': not read"))


def test_a_file_from_keras_1_is_named(keras2, tmp_path):
    with h5py.File(path := shutil.copy(keras2 / "defaults.h5", tmp_path), "r+") as file:
        file.attrs["keras_version"] = "1.2.2"
    with pytest.raises(ValueError, match=r"a Keras 1\.2\.2 file"):
        fr.interop.load(path)
