"""The nodes that have weights, and the recurrences among them that are no RNN, GRU or LSTM node."""

from __future__ import annotations

import functools
import operator
import re
from typing import Any

from funcrnn.interop.network.contents import StoredLayer
from funcrnn.interop.onnx.layout import KINDS

_PRODUCTS = ("MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "DynamicQuantizeMatMul", "FusedMatMul")
_FIX = "write its step as a function for `fr.unroll`, with weights from `tensors`"
_MAX_SOURCES = 8


def stored_layers(nodes: dict[str, Any], stored: list[str], weights: list[str]) -> dict[str, StoredLayer]:
    """`nodes` are in the graph's order. `weights` are those of the `stored` tensors that are no sizes or scalars."""
    sources: dict[str, list[str]] = {name: [] for name in ("", *stored)} | {name: [name] for name in weights}
    bits = {name: 1 << index for index, name in enumerate(weights)}
    upstream: dict[str, int] = {}  # for each value, the weights of the products that lead to it
    layers, repeated = {}, 0
    for name, node in nodes.items():
        own = list(dict.fromkeys(weight for value in node.input for weight in sources.get(value, ())))[:_MAX_SOURCES]
        obstacle = _obstacle(node)
        if not obstacle and node.op_type not in KINDS and all(value in sources for value in node.input):
            sources |= {value: sources.get(value, [] if node.op_type == "Shape" else own) for value in node.output}
            continue
        before = functools.reduce(operator.or_, (upstream.get(value, 0) for value in node.input), 0)
        factors = sum(bits[weight] for weight in own) if node.op_type in _PRODUCTS else 0
        upstream |= dict.fromkeys(node.output, before | factors)
        if factors & before & ~repeated:
            obstacle = f"it applies {own[0]!r} to a result of the same weight, as an unrolled recurrence does; {_FIX}"
            repeated |= factors
        if own or obstacle:
            layers[name] = StoredLayer(dict.fromkeys(own), node.op_type, obstacle)
    return layers


def _obstacle(node: Any) -> str:
    scanned = sum(attribute.i for attribute in node.attribute if attribute.name == "num_scan_inputs")
    carries_a_state = len(node.input) > {"Loop": 2, "Scan": scanned}.get(node.op_type, len(node.input))
    if carries_a_state or (node.op_type not in KINDS and re.search("lstm|gru|rnn", node.op_type, re.IGNORECASE)):
        return f"it is a {node.op_type} node, and only RNN, GRU and LSTM nodes can be read; {_FIX}"
    return ""
