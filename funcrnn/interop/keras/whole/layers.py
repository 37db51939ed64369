"""Keras's layers of one input that are not recurrent. Each function adds nodes, and returns the layer's output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from funcrnn.interop.errors import Refusal
from funcrnn.interop.keras import frozen, layout
from funcrnn.interop.keras.whole.builder import KerasTensor
from funcrnn.interop.keras.whole.site import CallSite, as_list
from funcrnn.interop.keras.whole.weights import roles
from funcrnn.interop.network import parts
from funcrnn.interop.network.masking import Fill, NotEqual
from funcrnn.interop.network.pointwise import FrozenScale, Merge
from funcrnn.interop.network.recurrence import expect_shape
from funcrnn.layers.activation import Activation
from funcrnn.layers.dropout import Dropout
from funcrnn.layers.embedding import Embedding
from funcrnn.layers.normalize import LayerNorm
from funcrnn.layers.pool import pool
from funcrnn.layers.sliding import Sliding

NOISE = ("Dropout", "SpatialDropout1D", "GaussianNoise", "GaussianDropout", "AlphaDropout")
_ACTIVATION_LAYERS = ("ReLU", "LeakyReLU", "ELU", "ThresholdedReLU")


def _weights(site: CallSite) -> dict[str, np.ndarray]:
    names = roles(site.entry.layer)
    arrays = [read() for read in site.stored.weights(site.entry)] if names else []
    if len(arrays) != len(names):
        raise Refusal(f"it needs the weights {names}, and has {len(arrays)}; was the model built, and not quantised?")
    return dict(zip(names, arrays, strict=True))


def _as_trained(site: CallSite, part: parts.Part) -> parts.Part:
    """With what Keras does not train frozen."""
    names = frozen.in_layer(site.stored.version, site.entry, roles(site.entry.layer), site.stored.weights(site.entry))
    return parts.with_frozen(part, names)


def _each_step(site: CallSite, part: parts.Part, width: int | None = None) -> KerasTensor:
    shape = site.x.shape if width is None else (*site.x.shape[:-1], width)
    return site.x._replace(wire=site.add(part[0], site.x.wire, params=part[1]), shape=shape)


def _over_features(site: CallSite) -> int:
    if site.axis(len(site.x.shape)) != len(site.x.shape):
        raise Refusal(f"its axis is {site.config['axis']}, and it can be read only over the last one")
    return site.x.width


def _activation_of(site: CallSite, recorded: Any) -> Activation:
    if isinstance(recorded, dict) and recorded.get("class_name") in _ACTIVATION_LAYERS and layout.is_built_in(recorded):
        return _from_layer(recorded["class_name"], recorded["config"])
    if not isinstance(recorded, str) or recorded not in site.stored.version.activations:
        raise Refusal(f"its activation {layout.custom_name(recorded)!r} is not one that funcrnn knows")
    return site.stored.version.activations[recorded]


def _from_layer(kind: str, config: dict[str, Any]) -> Activation:
    if kind == "ELU":
        return Activation("elu", config.get("alpha", 1.0))
    if kind == "LeakyReLU":
        return Activation("leaky_relu", config.get("negative_slope", config.get("alpha", 0.3)))
    slope, most = config.get("negative_slope"), config.get("max_value")
    threshold = config.get("threshold", config.get("theta")) or 0
    if (slope and (threshold or most)) or (most is not None and (most <= threshold or threshold < 0)):
        raise Refusal("it can be read with a negative slope, or with a threshold and a larger maximum, but not both")
    if slope:
        return Activation("leaky_relu", slope)
    return Activation("thresholded_relu", threshold, clip=most) if threshold else Activation("relu", clip=most)


def _then_activation(site: CallSite, y: KerasTensor) -> KerasTensor:
    function = _activation_of(site, site.config.get("activation") or "linear")
    return y if function.name == "identity" else y._replace(wire=site.add(function, y.wire, suffix=function.kind))


def _activation(site: CallSite) -> KerasTensor:
    named = site.kind == "Activation"
    function = _activation_of(site, site.config["activation"]) if named else _from_layer(site.kind, site.config)
    return _each_step(site, (function, {}))


def _softmax(site: CallSite) -> KerasTensor:
    if site.x.mask and not site.stored.version.is_tfjs:
        raise Refusal("it is given a mask over time, which Keras applies to its last axis")
    if (axis := site.axis(len(site.x.shape))) != len(site.x.shape):
        return site.on_tensors("softmax", axis)
    return _each_step(site, (Activation("softmax"), {}))._replace(mask=None)


def _noise(site: CallSite) -> KerasTensor:
    if site.kind not in NOISE[:2] or not site.config.get("rate"):
        return site.x
    shared = site.kind == "SpatialDropout1D" or as_list(site.config.get("noise_shape"))[1:-1] == [1]
    return _each_step(site, (Dropout(site.config["rate"], variational=shared), {}))


def _dense(site: CallSite) -> KerasTensor:
    part = _as_trained(site, parts.dense(site.x.width, *_weights(site).values()))
    return _then_activation(site, _each_step(site, part, part[1]["w"].shape[1]))


def _embedding(site: CallSite) -> KerasTensor:
    if not site.x.tokens:
        raise Refusal("it can be read only where its token ids are an input of the model")
    table = _weights(site)["embeddings"]
    expect_shape("the table", table, site.config["input_dim"], site.config["output_dim"])
    layer, params = _as_trained(site, (Embedding(*table.shape), parts.parameters(w=table)))
    wire = site.add(layer, site.x.wire, params=params)
    mask = site.add(NotEqual(0), site.x.wire, suffix="mask") if site.config.get("mask_zero") else None
    return KerasTensor(wire, (*site.x.shape, table.shape[1]), mask)


def _masking(site: CallSite) -> KerasTensor:
    mask = site.add(NotEqual(float(site.config.get("mask_value", 0))), site.x.wire, suffix="mask")
    return site.x._replace(wire=site.add(Fill(0), site.x.wire, mask), mask=mask)


def _layer_norm(site: CallSite) -> KerasTensor:
    site.expect(rms_scaling=False)
    width, weights = _over_features(site), _weights(site)
    for name, array in weights.items():
        expect_shape(name, array, width)
    params = parts.parameters(w=weights.get("gamma", np.ones(width, np.float32)), b=weights.get("beta"))
    part = _as_trained(site, (LayerNorm(epsilon=site.config.get("epsilon", 1e-3), bias="beta" in weights), params))
    return _each_step(site, part if "gamma" in weights else parts.with_frozen(part, ["w"]))  # Keras's has no scale


def _prelu(site: CallSite) -> KerasTensor:
    return _each_step(site, _as_trained(site, parts.prelu(site.x.width, _weights(site)["alpha"])))


def _batch_norm(site: CallSite) -> KerasTensor:
    weights = {name.removeprefix("moving_"): array for name, array in _weights(site).items()}
    return _each_step(site, parts.batch_norm(_over_features(site), site.config.get("epsilon", 1e-3), **weights))


def _normalization(site: CallSite) -> KerasTensor:
    width = site.x.width if site.config.get("axis") in (None, [], ()) else _over_features(site)
    given = _weights(site) or site.config
    mean, variance = (np.broadcast_to(np.float32(given[name]).ravel(), width) for name in ("mean", "variance"))
    deviation = np.maximum(np.sqrt(variance), 1e-7)
    w, b = (deviation, mean) if site.config.get("invert") else (1 / deviation, -mean / deviation)
    return _each_step(site, (FrozenScale(), parts.parameters(w=w, b=b)))


def _sequence(site: CallSite) -> KerasTensor:
    site.expect(data_format="channels_last")
    if len(site.x.shape) != 2:
        raise Refusal(f"it takes a sequence of vectors, and is given the shape {site.x.shape}")
    return site.x


def _slid(x: KerasTensor, wire: str, sliding: Sliding, width: int) -> KerasTensor:
    return KerasTensor(wire, (x.shape[0] and sliding.count(x.shape[0]), width))


def _conv(site: CallSite) -> KerasTensor:
    x, names = _sequence(site), {"stride": "strides", "dilation": "dilation_rate", "groups": "groups"}
    settings = {ours: site.size(theirs, 1) for ours, theirs in names.items()}
    layer, params = parts.conv(x.width, *_weights(site).values(), padding=site.config["padding"], **settings)
    sliding = Sliding(layer.span, layer.stride, layer.padding)
    wire = site.add(_as_trained(site, (layer, params))[0], x.wire, params=params)
    return _then_activation(site, _slid(x, wire, sliding, layer.size))


def _pool(site: CallSite) -> KerasTensor:
    x, window, padding = _sequence(site), site.size("pool_size"), site.config.get("padding", "valid")
    stride = site.size("strides", window)
    layer = pool(window, stride=stride, kind="max" if "Max" in site.kind else "mean", padding=padding)
    return _slid(x, site.add(layer, x.wire), Sliding(window, stride, padding), x.width)


def _global_pool(site: CallSite) -> KerasTensor:
    x = _sequence(site)
    if "Max" in site.kind or not x.mask or site.stored.version.is_tfjs:
        wire = site.add(pool(kind="max" if "Max" in site.kind else "mean"), x.wire)
    else:
        total = site.add(pool(), site.add(Fill(0), x.wire, x.mask, suffix="zeros"), suffix="all")
        wire = site.add(Merge("quotient"), total, site.add(pool(), x.mask, suffix="share"))
    y = KerasTensor(wire, x.shape[1:])
    return site.on_tensors("repeat", 1, inputs=[y]) if site.config.get("keepdims") else y


def _flatten(site: CallSite) -> KerasTensor:
    site.expect(data_format="channels_last")
    return site.on_tensors("reshape", -1) if site.x.has_time else site.x._replace(mask=None)


def _pad(site: CallSite) -> KerasTensor:
    _sequence(site)
    before, after = (as_list(site.config["padding" if site.kind == "ZeroPadding1D" else "cropping"]) * 2)[:2]
    return site.on_tensors("pad", *((before, after) if site.kind == "ZeroPadding1D" else (-before, -after)))


EACH_STEP: dict[str, Callable[[CallSite], KerasTensor]] = {
    "Dense": _dense,
    **dict.fromkeys(("Activation", *_ACTIVATION_LAYERS), _activation),
    **dict.fromkeys((*NOISE, "Identity", "ActivityRegularization"), _noise),
}
CONVERTERS = EACH_STEP | {
    "Embedding": _embedding,
    "Masking": _masking,
    "Softmax": _softmax,
    "PReLU": _prelu,
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "Normalization": _normalization,
    "Conv1D": _conv,
    **dict.fromkeys(("MaxPooling1D", "AveragePooling1D"), _pool),
    **dict.fromkeys(("GlobalMaxPooling1D", "GlobalAveragePooling1D"), _global_pool),
    "Flatten": _flatten,
    "Reshape": lambda site: site.on_tensors("reshape", *as_list(site.config["target_shape"])),
    "RepeatVector": lambda site: site.on_tensors("repeat", site.config["n"]),
    "Permute": lambda site: site.on_tensors("permute", *as_list(site.config["dims"])),
    "UpSampling1D": lambda site: site.on_tensors("upsample", site.size("size")),
    **dict.fromkeys(("ZeroPadding1D", "Cropping1D"), _pad),
}
