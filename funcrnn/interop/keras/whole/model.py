"""Goes through a model's calls, and those of the models inside it, and converts each."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from funcrnn.interop.errors import Refusal, about
from funcrnn.interop.files.source import LazyArray, check_depth, unused_name
from funcrnn.interop.keras import frozen, layout
from funcrnn.interop.keras import model as keras_model
from funcrnn.interop.keras.layout import LayerConfig
from funcrnn.interop.keras.model import DeclaredLayer
from funcrnn.interop.keras.versions import KerasVersion
from funcrnn.interop.keras.whole.builder import KerasTensor, ModelBuilder
from funcrnn.interop.keras.whole.calls import MASK_COMBINERS, MASK_SOURCES, MODELS, CallGraph, LayerCall, call_graph
from funcrnn.interop.keras.whole.layers import CONVERTERS, EACH_STEP, NOISE
from funcrnn.interop.keras.whole.merges import MERGES, merge
from funcrnn.interop.keras.whole.recurrent import recurrent
from funcrnn.interop.keras.whole.site import CallSite, StoredModel, Weights
from funcrnn.interop.network.contents import Choices, ModelContents, StoredLayer, no_architecture
from funcrnn.interop.network.example import sizes_in
from funcrnn.interop.network.masking import NotEqual
from funcrnn.interop.network.parts import Part
from funcrnn.interop.network.recurrence import Network
from funcrnn.interop.network.tensors import InputShape, OnTensors, Shape, StepInput, TimeDistributed
from funcrnn.layers.pool import Last

_RECURRENT = (*layout.KINDS, "RNN", "Bidirectional")
_KNOWN = (*MODELS, *CONVERTERS, *MERGES, *_RECURRENT, "TimeDistributed")


def model_contents(
    tensors: Mapping[str, LazyArray],
    version: KerasVersion,
    config: Callable[[], LayerConfig | None],
    matched: Callable[[], keras_model.Matched],
    weights: Weights,
    layers: dict[str, StoredLayer] | None = None,
) -> ModelContents:
    """`matched` gives the recurrent layers with their arrays. Neither it nor `config` is called until it is needed."""

    def networks(choices: Choices) -> dict[str, Network]:
        found: dict[str, Network] = {}
        for name, layer, cells in matched():
            reader = layout.KerasLayerReader(unused_name(name, found), version, choices)
            arrays = [[read() for read in cell.weights] for cell in cells]
            found[reader.name] = reader.network(layer, arrays, frozen.in_cells(version, layer, cells))
        return found

    return ModelContents(tensors, networks, layers, lambda: _whole(config(), version, weights, networks))


def _whole(config: LayerConfig | None, version: KerasVersion, weights: Weights, networks: Callable[..., Any]) -> Part:
    if not config:
        no_architecture()
    model = DeclaredLayer((), "", config)
    if config.get("class_name") not in MODELS and "input_layers" in config.get("config", ()):
        model = DeclaredLayer((), "", config | {"class_name": "Functional", "module": "keras"})  # a subclass of that
    if model.layer.get("class_name") not in MODELS or not layout.is_built_in(model.layer):
        raise Refusal(f"it is a {config.get('class_name')}, whose architecture is in its Python code")
    kinds, shapes = _checked_kinds(model), call_graph(model).inputs
    if not all(shapes.values()):
        raise Refusal("the shape of its input is not recorded; give the model an `Input`, and save it again")
    stored = StoredModel(version, weights, networks(Choices()))
    named: dict[str, Any] = {source.layer: shape for source, shape in shapes.items()}
    if "Embedding" in kinds or any(len(shape) > 1 for shape in named.values()):
        return _part(stored, model, named, sequences=True, outermost=True)[0]
    # `unroll` reads an array of (B, N) as one sequence, so each example is one of its steps.
    (layer, params), _ = _part(stored, model, named, sequences=False)
    return TimeDistributed(layer, sequence=False, shapes=tuple(named.values())), params


def _checked_kinds(entry: DeclaredLayer) -> set[str]:
    """The classes in a layer. One that cannot be read is named before any weight is looked for."""
    check_depth(len(entry.names))
    kind = entry.layer["class_name"]
    if kind not in _KNOWN or not layout.is_built_in(entry.layer):
        what = f"a custom {kind}" if kind in _KNOWN else kind
        raise Refusal(f"layer {'/'.join(entry.names)!r}: funcrnn has no counterpart of {what}")
    inside = [_wrapped(entry)] if kind == "TimeDistributed" else []
    if kind in MODELS:
        graph = call_graph(entry)
        inside = {graph.calls[name].entry.group: graph.calls[name].entry for name in graph.needed()}.values()
    return {kind}.union(*map(_checked_kinds, inside))


def _wrapped(entry: DeclaredLayer) -> DeclaredLayer:
    return next(member for member in keras_model.members(entry) if member.group == f"{entry.group}layer/")


def _part(
    stored: StoredModel, entry: DeclaredLayer, shapes: dict[str, Shape], *, sequences: bool, outermost: bool = False
) -> tuple[Part, list[KerasTensor]]:
    """A layer or a model as one of ours, and its outputs."""
    builder, inputs = ModelBuilder(), []
    for name, shape in shapes.items():
        source, tokens = builder.add_input(name), sequences and len(shape) == 1
        wire = builder.add(f"{name}_shape", (InputShape(shape, tokens=tokens) if sequences else Last(), {}), source)
        inputs.append(KerasTensor(wire, shape, tokens=tokens))
    name = "" if entry.layer["class_name"] in MODELS else entry.names[-1]
    outputs = _apply(CallSite(builder, stored, entry, name, inputs))
    if outermost and len({shape[0] for shape in shapes.values()} - {None}) > 1:
        raise Refusal(f"its inputs have the shapes {shapes}, and `unroll` takes sequences of one length")
    if sequences:
        _keep_needed_shapes(builder, inputs, outermost)
    return builder.finish([output.wire for output in outputs]), outputs


def _keep_needed_shapes(builder: ModelBuilder, inputs: list[KerasTensor], outermost: bool) -> None:
    """An input's shape stays in the model only where it does not follow from the parameters."""
    used = {type(node.layer) for node in builder.nodes.values()}
    if outermost and OnTensors in used:
        return
    sizes = set(sizes_in([node.params for node in builder.nodes.values()]))
    for x in inputs:
        is_told = x.tokens or (len(x.shape) == 2 and x.shape[1] in {None, *sizes})
        if outermost and (TimeDistributed in used or len(inputs) > 1 or not is_told):
            any_length = StepInput((None, *x.shape[1:]), tokens=x.tokens)
            builder.nodes[x.wire] = builder.nodes[x.wire]._replace(layer=any_length)
        else:
            builder.bypass(x.wire)


