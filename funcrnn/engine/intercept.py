"""Runs a function as it is, but has a say in each primitive that it binds.

Nothing is staged and no value is wrapped, so concrete values stay concrete, and Python's own effects happen once.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.extend.core as jex
from jax.extend import linear_util

from funcrnn.engine.graph.internals import pass_for

Handler = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]
"""`(primitive, operands, params) -> results`. What it binds is not intercepted."""


@contextlib.contextmanager
def intercepting(handle: Handler) -> Iterator[None]:
    with jex.take_current_trace() as outer, jex.set_current_trace(_Interceptor(outer, handle)):
        yield


def is_eager() -> bool:
    """Whether no transformation is under way."""
    current = jex.find_top_trace(())
    with jax.core.eval_context():
        return current is jex.find_top_trace(())


def intercepted(handle: Handler, function: Any) -> Any:
    """For a function that JAX calls later, such as a derivative rule. It may be one of JAX's wrapped functions."""

    def run(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with intercepting(handle):
            return function(*arguments, **keywords)

    if isinstance(function, linear_util.WrappedFun):
        return linear_util.transformation2(run)(function)
    return functools.partial(run, function)


class _Interceptor(jax.core.Trace):
    """Hands everything on to the trace that was current: the one that runs eagerly, or `jit`'s, `grad`'s and so on."""

    def __init__(self, outer: Any, handle: Handler) -> None:
        super().__init__()
        self.parent_trace, self.requires_low, self._handle = outer, outer.requires_low, handle
        pass_for(self, outer)

    def process_primitive(self, primitive: Any, tracers: Sequence[Any], params: Mapping[str, Any], /) -> Any:
        with jex.set_current_trace(self.parent_trace):
            return self._handle(primitive, tracers, params)

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, tracers: Any, /, **params: Any) -> Any:
        return self._hand_on("process_custom_jvp_call", primitive, [fun, jvp], tracers, **params)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, tracers: Any, /, **params: Any
    ) -> Any:
        return self._hand_on("process_custom_vjp_call", primitive, [fun, fwd, bwd], tracers, **params)

    def process_shard_map(self, primitive: Any, fun: Any, *arguments: Any, **params: Any) -> Any:
        return self._hand_on("process_shard_map", primitive, [fun], *arguments, **params)

    def process_call(self, primitive: Any, fun: Any, *arguments: Any) -> Any:
        return self._hand_on("process_call", primitive, [fun], *arguments)

    def stage_value(self, val: Any) -> Any:
        return self.parent_trace.stage_value(val)

    def cur_qdd(self, value: Any) -> Any:
        return self.parent_trace.cur_qdd(value)

    def _hand_on(self, method: str, primitive: Any, functions: Sequence[Any], *arguments: Any, **params: Any) -> Any:
        functions = [intercepted(self._handle, function) for function in functions]
        return getattr(self.parent_trace, method)(primitive, *functions, *arguments, **params)
