"""Brings the architecture in an older file up to today's format, so that the model gives what it gave."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from funcrnn.cells.recurrent import Recurrent
from funcrnn.layers.base import Stateless
from funcrnn.storage.architecture import known

_DIRECTIONS = ("Bidirectional", "Reverse", "GoBackwards")
_STEP_WRAPPERS = ("DropConnect", "LearnedState", "RecurrentDropout", "Zoneout")


def upgraded(model: Any, version: int) -> Any:
    """Changes `model`, which is JSON, in place.

    Before format 3, `last()` got a direction's final step only with no layer in between. It is now told to keep to
    that, but for where it plainly makes no difference: such a model stays equal to one that is built today.
    """
    nodes = list(_nodes(model)) if version < 3 else []
    if not any(_may_give_final(node) for node in nodes):
        return model
    unaffected = [last for node in nodes for last in _unaffected_lasts(node)]
    for node in nodes:
        if node.get("class") == "Last" and not any(node is last for last in unaffected):
            node["settings"]["through_layers"] = False
    return model


def _nodes(part: Any) -> Iterator[dict[str, Any]]:
    """Every class and everything of the user's that may be a layer."""
    if isinstance(part, list):
        for item in part:
            yield from _nodes(item)
    elif isinstance(part, dict):
        yield part
        for name, setting in part.get("settings", {}).items():
            is_function = "class" in part and (name == "function" or name.endswith(("_init", "activation")))
            yield from () if is_function else _nodes(setting)


def _may_give_final(node: dict[str, Any]) -> bool:
    return "custom" in node or node.get("class") in _DIRECTIONS


def _unaffected_lasts(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Those of a stack that come straight after recurrent directions, or after a recurrent cell."""
    members = [member for _, member in node["settings"]["members"]] if node.get("class") == "Stack" else []
    for position, member in enumerate(members):
        if member.get("class") == "Last" and position:
            with_state = [earlier for earlier in members[:position] if not _is_a(Stateless, earlier)]
            if _has_recurrent_directions(members[position - 1]) or (with_state and _is_recurrent(with_state[-1])):
                yield member


def _has_recurrent_directions(node: dict[str, Any]) -> bool:
    if node.get("class") not in _DIRECTIONS:
        return False
    return all(_is_recurrent(part) for name, part in node["settings"].items() if name.endswith("layer"))


def _is_recurrent(node: dict[str, Any]) -> bool:
    return _is_recurrent(node["settings"]["layer"]) if node.get("class") in _STEP_WRAPPERS else _is_a(Recurrent, node)


def _is_a(kind: type, node: dict[str, Any]) -> bool:
    found = known().get(node.get("class", ""))
    return isinstance(found, type) and issubclass(found, kind)