def _apply(site: CallSite) -> list[KerasTensor]:
    if site.kind in MODELS:
        return _model(site)
    if site.kind == "TimeDistributed":
        return _time_distributed(site)
    with about(f"layer {'/'.join(site.entry.names)!r}"):
        if site.kind != "Embedding" and any(x.tokens for x in site.inputs):
            raise Refusal("it reads an input that has no time axis, and `unroll` takes only sequences side by side")
        try:
            if site.kind in _RECURRENT:
                return recurrent(site)
            return [merge(site) if site.kind in MERGES else CONVERTERS[site.kind](site)]
        except Refusal:
            raise
        except (ValueError, TypeError) as error:  # one of our own layers refuses a setting or a shape
            raise Refusal(str(error).rstrip(".")) from error


def _model(site: CallSite) -> list[KerasTensor]:
    graph, is_tfjs = call_graph(site.entry), site.stored.version.is_tfjs
    if is_tfjs and any(x.mask for x in site.inputs) and _checked_kinds(site.entry) & {*_RECURRENT}:
        raise Refusal(f"layer {'/'.join(site.entry.names)!r}: it is a model that is given a mask")
    results = {source[:2]: [x] for source, x in zip(graph.inputs, site.inputs, strict=True)}
    for name in graph.needed():
        call = graph.calls[name]
        own = dataclasses.replace(site, entry=call.entry, name="_".join(filter(None, [site.name, name[0]])))
        with about(f"layer {'/'.join(call.entry.names)!r}"):
            inputs = _inputs(own, graph, call, results)
        results[name] = _apply(dataclasses.replace(own, inputs=inputs))
        if is_tfjs:
            results[name] = [_with_mask_of(inputs[0], y) for y in results[name]]
        if site.kind == "Sequential" and len(results[name]) > 1:
            raise Refusal(f"layer {'/'.join(call.entry.names)!r}: it has several outputs, in a Sequential model")
    outputs = [results[source[:2]][source.port] for source in graph.outputs]
    return [y._replace(mask=None) for y in outputs] if is_tfjs else outputs


