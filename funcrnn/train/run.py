"""The state of one run of `fit`, and each thing that is done to it."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from funcrnn import devices
from funcrnn.cell import PyTree, check_key
from funcrnn.data.window_settings import WindowSettings
from funcrnn.storage.trained_on import note_windows
from funcrnn.train.batch_step import StepKey
from funcrnn.train.history import History, append, validations_since_best
from funcrnn.train.metrics import MetricFunctions, on_host
from funcrnn.train.monitor import check_watched
from funcrnn.train.objective import Metrics, fault_in, recorded
from funcrnn.train.several_steps import over_batches
from funcrnn.train.validation import Validation

Position = dict[str, int]
START = {"step": 0, "epoch": 0, "batch": 0}


class TrainingRun:
    """`now` runs ahead of the device. `history` lags behind it, and `settle` brings the two together.

    Attributes:
        first_step: The steps that were taken before this call of `fit`.
        has_learnt: Whether it has taken a good step since: one that was applied, on a batch with some weight.
        failed: The metrics of the step that was not applied, if there was one.
    """

    def __init__(
        self,
        history: History,
        *,
        step: Callable[..., Any],
        at_once: int,
        metrics: MetricFunctions,
        windows: WindowSettings | None,
    ) -> None:
        self.history, self.now = history, history.checkpoint
        self.first_step, self.has_learnt = history.step, False
        self.failed: Metrics | None = None
        self._metrics, self._windows = metrics, windows
        self._steps, self._at_once = over_batches(step, at_once), at_once
        self._keys = None if self.now.key is None else StepKey.source(check_key(self.now.key))
        self._enabled: Any = np.True_
        self._unsent: list[tuple[Position, PyTree]] = []  # each batch, with the position after it
        self._unread: list[tuple[list[Position], Metrics]] = []  # each call's metrics, with the position before each

    @property
    def step(self) -> int:
        return self.now.position["step"] + len(self._unsent)

    @property
    def fault(self) -> str | None:
        """The rule for the data that the failed step broke, if that is why it failed."""
        return None if self.failed is None else fault_in(self.failed)

    def advance(self, batch: PyTree, epoch: int, index: int) -> None:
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
        taken = []
        for before, metrics in self._read():
            if not metrics["applied"]:
                self.now, self.history.stopped = self.now._replace(position=before), "non-finite"
                self.failed = metrics
                break
            row = dict.fromkeys(dict(self._metrics), np.nan) | {name: metrics[name] for name in recorded(metrics)}
            append(self.history.training, before["step"] + 1, row)
            self.has_learnt |= bool(metrics["weight"])
            taken.append(metrics)
        self.history.checkpoint = devices.local(self.now)
        if self.has_learnt:  # until then they may be the caller's own arrays
            note_windows(self.history.checkpoint.params, self._windows)
            note_windows(self.history.checkpoint.best_params, self._windows)
        self._add_host_metrics(taken)

    def _read(self) -> list[tuple[Position, Metrics]]:
        """The metrics of each step that was sent, with the position before it."""
        unread, self._unread = self._unread, []
        calls = jax.device_get([metrics for _, metrics in unread])
        return [
            (position, metrics if self._at_once == 1 else jax.tree.map(operator.itemgetter(k), metrics))
            for (positions, _), metrics in zip(unread, calls, strict=True)
            for k, position in enumerate(positions)
        ]

    def _add_host_metrics(self, latest: list[Metrics]) -> None:
        """They are the user's code and may raise, so they come once the history is whole."""
        for row, metrics in enumerate(latest if self._metrics else (), -len(latest)):
            with warnings.catch_warnings(action="ignore"):  # a score is often undefined on one batch, and says so
                scores = on_host(self._metrics, [metrics])
            for name, score in scores.items():
                self.history.training[name][row] = score

    def validate(self, validation: Validation, through: Callable[..., Iterable[Any]], *, keep_best: bool) -> None:
        if self.step in self.history.validation["step"][-1:]:
            return
        means = validation.means(self.now.params, through)
        check_watched(self.history.monitor, means)
        append(self.history.validation, self.step, means)
        if keep_best and validations_since_best(self.history) == 0:
            self.now = self.now._replace(best_params=self.now.params)
            self.settle()

    def forget_closing_validation(self) -> None:
        """A run that goes on would not have validated where it last ended. If that found a new best, it stands."""
        table = self.history.validation
        if self.step in table["step"][-1:] and (self.now.best_params is None or validations_since_best(self.history)):
            for column in table.values():
                column.pop()
