"""Reads a pickle as data. Nothing that it names is imported or called: a call becomes a record of that call."""

from __future__ import annotations

import functools
import io
import pickle
import pickletools
from typing import Any

from funcrnn.interop.errors import Refusal

MAX_OPERATIONS = 2_000_000

# Safety does not rest on this list. It tells the owner of a file that `torch.load` would have run something.
_HOSTILE_MODULES = {"os", "posix", "nt", "subprocess", "sys", "shutil", "socket", "runpy", "importlib", "io", "_io"}
_HARMLESS = {"BytesIO", "StringIO", "stat_result"}
_HOSTILE_BUILTINS = {"eval", "exec", "compile", "open", "__import__"}


class PickledObject:
    """Stands in for any object, and keeps what it is given. Each name in a pickle gets a subclass."""

    name = "persistent"
    arguments: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> Any:
        self: Any = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, None, {}
        return self

    def __call__(self, *arguments: Any) -> Any:
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, _: Any) -> None:
        pass

    append = add = extend


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self.persistent_ids: list[Any] = []

    def find_class(self, module: str, name: str) -> type:
        builtin = module in ("builtins", "__builtin__") and name in _HOSTILE_BUILTINS
        if builtin or (module in _HOSTILE_MODULES and name not in _HARMLESS):
            raise Refusal(f"it asks to run {module + '.' + name!r}; nothing was run, but do not trust it")
        return _stand_in(f"{module[:500]}.{name[:500]}")

    def persistent_load(self, identifier: Any) -> PickledObject:
        self.persistent_ids.append(identifier)
        return PickledObject(*identifier)


@functools.lru_cache(1024)
def _stand_in(name: str) -> type:
    return type("StandIn", (PickledObject,), {"name": name})


def unpickle(stream: Any) -> tuple[Any, list[Any]]:
    """The stream's next pickle, and its persistent ids."""
    start = stream.tell()
    for count, (operation, argument, _) in enumerate(pickletools.genops(stream)):
        if count > MAX_OPERATIONS:
            raise Refusal(f"its pickle passes the limit of {MAX_OPERATIONS:,} operations; save the state dict alone")
        # An extension code can bypass `find_class`, and the memo is allocated up to its highest index.
        if operation.name.startswith("EXT") or (operation.name.endswith("PUT") and (argument or 0) > MAX_OPERATIONS):
            raise pickle.UnpicklingError(f"{operation.name} {argument}")
    size = stream.tell() - start
    stream.seek(start)
    unpickler = _InertUnpickler(stream.read(size))
    return unpickler.load(), unpickler.persistent_ids
