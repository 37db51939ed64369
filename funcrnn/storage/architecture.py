"""A layer to and from JSON. docs/file-format.md is the specification.

A name in a file is only ever looked up in tables that the file has no part in making.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import Cell, Layer
from funcrnn.compose.graph import LayerGraph
from funcrnn.compose.stack import Stack
from funcrnn.compose.wiring import WireEnd, Wiring
from funcrnn.display import printable
from funcrnn.layers import initializers
from funcrnn.layers.base import STORABLE

_JAX_FUNCTIONS = {
    jax.nn: "celu elu gelu glu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid log_softmax mish relu "
    "relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus squareplus standardize",
    jnp: "abs add arcsinh arctan cos divide exp expm1 log log1p maximum minimum multiply negative reciprocal sign sin "
    "sqrt square subtract tanh bfloat16 float16 float32 float64 int32",
    jax.lax: "logistic rsqrt stop_gradient tanh",
}
_INITIALIZERS = ("glorot", "ones", "orthogonal", "standard_normal", "zeros")


def known() -> dict[str, Any]:
    """Every class and function that a file may name."""
    import funcrnn.interop  # noqa: F401  # imported models have layers of their own

    classes = [cls for cls in _subclasses(Layer) if _is_ours(cls) and dataclasses.is_dataclass(cls)]
    return {
        **{f"{m.__name__}.{name}": getattr(m, name) for m, names in _JAX_FUNCTIONS.items() for name in names.split()},
        **{name: getattr(initializers, name) for name in _INITIALIZERS},
        **{cls.__name__: cls for cls in (*classes, Wiring, WireEnd) if not cls.__name__.startswith("_")},
        **STORABLE,
    }


def encode(layer: Layer) -> Any:
    encoder = _Encoder()
    model = encoder.value(layer, "model")
    decode(model, encoder.custom)  # so that no file is written which could not be read
    return model


def decode(model: Any, custom: Mapping[str, Any]) -> Layer:
    """Raises `MissingCustom` before it builds anything."""
    if missing := [name for name in dict.fromkeys(_needed(model, custom)) if name not in custom]:
        raise MissingCustom(missing)
    layer = _Decoder(known(), custom).value(model)
    if not isinstance(layer, Layer):
        raise TypeError(f"it describes a {type(layer).__name__}, not a layer")
    return layer


class MissingCustom(Exception):
    """Its argument lists the user's own classes and functions that were not passed in."""


def shown(model: Any) -> str:
    """A stored model as a table, with names in the place of the user's own code."""
    layer = _Showing(known(), {}).value(model)
    if isinstance(layer, Stack):
        return layer.table()
    return str(layer) if isinstance(layer, LayerGraph) else printable(repr(layer))


class _Encoder:
    def __init__(self) -> None:
        self.custom: dict[str, Any] = {}
        self._names = {id(value): name for name, value in known().items()}

    def value(self, value: Any, place: str) -> Any:
        """`place` names what has no name of its own, such as a lambda."""
        if value is None or type(value) in (bool, str):
            return value
        if _is_plain_number(value):
            return value.item() if isinstance(value, np.generic) else value if type(value) is int else float(value)
        if id(value) in self._names and not _is_record(value):
            return {"function": self._names[id(value)]}
        if id(type(value)) in self._names:
            return {"class": self._names[id(type(value))], "settings": self._settings(value, _changed(value), place)}
        if type(value) in (tuple, list):
            is_member = len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], Layer)
            return [self.value(item, value[0] if is_member else place) for item in value]
        if isinstance(value, Layer) and _is_rebuilt_from_fields(value):
            name = self._name(type(value), type(value).__name__)
            return {"custom": name, "settings": self._settings(value, _fields(type(value)), name)}
        name = type(value).__name__ if isinstance(value, Layer) else getattr(value, "__name__", "")
        return {"custom": self._name(value, name if name.isidentifier() else place)}

    def _settings(self, record: Any, names: list[str], place: str) -> dict[str, Any]:
        return {name: self.value(getattr(record, name), place if name == "function" else name) for name in names}

    def _name(self, value: Any, stem: str) -> str:
        name = next((name for name, other in self.custom.items() if other is value), None)
        count = 1
        while name is None:
            candidate, count = stem if count == 1 else f"{stem}_{count}", count + 1
            name = None if candidate in self.custom else candidate
        self.custom[name] = value
        return name