def _with_mask_of(x: KerasTensor, y: KerasTensor) -> KerasTensor:
    """In TensorFlow.js, a mask stays in force even after a layer that does not support one."""
    return y._replace(mask=y.mask or x.mask) if y.has_time and y.shape[0] == x.shape[0] else y


def _inputs(
    site: CallSite, graph: CallGraph, call: LayerCall, results: dict[Any, list[KerasTensor]]
) -> list[KerasTensor]:
    """A call's tensors, with the masks that the layer will see."""
    inputs = [results[source[:2]][source.port] for source in call.inputs]
    if call.options.get("training") is True and site.kind not in NOISE:
        raise Refusal("it is always called with training=True")
    if site.kind in MERGES and "trainable" not in site.config:  # an operation, such as `a + b`
        if len(inputs) < 2 or len({len(x.shape) for x in inputs}) > 1 or site.kind in ("Dot", "Average"):
            raise Refusal(f"it is the operation {site.kind}, on other than several tensors of one rank")
        return [x._replace(mask=None) for x in inputs]
    if comparison := graph.comparison(call):
        source, value = results[comparison[0][:2]][comparison[0].port], comparison[1]
        mask = site.add(NotEqual(float(value)), source.wire, suffix="mask")
        return [inputs[0]._replace(mask=mask), *inputs[1:]]
    if kinds := graph.mask_operations(call):
        passed_on = any(x.mask for x in inputs) or "OnesLike" in kinds  # which makes every step count
        if not passed_on or kinds - MASK_SOURCES - MASK_COMBINERS:
            raise Refusal("it is given a mask that the model computes itself")
    elif site.kind in _RECURRENT and len(inputs) > 1 and site.stored.version.numbers >= (3,):
        return [x._replace(mask=None) for x in inputs]  # Keras 3 passes a mask only to a call of one tensor
    return inputs


def _time_distributed(site: CallSite) -> list[KerasTensor]:
    x, inner = site.x, _wrapped(site.entry)
    mask = x.mask if site.stored.version.passes_masks_on else None
    if inner.layer["class_name"] in EACH_STEP:
        return [y._replace(mask=mask) for y in _apply(dataclasses.replace(site, entry=inner))]
    sequences = len(x.shape) > 2 or "Embedding" in _checked_kinds(inner)
    with about(f"layer {'/'.join(site.entry.names)!r}"):
        if len(x.shape) < 2 or None in x.shape[1:] or (x.mask and len(x.shape) > 2):
            raise Refusal(f"it is given {'a masked input of ' * bool(x.mask)}the shape {x.shape}")
    (layer, params), (y,) = _part(site.stored, inner, {"x": x.shape[1:]}, sequences=sequences)
    if y.mask:
        raise Refusal(f"layer {'/'.join(site.entry.names)!r}: it makes a mask for each step")
    wire = site.add(TimeDistributed(layer, sequence=sequences), x.wire, params=params)
    return [KerasTensor(wire, (x.shape[0], *y.shape), mask)]
