import collections
import dataclasses
import enum
import inspect
import json
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.cli import main
from funcrnn.storage import architecture, checkpoint
from tests.cells.catalog import FAMILY, VARIANTS
from tests.support import assert_close, normal, random_params

FIXTURE = pathlib.Path(__file__).with_name("format_2_model.safetensors")
RNN = fr.graph({"sum": fr.affine(4), "h": jnp.tanh}, ["x, h[t-2] -> sum -> h"], outputs="h", widths={"h": 4})
# A value for each argument that a public layer requires, and the calls that need others.
ARGUMENTS = {"size": 16, "vocabulary": 5, "kernel": 3, "rate": 0.25, "function": "elu", "weights": [1, -2]}
ARGUMENTS |= dict.fromkeys(["layer", "cell", "forward"], fr.gru(4))
CALLS = {"stack": fr.stack(fr.gru(4), jax.nn.mish), "graph": RNN, "conv_lstm": fr.conv_lstm(4, (3, 3))}
OTHER_SETTINGS = [
    fr.conv1d(4, 3, stride=2, padding="same", groups=2, dtype=jnp.bfloat16, w_init=jax.nn.initializers.ones),
    fr.pool(np.int64(3), stride=2, kind="max"),
    fr.bidirectional(fr.gru(2), fr.stack(fr.lstm(2), fr.last()), merge=jnp.maximum),
    fr.zoneout(fr.learned_state(fr.lstm(2, activation=fr.activation("elu", 0.5))), (0.1, 0.2)),
    fr.graph(
        {"a": fr.affine(2), "b": fr.affine(2), "c": fr.pool()},
        "x -> a\ny -> b -> c",
        inputs=["x", "y"],
        outputs=["a", "c"],
        tied={"b": "a"},
    ),
    fr.residual(fr.reverse(fr.gru(2), running_order=True)),
]


def layer_classes(cls=fr.Layer):
    return [cls, *(found for subclass in cls.__subclasses__() for found in layer_classes(subclass))]


def makes_a_layer(value):
    if isinstance(value, type):
        return issubclass(value, fr.Layer) and value not in (fr.Layer, fr.Cell)
    returned = getattr(value, "__annotations__", {}).get("return")
    return returned in {cls.__name__ for cls in layer_classes()}


