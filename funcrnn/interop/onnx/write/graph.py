"""An ONNX graph under construction. Every floating type is float32 in it, and any size may be symbolic."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.onnx.constants import import_onnx, subgraphs

_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_FUNCTIONS = {"mod": "Mod", "max": "Max", "min": "Min"}


@dataclasses.dataclass(frozen=True)
class OnnxValue:
    """A named tensor.

    Attributes:
        unexpanded: a smaller tensor that broadcasts to this one.
        known: computes the value, if it depends on no input.
    """

    name: str
    shape: tuple[Any, ...]
    dtype: Any
    unexpanded: str | None = None
    known: Callable[[], Any] | None = None


def stored_type(dtype: Any) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    if not jnp.issubdtype(dtype, jnp.integer) and not jnp.issubdtype(dtype, jnp.bool_):
        raise Refusal(f"ONNX cannot express values of the type {dtype}")
    return np.dtype(dtype)


def type_code(dtype: Any) -> int:
    return import_onnx().helper.np_dtype_to_tensor_dtype(stored_type(dtype))


def wide_type(dtype: Any) -> np.dtype:
    """onnxruntime lacks many operators for flags and for narrow or unsigned integers. Those run in this type."""
    dtype = stored_type(dtype)
    return dtype if dtype.name in ("float32", "uint64") else np.promote_types(dtype, np.int32)


class OnnxGraph:
    def __init__(self) -> None:
        self.onnx = import_onnx()
        self.nodes: list[Any] = []
        self._outermost = self.nodes
        self._constants: dict[Any, Any] = {}
        self._sizes: dict[Any, str] = {}
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        """The names of inputs and outputs have no colon, so none of these is one of theirs."""
        self._counts[stem] += 1
        return f"{stem}:{self._counts[stem] - 1}"

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.node_of(1, operator, *inputs, **attributes)[0]

    def node_of(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """A node with `count` outputs. An input is a value, a name, a list of sizes, or a constant."""
        names, outputs = list(map(self._name_of, inputs)), [self.fresh(operator) for _ in range(count)]
        if "name" in attributes:  # which must be unique too
            attributes["name"] = self.fresh(attributes["name"]).removesuffix(":0")
        self.nodes.append(self.onnx.helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def cast(self, x: Any, dtype: Any) -> str:
        if isinstance(x, OnnxValue) and stored_type(x.dtype) == stored_type(dtype):
            return x.name
        return self.node("Cast", x, to=type_code(dtype))

    def widened(self, x: Any, dtype: Any) -> Any:
        """From `dtype` to its `wide_type`."""
        return x if wide_type(dtype) == stored_type(dtype) else self.cast(x, wide_type(dtype))

    def narrowed(self, x: Any, dtype: Any) -> Any:
        """Back to `dtype` from its `wide_type`. An integer wraps around, as in JAX."""
        return x if wide_type(dtype) == stored_type(dtype) else self.cast(x, dtype)

    def constant(self, array: Any, stem: str = "constant") -> str:
        array = np.asarray(array)
        array = array.astype(stored_type(array.dtype))
        key = stem, array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.onnx.numpy_helper.from_array(array, self.fresh(stem))
        return self._constants[key].name

    def define_size(self, symbol: str, source: str, axis: int) -> None:
        self._sizes.setdefault(symbol, self.node("Shape", source, start=axis, end=axis + 1))

    def sizes(self, sizes: Sequence[Any]) -> str:
        """A vector of int64. JAX's symbolic sizes print as Python expressions, which is how they are read."""
        if all(isinstance(size, int | np.integer) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        texts = tuple(str(size).replace("^", "**") for size in sizes)
        if texts not in self._sizes:
            with self._adding_to(self._outermost):
                parts = [self._size(ast.parse(text, mode="eval").body) for text in texts]
                self._sizes[texts] = self.node("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
        return self._sizes[texts]

    def scalar(self, size: Any) -> str:
        return self.node("Squeeze", [size], [0])

    def declared(self, name: str, shape: Sequence[Any], dtype: Any) -> Any:
        shape = [int(size) if isinstance(size, int | np.integer) else str(size) for size in shape]
        return self.onnx.helper.make_tensor_value_info(name, type_code(dtype), shape)

    def subgraph(self, inputs: Sequence[Any], body: Callable[..., Sequence[OnnxValue]]) -> Any:
        """`body` is given a value shaped like each of `inputs`, and may read any value from around it."""
        arguments = [OnnxValue(self.fresh("argument"), like.shape, like.dtype) for like in inputs]
        with self._adding_to([]) as nodes:
            outputs = [dataclasses.replace(y, name=self.node("Identity", y)) for y in body(*arguments)]
        ends = ([self.declared(v.name, v.shape, v.dtype) for v in values] for values in (arguments, outputs))
        return self.onnx.helper.make_graph(_needed(nodes, [y.name for y in outputs]), self.fresh("body"), *ends)

    def finish(self, inputs: list[Any], outputs: list[Any]) -> Any:
        nodes = _needed(self.nodes, [output.name for output in outputs])
        read = set(itertools.chain.from_iterable(map(_reads, nodes)))
        constants = [tensor for tensor in self._constants.values() if tensor.name in read]
        return self.onnx.helper.make_graph(nodes, "funcrnn", inputs, outputs, constants)

    @contextlib.contextmanager
    def _adding_to(self, nodes: list[Any]) -> Iterator[list[Any]]:
        before, self.nodes = self.nodes, nodes
        try:
            yield nodes
        finally:
            self.nodes = before

    def _name_of(self, given: Any) -> str:
        if isinstance(given, OnnxValue | str):
            return given if isinstance(given, str) else given.name
        return self.sizes(given) if isinstance(given, list | tuple) else self.constant(given)

    def _size(self, expression: ast.expr) -> str:
        match expression:
            case ast.Name(symbol):
                return self._sizes[symbol]
            case ast.Constant(number):
                return self.sizes([number])
            case ast.UnaryOp(ast.USub(), operand):
                return self.node("Neg", self._size(operand))
            case ast.BinOp(left, operator, right):
                return self.node(_ARITHMETIC[type(operator)], self._size(left), self._size(right))
            case ast.Call(ast.Name("floordiv"), operands):
                a, b = map(self._size, operands)
                return self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)
            case ast.Call(ast.Name(function), operands) if function in _FUNCTIONS:
                return functools.reduce(functools.partial(self.node, _FUNCTIONS[function]), map(self._size, operands))
        raise Refusal(f"ONNX cannot express the size {ast.unparse(expression)}")


def _reads(node: Any) -> list[str]:
    return [*node.input, *(name for graph in subgraphs(node) for inner in graph.node for name in _reads(inner))]


def _needed(nodes: list[Any], outputs: list[str]) -> list[Any]:
    kept, read = [], set(outputs)
    for node in reversed(nodes):
        if read.intersection(node.output):
            kept.append(node)
            read.update(_reads(node))
    return kept[::-1]
