import numpy as np
import pytest
from onnx.helper import make_node

import funcrnn as fr
from tests.interop.helpers import assert_refused, onnx_graph, onnx_model, onnx_weights, written

GRU = make_node("GRU", "XWRB", "Y", "encoder", hidden_size=4)
BODY = onnx_graph([make_node("MatMul", ["h", "U"], ["new"], "inside")], {})
CONSTANTS = onnx_weights("GRU") | {"U": np.eye(4, dtype="f"), "size": np.int64([-1, 4]), "half": np.float32(0.5)}
RECURRENCES = {
    "Scan": [make_node("Scan", ["X", "Y"], ["Z"], "decoder", body=BODY, num_scan_inputs=1)],
    "Loop": [make_node("Loop", ["", "", "X"], ["Z"], "decoder", body=BODY)],
    "QuantGRU": [make_node("QuantGRU", ["X", "U"], ["Z"], "decoder", domain="local")],
    "unrolled": [make_node("MatMul", "XU", "a"), make_node("Tanh", "a", "b"), make_node("Gemm", "bU", "c", "decoder")],
}


@pytest.mark.parametrize("kind", RECURRENCES)
def test_another_kind_of_recurrence_is_named(kind, tmp_path):
    path = written(tmp_path / "m", onnx_model([GRU, *RECURRENCES[kind]], CONSTANTS))
    with pytest.warns(UserWarning, match=f"'decoder': it is left out.*{kind}"):
        assert list(fr.interop.load(path)) == ["encoder"]
    assert "'decoder': not read" in fr.interop.describe(path)
    assert_refused(written(path, onnx_model(RECURRENCES[kind], CONSTANTS)), f"'decoder' cannot be read.*{kind}")


@pytest.mark.filterwarnings("error")
def test_nodes_with_weights_are_listed_and_others_are_not(tmp_path):
    nodes = [
        make_node("Reshape", ["Y", "size"], "a"),
        make_node("Mul", ["a", "half"], "b"),
        make_node("Transpose", "U", "V"),
        make_node("MatMul", "bV", "c", "head"),
        make_node("MatMul", "XV", "d"),
        make_node("Scan", "X", "e", "map", body=BODY, num_scan_inputs=1),
    ]
    path = written(tmp_path / "m", onnx_model([GRU, *nodes], CONSTANTS))
    assert list(fr.interop.load(path)) == ["encoder"]
    listed = [f"{name!r}: not read (MatMul: U)" for name in ("head", "matmul_1", "inside")]
    assert fr.interop.describe(path).split("\n")[2:] == listed
