"""Checks that need values, such as the range of token ids, for layers that see only tracers.

A step asks for one with `checkpoint_name(value, check)`, where `check(values, mask)` raises. If the call's inputs are
concrete, the loop outputs the value too, and the check is made on what the compiled call returns.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from funcrnn.engine.graph.jaxprs import opened
from funcrnn.sequence.traced import TracedFunction

Check = Callable[[Any, Any], None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeferredCheck:
    values: jax.Array
    mask: jax.Array | None
    check: Check = dataclasses.field(metadata={"static": True})


class DeferredChecks:
    """Collects the checks of one call. `missed` says that one was met inside a further trace, which it cannot leave."""

    def __init__(self) -> None:
        self.found: list[DeferredCheck] = []
        self.missed = False
        self._trace = _current_trace()

    def add(self, checks: list[DeferredCheck]) -> None:
        if _current_trace() == self._trace:
            self.found += checks
        else:
            self.missed |= bool(checks)


def marked(step: TracedFunction, rows: int) -> tuple[list[Check], Callable[..., list[Any]]]:
    """The checks that a step asks for, and the function from the leaves of its arguments to their values."""
    graph = opened(step.graph)
    nodes = [node for node in graph.nodes if node.name == "name" and callable(node.params["name"])]
    nodes = [node for node in nodes if node.inputs[0].shape[:1] == (rows,)]
    values = graph.between(graph.inputs, [node.inputs[0] for node in nodes])
    captured = jax.lax.stop_gradient(step.operands[: len(step.captured)]) if nodes else ()
    return [node.params["name"] for node in nodes], lambda *leaves: values(*captured, *leaves)


def _current_trace() -> Any:
    from jax.extend.core import get_opaque_trace_state  # on first use: `jax.extend` is slow to import

    return get_opaque_trace_state()
