"""The course of one call of `unroll`: its steps, and all else that a loop over them needs to know."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from funcrnn.cell import PyTree, State
from funcrnn.engine.graph.masking import fill_inactive
from funcrnn.sequence.deferred import DeferredChecks


class Probes(NamedTuple):
    """Zeros shaped like the state, added to the first state and to every later one. `bptt` reports their gradients."""

    first: State
    every: State

    def of(self, name: str) -> Probes:
        return Probes(*(None if part is None else part.get(name) for part in self))


NO_PROBES = Probes(None, None)


@dataclasses.dataclass(frozen=True)
class Course:
    """Most fields are `unroll`'s arguments.

    Attributes:
        start: the number of the first of these steps in the whole sequence, which decides their random draws.
        names: the way from the outermost layer to this one.
        observer: is shown each loop, with its `names`, before it runs.
        checks: collects what the steps want checked, if the inputs are concrete.
    """

    rows: int
    steps: int
    time_axis: int
    reverse: bool
    mask: jax.Array | None
    resets: jax.Array | None
    key: jax.Array | None
    checkpoint: int | None
    backend: str
    backward: str
    start: Any = 0
    probes: Probes = NO_PROBES
    names: tuple[str, ...] = ()
    observer: Callable[..., None] | None = None
    checks: DeferredChecks | None = None

    @property
    def needs_every_state(self) -> bool:
        return self.probes.every is not None

    def without_padding(self, xs: PyTree) -> PyTree:
        return xs if self.mask is None else fill_inactive(xs, self.mask, self.time_axis, self.reverse)
