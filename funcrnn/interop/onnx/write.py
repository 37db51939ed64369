"""Writes a network as an ONNX graph. Inside it, sequences are (T, B, ...), the only layout that onnxruntime runs."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from funcrnn.interop.errors import Refusal, about, warn
from funcrnn.interop.files.source import unused_name
from funcrnn.interop.network.recurrence import (
    Backwards,
    BothDirections,
    Chain,
    Feedforward,
    Network,
    Recurrence,
    leaves,
    name_of,
)
from funcrnn.interop.onnx import layout
from funcrnn.interop.onnx.constants import import_onnx
from funcrnn.layers.activation import Activation

OPSET, IR_VERSION = 17, 8

_MERGES = {"sum": "Add", "mean": "Mean", "product": "Mul"}
_PLAIN_ACTIVATIONS = {"identity": "Identity", "softmax": "Softmax", "exp": "Exp", "selu": "Selu"}

Path = tuple[str, ...]


def onnx_model(network: Network, *, lengths: bool, takes_state: bool) -> Any:
    arrays = [each.w if isinstance(each, Recurrence) else each.arrays.get("w") for each in leaves(network)]
    if any(jax.dtypes.result_type(array) == np.float64 for array in arrays if array is not None):
        warn("the ONNX model computes in float32, not float64; cast the parameters to float32 to get the same outputs")
    graph = _OnnxWriter(lengths, takes_state)
    x = graph.declare_input(network)
    y = graph.without_padding(graph.run(network, x, (), backwards=False))
    graph.node("Transpose", [y], ["y"], perm=[1, 0, 2])
    graph.outputs.insert(0, graph.value("y", np.float32, ["batch", "time", graph.width]))
    helper = graph.onnx.helper
    return helper.make_model(
        helper.make_graph(graph.nodes, "funcrnn", graph.inputs, graph.outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="funcrnn",
    )


class _OnnxWriter:
    def __init__(self, lengths: bool, takes_state: bool) -> None:
        self.onnx, self.takes_state = import_onnx(), takes_state
        self.lengths = "lengths" if lengths else ""
        self.nodes, self.constants, self.inputs, self.outputs = [], [], [], []
        self.width: int | None = None  # of the last sequence written; None for token ids
        self._names: set[str] = set()

    def value(self, name: str, dtype: Any, shape: list[Any]) -> Any:
        helper = self.onnx.helper
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    def fresh(self, stem: str) -> str:
        name = unused_name(stem, self._names)
        self._names.add(name)
        return name

    def constant(self, stem: str, array: Any) -> str:
        array = np.asarray(array)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(self.onnx.numpy_helper.from_array(array, self.fresh(stem)))
        return self.constants[-1].name

    def node(self, operator: str, inputs: list[Any], outputs: list[str] | None = None, **attributes: Any) -> str:
        """An input that is not a name is a small constant."""
        names = [name if isinstance(name, str) else self.constant("constant", name) for name in inputs]
        outputs = outputs or [self.fresh(operator)]
        self.nodes.append(self.onnx.helper.make_node(operator, names, outputs, **attributes))
        return outputs[0]

    def declare_input(self, network: Network) -> str:
        first = next((leaf for leaf in leaves(network) if isinstance(leaf, Recurrence) or leaf.arrays), None)
        if first is None:
            raise Refusal("the layer has no weights, so the width of its input is unknown")
        if first.kind != "embedding":
            self.width = len(first.w if isinstance(first, Recurrence) else first.arrays["w"])
        shape = ["batch", "time", self.width] if self.width else ["batch", "time"]
        self.inputs.append(self.value("x", np.float32 if self.width else np.int64, shape))
        if self.lengths:
            self.inputs.append(self.value("lengths", np.int32, ["batch"]))
        return self.without_padding(self.node("Transpose", ["x"], perm=[1, 0, 2][: len(shape)]))

    def without_padding(self, x: str) -> str:
        if not self.lengths:
            return x
        steps = self.node("Range", [0, self.node("Gather", [self.node("Shape", [x]), 0]), 1])
        counts = self.node("Less", [self.node("Unsqueeze", [steps, [1]]), self._long_lengths()])
        if self.width is None:
            return self.node("Where", [counts, x, 0])
        return self.node("Where", [self.node("Unsqueeze", [counts, [2]]), x, 0.0])

    def _long_lengths(self) -> str:
        return self.node("Cast", [self.lengths], to=self.onnx.TensorProto.INT64)

    def run(self, network: Network, x: str, path: Path, *, backwards: bool) -> str:
        match network:
            case Chain(members):
                for name, member in members.items():
                    with about(f"member {name!r}"):
                        x = self.run(member, x, (*path, name), backwards=backwards)
                return x
            case Backwards(inner, running_order, padding):
                if padding and self.lengths:
                    warn(
                        "with `lengths`, the ONNX model starts each row of `go_backwards`'s outputs at step 0, "
                        "as `fr.reverse(cell, running_order=True)` does; for Keras's order, export without `lengths`"
                    )
                y = self.run(inner, x, path, backwards=not backwards)
                return self._flipped(y) if running_order else y
            case BothDirections():
                return self._pair(network, x, path, backwards)
            case Recurrence():
                return self._recurrent({path: network}, x, path, backwards)[0]
            case Feedforward():
                return self._stateless(network, x, path)

    def _flipped(self, x: str) -> str:
        if self.lengths:
            return self.node("ReverseSequence", [x, self._long_lengths()])
        return self.node("Slice", [x, [-1], [np.iinfo(np.int64).min], [0], [-1]])

    def _pair(self, pair: BothDirections, x: str, path: Path, backwards: bool) -> str:
        if pair.merge != "concat" and pair.merge not in _MERGES:
            raise Refusal(
                f"ONNX cannot express the function {pair.merge!r} as a merge; use concat, sum, mean or product"
            )
        members: dict[Path, Any] = {(*path, "forward"): pair.forward, (*path, "backward"): pair.backward}
        if not backwards and layout.fit_one_node(pair):
            ys = self._recurrent(members, x, path, backwards)
            widths = [self.width or 0] * 2
        else:
            ys, widths, before = [], [], self.width
            for flip, (own_path, member) in enumerate(members.items()):
                self.width = before
                ys.append(self.run(member, x, own_path, backwards=backwards != bool(flip)))
                widths.append(self.width or 0)
        if pair.merge != "concat":
            return self.node(_MERGES[pair.merge], ys)
        self.width = sum(widths)
        return self.node("Concat", ys, axis=2)

    def _recurrent(self, cells: dict[Path, Recurrence], x: str, path: Path, backwards: bool) -> list[str]:
        """One node, and each of its directions' outputs."""
        node = layout.to_node(list(cells.values()), backwards=backwards)
        first = next(iter(cells.values()))
        self._resize(len(first.w), first.size)
        name = self.fresh(".".join(path) or first.kind)
        weights = {role: self.constant(f"{name}.{role}", array) for role, array in node.weights.items()}
        parts = [("h",), ("c",)] if first.kind == "lstm" else [()]
        states = [[".".join(("state", *own_path, *part)) for own_path in cells] for part in parts]
        for leaf in (leaf for each in states for leaf in each if not self.takes_state):
            shape = self.node("Concat", [self.node("Shape", ["x"], end=1), [first.size]], axis=0)
            self.node("ConstantOfShape", [shape], [leaf])
        initial = [self.node("Concat", [self.node("Unsqueeze", [s, [0]]) for s in each], axis=0) for each in states]
        inputs = [x, weights["W"], weights["R"], weights.get("B", ""), self.lengths, *initial]
        y, *final = (self.fresh(f"{name}.{output}") for output in ("Y", "Y_h", "Y_c")[: 1 + len(parts)])
        peepholes = [weights["P"]] if "P" in weights else []
        self.node(node.operator, inputs + peepholes, [y, *final], name=name, **node.attributes)
        for direction in range(len(cells)):
            for names, stacked in zip(states, final, strict=True):
                self._state(names[direction], self.node("Gather", [stacked, direction]), first.size)
        return [self.node("Gather", [y, direction], axis=1) for direction in range(len(cells))]

    def _state(self, name: str, final: str, size: int) -> None:
        if self.lengths:  # onnxruntime zeroes the state of a row with no steps
            moved = self.node("Greater", [self.node("Unsqueeze", [self._long_lengths(), [1]]), 0])
            final = self.node("Where", [moved, final, name])
        self.node("Identity", [final], [f"next_{name}"])
        if self.takes_state:
            self.inputs.append(self.value(name, np.float32, ["batch", size]))
        self.outputs.append(self.value(f"next_{name}", np.float32, ["batch", size]))

    def _resize(self, expected: int | None, width: int) -> None:
        if expected != self.width:
            takes, gets = (f"{size} features" if size else "token ids" for size in (expected, self.width))
            raise Refusal(f"its weights take {takes}, but it is given {gets}; are these the layer's own parameters?")
        self.width = width

    def _stateless(self, layer: Feedforward, x: str, path: Path) -> str:
        names = {key: self.constant(".".join((*path, key)), array) for key, array in layer.arrays.items()}
        if layer.kind == "embedding":
            self._resize(None, layer.arrays["w"].shape[1])
            return self.node("Gather", [names["w"], x])
        if layer.kind == "affine":
            self._resize(*layer.arrays["w"].shape)
            y = self.node("MatMul", [x, names["w"]])
            return self.node("Add", [y, names["b"]]) if "b" in names else y
        return x if layer.activation is None else self._activation(layer.activation, x)

    def _activation(self, activation: Activation, x: str) -> str:
        if activation.name in _PLAIN_ACTIVATIONS and activation.clip is None:
            return self.node(_PLAIN_ACTIVATIONS[activation.name], [x])
        if activation.name in ("affine", "scaled_tanh"):
            raise Refusal(f"ONNX cannot express the activation {name_of(activation)} outside a recurrent node")
        (operator,) = layout.activation_attributes([activation])["activations"]
        constants = {"alpha": activation.alpha, "beta": activation.beta}
        return self.node(operator, [x], None, **{name: value for name, value in constants.items() if value is not None})
