"""The training loop: when to step, report, validate, save and stop."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from jax.sharding import Mesh

from funcrnn import devices
from funcrnn.cell import Params
from funcrnn.data.epochs import END_OF_EPOCH
from funcrnn.storage.checkpoint import FilePath
from funcrnn.train.history import History, validations_since_best
from funcrnn.train.progress import show
from funcrnn.train.run import TrainingRun
from funcrnn.train.run_file import rescued, save_run
from funcrnn.train.stopping import StopSignals

_REASONS = (None, "callback", "interrupted", "terminated")  # among processes, the last of these wins


@dataclasses.dataclass(frozen=True)
class TrainingLoop:
    """When each thing is done. It depends on the step's number alone, so all processes and resumed runs agree."""

    run: TrainingRun
    report_every: int
    validate_every: int | None
    save_every: int
    validate: Callable[[], None] | None
    patience: int | None
    callback: Callable[[Params, History], Any] | None
    path: FilePath | None
    mesh: Mesh | None
    bar: Any
    epochs: int | None
    signals: StopSignals

    def train(self, batches: Iterator[tuple[int, int, Any]], steps: float) -> None:
        run, history, first = self.run, self.run.history, self.run.step
        try:
            self._until_stopped(self.signals.watching(batches), steps)
        except KeyboardInterrupt:
            if devices.is_shared(self.mesh):
                raise
            history.stopped = self.signals.reason or "interrupted"
        except Exception as error:
            if run.step > first and not devices.is_shared(self.mesh):
                try:
                    self._finish()
                except Exception as second:  # the first error is the one to report
                    error.add_note(str(second))
                    vars(error).update(history=history)
            raise
        history.stopped = history.stopped or "finished"
        self._finish()

    def _until_stopped(self, batches: Iterator[tuple[int, int, Any]], steps: float) -> None:
        run, history = self.run, self.run.history
        if due := self._validation_is_due():  # a resumed run may have been broken off in the middle of it
            self._pause(validate=True)
        item = next(batches, None) if run.step < steps else None
        if not due and item and self.validate and (self.validate_every is not None or item[2] is not END_OF_EPOCH):
            run.forget_closing_validation()
        self._check_patience()
        while item and not history.stopped:
            self._take(*item)
            item = next(batches, None) if not history.stopped and run.step < steps else None
        run.settle()
        if self.validate and not history.stopped:
            self.validate()

    def _finish(self) -> None:
        self.run.settle()
        show(self.bar, self.run.history, self.epochs)
        if self.path is not None:
            try:
                save_run(self.path, self.run.history, self.mesh)
            except OSError as error:
                raise rescued(error, self.path, self.run.history) from None

    def _validation_is_due(self) -> bool:
        return self.validate_every is not None and self.run.step > 0 and self.run.step % self.validate_every == 0

    def _take(self, epoch: int, index: int, batch: Any) -> None:
        run = self.run
        if batch is END_OF_EPOCH:
            if self.validate and self.validate_every is None:
                self._pause(validate=True)
            return
        run.advance(batch, epoch, index)
        report = run.step % self.report_every == 0
        validate = self._validation_is_due()
        save = self.path is not None and run.step % self.save_every == 0
        if self.signals.due_after_step() or report or validate or save:
            self._pause(report=report, validate=validate, save=save)

    def _pause(self, *, report: bool = False, validate: bool = False, save: bool = False) -> None:
        run, history = self.run, self.run.history
        run.settle()
        if history.stopped:
            return
        if validate and self.validate:
            self.validate()
            self._check_patience()
        if save and self.path is not None:
            try:
                save_run(self.path, history, self.mesh)
            except OSError as error:
                message = f"The run could not be saved, and goes on until the next try: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        show(self.bar, history, self.epochs)
        enough = report and self.callback is not None and _is_true(self.callback(history.checkpoint.params, history))
        vote = _REASONS.index(self.signals.reason or ("callback" if enough else None))
        reason = _REASONS[max(devices.of_every_process(vote, self.mesh))]
        history.stopped = history.stopped or reason
        if reason == "terminated":
            self.signals.reason = reason

    def _check_patience(self) -> None:
        if self.patience is not None and validations_since_best(self.run.history) >= self.patience:
            self.run.history.stopped = "patience"


def _is_true(result: Any) -> bool:
    """True, or a true array. A callback that happens to end in `file.write(...)` does not ask to stop."""
    return (result is True or getattr(result, "dtype", None) == "bool") and bool(result)
