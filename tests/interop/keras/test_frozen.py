"""What Keras does not train, against its own list of the weights that it does."""

import json

import jax
import keras
import numpy as np
import pytest
from keras import layers

import funcrnn as fr
from tests.interop.helpers import assert_same
from tests.interop.keras.models import randomized

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def trained(layer, params):
    paths = jax.tree.leaves_with_path(fr.trainable(layer, params))
    return {jax.tree_util.keystr(path, simple=True, separator="/") for path, flag in paths if flag}


def partly_frozen():
    base = keras.Sequential([keras.Input((None, 3)), layers.Conv1D(3, 1, name="conv"), layers.Dense(3, name="top")])
    base.name, base.trainable = "base", False
    base.get_layer("top").trainable = True
    backward = layers.GRU(2, return_sequences=True, go_backwards=True, trainable=False, recurrent_dropout=0.1)
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(5, 3, trainable=False, name="words"),
            base,
            layers.Bidirectional(layers.GRU(2, return_sequences=True), backward_layer=backward, name="both"),
            layers.LayerNormalization(scale=False, name="norm"),
            layers.BatchNormalization(trainable=False, name="statistics"),
            layers.TimeDistributed(layers.Dense(3, trainable=False), name="each"),
            layers.RNN([layers.LSTMCell(2, trainable=False), layers.LSTMCell(2)], name="cells"),
            layers.PReLU(trainable=False, name="slopes"),
        ]
    )
    return randomized(model)


TRAINED = {"base_top/w", "base_top/b", "norm/b", *(f"cells/lstm_1/{name}" for name in "wub")}
TRAINED |= {f"both/forward/{name}" for name in ("w", "u", "b", "b_hn")}


def test_a_model_trains_what_keras_trains_live_and_from_its_files(tmp_path):
    model = partly_frozen()
    layer, params = fr.interop.load_model(model)
    assert trained(layer, params) == TRAINED
    assert len(model.trainable_weights) == len(TRAINED) - 1  # Keras's GRU has its two biases in one array
    model.save(tmp_path / "model.keras")
    assert_same(fr.interop.load_model(tmp_path / "model.keras"), (layer, params))
    fr.save_model(tmp_path / "ours", layer, params)
    assert trained(*fr.load_model(tmp_path / "ours")) == TRAINED


def test_one_frozen_variable_of_a_live_layer():
    gru = layers.GRU(2)
    gru.build((None, 4, 3))
    gru.cell.bias.trainable = False
    layer, params = fr.interop.from_module(gru)
    assert trained(layer, params) == {"w", "u"}
    assert len(fr.interop.to_keras(layer, params)) == 3


def small():
    rnn = layers.Bidirectional(layers.SimpleRNN(2, name="rnn"), name="both")
    inner = keras.Sequential([keras.Input((4, 3)), rnn, layers.Dense(2, name="dense")], name="inner")
    return randomized(keras.Sequential([keras.Input((4, 3)), inner, layers.Dense(1, name="head")]))


def test_a_frozen_model_inside_an_h5_file(tmp_path):
    model = small()
    model.get_layer("inner").trainable = False
    model.save(tmp_path / "model.h5")
    assert trained(*fr.interop.load_model(tmp_path / "model.h5")) == {"head/w", "head/b"}


def test_an_h5_file_lists_first_what_was_set_free_inside_a_frozen_model(tmp_path):
    middle = keras.Sequential([keras.Input((4, 3)), layers.Dense(3), layers.Dense(3)])
    middle.trainable, middle.layers[1].trainable = False, True
    model = randomized(keras.Sequential([keras.Input((4, 3)), keras.Sequential([keras.Input((4, 3)), middle])]))
    model.save(tmp_path / "model.h5")
    assert_same(fr.interop.load_model(tmp_path / "model.h5"), fr.interop.load_model(model))


def test_tensorflow_js_freezes_all_that_is_inside_and_may_name_weights_after_a_direction_alone(tmp_path):
    model = small()
    config = json.loads(model.to_json())
    config["config"]["layers"][1]["config"]["trainable"] = False
    roles = "kernel", "recurrent_kernel", "bias"
    names = [f"{way}_rnn/simple_rnn_cell/{role}" for way in ("forward", "backward") for role in roles]
    names += [f"{layer}/{role}" for layer in ("dense", "head") for role in ("kernel", "bias")]
    arrays = dict(reversed(list(zip(names, model.get_weights(), strict=True))))
    weights = [{"name": name, "shape": array.shape, "dtype": "float32"} for name, array in arrays.items()]
    document = {"modelTopology": {"model_config": config}, "weightsManifest": [{"paths": ["w"], "weights": weights}]}
    (tmp_path / "model.json").write_text(json.dumps(document))
    np.concatenate([array.ravel() for array in arrays.values()]).tofile(tmp_path / "w")
    layer, params = fr.interop.load_model(tmp_path)
    assert_same(params, fr.interop.load_model(model)[1])
    assert trained(layer, params) == {"head/w", "head/b"}
