"""TorchScript archives, packed weights, and the less usual ways in which `torch.save` writes."""

import argparse
import warnings

import numpy as np
import pytest
import torch
from torch.utils.serialization import config

import funcrnn as fr
from tests.interop.helpers import XS, Calls, assert_refused, assert_same, torch_module

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

X = torch.tensor(XS)
COMPILERS = {"traced": lambda model: torch.jit.trace(model, X), "scripted": torch.jit.script}


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.relu, self.tanh = (torch_module("RNN", 3, 3, nonlinearity=name) for name in ("relu", "tanh"))
        self.relu_cell, self.tanh_cell = (torch_module("RNNCell", 3, 3, nonlinearity=n) for n in ("relu", "tanh"))

    def forward(self, x):
        return torch.relu(self.tanh_cell(self.relu_cell(self.tanh(self.relu(x)[0])[0][0])))


class Two(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch_module("LSTM", 3, 4), torch_module("GRU", 4, 4)
        self.last, self.head = torch_module("GRUCell", 4, 4), torch_module("Linear", 4, 2)

    def forward(self, x):
        return self.head(self.last(self.second(self.first(x)[0])[0][0]))


def quantised(*kinds):
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(Two(), {getattr(torch.nn, kind) for kind in kinds})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize("form", COMPILERS)
def test_torchscript_gives_each_modules_own_activation(form, path):
    COMPILERS[form](model := Mixed()).save(path)
    assert_same(fr.interop.load(path), fr.interop.load(model))
    assert "assumed" not in fr.interop.describe(path)


def test_a_caller_may_repeat_a_recorded_activation_but_not_contradict_it(path):
    torch.jit.trace(torch_module("RNN", 3, 4, nonlinearity="relu"), X).save(path)
    assert fr.interop.load(path, activation="relu")[""][0] == fr.elman(4, activation="relu")
    with pytest.raises(ValueError, match="none here does"):
        fr.interop.load(path, activation="tanh")


@pytest.mark.parametrize("form", ["live", "state dict", "module", *COMPILERS])
def test_quantised_layers_are_named(form, path):
    model = quantised("LSTM", "GRUCell", "Linear")
    if form in COMPILERS:
        COMPILERS[form](model).save(path)
    else:
        torch.save(model if form == "module" else model.state_dict(), path)
    source = model if form == "live" else path
    with pytest.warns(UserWarning, match="left out.*quantised") as caught:
        assert list(fr.interop.load(source)) == ["second"]
    assert [str(each.message).split("'")[1] for each in caught] == ["first", "last"]
    assert {each.filename for each in caught} == {__file__}
    text = fr.interop.describe(source)
    assert all(f"\n'{name}" in text for name in ("first", "second", "last", "head"))


def test_a_model_with_no_readable_layer_names_what_it_has(path):
    torch.save(quantised("LSTM", "GRU", "GRUCell").state_dict(), path)
    assert_refused(path, "'first' cannot be read.*'second' cannot be read.*'last' cannot be read")
    assert "'head': not read (weight, bias)" in fr.interop.describe(path)
    with pytest.warns(UserWarning, match="left out as quantised.*first"):
        assert "head.weight" in fr.interop.tensors(path)


@pytest.mark.parametrize("form", COMPILERS)
def test_a_frozen_archive_gives_what_it_kept_and_names_the_rest(form, path):
    torch.jit.freeze(COMPILERS[form](Mixed().eval().requires_grad_())).save(path)
    assert_refused(path, "'CONSTANTS' cannot be read.*frozen")
    torch.jit.freeze(torch.jit.trace(Mixed().eval(), X), preserved_attrs=["relu", "tanh"]).save(path)
    with pytest.warns(UserWarning, match="'CONSTANTS': it is left out.*frozen"):
        loaded = {name: layer for name, (layer, _) in fr.interop.load(path).items()}
    assert loaded == {"relu": fr.elman(3, activation="relu"), "tanh": fr.elman(3)}


def test_a_layer_with_a_sparse_weight_is_named(path):
    state = Two().state_dict()
    torch.save(state | {"first.weight_hh_l0": state["first.weight_hh_l0"].to_sparse()}, path)
    with pytest.warns(UserWarning, match="'first': it is left out.*sparse"):
        assert list(fr.interop.load(path)) == ["second", "last"]


def test_a_custom_cell_is_named_and_its_neighbours_are_not():
    plain = ["rnn.embed.weight", "after_lstm.weight", "after_lstm.bias", "bn_gru.running_mean", "lstm_out.w"]
    state = torch_module("GRU", 3, 4).state_dict(prefix="rnn.gru.")
    state |= dict.fromkeys([*plain, "my_cell.x2h.weight", "my_cell.h2h.weight"], np.ones(2))
    with pytest.warns(UserWarning, match="left out") as caught:
        fr.interop.load(state)
    assert [str(each.message).split("'")[1] for each in caught] == ["my_cell"]


def test_a_state_dict_inside_another_object(path):
    state = torch_module("GRU", 3, 4).state_dict()
    torch.save({"run": argparse.Namespace(best=state)}, path)
    assert_same(fr.interop.load(path), {"run.best": fr.interop.from_module(state)})


def test_checksums_may_be_absent_but_not_wrong(path):
    state = torch_module("GRU", 3, 4).state_dict()
    torch.save(state, path)
    path.write_bytes(path.read_bytes().replace(state["bias_hh_l0"].numpy().tobytes(), bytes(48)))
    assert_refused(path, "damaged")
    with config.patch("save.compute_crc32", False):
        torch.save(state, path)
    assert_same(fr.interop.load(path), fr.interop.load(state))


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("through", ["cpu_tensor", "numpy"])
def test_tensors_from_an_xla_device(through, protocol, path):
    """`Tensor.__reduce_ex__` writes these calls for such a tensor, today and in older versions."""
    state, rebuild = (
        torch_module("GRU", 3, 4).state_dict(),
        getattr(torch._utils, f"_rebuild_device_tensor_from_{through}"),
    )

    def on_xla(tensor):
        data = np.asfortranarray(tensor.numpy()) if through == "numpy" else tensor
        return Calls(torch._utils._rebuild_parameter, Calls(rebuild, data, tensor.dtype, "xla:0", False), False, {})

    torch.save({name: on_xla(tensor) for name, tensor in state.items()}, path, pickle_protocol=protocol)
    assert_same(fr.interop.load(path), fr.interop.load(state))
