"""The values in an ONNX graph that do not depend on its inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files.source import LazyArray, ModelFile, check_count, check_depth, require

MAX_CHAIN = 100
_TRIAL_SIZES, _TRIAL_RANK = (2, 3), 5

# Each costs about as much as its inputs and its result, whose sizes are counted before it runs.
_OPERATORS = {
    *("Constant", "ConstantOfShape", "Identity", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear", "Shape"),
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Concat", "Slice", "Split", "Gather", "Expand"),
    *("Tile", "Pad", "Range", "Where", "Equal", "Clip", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Pow", "Sqrt"),
    *("Reciprocal", "Exp", "Tanh", "Sigmoid", "Relu", "Min", "Max", "ReduceL2", "ReduceSum", "MatMul", "Gemm"),
    *("Log", "Sin", "Cos", "Softplus", "Softsign", "Softmax", "Elu", "LeakyRelu", "HardSigmoid", "Sign", "Floor"),
}
# How many of their first operands these read the values of. The others give only sizes.
_VALUE_OPERANDS = {"Shape": 0, "Size": 0, "ConstantOfShape": 0, "ConstantFill": 0, "Expand": 1, "Tile": 1, "Reshape": 1}
_VALUE_OPERANDS |= {"CastLike": 1}


def import_onnx() -> Any:
    return require("onnx", "Reading or writing ONNX", "'funcrnn[onnx]'")


class NotConstant(Refusal):
    """The value cannot be computed here."""


@dataclasses.dataclass
class GraphScope:
    """One graph, which also sees the values of the graphs around it."""

    source: ModelFile
    opset: int
    graph: Any
    outer: GraphScope | None = None

    def __post_init__(self) -> None:
        self._inputs = {value.name for value in self.graph.input}
        self._makers: Any = {output: node for node in self.graph.node for output in node.output}
        self._values: dict[tuple[str, int | None], np.ndarray] = {}
        tensors = {tensor.name: tensor for tensor in self.graph.initializer}
        for name, node in self._makers.items():
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                tensors[name] = node.attribute[0].t
        self.stored: dict[str, LazyArray] = {
            name: LazyArray(_array, self.source, name, tensor)
            for name, tensor in tensors.items()
            if tensor.data_type != tensor.STRING
        }
        self.weights = [name for name, t in tensors.items() if t.dims and t.data_type not in (t.INT64, t.INT32, t.BOOL)]
        check_count(len(self.stored), "tensors")

    def walk(self, depth: int = 0) -> Iterator[tuple[GraphScope, Any]]:
        """Every node in order, with those of a subgraph after the node that holds it. None announces a scope."""
        check_depth(depth)
        yield self, None
        for node in self.graph.node:
            yield self, node
            for graph in subgraphs(node):
                yield from GraphScope(self.source, self.opset, graph, self).walk(depth + 1)

    def reads_inputs(self, name: str) -> bool:
        """Whether a value comes from the values of the graph's inputs, and not just from their sizes."""
        pending, seen = [name], set()
        while pending:
            name = pending.pop()
            if name in seen or name in self.stored:
                continue
            seen.add(name)
            if name in self._makers:
                pending += _values_read(self._makers[name])
            elif name and (name in self._inputs or self.outer is None or self.outer.reads_inputs(name)):
                return True
        return False

    def values(self, name: str) -> list[np.ndarray]:
        """A constant alone. Or, of a value that takes only sizes from the inputs, what it is for two trial sizes.

        Exporters repeat a first state for each row of the batch, and may cut the gates apart by its shape.
        """
        try:
            return [self._value(name, None, 0)]
        except NotConstant:
            return [self._value(name, size, 0) for size in _TRIAL_SIZES]

    def constant(self, name: str) -> np.ndarray:
        value, *others = self.values(name)
        if not all(np.array_equal(value, other) for other in others):
            raise NotConstant(f"{name!r} depends on the size of an input; fold the model's constants first")
        return value

    def _value(self, name: str, size: int | None, depth: int) -> np.ndarray:
        key = name, None if name in self.stored else size
        if key in self._values:
            return self._values[key]
        if depth > MAX_CHAIN:
            raise NotConstant(f"{name!r} comes from a cycle, or from more than the limit of {MAX_CHAIN} nodes in a row")
        if name in self.stored:
            self._values[key] = self.stored[name]()
        elif name in self._makers:
            node = self._makers[name]
            results = self._results(node, size, depth + 1)
            self._values |= {(output, size): result for output, result in zip(node.output, results, strict=True)}
        elif self.outer is not None and name not in self._inputs:
            return self.outer._value(name, size, depth + 1)
        else:
            raise NotConstant(f"{name!r} is an input of the graph, not a constant; export with the weights included")
        return self._values[key]

    def _results(self, node: Any, size: int | None, depth: int) -> list[np.ndarray]:
        inputs: dict[str, np.ndarray] = {}
        try:
            for name in filter(None, node.input):
                inputs[name] = self._value(name, size, depth)
            return self._run(node, inputs)
        except NotConstant:
            if size and node.op_type == "Shape":
                return self._run(node, {node.input[0]: np.zeros([size] * _TRIAL_RANK, np.float32)})
            if size and node.op_type == "Expand" and inputs:  # it may already have the rows of a fixed batch
                return [inputs[node.input[0]]]
            raise

    def _run(self, node: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        if node.op_type == "ConstantFill" and not any(attribute.f for attribute in node.attribute):
            node = import_onnx().helper.make_node("ConstantOfShape", node.input, node.output)  # its name from opset 9
        refusal = f"{node.output[0]!r} comes from a {node.op_type} node; fold the model's constants first"
        if node.op_type not in _OPERATORS or node.domain not in ("", "ai.onnx"):
            raise NotConstant(refusal)
        from onnx.reference import ReferenceEvaluator

        onnx = import_onnx()
        plain = onnx.helper.make_node(node.op_type, node.input, node.output)
        plain.attribute.extend(node.attribute)
        # Given a bare node, the evaluator ignores `opsets` and runs the newest version of the operator.
        graph = onnx.GraphProto(node=[plain], output=map(onnx.helper.make_empty_tensor_value_info, node.output))
        opset = max(self.opset, 19) if node.op_type == "DequantizeLinear" else self.opset  # the oldest that it has
        try:
            self._reserve(node, inputs)
            return [np.asarray(each) for each in ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs)]
        except Refusal:
            raise
        except (onnx.shape_inference.InferenceError, ValueError, IndexError, RuntimeError, TypeError) as error:
            raise NotConstant(f"{refusal}, if it is sound ({error})") from error

    def _reserve(self, node: Any, inputs: dict[str, np.ndarray]) -> None:
        onnx = import_onnx()
        for attribute in node.attribute:
            if attribute.HasField("sparse_tensor") or attribute.t.data_location == attribute.t.EXTERNAL:
                raise Refusal(f"{node.output[0]!r} is sparse or kept in another file; fold the model's constants first")
        types = {
            name: onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in inputs.items()
        }
        small = {name: onnx.numpy_helper.from_array(array) for name, array in inputs.items() if array.size <= 1024}
        schema, opsets = onnx.defs.get_schema(node.op_type, self.opset), [onnx.helper.make_opsetid("", self.opset)]
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, small, opset_imports=opsets)
        for name in node.output:
            tensor = inferred[name].tensor_type
            if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
                raise NotConstant(f"the size of {name!r} cannot be told in advance; fold the model's constants first")
            itemsize = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
            self.source.reserve(name, [dim.dim_value for dim in tensor.shape.dim], itemsize)
        for name, array in inputs.items():
            self.source.reserve(name, [array.nbytes])


def subgraphs(node: Any) -> list[Any]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def _values_read(node: Any) -> list[str]:
    """With those that its subgraphs take from around them."""
    read = list(node.input[: _VALUE_OPERANDS.get(node.op_type)])
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read += [name for inner in graph.node for name in _values_read(inner) if name not in own]
    return read


def _array(source: ModelFile, name: str, tensor: Any) -> np.ndarray:
    onnx = import_onnx()
    size = source.reserve(name, list(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
    if tensor.data_location == tensor.EXTERNAL:
        where = {entry.key: entry.value for entry in tensor.external_data}
        length = min(size, int(where.get("length", size)))
        with source.beside(where["location"]).open("rb") as file:
            file.seek(int(where.get("offset", 0)))
            data = file.read(max(length, 0))
        if len(data) != length:
            raise Refusal(f"its file {where['location']!r} ends before {name!r} does; it is truncated")
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
    return np.array(onnx.numpy_helper.to_array(tensor))
