"""ONNX files: every RNN, GRU and LSTM node, in the main graph, in subgraphs and in the model's functions."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from typing import Any, NoReturn

import numpy as np

from funcrnn.interop.errors import Refusal, about
from funcrnn.interop.files.source import ModelFile, check_depth, uniquely_named
from funcrnn.interop.network import recurrence as form
from funcrnn.interop.network.contents import Choices, ModelContents
from funcrnn.interop.network.recurrence import Network
from funcrnn.interop.onnx import layout as onnx_layout
from funcrnn.interop.onnx.constants import GraphScope, NotConstant, import_onnx, subgraphs
from funcrnn.interop.onnx.nodes import stored_layers

_WEIGHT_INPUTS = {1: "W", 2: "R", 3: "B", 7: "P"}
_UNSUPPORTED = {"DynamicQuantizeLSTM", "AttnLSTM"}
_RECURRENT = {*onnx_layout.KINDS, *_UNSUPPORTED}


def read(source: ModelFile) -> ModelContents:
    size = source.reserve("the model", [source.path.stat().st_size])
    model = import_onnx().load_model_from_string(source.open().read(size))
    opsets = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if not model.HasField("graph") or not model.opset_import:
        raise Refusal("this ONNX file has no graph or no opset; it is truncated, or it is not ONNX")
    opset = max(opsets, default=1)
    opset = 9 if opset in (7, 8) else opset  # which only adds operators, and PyTorch uses them in the older two
    walked = list(GraphScope(source, opset, _inlined(source, model).graph).walk())
    scopes, nodes = [scope for scope, node in walked if node is None], [each for each in walked if each[1] is not None]
    tensors = uniquely_named(item for scope in scopes for item in scope.stored.items())
    recurrent = _named([each for each in nodes if each[1].op_type in _RECURRENT], {})
    named = _named([each for each in nodes if each[1].op_type not in _RECURRENT], recurrent)
    names = {id(node): name for name, (_, node) in named.items()}
    weights = [name for scope in scopes for name in scope.weights]
    layers = stored_layers({names[id(node)]: node for _, node in nodes}, list(tensors), weights)
    return ModelContents(tensors, functools.partial(_networks, recurrent), layers, _no_layers)


def _no_layers() -> NoReturn:
    raise Refusal("an ONNX graph is made of operators, not layers, and only its recurrent nodes are read")


def _named(nodes: list[tuple[GraphScope, Any]], earlier: dict[str, Any]) -> dict[str, tuple[GraphScope, Any]]:
    counts: defaultdict[str, Any] = defaultdict(itertools.count)
    numbers = [next(counts[node.op_type]) for _, node in nodes]
    names = (node.name or f"{node.op_type.lower()}_{number}" for (_, node), number in zip(nodes, numbers, strict=True))
    return uniquely_named([*earlier.items(), *zip(names, nodes, strict=True)])


def _inlined(source: ModelFile, model: Any) -> Any:
    if not model.functions:
        return model
    from onnx.inliner import inline_local_functions

    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    sizes: dict[tuple[str, ...], int] = {}

    def growth(nodes: Any, depth: int) -> int:
        check_depth(depth)
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in functions and key not in sizes:
                sizes[key] = functions[key].ByteSize() + growth(functions[key].node, depth + 1)
            total += sizes.get(key, 0) + sum(growth(graph.node, depth + 1) for graph in subgraphs(node))
        return total

    source.reserve("the model's functions", [growth(model.graph.node, 0)], itemsize=16)  # as objects in memory
    return inline_local_functions(model)


def _networks(nodes: dict[str, tuple[GraphScope, Any]], _: Choices) -> dict[str, Network]:
    networks = {}
    for name, (scope, node) in nodes.items():
        with about(f"node {name!r}"):
            networks[name] = _network(scope, node)
    return networks


def _network(scope: GraphScope, node: Any) -> Network:
    if node.domain not in ("", "ai.onnx") or node.op_type in _UNSUPPORTED:
        raise Refusal(f"{node.domain}.{node.op_type} is not ONNX's own; load the model from before it was quantised")
    inputs = {_WEIGHT_INPUTS[index]: name for index, name in enumerate(node.input) if name and index in _WEIGHT_INPUTS}
    if not {"W", "R"} <= set(inputs) or len(node.input) > (8 if node.op_type == "LSTM" else 6):
        raise Refusal(f"its inputs {list(node.input)} are not those of an ONNX {node.op_type}")
    attributes = {a.name: _decoded(import_onnx().helper.get_attribute_value(a)) for a in node.attribute}
    weights = {role: scope.constant(name) for role, name in inputs.items()}
    form.expect_shape("R", weights["R"], "directions", "GH", "H")
    state = _first_state(scope, node, weights["R"].shape[::2], attributes.get("layout", 0))
    return onnx_layout.from_node(onnx_layout.KINDS[node.op_type], attributes, weights | state)


def _first_state(scope: GraphScope, node: Any, shape: Any, layout: int) -> dict[str, np.ndarray]:
    """The parts of the node's first state that are constant and not zero, each (directions, H).

    One that comes from the model's inputs is no part of the layer: the caller passes it as `state`.
    """
    state = {}
    for part, name in zip("hc", node.input[5:7], strict=False):
        if not name or scope.reads_inputs(name):
            continue
        try:
            values = scope.values(name)
            if any(value.any() for value in values):
                state[part] = _common_row(values, shape, layout)
        except NotConstant as reason:
            raise Refusal(
                f"its first state {name!r} cannot be kept: {reason}. To start it from a state of your own, build the "
                'layer with `tensors` and `from_arrays("onnx", W, R, B)`'
            ) from None
    return state


def _common_row(values: list[np.ndarray], shape: Any, layout: int) -> np.ndarray:
    rows = [row for value in values for row in np.moveaxis(np.array(value, ndmin=3), 0 if layout else 1, 0)]
    if not all(row.shape == shape and np.array_equal(row, rows[0]) for row in rows):
        raise NotConstant(f"it is not one state of shape {shape} for all rows")
    return rows[0]


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
