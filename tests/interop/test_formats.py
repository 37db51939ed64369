import gzip
import io
import json
import pathlib
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx.helper import make_node

import funcrnn as fr
from tests.interop.helpers import assert_refused, onnx_model, onnx_weights, torch_module, written

DATA = pathlib.Path(__file__).parent / "data"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
FORMS = ["zip", "legacy", "safetensors", "npz", "onnx", "keras", "h5", "tfjs"]


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def torch_bytes(value, **options):
    return saved(lambda file: torch.save(value, file, **options))


def gru_model():
    return onnx_model([make_node("GRU", "XWRB", "Y", hidden_size=4, activations=["Elu", "Tanh"])], onnx_weights("GRU"))


@pytest.fixture(scope="module")
def sound():
    state, keras2 = torch_module("GRU", 3, 2).state_dict(), unzipped((DATA / "keras2.zip").read_bytes())
    arrays = {name: value.numpy() for name, value in state.items()}
    return {
        "zip": torch_bytes(state),
        "legacy": torch_bytes(state, _use_new_zipfile_serialization=False),
        "safetensors": safetensors.numpy.save(arrays),
        "npz": saved(np.savez, **arrays),
        "onnx": gru_model().SerializeToString(),
        "keras": keras2["settings.keras"],
        "h5": keras2["settings.h5"],
        "tfjs": (DATA / "tfjs/model.json").read_bytes(),
    }


@pytest.fixture
def path(tmp_path):
    """A model's file, in a folder that has the shard of the TensorFlow.js model."""
    return shutil.copytree(DATA / "tfjs", tmp_path / "folder") / "model.json"


@pytest.mark.parametrize("form", FORMS)
def test_a_file_cut_anywhere_is_called_truncated(form, sound, path):
    assert fr.interop.load(written(path, sound[form]))
    for end in [1, 5, 20, *np.linspace(50, len(sound[form]) - 1, 10, dtype=int)]:
        assert_refused(written(path, sound[form][:end]), "truncated")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (LFS_POINTER.decode().encode("utf-16"), "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html><html>", "a web page"),
        (b"hello, world", "not a safetensors, npz"),
        (gzip.compress(b"weights", mtime=0), "unpack it"),
        (zipped({"model.onnx": b""}), "such as 'model.onnx'; unpack it"),
        (zipped({"m/data.pkl": b"N."}, zipfile.ZIP_BZIP2), "other than deflate"),
        (zipped({"m/archive_format": b"pt2"}), "torch.export"),
        (pickle.dumps({"a": 1}), "plain pickle"),
        (saved(np.save, np.ones(3)), "one unnamed array"),
        (saved(np.savez, model={"a": 1}), "only pickled objects"),
        (saved(np.savez, head=np.ones(3)), r"no recurrent layer among its 1 tensor \(such as 'head'\)"),
        (onnx_model([make_node("Relu", "X", "Y")], {}).SerializeToString(), "no recurrent layer"),
        (b'{"class_name": "Sequential"}', "no `weightsManifest`"),
        (b'{"weightsManifest": [], "modelTopology": {"node": []}}', "graph model"),
        (b"\n{\n\x01x\x12\x0bPlaceholder", r"TensorFlow graph \(.pb\).*\.keras"),
        (b"\x08\x01\x12\x81\x02\n\x10", "TensorFlow SavedModel.*tf2onnx"),
        (b"\x08\x04\x12\x20\n\x10", "Core ML"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"```json\n{}\n```", "code fence"),
        (b"GGUF\x03", "GGUF"),
        (b"\x81\xa6params", "Flax msgpack.*from_module"),
        (zipped({"data": b"{}", "policy.pth": b""}), "Stable-Baselines3.*pass its policy.pth"),
        (zipped({"m/saved_model.pb": b"", "m/variables/variables.index": b""}), "TensorFlow SavedModel"),
        (zipped({"config.json": b"{}", "model.weights.json": b"{}"}), "Keras model with sharded"),
        (b'{"metadata": {}, "weight_map": {}}', "index of a sharded checkpoint"),
        (b'{"rnn.weight_ih_l0": [[1]]}', "state dict as JSON"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named(content, message, path):
    assert_refused(written(path, content), message)


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        fr.interop.load(tmp_path / "absent.onnx")
    assert_refused(tmp_path, "a folder with no model.json")


def test_a_tensorflow_checkpoint_and_a_saved_model_are_named(tmp_path):
    assert_refused(written(tmp_path / "ckpt-3.index", b"\0\0\x06"), "TensorFlow checkpoint.*load_checkpoint")
    assert_refused(tmp_path, "TensorFlow checkpoint")
    assert_refused(written(tmp_path / "saved_model.pb", b"").parent, "TensorFlow SavedModel")


def test_a_shard_that_is_short_a_pointer_or_missing(path):
    shard = path.with_name("weights.bin")
    written(shard, shard.read_bytes()[:-4])
    assert_refused(path, "hold 1,508 bytes, but the manifest declares 1,512")
    written(shard, LFS_POINTER)
    assert_refused(path, "weights.bin' is a Git LFS pointer")
    shard.unlink()
    assert_refused(path, "weights.bin', which is missing")


def test_a_config_that_does_not_fit_its_weights(path):
    written(path, path.read_bytes().replace(b'"units":4', b'"units":5'))
    assert_refused(path, r"layer 'lstm_LSTM1': recurrent_kernel must have shape \(5, 20\)")


@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
def test_a_path_in_a_file_stays_in_its_folder(route, path, tmp_path):
    outside = path.with_name("weights.bin").rename(tmp_path / "outside.bin")
    path.with_name("link").symlink_to(outside)
    name = {"parent": "../outside.bin", "absolute": str(outside), "link": "link"}[route]
    assert_refused(
        written(path, path.read_bytes().replace(b'"./weights.bin"', json.dumps(name).encode())), "outside its"
    )

    model = gru_model()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], name)
    assert_refused(written(path, model), "outside its folder")


