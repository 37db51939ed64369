"""The training loop: when to step, report, validate, save and stop."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from jax.sharding import Mesh

from funcrnn import devices
from funcrnn.cell import Params
from funcrnn.data.batch import check_count
from funcrnn.data.epochs import END_OF_EPOCH
from funcrnn.train.history import History, validations_since_best
from funcrnn.train.progress import show
from funcrnn.train.run import TrainingRun
from funcrnn.train.run_file import RunFile
from funcrnn.train.stopping import StopSignals
from funcrnn.train.validation import Validation

_REASONS = (None, "callback", "interrupted", "terminated")  # among processes, the last of these wins


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """When each thing is done. It depends on the step's number alone, so all processes and resumed runs agree."""

    steps: int | None
    epochs: int | None
    report_every: int
    validate_every: int | None  # None is after each epoch
    save_every: int
    patience: int | None

    def __post_init__(self) -> None:
        for name, count in dataclasses.asdict(self).items():
            if count is not None:
                check_count(name, count)

    def has_steps_after(self, step: int) -> bool:
        return self.steps is None or step < self.steps

    def validates_at(self, step: int) -> bool:
        return self.validate_every is not None and step > 0 and step % self.validate_every == 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingLoop:
    """Takes a run through its batches, as the schedule says."""

    run: TrainingRun
    schedule: Schedule
    validation: Validation | None
    callback: Callable[[Params, History], Any] | None
    file: RunFile | None
    mesh: Mesh | None
    bar: Any
    signals: StopSignals

    def train(self, batches: Iterator[tuple[int, int, Any]]) -> None:
        """Goes on until the run stops, and saves it, also when it raises. A run that learnt nothing is not saved."""
        run, history = self.run, self.run.history
        try:
            self._until_stopped(self.signals.watching(batches))
        except KeyboardInterrupt:
            if devices.is_shared(self.mesh):
                raise
            history.stopped = self.signals.reason or "interrupted"
        except Exception as error:
            if run.step > run.first_step and not devices.is_shared(self.mesh):
                try:
                    self._finish()
                except Exception as second:  # the first error is the one to report
                    error.add_note(str(second))
                    vars(error).update(history=history)
            raise
        history.stopped = history.stopped or "finished"
        self._finish()
        if run.fault:
            raise ValueError(run.fault)
        if not self._has_result():
            raise _no_good_step(run)

    def _until_stopped(self, batches: Iterator[tuple[int, int, Any]]) -> None:
        run, history, schedule = self.run, self.run.history, self.schedule
        if due := schedule.validates_at(run.step):  # a resumed run may have been broken off in the middle of it
            self._pause(validate=True)
        item = next(batches, None) if schedule.has_steps_after(run.step) else None
        if not due and item and self.validation and (schedule.validate_every or item[2] is not END_OF_EPOCH):
            run.forget_closing_validation()
        self._check_patience()
        while item and not history.stopped:
            self._take(*item)
            item = next(batches, None) if not history.stopped and schedule.has_steps_after(run.step) else None
        run.settle()
        if not history.stopped and self._has_result():
            self._validate()

    def _has_result(self) -> bool:
        """Whether it took a good step, or was resumed and has tried no other."""
        run = self.run
        return run.has_learnt or (run.step == run.first_step > 0 and run.failed is None)

    def _finish(self) -> None:
        run, file = self.run, self.file
        run.settle()
        show(self.bar, run.history, self.schedule.epochs)
        # Labels that are wrong were wrong in the steps before, too. Those must not replace a model.
        if file is not None and self._has_result() and (file.holds_run or not run.fault):
            try:
                file.save(run.history)
            except OSError as error:
                raise file.rescued(error, run.history) from None

    def _take(self, epoch: int, index: int, batch: Any) -> None:
        run, schedule = self.run, self.schedule
        if batch is END_OF_EPOCH:
            if self.validation and schedule.validate_every is None:
                self._pause(validate=True)
            return
        run.advance(batch, epoch, index)
        report = run.step % schedule.report_every == 0
        validate = schedule.validates_at(run.step)
        save = self.file is not None and run.step % schedule.save_every == 0
        if self.signals.due_after_step() or report or validate or save:
            self._pause(report=report, validate=validate, save=save)

    def _pause(self, *, report: bool = False, validate: bool = False, save: bool = False) -> None:
        run, history = self.run, self.run.history
        run.settle()
        if history.stopped:
            return
        if not run.has_learnt and not run.first_step and run.now.position["epoch"] > 0:
            raise _no_good_step(run)  # a whole epoch had no weight
        if validate:
            self._validate()
            self._check_patience()
        if save and self.file is not None and run.has_learnt:
            try:
                self.file.save(history)
            except OSError as error:
                message = f"The run could not be saved, and goes on until the next try: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        show(self.bar, history, self.schedule.epochs)
        enough = report and self.callback is not None and _is_true(self.callback(history.checkpoint.params, history))
        vote = _REASONS.index(self.signals.reason or ("callback" if enough else None))
        reason = _REASONS[max(devices.of_every_process(vote, self.mesh))]
        history.stopped = history.stopped or reason
        if reason == "terminated":
            self.signals.reason = reason

    def _validate(self) -> None:
        if self.validation is not None:
            self.run.validate(self.validation, self.signals.watching, keep_best=self.schedule.patience is not None)

    def _check_patience(self) -> None:
        patience = self.schedule.patience
        if patience is not None and validations_since_best(self.run.history) >= patience:
            self.run.history.stopped = "patience"


def why_not_finite(run: TrainingRun) -> tuple[str, str]:
    """What went wrong in the step that failed, and what to try."""
    loss = math.nan if run.failed is None else float(run.failed["loss"])
    advice = (
        "Look for NaN in the data or for a token or class out of range, lower the learning rate, or clip the gradient."
    )
    return "the update is not finite" if math.isfinite(loss) else f"the loss is {loss}", advice


def _no_good_step(run: TrainingRun) -> BaseException:
    if run.history.stopped in ("interrupted", "terminated"):
        return KeyboardInterrupt()
    start = "Training took no good step, and saved nothing"
    if run.failed is not None:
        cause, advice = why_not_finite(run)
        return ValueError(f"{start}: at step {run.step + 1}, {cause}. {advice}")
    if run.step > run.first_step:
        return ValueError(f"{start}: no batch had any weight. Is every target NaN, or every step masked?")
    return ValueError(
        f"{start}: there are no batches. If they came from a generator, it may have been used up already."
    )


def _is_true(result: Any) -> bool:
    """True, or a true array. A callback that happens to end in `file.write(...)` does not ask to stop."""
    return (result is True or getattr(result, "dtype", None) == "bool") and bool(result)
