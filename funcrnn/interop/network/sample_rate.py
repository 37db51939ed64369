"""The rate at which an audio model was trained. At any other it sounds different, so it travels with the model."""

from __future__ import annotations

from jax import Array

from funcrnn.built_in import members
from funcrnn.cell import Layer, Params, PyTree, State, Timeline
from funcrnn.compose.members import masked
from funcrnn.layers.base import Stateless, settings


@settings
class SampleRate(Stateless):
    """Passes its input on, and records that it is meant to have this many steps a second."""

    hertz: float

    def __post_init__(self) -> None:
        if type(self.hertz) not in (int, float) or not 0 < self.hertz < float("inf"):
            raise ValueError(f"sample_rate: `hertz` must be a number above 0; received {self.hertz!r}.")

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[PyTree, None]:
        return x, None

    def over_time(self, timeline: Timeline, params: Params, xs: PyTree, state: State) -> tuple[PyTree, State]:
        return masked(timeline, xs), None


def sample_rate_of(layer: Layer) -> float | None:
    """The first that the model records."""
    if isinstance(layer, SampleRate):
        return layer.hertz
    return next(filter(None, map(sample_rate_of, members(layer))), None)
