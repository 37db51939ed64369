"""The record of a run of `fit`."""

from __future__ import annotations

import dataclasses
import html
import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any

from funcrnn import display
from funcrnn.cell import Layer
from funcrnn.storage.checkpoint import Checkpoint
from funcrnn.train.monitor import LOWEST_LOSS, Monitor

Table = dict[str, list[Any]]
_ROWS_SHOWN = 8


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
        model: The model, if `fit` was given one.
        monitor: The entry that `patience` watches, and "min" or "max".

    >>> import funcrnn as fr
    >>> _, history = fr.fit(lambda w, x: (w - x) ** 2, 0.0, fr.rmsprop(0.1), [1.0], steps=3, progress=False)
    >>> history.training["step"], history.stopped
    ([1, 2, 3], 'finished')
    """

    checkpoint: Checkpoint
    training: Table = dataclasses.field(default_factory=_empty_table)
    validation: Table = dataclasses.field(default_factory=_empty_table)
    stopped: str | None = None
    model: Layer | None = None
    monitor: Monitor = LOWEST_LOSS

    @property
    def step(self) -> int:
        """The number of steps taken. After a non-finite loss, the step that failed is the next one."""
        return len(self.training["step"])

    def raise_if_cut_short(self) -> None:
        """Raises `KeyboardInterrupt` if the run was interrupted, and `FloatingPointError` if a loss was not finite.

        On the line after `fit`, it stops a script or a notebook's "Run all", once the result has been assigned.
        """
        if self.stopped in ("interrupted", "terminated"):
            raise KeyboardInterrupt(f"Training was {self.stopped} after step {self.step}.")
        if self.stopped == "non-finite":
            raise FloatingPointError(f"Training stopped at step {self.step + 1}: the loss or the update is not finite.")

    def plot(self, ax: Any = None, *, metric: str = "loss") -> Any:
        """Draws the training and validation loss, or another `metric`, with matplotlib, and returns the axes."""
        import funcrnn.plot

        return funcrnn.plot.history(self, ax=ax, metric=metric)

    def __repr__(self) -> str:
        tables = {"loss": self.training, "validation_loss": self.validation}
        losses = "".join(f", {name}={table['loss'][-1]:.4g}" for name, table in tables.items() if table["loss"])
        if self.checkpoint.best_params is not None:
            best = -1 - validations_since_best(self)
            name = self.monitor[0]
            losses += f", best_step={self.validation['step'][best]}, best_{name}={self.validation[name][best]:.4g}"
        return f"History(step={self.step}{losses}, stopped={self.stopped!r})"

    def _repr_html_(self) -> str:
        """A few rows from the run, each with the training means since the row above."""
        validated = {step: row for row, step in enumerate(self.validation["step"]) if step}
        steps = list(validated) or self.training["step"]
        ends = sorted({steps[-(-k * len(steps) // _ROWS_SHOWN) - 1] for k in range(1, _ROWS_SHOWN + 1) if steps})
        trained = [name for name in self.training if name != "step"]
        tested = [name for name in self.validation if name != "step" and validated]
        rows = [("step", *trained, *(f"validation {name}" for name in tested))]
        for start, end in itertools.pairwise([0, *ends]):
            values = [statistics.fmean(self.training[name][start:end]) for name in trained]
            values += [self.validation[name][validated[end]] for name in tested]
            rows.append((f"{end:,}", *(f"{value:#.4g}" for value in values)))
        return f"{display.Table.of(rows)._repr_html_()}<p>{html.escape(repr(self))}</p>"


def append(table: Table, step: int, metrics: Mapping[str, Any]) -> None:
    """Adds a row. An entry that some rows lack is NaN in those, so the columns stay in line."""
    for name in sorted({*table, *metrics} - {"step"}):
        table.setdefault(name, [math.nan] * len(table["step"])).append(float(metrics.get(name, math.nan)))
    table["step"].append(step)


def validations_since_best(history: History) -> int:
    """0 if the latest validation is the best so far. A tie or a NaN is no improvement."""
    name, direction = history.monitor
    values = history.validation.get(name, [])
    finite = [value for value in values if math.isfinite(value)]
    if not finite:
        return len(values)
    return len(values) - 1 - values.index(max(finite) if direction == "max" else min(finite))
