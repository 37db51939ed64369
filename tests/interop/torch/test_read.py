import argparse
import collections
import enum
import io
import os
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch

import funcrnn as fr
from tests.interop.helpers import XS, Calls, assert_same, run, torch_module
from tests.support import assert_close

MODULES = [
    ("RNN", {"nonlinearity": "relu", "num_layers": 2}),
    ("GRU", {"bidirectional": True}),
    ("GRU", {"bias": False}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
    ("LSTM", {"bias": False}),
]
SAVERS = {
    "zip": torch.save,
    "protocol 5": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
    "npz": lambda state, path: np.savez_compressed(path, **{name: v.numpy() for name, v in state.items()}),
}


class Phase(enum.Enum):
    TRAIN = 1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "whatever.npz"


def tagger():
    members = {"embed": torch_module("Embedding", 7, 3), "rnn": torch_module("RNN", 3, 4, nonlinearity="relu")}
    return torch.nn.ModuleDict(members | {"a_gru": torch_module("GRU", 4, 2, 2)})


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "options"), MODULES)
def test_a_module_gives_pytorchs_outputs_and_goes_back(kind, options):
    module = torch_module(kind, 3, 4, batch_first=True, **options)
    layer, params = fr.interop.from_module(module)
    expected = module(torch.tensor(XS))[0].numpy()
    assert_close(run(layer, params)[0], expected)

    for weight in module.parameters():
        weight.zero_()
    module.load_state_dict(fr.interop.to_torch(layer, params))
    assert_close(module(torch.tensor(XS))[0].numpy(), expected)


@pytest.mark.parametrize(("kind", "cell"), [("RNNCell", fr.elman(4)), ("GRUCell", fr.gru(4)), ("LSTMCell", fr.lstm(4))])
def test_a_cell_is_the_cell_that_a_user_would_write(kind, cell):
    module = torch_module(kind, 3, 4)
    layer, params = fr.interop.from_module(module.state_dict())
    state = None
    for x in torch.tensor(XS).unbind(1):
        state = module(x, state)
    assert layer == cell
    assert_close(np.asarray(run(layer, params)[1]), np.asarray(state))


@pytest.mark.parametrize("form", SAVERS)
def test_every_file_form_gives_the_live_modules_layers(form, path):
    model = tagger()
    SAVERS[form](model.state_dict(), path)
    assert_same(fr.interop.load(path, activation="relu"), fr.interop.load(model))
    assert_same(fr.interop.tensors(path), {name: value.numpy() for name, value in model.state_dict().items()})


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_load_as_float32(form, dtype, path):
    module = torch_module("GRU", 3, 4).to(dtype)
    SAVERS[form](module.state_dict(), path)
    params = fr.interop.load(path)[""][1]
    assert params["b"].dtype == np.float32
    assert_close(params, fr.interop.from_module(module.float())[1], 1e-7)