def test_a_download_caches_links_into_one_folder_are_followed(path, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.json", "weights.bin"):
        (snapshot / name).symlink_to(path.with_name(name))
    assert len(fr.interop.load(snapshot)) == 4


def test_sizes_written_with_a_point_are_sizes(sound, path):
    assert len(fr.interop.load(written(path, sound["tfjs"].replace(b"[3,16]", b"[3.0,16.0]")))) == 4


def test_declared_sizes_are_checked_before_anything_is_allocated(sound, path):
    members = unzipped(sound["npz"])
    header = saved(np.lib.format.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": (10**13,)})
    model = gru_model()
    model.graph.initializer[0].dims[0] = 10**12
    repeated = {"weight_ih": torch.ones(1).expand(10**6, 10**6), "weight_hh": torch.ones(1, 1)}
    inflated = bytearray(zipped({"m/data.pkl": b"N."}))
    struct.pack_into("<I", inflated, inflated.index(b"PK\x01\x02") + 24, 2**31)
    for content in (
        zipped(members | {"weight_ih_l0.npy": header}),
        model,
        torch_bytes(repeated),
        bytes(inflated),
        sound["tfjs"].replace(b"[3,16]", b"[300000,1600000]"),
    ):
        assert_refused(written(path, content), "passes the limit of 268,435,456")


def test_a_tensor_may_not_reach_past_its_storage(sound, path):
    members = {name: data[:-4] if name.endswith("data/0") else data for name, data in unzipped(sound["zip"]).items()}
    assert_refused(written(path, zipped(members)), "'weight_ih_l0' reaches past the end")


def test_nesting_is_limited(path, monkeypatch):
    deep, wide, config = [], [], {"class_name": "Dense", "config": {}}
    for _ in range(40):
        deep, config = [deep], {"class_name": "Sequential", "config": {"layers": [config]}}
    for _ in range(30):
        wide = [wide, wide]
    assert_refused(written(path, torch_bytes(deep)), "deeper than the limit of 32")
    model = {"modelTopology": config, "weightsManifest": []}
    assert_refused(written(path, json.dumps(model).encode()), "deeper than the limit of 32")
    monkeypatch.setattr(fr.interop.files.pickle, "MAX_OPERATIONS", 10_000)
    assert_refused(written(path, torch_bytes(wide)), "unfolds to more than the limit")
    assert_refused(written(path, torch_bytes(list(range(10_000)))), "limit of 10,000 operations")


def test_functions_that_would_unfold_without_end(path):
    def calls(level):
        return [make_node(f"F{level}", "X", output, domain="local") for output in "YZ"]

    opsets = gru_model().opset_import
    functions = [onnx.helper.make_function("local", f"F{n}", "X", "Y", calls(n + 1), opsets) for n in range(30)]
    assert_refused(written(path, onnx_model(calls(0), {}, functions=functions)), "passes the limit")


def test_names_from_a_file_cannot_act_on_a_terminal(path):
    name = "\x1b]0;title\x07\n\u202e\x9b"
    written(path, saved(np.savez, **{f"{name}.weight_{side}": np.ones((2, 2)) for side in ("ih", "hh")}))
    lines = fr.interop.describe(path).split("\n")
    assert len(lines) == 3
    assert all(line.isprintable() for line in lines)
    assert_refused(written(path, saved(np.savez, **{f"{name}.weight_ih": np.ones((2, 2))})), "missing")


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        start, other = rng.integers(len(content), size=2)
        pieces = [rng.bytes(1), b"", b"\xff" * 4, content[other : other + rng.integers(1, 9)]]
        content[start : start + rng.choice([0, 1, 1, 4])] = pieces[rng.integers(4)]
    return bytes(content)


def mutated_json(value, rng):
    if isinstance(value, (dict, list)) and value and rng.random() < 0.93:
        key = list(value if isinstance(value, dict) else range(len(value)))[rng.integers(len(value))]
        value[key] = mutated_json(value[key], rng)
        return value
    return [None, -1, 0, 10**30, 1.5, "", "LSTM", "../x", [], [[]], {}, True][rng.integers(12)]


def fuzzed(form, content, rng):
    if form == "tfjs":
        return json.dumps(mutated_json(json.loads(content), rng)).encode()
    if form not in ("zip", "npz", "keras"):
        return mutated(content, rng)
    # The change goes inside the zip, where its checksums would otherwise stop it.
    members = unzipped(content)
    name = next(name for name in members if name.endswith((".pkl", ".npy", "config.json")))
    return zipped(members | {name: fuzzed("tfjs" if form == "keras" else "", members[name], rng)}, zipfile.ZIP_STORED)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", [form for form in FORMS if form != "h5"])
def test_a_fuzzed_file_loads_or_gets_one_line(form, sound, path):
    rng, refusals = np.random.default_rng(0), []
    for _ in range(60 if form == "keras" else 300):
        written(path, fuzzed(form, sound[form], rng))
        try:
            layers = fr.interop.load(path)
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert all(isinstance(layer, fr.Layer) and params for layer, params in layers.values())
    assert refusals
    assert all(message.startswith(str(path)) and message.isprintable() for message in refusals)


@pytest.mark.parametrize(("form", "module", "extra"), [("onnx", "onnx", "onnx"), ("keras", "h5py", "keras")])
def test_a_missing_extra_is_named_with_its_command(form, module, extra, sound, path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'funcrnn\[{extra}\]'"):
        fr.interop.load(written(path, sound[form]))


def test_reading_pytorchs_file_imports_no_framework_and_no_extra(sound, path):
    heavy = {"torch", "keras", "tensorflow", "onnx", "h5py", "flax", "equinox", "haiku"}
    script = f"import sys, funcrnn as fr; fr.interop.load(sys.argv[1]); print({heavy} & set(sys.modules))"
    command = [sys.executable, "-c", script, written(path, sound["zip"])]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"


def test_our_own_file_points_to_our_own_reader(path):
    fr.save(path, {"w": np.ones(2)})
    assert_refused(path, "read it with `fr.load`")
    assert list(fr.interop.tensors(path)) == ["params/w"]


@pytest.mark.parametrize(("form", "why"), [("zip", "PyTorch.*no architecture"), ("onnx", "operators, not layers")])
def test_a_file_without_an_architecture_shows_the_way(form, why, sound, path):
    with pytest.raises(ValueError, match=rf"{why}.*`fr\.interop\.load`.*`fr\.stack`"):
        fr.interop.load_model(written(path, sound[form]))
