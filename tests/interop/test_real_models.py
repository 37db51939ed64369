"""Models that other people trained, against their own frameworks or those frameworks' recorded outputs."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

import funcrnn as fr
from tests.interop.helpers import assert_same, in_onnxruntime, in_turn
from tests.support import assert_close, normal

PRONUNCIATIONS = {
    "recurrent": [57, 38, 45, 30, 10, 48, 60],
    "gradient": [36, 57, 33, 24, 41, 10, 48, 60],
    "sequence": [58, 42, 45, 70, 10, 48, 58],
}


@pytest.fixture
def model_at(shared_data):
    def read(name):
        path = shared_data / "models" / name
        return path, fr.interop.load(path), fr.interop.tensors(path)

    return read


def test_the_pronunciation_model(model_at):
    _, layers, tensors = model_at("g2p_en.npz")
    arrays = [tensors[f"enc_{name}"] for name in ("w_ih", "w_hh", "b_ih", "b_hh")]
    assert_same(fr.interop.from_arrays("torch", *arrays), layers["enc"])

    def speak(params, _, state):
        token, h = state
        y, h = layers["dec"][0].step(params, jnp.asarray(tensors["dec_emb"])[token], h)
        token = jnp.argmax(y @ tensors["fc_w"].T + tensors["fc_b"], -1)
        return token, (token, h)

    spelled = [[ord(letter) - ord("a") + 3 for letter in word] + [2] for word in PRONUNCIATIONS]
    letters = np.array([word + [0] * (10 - len(word)) for word in spelled])
    _, h = fr.unroll(*layers["enc"], tensors["enc_emb"][letters], lengths=np.array(list(map(len, spelled))))
    tokens, _ = fr.unroll(speak, layers["dec"][1], None, (np.full(3, 2, np.int32), h), steps=12)
    assert [row[: row.index(3)] for row in tokens.tolist()] == list(PRONUNCIATIONS.values())


def test_the_voice_detectors_cell(model_at):
    path, layers, _ = model_at("silero_vad_16k.safetensors")
    cell, xs, state = torch.nn.LSTMCell(128, 128).requires_grad_(False), normal(0, 2, 20, 128), None
    weights = safetensors.torch.load_file(path)
    cell.load_state_dict({name: weights[f"lstm_cell.{name}"] for name in cell.state_dict()})
    for x in torch.tensor(np.asarray(xs)).unbind(1):
        state = cell(x, state)
    assert_close(fr.unroll(*layers["lstm_cell"], xs)[1], fr.LSTMState(*(part.numpy() for part in state)))


def test_the_character_model(model_at):
    _, layers, _ = model_at("tfjs_char_lstm/model.json")
    ys, _ = fr.unroll(*layers["lstm_2"], np.eye(57, dtype=np.float32)[(7 * np.arange(40) + 3) % 57])
    assert_close(ys[-1, :4], np.array([-0.0271087, 0, 0.2669959, -0.0323852]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_muscle_signal_classifier(model_at):
    path, layers, tensors = model_at("emg_gru.keras")
    xs = normal(0, 6, 4, 1)
    ys, _ = fr.unroll(*in_turn(layers), xs)
    ours = jax.nn.softmax(ys[:, -1] @ tensors["dense/kernel"] + tensors["dense/bias"])
    assert_close(ours, keras.saving.load_model(path, compile=False).predict(xs, verbose=0))


def test_the_noise_suppressor(model_at):
    path, layers, tensors = model_at("dtln_1.onnx")
    xs, model = np.abs(normal(0, 10, 257)), onnx.load(path)
    state, masks = np.zeros((1, 2, 128, 2), np.float32), []
    for x in xs:
        mask, state = in_onnxruntime(model, input_2=x[None, None], input_3=state).values()
        masks.append(mask.ravel())
    ys, _ = fr.unroll(*in_turn(layers), xs)
    assert_close(jax.nn.sigmoid(ys @ tensors["dense_2/kernel:0"] + tensors["dense_2/bias:0"]), np.array(masks))
