"""Reads a pickle as data. Nothing that it names is imported or called: a call becomes a record of that call."""

from __future__ import annotations

import dataclasses
import pickletools
from typing import Any

from funcrnn.interop.errors import Refusal

MAX_OPERATIONS = 2_000_000

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_FRESH = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": list,
    "EMPTY_LIST": list,
    "EMPTY_SET": list,
    "EMPTY_DICT": dict,
}
# Safety does not rest on this list. It tells the owner of a file that `torch.load` would have run something.
_HOSTILE_MODULES = {"os", "posix", "nt", "subprocess", "sys", "shutil", "socket", "runpy", "importlib", "io", "_io"}
_HARMLESS = {"BytesIO", "StringIO", "stat_result"}
_HOSTILE_BUILTINS = {"eval", "exec", "compile", "open", "__import__"}


@dataclasses.dataclass(eq=False, repr=False)
class Record:
    """A name in the pickle, with the arguments, state and items that it would have been given."""

    name: str
    arguments: Any = None
    state: Any = None
    items: dict[str, Any] = dataclasses.field(default_factory=dict)


def load(stream: Any) -> tuple[Any, list[Any]]:
    """The next pickle and its persistent ids. Tuples and sets come as lists, keys as text, and objects as records."""
    machine = _Machine()
    for count, (operation, argument, _) in enumerate(pickletools.genops(stream)):
        if count > MAX_OPERATIONS:
            raise Refusal(f"its pickle passes the limit of {MAX_OPERATIONS:,} operations; save the state dict alone")
        machine.run(operation.name, argument)
    return machine.stack.pop(), machine.persistent_ids


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.persistent_ids: list[Any] = []

    def run(self, operation: str, argument: Any) -> None:
        stack = self.stack
        match operation:
            case _ if operation in _LITERALS:
                stack.append(argument)
            case _ if operation in _FRESH:
                stack.append(_FRESH[operation]())
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument % 2**32] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MARK":
                self.marks.append(len(stack))
            case "TUPLE" | "LIST" | "FROZENSET":
                stack.append(self.pop_marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(self.pop(int(operation[-1])))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self.pop(1) if operation == "APPEND" else self.pop_marked()
                if isinstance(stack[-1], list):
                    stack[-1].extend(values)
            case "SETITEM" | "SETITEMS":
                values = self.pop(2) if operation == "SETITEM" else self.pop_marked()
                items = stack[-1].items if isinstance(stack[-1], Record) else stack[-1]
                items.update(zip(map(_key, values[::2]), values[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_named(*(argument.split(" ", 1) if argument else self.pop(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self.pop(3 if operation == "NEWOBJ_EX" else 2)
                stack.append(Record(function.name, arguments))
            case "BINPERSID":
                self.persistent_ids.append(stack[-1])
                stack.append(Record("persistent", stack.pop()))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "POP":
                stack.pop()
            case "POP_MARK":
                self.pop_marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise Refusal(f"its pickle uses {operation}, which `torch.save` does not write; the file is damaged")

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def pop_marked(self) -> list[Any]:
        return self.pop(len(self.stack) - self.marks.pop())


def _named(module: str, name: str) -> Record:
    if len(module) + len(name) > 1000:
        raise Refusal("its pickle names a class of over 1,000 characters; the file is damaged")
    full_name = module + "." + name
    hostile_builtin = module in ("builtins", "__builtin__") and name in _HOSTILE_BUILTINS
    if hostile_builtin or (module in _HOSTILE_MODULES and name not in _HARMLESS):
        raise Refusal(f"it asks to run {full_name!r}, which no checkpoint needs; nothing was run, but do not trust it")
    return Record(full_name)


def _key(key: Any) -> str:
    """Hashing a file's own tuples or large integers could take for ever, so keys are strings."""
    if isinstance(key, int) and abs(key) < 2**63:
        return str(key)
    return key if isinstance(key, str) else "?"
