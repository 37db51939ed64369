"""Finds the tensors in an unpickled checkpoint. The rest of it (arguments, schedulers, paths) is passed over."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from funcrnn.interop.errors import Refusal
from funcrnn.interop.files import pickle
from funcrnn.interop.files.pickle import PickledObject
from funcrnn.interop.files.source import MAX_DEPTH, check_count, check_depth, unused_name

MAX_NAME = 1000
TYPED_TENSOR = "torch._utils._rebuild_tensor_v3"  # names its own type, since its storage has none

_TENSOR = re.compile(r"torch\._utils\._rebuild_tensor(_v[23])?")
_AROUND_A_TENSOR = re.compile(r"torch\._utils\._rebuild_(parameter(_with_state)?|device_tensor_from_\w+|xla_tensor)")
_NUMPY_ARRAY = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
_PACKED = ("torch._utils._rebuild", "torch.ScriptObject", "__torch__.torch.classes.")

# In TorchScript's code, the surest first. Tracing an `RNNCell` leaves only its plain operations.
_ACTIVATIONS = (
    r'(?:nonlinearity|mode) : Final\[str\] = "(?:RNN_)?(\w+)"',
    r"torch\.rnn_(relu|tanh)",
    r"torch\.(\w*relu|\w*tanh|sigmoid|[a-z]*elu|silu)_?\(",
)
_INLINED_RNN = re.compile(r"torch\.rnn_(relu|tanh)\(.{0,200}?(\w+), (?:True|False), \d")


class TensorSearch:
    """Names each tensor by its path; one that cannot be decoded is None. `code` gives a TorchScript file's text."""

    def __init__(self, code: Callable[[str], str]) -> None:
        self.tensors: dict[str, Any] = {}
        self.activations: dict[str, str] = {}
        self._code, self._visits = code, 0

    def visit(self, value: Any, name: str, ancestors: tuple[int, ...]) -> None:
        check_depth(len(ancestors))
        kind, inside = _kind(value), (*ancestors, id(value))
        if _AROUND_A_TENSOR.fullmatch(kind):
            return self.visit(value.arguments[0], name, inside)
        if kind == "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes
            return self.visit(value.arguments[0](*value.arguments[2]), name, inside)
        if _is_array(value) or kind.startswith(_PACKED):
            self.tensors[unused_name(name, self.tensors)] = value if _is_array(value) else None
            return check_count(len(self.tensors), "tensors")
        for key, child in _children(value):
            self._visits += 1
            if self._visits > pickle.MAX_OPERATIONS:
                raise Refusal(f"it unfolds to more than the limit of {pickle.MAX_OPERATIONS:,} values")
            if isinstance(child, (list, tuple, dict, PickledObject)) and id(child) not in inside:
                self.visit(child, _join(name, key), inside)
        if kind.startswith("__torch__."):
            self._read_code(value, name)
        if kind and _state(value).get("nonlinearity") in ("tanh", "relu"):
            self.activations[name] = value.state["nonlinearity"]

    def _read_code(self, module: PickledObject, name: str) -> None:
        file, _, own = module.name.rpartition(".")
        code = f"\n{self._code(file)}".partition(f"\nclass {own}(")[2].partition("\nclass ")[0]
        found = next(filter(None, ({each.lower() for each in re.findall(way, code)} for way in _ACTIVATIONS)), set())
        if found in ({"tanh"}, {"relu"}):
            (self.activations[name],) = found
        # Freezing moves the members' code here. It leaves some of their weights, and turns the others into constants.
        assigned = dict(re.findall(r"^ +(\w+) = \[?([\w.]+)", code, re.MULTILINE))
        for activation, weights in _INLINED_RNN.findall(code):
            for _ in range(MAX_DEPTH):
                variable, dot, rest = weights.partition(".")
                weights = assigned.get(variable, variable)[:MAX_NAME] + dot + rest
            if weights.startswith("self."):
                self.activations[".".join(filter(None, [name, *weights.split(".")[1:-1]]))] = activation
        if "CONSTANTS." in code and "training" not in _state(module):
            self.tensors[_join(name, "CONSTANTS._frozen")] = None


def numpy_parts(array: PickledObject) -> tuple[Any, Any, Any, Any]:
    """The data, type, shape and order of a NumPy array."""
    if array.name.endswith("_frombuffer"):
        return array.arguments[:4]
    *_, shape, dtype, fortran, data = array.state
    return data, dtype, shape, "F" if fortran else "C"


def _is_array(value: Any) -> bool:
    if _NUMPY_ARRAY.fullmatch(_kind(value)):
        return bool(re.fullmatch(r"[biufc]\d+", numpy_parts(value)[1].arguments[0]))
    return bool(_TENSOR.fullmatch(_kind(value)))


def _children(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    kind, state = _kind(value), _state(value)
    if "_modules" in state:
        parts = [item for part in ("_parameters", "_buffers", "_modules") for item in _items(state.get(part))]
        return parts + [item for item in state.items() if _kind(item[1]) == "torch.ScriptObject"]
    if kind.startswith("__torch__."):  # TorchScript
        return [item for item in state.items() if item[0] != "_flat_weights"]
    if kind == "torch._dynamo.eval_frame.OptimizedModule":  # from `torch.compile`
        return [("_orig_mod", value.arguments[0])]
    return [*_items(value), *(item for item in state.items() if _is_model(item[1]))]


def _is_model(value: Any) -> bool:
    """A module or a state dict."""
    return "_modules" in _state(value) or any(_is_array(each) for _, each in _items(value))


def _items(value: Any) -> Any:
    if _kind(value) == "collections.OrderedDict" and value.arguments:  # as Python 2 wrote it
        return value.arguments[0]
    return value.items() if isinstance(value, dict) else value.items.items() if _kind(value) else ()


def _kind(value: Any) -> str:
    return value.name if isinstance(value, PickledObject) else ""


def _state(value: Any) -> dict[Any, Any]:
    return value.state if _kind(value) and isinstance(value.state, dict) else {}


def _join(prefix: str, key: Any) -> str:
    key = key if isinstance(key, (str, int)) else "?"
    if len(prefix) + len(str(key)) > MAX_NAME:
        raise Refusal(f"it holds a name of more than {MAX_NAME:,} characters")
    return f"{prefix}.{key}" if prefix else str(key)
