import json
import pathlib

import numpy as np
import onnx
import pytest

import funcrnn as fr
from funcrnn import cli
from funcrnn.cli import language_model
from tests.interop.c.build import Built
from tests.interop.helpers import XS, assert_onnx_agrees
from tests.support import assert_close, random_params

TRAINED = pathlib.Path(__file__).parents[1] / "interop" / "data" / "tfjs"


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (cli.main(["export", *map(str, arguments), "--to", "onnx"]), *capsys.readouterr())


def test_a_saved_model(export):
    layer = fr.stack(fr.mgu(2), fr.last())
    fr.save_model("ours.safetensors", layer, params := random_params(layer, XS))
    status, out, _ = export("ours.safetensors")
    assert (status, out.splitlines()[:3]) == (
        0,
        ["wrote ours.onnx", "input x (batch, time, 3)", "input state.mgu_0 (batch, 2)"],
    )
    assert export("ours.safetensors", "--lengths", "--no-state")[0] == 0
    assert_onnx_agrees(onnx.load("ours.onnx"), layer, params, XS, lengths=np.int32([5, 1]))
    fr.save_model("stock", fr.gru(2), random_params(fr.gru(2), XS))
    assert export("stock", "--scan")[0] == 0
    assert "Scan" in [node.op_type for node in onnx.load("stock.onnx").graph.node]


def test_a_language_model_from_the_train_command(export):
    layer, tokens = language_model.Recipe(hidden=2, embedding=2).model(3), np.int32([[0, 2, 1]])
    metadata = {"recipe": {"hidden": 2, "embedding": 2}, "alphabet": "abc"}
    fr.save("text", params := random_params(layer, tokens), metadata=metadata)
    assert export("text", "--no-state", "--out", "other")[0] == 0
    assert_onnx_agrees(onnx.load("other"), layer, params, tokens)


def test_another_frameworks_model(export):
    assert export(TRAINED, "--no-state")[0] == 0
    xs = np.float32(json.loads((TRAINED / "outputs.json").read_text())["xs"])
    assert_onnx_agrees(onnx.load("tfjs.onnx"), *fr.interop.load_model(TRAINED), xs)


def test_it_overwrites_no_other_file_and_names_what_it_lacks(export):
    fr.save_model("model", fr.gru(2), params := random_params(fr.gru(2), XS))
    status, _, err = export("model", "--out", "model")
    assert status == 1 and "no export of funcrnn's" in err and fr.load_model("model")
    fr.save("bare", params)
    assert "no architecture" in export("bare")[2]
    assert "absent: No such file" in export("absent")[2]


def test_to_c(export, capsys):
    layer = fr.stack(fr.mgu(2), fr.last())
    fr.save_model("2 ways-é.safetensors", layer, params := random_params(layer, XS))
    assert cli.main(["export", "2 ways-é.safetensors", "--to", "c"]) == 0
    assert capsys.readouterr().out.startswith(
        "wrote model_2_ways.h and model_2_ways.c\nx          float, shape (3)\ny          float, shape (2)\nConstants"
    )
    assert cli.main(["export", "2 ways-é.safetensors", "--to", "c", "--out", "a/b", "--name", "model"]) == 0
    ys = np.asarray(fr.unroll(fr.mgu(2), params["mgu_0"], XS[0])[0])
    assert_close(Built(pathlib.Path("a/b").resolve(), "-O0")(XS[0], ys), ys)
    pathlib.Path("mine.c").write_text("int main;")
    assert cli.main(["export", "2 ways-é.safetensors", "--to", "c", "--name", "mine"]) == 1
    assert "did not write it" in capsys.readouterr().err
    assert [path.read_text() for path in pathlib.Path().glob("mine.*")] == ["int main;"]
