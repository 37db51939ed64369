"""Prepares docstrings for the API reference: examples become code, and a class shows the call that makes it."""

import importlib
import inspect
import re
import textwrap
from typing import Any

import griffe


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            obj.docstring.value = re.sub(r"^>>> .*", "```pycon\n\\g<0>\n```", obj.docstring.value, flags=re.S | re.M)

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """A layer inherits most of its settings through dataclasses, which only the running class knows whole."""
        package = importlib.import_module(pkg.name)
        for name in package.__all__:
            value, docstring = getattr(package, name), pkg[name].docstring
            if isinstance(value, type) and docstring is not None and (arguments := _arguments(value)):
                call = textwrap.fill(f"{name}({arguments})", 80, subsequent_indent="    ")
                docstring.value = f"```python\n{call}\n```\n\n{docstring.value}"


def _arguments(made: type) -> str:
    parts = []
    for argument in inspect.signature(made).parameters.values():
        if argument.kind is argument.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "..." if callable(argument.default) else repr(argument.default)
        parts.append(argument.name if argument.default is argument.empty else f"{argument.name}={default}")
    return ", ".join(parts)
