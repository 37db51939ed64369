"""The record of a run of `fit`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from funcrnn.train.checkpoint import Checkpoint

Table = dict[str, list[Any]]


def _empty_table() -> Table:
    return {"step": [], "loss": []}


@dataclasses.dataclass(repr=False, eq=False)
class History:
    """What happened in `fit`.

    Attributes:
        checkpoint: The latest parameters, optimiser state, recurrent state and position. Its `.result` is what `fit`
            returned.
        training: "step", "loss" and each of the loss's other entries, as lists with one value a step, from step 1.
        validation: The same, with one value for each validation.
        stopped: Why the run ended: "finished", "patience", "callback", "interrupted", "terminated" or "non-finite".
            None until then.

    >>> import funcrnn as fr
    >>> _, history = fr.fit(lambda w, x: (w - x) ** 2, 0.0, fr.rmsprop(0.1), [1.0], steps=3, progress=False)
    >>> history.training["step"], history.stopped
    ([1, 2, 3], 'finished')
    """

    checkpoint: Checkpoint
    training: Table = dataclasses.field(default_factory=_empty_table)
    validation: Table = dataclasses.field(default_factory=_empty_table)
    stopped: str | None = None

    @property
    def step(self) -> int:
        """The number of steps taken. After a non-finite loss, the step that failed is the next one."""
        return len(self.training["step"])

    def plot(self, ax: Any = None, *, metric: str = "loss") -> Any:
        """Draws the training and validation loss, or another `metric`, with matplotlib, and returns the axes."""
        import funcrnn.plot

        return funcrnn.plot.history(self, ax=ax, metric=metric)

    def __repr__(self) -> str:
        tables = {"loss": self.training, "validation_loss": self.validation}
        losses = "".join(f", {name}={table['loss'][-1]:.4g}" for name, table in tables.items() if table["loss"])
        if self.checkpoint.best_params is not None:
            best = -1 - validations_since_best(self)
            losses += f", best_step={self.validation['step'][best]}, best_loss={self.validation['loss'][best]:.4g}"
        return f"History(step={self.step}{losses}, stopped={self.stopped!r})"


def append(table: Table, step: int, metrics: Mapping[str, Any]) -> None:
    """Adds a row. An entry that some rows lack is NaN in those, so the columns stay in line."""
    for name in sorted({*table, *metrics} - {"step", "weight", "applied"}):
        table.setdefault(name, [math.nan] * len(table["step"])).append(float(metrics.get(name, math.nan)))
    table["step"].append(step)


def validations_since_best(history: History) -> int:
    """0 if the latest validation loss is the lowest so far. A tie or a NaN is no improvement."""
    losses = history.validation["loss"]
    finite = [loss for loss in losses if math.isfinite(loss)]
    return len(losses) - 1 - losses.index(min(finite)) if finite else len(losses)
