"""The parts of a whole model, each a layer with its parameters, from arrays whose last axis is the output's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Layer, Params
from funcrnn.compose.freezing import freeze
from funcrnn.compose.members import present
from funcrnn.compose.stack import stack
from funcrnn.interop.errors import Refusal
from funcrnn.interop.network.pointwise import FrozenScale, ParametricRelu
from funcrnn.interop.network.recurrence import expect_shape, floats
from funcrnn.interop.network.sample_rate import SampleRate
from funcrnn.layers.affine import Affine
from funcrnn.layers.conv import Conv, conv1d

MAX_HISTORY = 1 << 28

Part = tuple[Layer, Params]


def stacked(parts: Mapping[str, Part]) -> Part:
    layer = stack(**{name: layer for name, (layer, _) in parts.items()})
    return layer, present({name: params for name, (_, params) in parts.items()})


def with_frozen(part: Part, names: Collection[str]) -> Part:
    """The part, with those of its parameters frozen that have these names."""
    layer, params = part
    if params and set(params) <= set(names):
        return freeze(layer), params
    for name in sorted(set(params) & set(names)):
        layer = freeze(layer, f"/{name}")
    return layer, params


def rate_member(hertz: float | None) -> dict[str, Part]:
    """The first member of an audio model whose file records a sample rate."""
    return {"sample_rate": (SampleRate(hertz), {})} if hertz else {}


def parameters(**arrays: Any) -> Params:
    return {name: jnp.asarray(floats(array)) for name, array in arrays.items() if array is not None}


def dense(width: int, w: np.ndarray, b: np.ndarray | None = None) -> Part:
    expect_shape("the kernel", w, width, "K")
    if b is not None:
        expect_shape("the bias", b, w.shape[1])
    return Affine(w.shape[1], bias=b is not None), parameters(w=w, b=b)


def conv(
    width: int, w: np.ndarray, b: np.ndarray | None = None, *, groups: int, **settings: Any
) -> tuple[Conv, Params]:
    expect_shape("the kernel", w, "kernel", width // groups, "K")
    if width % groups or w.shape[2] % groups:
        raise Refusal(f"its {groups} groups do not divide {width} inputs and {w.shape[2]} outputs")
    if (len(w) - 1) * settings["dilation"] * width > MAX_HISTORY:
        raise Refusal(f"with a dilation of {settings['dilation']}, it reads more than {MAX_HISTORY:,} past values")
    if b is not None:
        expect_shape("the bias", b, w.shape[2])
    return conv1d(w.shape[2], len(w), groups=groups, bias=b is not None, **settings), parameters(w=w, b=b)


def batch_norm(width: int, epsilon: float, mean: Any, variance: Any, gamma: Any = None, beta: Any = None) -> Part:
    """As it runs in inference."""
    for name, array in {"the mean": mean, "the variance": variance, "gamma": gamma, "beta": beta}.items():
        if array is not None:
            expect_shape(name, array, width)
    if not np.all(floats(variance) + epsilon > 0):
        raise Refusal("its variance is not positive; the file is damaged")
    w = (1 if gamma is None else floats(gamma)) / np.sqrt(floats(variance) + epsilon)
    return FrozenScale(), parameters(w=w, b=(0 if beta is None else floats(beta)) - floats(mean) * w)


def prelu(width: int, alpha: np.ndarray) -> Part:
    if alpha.size not in (1, width) or alpha.size not in (1, *alpha.shape[-1:]):
        raise Refusal(f"it has a slope for each step, {alpha.shape}, and only one for each feature can be read")
    return ParametricRelu(), parameters(w=np.broadcast_to(alpha.ravel(), width))
