"""A bounded `while` as scans inside scans, which every transformation of JAX's own accepts.

Each level takes 16 turns, and skips a turn at once if the loop has ended. So time follows the steps that are taken.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.lax import scan  # by name, since a user may put `fr.scan` in its place

from funcrnn.engine.while_loop.reversal import largest
from funcrnn.values import ceil_div

_TURNS = 16


def as_scans(
    goes_on: Callable[[Any], Any], step: Callable[[Any], Any], first: Any, steps: int, may_repeat: bool
) -> Any:
    """`goes_on` must itself end the loop within `steps`. Only if it `may_repeat` them does a gradient save memory."""

    def run(steps: int, state: tuple[Any, Any]) -> tuple[Any, Any]:
        if steps <= 1:
            going, carry = state
            return lax.cond(going, lambda: with_verdict(step(carry)), lambda: state)
        part = functools.partial(run, ceil_div(steps, _TURNS))
        part = jax.checkpoint(part, prevent_cse=False) if may_repeat else part

        def turn(state: tuple[Any, Any], _: None) -> tuple[Any, None]:
            return lax.cond(largest(state[0].astype("int32")) > 0, part, lambda state: state, state), None

        return scan(turn, state, length=min(steps, _TURNS))[0]

    def with_verdict(carry: Any) -> tuple[Any, Any]:
        return goes_on(carry), carry

    return run(steps, with_verdict(first))[1]