@dataclasses.dataclass(frozen=True)
class _Decoder:
    known: Mapping[str, Any]
    custom: Mapping[str, Any]

    def value(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return tuple(map(self.value, node)) if isinstance(node, list) else node
        if "custom" in node:
            return self._own(node)
        name = node["class"] if "class" in node else node["function"]
        if name not in self.known or _is_record(self.known[name]) != ("class" in node):
            raise ValueError(f"this funcrnn has no {name!r:.80}; a newer one may")
        return self.known[name](**self._settings(node)) if "class" in node else self.known[name]

    def _settings(self, node: dict[str, Any]) -> dict[str, Any]:
        settings = node["settings"].items()
        return {name: self.value(part) for name, part in settings if not _is_dispensable(node, name, self.custom)}

    def _own(self, node: dict[str, Any]) -> Any:
        name, given = node["custom"], self.custom[node["custom"]]
        if "settings" not in node:
            if isinstance(given, type) and issubclass(given, Layer):
                raise TypeError(f"the settings of {name!r} are not in the file: pass the layer, not its class")
            return given
        if isinstance(given, type) and issubclass(given, Layer):
            return given(**self._settings(node))
        if not isinstance(given, Layer):
            raise TypeError(f"{name!r} must be a layer or its class; received {given!r}")
        for setting, part in node["settings"].items():
            if not any(_needed(part, {})) and _as_tuples(getattr(given, setting, None)) != (saved := self.value(part)):
                raise ValueError(f"{name!r} was saved with {setting}={saved!r}; received {given!r}. Pass its class")
        return given


class _Showing(_Decoder):
    def _own(self, node: dict[str, Any]) -> Any:
        if "settings" not in node:
            return _StandIn(str(node["custom"]))
        return _StandIn(f"{node['custom']}({', '.join(f'{k}={v!r}' for k, v in self._settings(node).items())})")


class _StandIn(Cell):
    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __call__(self, *arguments: Any) -> Any:
        raise NotImplementedError(f"{self.text} is not in the file.")


def _needed(node: Any, custom: Mapping[str, Any]) -> Iterator[str]:
    """The names that the user has to pass in. A layer that is passed ready-made needs nothing more."""
    if isinstance(node, list):
        for item in node:
            yield from _needed(item, custom)
    elif isinstance(node, dict):
        if "custom" in node:
            yield node["custom"]
        if not isinstance(custom.get(node.get("custom", "")), Layer):
            for name, part in node.get("settings", {}).items():
                yield from () if _is_dispensable(node, name, custom) else _needed(part, custom)


def _is_dispensable(node: dict[str, Any], setting: str, custom: Mapping[str, Any]) -> bool:
    """An initialiser of the user's has no effect on a trained model, so a built-in layer's default may replace it."""
    part = node["settings"][setting]
    is_own = isinstance(part, dict) and "custom" in part
    return "class" in node and setting.endswith("_init") and is_own and part["custom"] not in custom


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if type(value) in (tuple, list) else value


def _fields(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.init]


def _changed(record: Any) -> list[str]:
    """The settings that are not at their defaults."""
    parameters = inspect.signature(type(record)).parameters
    values = {name: (getattr(record, name), parameter.default) for name, parameter in parameters.items()}
    return [name for name, (a, b) in values.items() if not (a is b or (type(a) is type(b) and a == b))]


def _is_rebuilt_from_fields(layer: Any) -> bool:
    cls = type(layer)
    if not dataclasses.is_dataclass(cls) or set(inspect.signature(cls).parameters) != set(_fields(cls)):
        return False
    fields = {name: getattr(layer, name) for name in _fields(cls)}
    try:
        cls(**{name: _as_tuples(value) for name, value in fields.items()})  # as a file gives them back
        again = cls(**fields)
        return all(getattr(again, name) is value for name, value in fields.items()) or bool(again == layer)
    except Exception:  # the user's `__post_init__` and `==` can fail in any way
        return False


def _is_plain_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and not isinstance(value, enum.Enum)


def _is_record(value: Any) -> bool:
    return isinstance(value, type) and (dataclasses.is_dataclass(value) or issubclass(value, tuple))


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("funcrnn.")


def _subclasses(cls: type) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