def public_layer(name):
    parameters = inspect.signature(getattr(fr, name)).parameters.values()
    return CALLS.get(name) or getattr(fr, name)(
        **{p.name: ARGUMENTS[p.name] for p in parameters if p.default is p.empty}
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(path, layer, **custom):
    fr.save_model(path, layer, {})
    return fr.load_model(path, custom)[0]


@pytest.mark.parametrize("name", [name for name in fr.__all__ if makes_a_layer(getattr(fr, name))])
def test_every_public_layer_comes_back(path, name):
    assert reloaded(path, public_layer(name)) == public_layer(name)


def test_settings_come_back(path):
    for layer in [*FAMILY, *VARIANTS, *OTHER_SETTINGS]:
        assert reloaded(path, layer) == layer


def test_a_new_process_knows_every_layer_class_by_a_name_of_its_own():
    script = """
import importlib, json, pkgutil, funcrnn
from funcrnn.storage.architecture import _subclasses, known
names = list(known())
for module in pkgutil.walk_packages(funcrnn.__path__, "funcrnn."):
    needs_another_library = module.name.endswith((".in_equinox", ".in_nnx"))  # Neither defines a layer.
    if module.name.split(".")[1] in ("layers", "cells", "compose", "interop") and not needs_another_library:
        importlib.import_module(module.name)
print(json.dumps([names, list(known()), [cls.__name__ for cls in set(_subclasses(funcrnn.Layer))]]))
"""
    at_first, in_the_end, classes = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert set(at_first) == set(in_the_end), "import the layer's module from funcrnn or funcrnn.interop"
    assert not [name for name, count in collections.Counter(classes).items() if count > 1 and name[0] != "_"]


def test_a_stored_model_still_gives_its_outputs_and_its_layers_keep_their_names():
    (layer, params), notes = fr.load_model(FIXTURE), fr.load(FIXTURE).metadata
    assert_close(fr.predict(layer, params, np.float32(notes["xs"])), np.float32(notes["ys"]))
    for stored in notes["other_layers"]:
        assert architecture.encode(architecture.decode(stored, {})) == stored


@dataclasses.dataclass(frozen=True)
class Leaky(fr.Cell):
    rate: float
    squash: object = jnp.tanh

    def initial_state(self, params, x):
        return jnp.zeros_like(x)

    def step(self, params, x, state=None, *, key=None):
        state = self.squash(self.rate * state + x)
        return state, state


class Plain(fr.Cell):
    def __init__(self, size):
        self.size = size


def test_own_code_is_asked_for_by_name(path):
    def double(x):
        return 2 * x

    halve, plain = lambda x: x / 2, Plain(3)
    model = fr.stack(Leaky(0.5), double, Leaky(0.25, double), plain, half=halve)
    fr.save_model(path, model, {})
    with pytest.raises(ValueError, match=r"uses 'Leaky', 'double', 'Plain', 'half': .*custom="):
        fr.load_model(path)
    custom = {"Leaky": Leaky, "double": double, "Plain": plain, "half": halve}
    assert fr.load_model(path, custom)[0] == model
    with pytest.raises(ValueError, match=r"saved with rate=0\.25"):
        fr.load_model(path, custom | {"Leaky": Leaky(0.5)})
    with pytest.raises(ValueError, match="pass the layer, not its class"):
        fr.load_model(path, custom | {"Plain": Plain})
    assert reloaded(path, fr.stack(Leaky(0.5, double)), Leaky=Leaky(0.5, double)) == fr.stack(Leaky(0.5, double))


@dataclasses.dataclass(frozen=True)
class Centred(fr.Cell):
    mean: object

    def __post_init__(self):
        object.__setattr__(self, "mean", np.array(self.mean, np.float32))

    def step(self, params, x, state=None, *, key=None):
        return x - self.mean[None], None


@dataclasses.dataclass(frozen=True)
class Picked(fr.Cell):
    columns: list

    def __post_init__(self):
        object.__setattr__(self, "taken", np.array(self.columns.copy()))

    def step(self, params, x, state=None, *, key=None):
        return x[:, self.taken], None


@pytest.mark.parametrize("own", [Centred([1, 2]), Picked([1])], ids=["array", "list"])
def test_a_run_saves_a_layer_that_its_stored_fields_would_not_rebuild(path, own):
    data = normal(0, 4, 3, 2), normal(1, 4, 3, 1)
    params, _ = fr.fit("mse", fr.stack(own, fr.affine(1)), fr.rmsprop(0.1), data, path=path, progress=False)
    model, loaded = fr.load_model(path, {type(own).__name__: own})
    assert model.members[0][1] is own
    assert_close(loaded, params, 0)


def test_a_model_that_cannot_be_saved_is_refused_before_any_step(path):
    @dataclasses.dataclass(frozen=True)
    class Exact(fr.Cell):
        gain: object

        def __post_init__(self):
            if not isinstance(self.gain, np.float32):
                raise TypeError("gain must be a float32")

        def step(self, params, x, state=None, *, key=None):
            pytest.fail("it ran")

    data = normal(0, 4, 3, 2), normal(1, 4, 3, 2)
    with pytest.raises(TypeError, match="gain must be"):
        fr.fit("mse", Exact(np.float32(2)), fr.rmsprop(0.1), data, path=path, progress=False)


def test_a_member_of_an_enum_does_not_come_back_as_a_number(path):
    speed = enum.IntEnum("Speed", "SLOW FAST").FAST
    fr.save_model(path, Leaky(speed), {})
    with pytest.raises(ValueError, match="uses 'rate'"):
        fr.load_model(path, {"Leaky": Leaky})
    assert fr.load_model(path, {"Leaky": Leaky, "rate": speed})[0].rate is speed


def test_two_functions_of_one_name_are_told_apart(path):
    first, second = (jax.tree_util.Partial(jnp.multiply, k) for k in (2, 3))
    model = fr.stack(fr.gru(2, activation=first), fr.gru(2, activation=second))
    assert reloaded(path, model, activation=first, activation_2=second) == model


def test_an_initialiser_of_ones_own_is_not_needed(path):
    he = jax.nn.initializers.he_normal()
    assert reloaded(path, fr.affine(2, w_init=he)) == fr.affine(2)
    assert reloaded(path, fr.affine(2, w_init=he), init=he) == fr.affine(2, w_init=he)


@pytest.mark.parametrize(
    "model",
    [
        {"class": "this.s", "settings": {}},
        {"class": "Function", "settings": {"function": {"function": "jax.numpy.save"}}},
        {"class": "jax.numpy.tanh", "settings": {}},
        {"function": "LSTM"},
        {"class": "LSTM", "settings": {"size": -1}},
        {"class": "LSTM", "settings": {"size": 1, "\x1b[2J": 2}},
        {"class": "LSTM", "settings": []},
        {"custom": []},
        [],
    ],
)
def test_a_file_can_name_only_what_is_known(path, model, capsys):
    checkpoint.write(path, fr.Checkpoint({}), model=model)
    with pytest.raises(ValueError, match="cannot be built") as caught:
        fr.load_model(path)
    assert main(["inspect", str(path)]) == 0
    assert "this" not in sys.modules and "\x1b" not in str(caught.value) + capsys.readouterr().out


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_with_no_architecture_says_how_to_use_it(version):
    with pytest.raises(ValueError, match=r"no architecture.*fr.load"):
        fr.load_model(FIXTURE.with_name(f"format_{version}.safetensors"))


def test_another_models_parameters_get_a_warning(path):
    with pytest.warns(UserWarning, match="gru_0"):
        fr.save_model(path, fr.stack(fr.lstm(2)), {"gru_0": {"w": np.ones(2)}})


def test_quantised_parameters_come_back_quantised(path):
    model, xs = fr.stack(fr.conv1d(128, 2), fr.gru(128), fr.last()), normal(0, 2, 3, 128)
    params = fr.quantize(random_params(model, xs))
    fr.save_model(path, model, params)
    assert jnp.int8 in [leaf.dtype for leaf in jax.tree.leaves(params)]
    assert_close(fr.load_model(path)[1], params, 0)


def test_inspect_prints_the_model(path, capsys):
    model = fr.stack(Leaky(0.5), rnn=fr.gru(4), end=fr.last())
    fr.save_model(path, model, random_params(model, normal(0, 2, 3)))
    main(["inspect", str(path)])
    printed = capsys.readouterr().out
    assert "rnn      gru(4)" in printed and "Leaky(rate=0.5" in printed and "rnn/u" in printed