@pytest.mark.parametrize("form", ["zip", "protocol 5", "legacy"])
def test_a_training_checkpoint_is_searched_in_order(form, path):
    model = tagger().requires_grad_()
    optimizer = torch.optim.Adam(model.parameters())
    sum(weight.sum() for weight in model.parameters()).backward()
    optimizer.step()
    checkpoint = {"args": argparse.Namespace(out=pathlib.Path("x")), "best": np.float64(1), "seen": {1, 2}}
    checkpoint |= {"extra_state": io.BytesIO(b"x")}
    checkpoint |= {"phase": Phase.TRAIN, "counts": collections.Counter("ab"), "optimizer": optimizer.state_dict()}
    checkpoint |= {"model": model.state_dict(prefix="module.", keep_vars=True), "itself": checkpoint}
    SAVERS[form](checkpoint, path)
    loaded = fr.interop.load(path)
    assert list(loaded) == ["model.module.rnn", "model.module.a_gru"]
    assert_same(loaded["model.module.a_gru"], fr.interop.from_module(model["a_gru"]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("save", [torch.save, lambda model, path: torch.jit.script(model).save(path)])
def test_a_whole_module_is_read_as_data(save, path):
    model = tagger()
    save(model, path)
    assert_same(fr.interop.load(path), fr.interop.load(model))


def test_modules_inside_other_objects(path):
    model = tagger()
    torch.save({"learner": argparse.Namespace(model=model), "fast": torch.compile(model, backend="eager")}, path)
    loaded = fr.interop.load(path)
    for name in ("learner.model.rnn", "fast._orig_mod.rnn"):
        assert_same(loaded[name], fr.interop.from_module(model["rnn"]))


def test_a_module_under_two_names_keeps_its_activation():
    loaded = fr.interop.load(torch.nn.ModuleList([tagger()["rnn"]] * 2))
    assert [layer for layer, _ in loaded.values()] == [fr.elman(4, activation="relu")] * 2


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_types_that_have_no_storage_class(form, path):
    state = {"ids": torch.tensor([1, 60_000], dtype=torch.uint16), "w": torch.tensor([-1.5]).to(torch.float8_e4m3fn)}
    SAVERS[form]({"all": [state]}, path)
    for source in (path, {"all": [state]}):
        assert_same(fr.interop.tensors(source), {"all.0.ids": np.array([1, 60_000]), "all.0.w": np.array([-1.5])})


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_views_of_one_storage(form, path):
    flat = torch.arange(100.0)
    views = {"transposed": flat[4:16].view(3, 4).T, "strided": flat[1::7], "repeated": flat[:3].expand(2, 3)}
    views |= {"scalar": flat[9], "empty": flat[:0], "integers": torch.arange(3), "flags": flat > 3}
    views["strided"].note = "attributes change how a tensor is pickled"
    SAVERS[form](views, path)
    assert_same(fr.interop.tensors(path), {name: view.numpy() for name, view in views.items()})


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_nothing_in_a_file_is_executed(form, path, tmp_path):
    mark, state = tmp_path / "mark", torch_module("GRU", 3, 4).state_dict()
    for call in (Calls(os.mkdir, str(mark)), Calls(exec, f"open({str(mark)!r}, 'w')")):
        SAVERS[form]({**state, "extra": call}, path)
        with pytest.raises(ValueError, match="nothing was run"):
            fr.interop.load(path)
    SAVERS[form]({**state, "extra": Calls(pathlib.Path.touch, mark)}, path)
    assert list(fr.interop.load(path)) == [""]
    assert not mark.exists()


def test_an_unrecorded_activation_is_tanh_unless_chosen():
    state = torch.nn.ModuleList(torch_module(kind, 3, 4) for kind in ("RNN", "RNN", "LSTM")).state_dict()

    def layers(**choices):
        return [layer for layer, _ in fr.interop.load(state, **choices).values()]

    tanh, relu = fr.elman(4), fr.elman(4, activation="relu")
    assert layers() == [tanh, tanh, fr.lstm(4)]
    assert layers(activation="relu") == [relu, relu, fr.lstm(4)]
    assert layers(activation={"1": "relu"}) == [tanh, relu, fr.lstm(4)]
    with pytest.raises(ValueError, match=r"names \['2'\]"):
        layers(activation={"2": "relu"})
    with pytest.raises(ValueError, match="none here does"):
        layers(reset="before")
    with pytest.raises(ValueError, match="rellu"):
        layers(activation="rellu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_hh_l1": None}, "weight_hh_l1 is missing"),
        ({"bias_ih_l0": None}, "bias_ih_l0 is missing"),
        ({"weight_ih_l3": (12, 4)}, "weight_ih_l2 is missing"),
        ({"weight_ih_l0_reverse": (12, 3)}, "weight_hh_l0_reverse is missing"),
        ({"weight_ih_l1": (12, 5)}, r"weight_ih_l1 must have shape \(12, 4\).*got \(12, 5\)"),
        ({"weight_hh_l0": (4, 12)}, r"must have shape \(GH, H\).*another layout"),
        ({"bias_hh_l0": (1,)}, r"bias_hh_l0 must have shape \(12\)"),
        ({"weight_peephole": (4,)}, "'rnn.weight_peephole' is no weight of a plain"),
        ({"layernorm_i.weight": (12,)}, "'rnn.layernorm_i.weight' is a normalisation"),
        ({"ln_cell.gamma": (4,)}, "'rnn.ln_cell.gamma' is a normalisation"),
        ({"w_ih": (12, 3)}, "there twice"),
    ],
)
def test_weights_that_do_not_fit_are_named(changes, message):
    state = dict(torch_module("GRU", 3, 4, 2).state_dict()) | {k: s and np.ones(s) for k, s in changes.items()}
    with pytest.raises(ValueError, match=message):
        fr.interop.load({f"rnn.{name}": value for name, value in state.items() if value is not None})


def test_weight_normalisation_is_not_ignored():
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.GRU(3, 4), "weight_hh_l0")
    with pytest.raises(ValueError, match="weight normalisation"):
        fr.interop.load(torch.nn.ModuleDict({"rnn": module}).state_dict())


def test_further_tensors_in_a_cell_are_named_in_a_warning():
    state = {**torch_module("LSTMCell", 3, 4).state_dict(), "peephole_i": torch.ones(4)}
    with pytest.warns(UserWarning, match=r"also holds \['peephole_i'\]"):
        fr.interop.from_module(state)


@pytest.mark.parametrize("raw", ["rnn.weight_hh_l0_raw", "rnn.module.weight_hh_l0_raw"])
@pytest.mark.parametrize("last_draw", [True, False])
def test_weight_drop_gives_the_trained_weight(raw, last_draw):
    module = torch_module("LSTM", 3, 4)
    state = module.state_dict(prefix="rnn.module.")
    state[raw] = state.pop("rnn.module.weight_hh_l0")
    if last_draw:
        state["rnn.module.weight_hh_l0"] = torch.nn.functional.dropout(state[raw])
    assert_same(fr.interop.from_module(state), fr.interop.from_module(module))


@pytest.mark.parametrize(
    ("given", "message"),
    [(torch.nn.GRU(3, 4, device="meta"), "holds its values"), (torch.ones(2), "from_arrays"), (torch.nn.GRU, "class")],
)
def test_what_holds_no_weights_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        fr.interop.from_module(given)


def test_the_biases_of_a_cell_without_any_may_be_passed():
    cell = torch_module("GRUCell", 3, 4, bias=False)
    arrays = cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh
    assert_same(fr.interop.from_arrays("torch", *arrays), fr.interop.from_module(cell))


def test_imported_weights_are_copies():
    module = torch_module("RNN", 3, 4)
    _, params = fr.interop.from_module(module)
    module.weight_hh_l0.zero_()
    assert np.asarray(params["u"]).all()
