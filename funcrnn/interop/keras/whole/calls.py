"""Which layer of a model is called on which tensors, from the config of any version of Keras."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from funcrnn.interop.errors import Refusal
from funcrnn.interop.keras import model as keras_model
from funcrnn.interop.keras.model import DeclaredLayer
from funcrnn.interop.network.tensors import Shape

MODELS = ("Sequential", "Functional", "Model")
# The operations with which Keras 3 spells out the masks that its own layers make and pass on.
MASK_SOURCES = {"NotEqual", "OnesLike", "ZerosLike"}
MASK_COMBINERS = {
    "Any",
    "All",
    "LogicalOr",
    "ExpandDims",
    "Squeeze",
    "BroadcastTo",
    "Concatenate",
    "Cast",
    "ConvertToTensor",
}

CallName = tuple[str, int]


class Reference(NamedTuple):
    """One output of one of a layer's calls."""

    layer: str
    call: int = 0
    port: int = 0


class LayerCall(NamedTuple):
    """`options` has the keywords and, by position, the arguments that are no tensors."""

    entry: DeclaredLayer
    inputs: list[Reference]
    options: dict[Any, Any]


class CallGraph(NamedTuple):
    inputs: dict[Reference, Shape | None]
    calls: dict[CallName, LayerCall]
    outputs: list[Reference]

    def needed(self) -> list[CallName]:
        """The calls that lead to the outputs, each after its inputs. Those that only compute a mask are left out."""
        needs: dict[CallName, list[CallName]] = {}
        pending = [output[:2] for output in self.outputs]
        while pending:
            if (name := pending.pop()) in self.calls and name not in needs:
                call = self.calls[name]
                compared = [source for source, _ in filter(None, [self.comparison(call)])]
                needs[name] = [source[:2] for source in (*call.inputs, *compared)]
                pending += needs[name]
        return [name for name in graphlib.TopologicalSorter(needs).static_order() if name in needs]

    def mask_operations(self, call: LayerCall) -> set[str]:
        """The classes of whatever computes the mask that a call is given."""
        pending, kinds = list(references(call.options.get("mask"))), {}
        while pending:
            if (name := pending.pop()[:2]) not in kinds:
                kinds[name] = self.calls[name].entry.layer["class_name"] if name in self.calls else "InputLayer"
                pending += self.calls[name].inputs if kinds[name] in MASK_COMBINERS else []
        return set(kinds.values())

    def comparison(self, call: LayerCall) -> tuple[Reference, float] | None:
        """The tensor and the number, if the call is given the mask of where the two differ."""
        sources = list(references(call.options.get("mask")))
        for _ in range(2):  # `NotEqual`, under an `Any` for features
            if len(sources) != 1 or not (source := self.calls.get(sources[0][:2])):
                break
            kind, sources = source.entry.layer["class_name"], source.inputs
            numbers = [value for value in source.options.values() if isinstance(value, (int, float))]
            if kind == "NotEqual" and len(sources) == len(numbers) == 1:
                return sources[0], numbers[0]
            sources = sources if kind == "Any" else []
        return None


def call_graph(model: DeclaredLayer) -> CallGraph:
    entries = [entry for entry in keras_model.members(model) if entry.group.startswith(f"{model.group}layers/")]
    return (_sequential if model.layer["class_name"] == "Sequential" else _functional)(model, entries)


def references(value: Any) -> Iterator[Reference]:
    """The tensors in a serialised argument, in order."""
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        value = value["config"]["keras_history"]
    if isinstance(value, (list, tuple)) and [type(part) for part in value[:3]] == [str, int, int]:
        yield Reference(*value[:3])
    elif isinstance(value, (list, tuple, dict)):
        for part in (value[key] for key in sorted(value)) if isinstance(value, dict) else value:
            yield from references(part)


def _sequential(model: DeclaredLayer, entries: list[DeclaredLayer]) -> CallGraph:
    named = [entry.names[-1] for entry in entries[:1] if _is_input(entry)]
    last = first = Reference(named[0] if named else "input")
    calls = {}
    for position, entry in enumerate(entry for entry in entries if not _is_input(entry)):
        calls[entry.names[-1], position + 1] = LayerCall(entry, [last], {})
        last = Reference(entry.names[-1], position + 1)
    return CallGraph({first: _declared_shape(model)}, calls, [last])


def _functional(model: DeclaredLayer, entries: list[DeclaredLayer]) -> CallGraph:
    config = model.layer["config"]
    by_name = {entry.layer.get("name", entry.names[-1]): entry for entry in entries}
    nodes = {name: entry.layer.get("inbound_nodes", []) for name, entry in by_name.items()}
    calls = {(name, k): _call(by_name[name], node) for name in by_name for k, node in enumerate(nodes[name])}
    outputs = list(references(config["output_layers"]))

    # A nested model's calls may be counted from 1: everywhere in Keras 2, and only among the outputs in Keras 3.
    read = [source for call in calls.values() for source in call.inputs]
    for name in (name for name, entry in by_name.items() if entry.layer["class_name"] in MODELS):
        if any(isinstance(node, dict) for node in nodes[name]):
            shifted = by_name[name].layer["class_name"] != "Sequential"
            outputs = [o._replace(call=max(o.call - 1, 0)) if shifted and o.layer == name else o for o in outputs]
        elif (name, 0) not in (source[:2] for source in read + outputs):
            calls = {(layer, k + (layer == name)): call for (layer, k), call in calls.items()}
    inputs = {source: _declared_shape(by_name[source.layer]) for source in references(config["input_layers"])}
    return CallGraph(inputs, calls, outputs)


def _call(entry: DeclaredLayer, node: Any) -> LayerCall:
    if isinstance(node, dict):  # Keras 3
        arguments, options = node["args"], dict(node["kwargs"])
        options |= {k: value for k, value in enumerate(arguments) if not any(references(value))}
    else:
        arguments, first = node, node[0] if node and not isinstance(node[0], str) else node
        options = dict(first[3]) if len(first) > 3 and isinstance(first[3], dict) else {}
    inputs = list(references(arguments))
    if len(inputs) <= 1:  # Keras 2 may list a first state both ways
        inputs += references([value for name, value in options.items() if name not in ("mask", "initial_state")])
        inputs += references(options.get("initial_state"))
    if not inputs:
        raise Refusal(f"layer {'/'.join(entry.names)!r} is called on no tensor")
    return LayerCall(entry, inputs, options)


def _is_input(entry: DeclaredLayer) -> bool:
    return entry.layer["class_name"] == "InputLayer"


def _declared_shape(entry: DeclaredLayer) -> Shape | None:
    config = entry.layer["config"] if isinstance(entry.layer["config"], dict) else {}
    shapes = [config.get(name) for name in ("batch_shape", "batch_input_shape", "build_input_shape")]
    shapes.append((entry.layer.get("build_config") or {}).get("input_shape"))
    first = keras_model.members(entry)[:1] if entry.layer["class_name"] == "Sequential" else []
    if inner := next(filter(None, map(_declared_shape, first)), None):
        return inner
    shape = next(filter(None, shapes), None)
    shape = shape.get("items", shape.get("config")) if isinstance(shape, dict) else shape  # a serialised tuple
    shape = shape["value"] if isinstance(shape, dict) else shape
    return tuple(shape[1:]) if shape else None
