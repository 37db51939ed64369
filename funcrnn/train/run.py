"""The state of one run of `fit`, and each thing that is done to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from funcrnn import devices
from funcrnn.cell import PyTree, check_key
from funcrnn.storage import checkpoint, tree_codec
from funcrnn.storage.checkpoint import Checkpoint, FilePath
from funcrnn.train.history import History, append, validations_since_best
from funcrnn.train.noise import warn_of_missing_key
from funcrnn.train.objective import Metrics
from funcrnn.train.several_steps import over_batches
from funcrnn.train.step import StepKey

Position = dict[str, int]
START = {"step": 0, "epoch": 0, "batch": 0}


class TrainingRun:
    """`now` runs ahead of the device. `history` lags behind it, and `settle` brings the two together."""

    def __init__(self, history: History, loss: Callable[..., Any], step: Callable[..., Any], at_once: int) -> None:
        self.history, self.now = history, history.checkpoint
        self._steps, self._at_once = over_batches(step, at_once), at_once
        self._unchecked_loss: Callable[..., Any] | None = loss
        self._keys = None if self.now.key is None else StepKey.source(check_key(self.now.key))
        self.failed_loss = np.nan
        self._enabled: Any = np.True_
        self._unsent: list[tuple[Position, PyTree]] = []  # each batch, with the position after it
        self._unread: list[tuple[list[Position], Metrics]] = []  # each call's metrics, with the position before each

    @property
    def step(self) -> int:
        return self.now.position["step"] + len(self._unsent)

    def advance(self, batch: PyTree, epoch: int, index: int) -> None:
        now = self.now
        if now.key is None and self._unchecked_loss is not None:
            loss, self._unchecked_loss = self._unchecked_loss, None
            warn_of_missing_key(loss, now.params, devices.copied(batch), *([] if now.state is None else [now.state]))
        self._unsent.append(({"step": self.step + 1, "epoch": epoch, "batch": index + 1}, batch))
        if len(self._unsent) == self._at_once:
            self._send()

    def _send(self) -> None:
        now, (positions, batches), self._unsent = self.now, zip(*self._unsent, strict=True), []
        key = None if self._keys is None else self._keys(self.step)
        params, opt_state, state, metrics, enabled = self._steps(
            now.params, now.opt_state, batches, now.state, key, self._enabled
        )
        self.now = now._replace(params=params, opt_state=opt_state, state=state, position=positions[-1])
        self._unread.append(([now.position, *positions[:-1]], metrics))
        self._enabled = enabled

    def settle(self) -> None:
        """Waits for the device, and records its steps up to the first that was not applied."""
        if self._unsent:
            self._send()
        unread, self._unread = self._unread, []
        calls = zip(unread, jax.device_get([metrics for _, metrics in unread]), strict=True)
        for before, metrics in [row for (positions, _), read in calls for row in _rows(positions, read)]:
            if not metrics["applied"]:
                self.now, self.history.stopped = self.now._replace(position=before), "non-finite"
                self.failed_loss = float(metrics["loss"])
                break
            append(self.history.training, before["step"] + 1, metrics)
        self.history.checkpoint = devices.local(self.now)

    def validate(self, step: Callable[..., Any], batches: Iterable[PyTree], state: Any, *, keep_best: bool) -> None:
        if self.step in self.history.validation["step"][-1:]:
            return
        append(self.history.validation, self.step, mean_metrics(step, self.now.params, batches, state))
        if keep_best and validations_since_best(self.history) == 0:
            self.now = self.now._replace(best_params=self.now.params)
            self.settle()

    def forget_closing_validation(self) -> None:
        """A run that goes on would not have validated where it last ended. If that found a new best, it stands."""
        table = self.history.validation
        if self.step in table["step"][-1:] and (self.now.best_params is None or validations_since_best(self.history)):
            for column in table.values():
                column.pop()


def _rows(positions: list[Position], metrics: Metrics) -> list[tuple[Position, Metrics]]:
    columns = {name: np.ravel(column).tolist() for name, column in metrics.items()}
    return [(position, {name: column[k] for name, column in columns.items()}) for k, position in enumerate(positions)]


def resumed(path: FilePath, fresh: Checkpoint, mesh: Mesh | None, *, keep_best: bool) -> History:
    """The run in the file, compared with `fresh`; or, if there is no file yet, the start of `fresh`."""
    history = _history_in(path, fresh) if os.path.exists(path) else History(fresh)
    if len(set(steps := devices.of_every_process(history.step, mesh))) > 1:
        raise ValueError(f"Every process must resume from the same {path}; they found it at steps {steps}.")
    if not keep_best:
        history.checkpoint = history.checkpoint._replace(best_params=None)
    elif history.checkpoint.best_params is None and np.isfinite(history.validation["loss"]).any():
        raise ValueError(
            f"{path} was trained without `patience`, so its best parameters were not kept. "
            "Resume without it, or pass the file's `.result` to a new run."
        )
    return history


def _history_in(path: FilePath, fresh: Checkpoint) -> History:
    saved, tables, _ = checkpoint.read(path, params=fresh.params, opt_state=fresh.opt_state, state=fresh.state)
    if tables is None:
        raise ValueError(f"{path} was not written by `fit`, so there is no run to resume. Pass its `.result` to `fit`.")
    for name in ("key", "state"):
        if (getattr(saved, name) is None) != (getattr(fresh, name) is None):
            raise ValueError(f"To resume {path}, pass `{name}` if and only if the run that wrote it did.")
    if saved.best_params is not None:
        saved = saved._replace(best_params=tree_codec.shaped_like(fresh.params, saved.best_params, "best_params"))
    training, validation = (
        {name: np.asarray(column, int if name == "step" else float).tolist() for name, column in tables[part].items()}
        for part in ("training", "validation")
    )
    metadata = saved.metadata if fresh.metadata is None else fresh.metadata
    return History(saved._replace(metadata=metadata), training, validation)


def mean_metrics(step: Callable[..., Any], params: PyTree, batches: Iterable[PyTree], state: Any) -> dict[str, float]:
    results = []
    for batch in batches:
        metrics, state = step(params, batch, state)
        results.append(metrics)
    results = jax.device_get(results)
    weights = [float(metrics["weight"]) for metrics in results]
    if not sum(weights):
        raise ValueError("The validation data gave no batch with any weight. Is it empty?")
    names = [name for name in results[0] if name != "weight"]
    return {name: float(np.average([metrics[name] for metrics in results], weights=weights)) for name in names}
