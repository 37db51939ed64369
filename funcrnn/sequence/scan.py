"""`jax.lax.scan`, on funcrnn's engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.lax import scan as lax_scan  # by name, since a user may put ours in its place

from funcrnn.engine.choose import BACKENDS, LoopReport
from funcrnn.engine.graph.loop import Loop, split
from funcrnn.engine.run import NO_JIT
from funcrnn.sequence.arguments import chunk_length
from funcrnn.sequence.chunks import run_in_chunks
from funcrnn.sequence.explain import Explanation, placement
from funcrnn.values import check_choice, partition

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")


def scan(
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    backend: str = "auto",
    checkpoint: int | bool | None = None,
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, with the same arguments, results and errors, and faster.

    On a CPU the step is compiled to one native loop, and so is its gradient. Where that would not win, this is
    `lax.scan` itself. `explain_scan` says which it is, and why.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> def smooth(level, x):
    ...     level = 0.5 * level + 0.5 * x
    ...     return level, level
    >>> last, levels = fr.scan(smooth, 0.0, jnp.ones(100))
    >>> levels[:3]
    Array([0.5  , 0.75 , 0.875], dtype=float32)

    Args:
        f: `(carry, x) -> (carry, y)`, on any pytrees.
        init: the first carry.
        xs: arrays with time on their first axis, or None.
        length: the number of steps, if there are no `xs`.
        reverse: run from the last step to the first.
        unroll: used only if `lax.scan` runs.
        _split_transpose: the same. Flax passes it.
        backend: as for `unroll`.
        checkpoint: as for `unroll`: the gradient keeps the carry only once in this many steps, or about √T if True.

    Returns:
        The last carry, and the `y` of every step.
    """
    from funcrnn.engine.scan import run_scan  # on first use: `jax.extend` is slow to import

    check_choice("backend", backend, BACKENDS)
    chunk_length(checkpoint, 0)
    call = functools.partial(lax_scan, f, init, xs, length, reverse, unroll, _split_transpose)
    if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        return call()
    return run_scan(call, backend, functools.partial(_in_chunks, checkpoint) if checkpoint else None)


def _in_chunks(checkpoint: int | bool, loop: Loop, run: Callable[..., Any], operands: Sequence[Any]) -> Sequence[Any]:
    length = chunk_length(checkpoint, loop.steps)
    if length is None or not loop.steps:
        return run(loop.steps, *operands)
    constants, carry, xs = loop.split_operands(operands)

    def chunk(_start: Any, steps: int, xs: list[Any], carry: list[Any], _is_first: bool) -> Any:
        return split(run(steps, *constants, *carry, *xs), loop.carries)[::-1]

    ys, carry = run_in_chunks(chunk, xs, carry, loop.steps, length, 0, loop.reverse)
    return [*carry, *ys]


def explain_scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    backend: str = "auto",
    checkpoint: int | bool | None = None,
) -> Explanation:
    """Says which path `scan` takes, forward and backward, and which line of `f` keeps it off the fast one.

    It takes all of `scan`'s arguments, and runs nothing, so a `jax.ShapeDtypeStruct` will do for an array.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> def step(a, x):
    ...     return (a + x).at[0].apply(jnp.cos), None
    >>> print(fr.explain_scan(step, jnp.eye(3), jnp.ones((100, 3, 3))).reasons[0])  # doctest: +ELLIPSIS
    step: `scatter[update_jaxpr]` ... (...:2); write `a.at[i].set(f(a[i]))`
    """
    from funcrnn.engine.scan import describe_scan  # on first use: `jax.extend` is slow to import

    check_choice("backend", backend, BACKENDS)
    chunk_length(checkpoint, 0)
    platform, devices = placement((init, xs))
    abstract, rebuilt = partition((init, xs), lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    name = str(getattr(getattr(f, "func", f), "__name__", type(f).__name__))
    if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        return Explanation(platform, (LoopReport(name, "scan", "scan", NO_JIT, NO_JIT),))
    reports = []

    def describe(leaves: list[Any]) -> None:
        call = functools.partial(lax_scan, f, *rebuilt(leaves), length, reverse, unroll)
        reports.append(describe_scan(call, name, backend, platform, devices))

    jax.eval_shape(describe, abstract)
    return Explanation(platform, tuple(reports))
