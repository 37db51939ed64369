"""`jax.lax.while_loop`, with a bound and a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from funcrnn.values import is_integer

Carry = TypeVar("Carry")


def while_loop(cond: Callable[[Carry], Any], body: Callable[[Carry], Carry], init: Carry, *, max_steps: int) -> Carry:
    """`jax.lax.while_loop` that stops after `max_steps` at the latest, and has a reverse-mode gradient.

    Both passes take time for the steps that were taken, not for the bound, and a bound of a million costs little
    memory. On a CPU they run as native code. Every transformation works, and derivatives of any order.

    >>> import funcrnn as fr, jax
    >>> def root(a):
    ...     return fr.while_loop(lambda x: abs(x * x - a) > 1e-5, lambda x: (x + a / x) / 2, a, max_steps=1000)
    >>> round(float(jax.grad(root)(4.0)), 4)
    0.25

    The gradient is that of the steps that were taken. It says nothing of how their number would change. The backward
    pass runs steps again from checkpoints: once or twice if the carry is small, and at most seven times for a
    million steps. It does not repeat what they print.

    A body that works across a named axis or on references runs as nested scans, which are slower. If it has an
    `io_callback` that gives a value, or a reference, the gradient's memory follows the bound.

    Args:
        cond: `carry -> bool`. The loop goes on while it is true.
        body: `carry -> carry`, on any pytree.
        init: the first carry.
        max_steps: a Python integer. Reaching it is no error: test `cond` on the result if you need to know.

    Returns:
        The last carry.
    """
    from funcrnn.engine.while_loop import MOST_STEPS, bounded_while  # on first use: `jax.extend` is slow to import

    if not is_integer(max_steps):
        raise TypeError(
            f"max_steps must be a Python integer; received {max_steps!r}. Put a bound that is computed into `cond`."
        )
    if not 0 <= max_steps <= MOST_STEPS:
        raise ValueError(f"max_steps must be from 0 to {MOST_STEPS:,}; received {max_steps:,}.")
    if not jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        return bounded_while(cond, body, init, int(max_steps))
    # A step that is being debugged must see its values.
    return jax.lax.while_loop(lambda s: (s[0] < max_steps) & cond(s[1]), lambda s: (s[0] + 1, body(s[1])), (0, init))[1]
