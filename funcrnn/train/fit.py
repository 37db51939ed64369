"""`fit`: checks its arguments, and joins the pieces of training."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from funcrnn import devices
from funcrnn.cell import Params, PyTree, State, check_key, takes_key
from funcrnn.data.batch import Batches, reshuffled
from funcrnn.data.epochs import Walk, check_batches, total_steps
from funcrnn.storage.checkpoint import Checkpoint, FilePath, plain_values
from funcrnn.storage.trained_on import windows_of
from funcrnn.train.history import History
from funcrnn.train.loop import Schedule, TrainingLoop, why_not_finite
from funcrnn.train.monitor import LOWEST_LOSS, Monitor, checked_monitor
from funcrnn.train.noise import NoiseCheck
from funcrnn.train.progress import progress_bar
from funcrnn.train.resume import opened
from funcrnn.train.reuse import reusing_jit
from funcrnn.train.run import START, TrainingRun
from funcrnn.train.run_file import claimed
from funcrnn.train.several_steps import steps_in_a_call
from funcrnn.train.step import descent_step, validation_step
from funcrnn.train.stopping import StopSignals
from funcrnn.train.supervised import ModelLoss
from funcrnn.train.task import Task, model_and_params, prepared
from funcrnn.train.validation import Validation
from funcrnn.values import is_key


def fit(
    loss: Callable[..., Any] | str,
    params: Params,
    optimizer: Any,
    batches: Iterable[PyTree] | Callable[[int], Iterable[PyTree]],
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    state: State = None,
    key: jax.Array | None = None,
    clip: float | None = None,
    validation: Iterable[PyTree] | None = None,
    validate_every: int | None = None,
    patience: int | None = None,
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
    monitor: str | tuple[str, str] = "loss",
    class_weight: Mapping[int, float] | Sequence[float] | None = None,
    callback: Callable[[Params, History], Any] | None = None,
    report_every: int = 10,
    path: FilePath | None = None,
    save_every: int = 500,
    resume: bool = False,
    metadata: Any = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> tuple[Params, History]:
    """Minimises `loss` with any optax optimiser. Returns the parameters and a history, which has a `.plot()`.

        fr.fit("mse", model, optimizer, (xs, ys))          # a named loss and a model, which it initialises
        fr.fit("mse", (model, params), optimizer, batches)
        fr.fit(loss, params, optimizer, batches)           # any loss function of (params, batch)
        fr.fit(loss, (model, params), optimizer, batches)  # the same; its file holds the model too

    With a model, it passes on each batch's mask and resets, turns dropout on, skips targets that are NaN, and leaves
    frozen parameters as they are. Labels that the loss cannot mean are an error.

    Ctrl-C and a non-finite loss both end the run with a warning, and the last good parameters are saved and returned.
    `history.stopped` says why it ended. With a `path`, SIGTERM saves the run and then exits the process. A run that
    takes no good step raises, and saves nothing.

    Args:
        loss: `loss(params, batch)` gives the mean over the batch's rows. Or it gives a dict: "loss"; "weight", the
            number of terms in that mean, such as `mask.sum()`; and any other means to record. With a model, it may
            also be "mse", "mae", "huber", "softmax_ce" or "sigmoid_ce"; or a function of (prediction, target), such as
            one of optax's or `fr.pinball`, that gives a value for each entry or for each example.
        params: The first parameters. Or a model, or the pair `(model, params)`, as `load_model` gives.
        optimizer: Any optax optimiser, line searches included. Gradients of complex parameters are conjugated for it.
        batches: Any iterable, gone through once an epoch, or a function from the epoch's number to one. Each batch is
            copied, so a loader may reuse its buffer. With a model, a batch holds `(inputs, targets)` or
            `(inputs, targets, weights)`; or pass one such tuple with all the examples.
        batch_size: For a tuple with all the examples. By default, 32.
        steps, epochs: The run ends at whichever comes first, counted from its very start. With neither, one epoch.
        state: The first recurrent state. With it, `loss(params, batch, state)` returns `(loss, state)`, and the state
            is carried from batch to batch, with no gradient. Validation starts from this one each time.
        key: By default, `jax.random.key(0)`. A loss with a parameter `key` gets `jax.random.fold_in(key, n)` at step
            n, counted from 0, and None in validation. With a model, it seeds the first parameters, the shuffle and
            dropout.
        clip: The largest global norm of the gradient.
        validation: Batches to evaluate every `validate_every` steps (by default, every epoch) and at the end.
        patience: Stop after this many validations in a row with no new best, and return the best parameters.
            In a saved file they are `.result`; `.params` are the last ones, from which a run resumes.
        metrics: With a model, more to record: functions of (prediction, target), by name, as in `evaluate`. In training
            they are computed for each batch, and in validation over all the examples.
        monitor: The entry of the validation that `patience` watches, with its direction: `("f1", "max")`. The name
            alone will do for a loss, an error, an accuracy and their like.
        class_weight: With a model, what each class's terms of the training loss are multiplied by. A class that is
            left out has 1. As in Keras, it has no part in validation.
        callback: `callback(params, history)`, called at each report. A result of True stops the run.
        report_every: The steps between reports. Only a report, a validation or a save waits for the device.
        path: A file to save to every `save_every` steps and at the end. It must be new or funcrnn's own. Another model
            that is in it is first copied to `NAME.old-1.safetensors`, or the next free number. If the last save fails,
            the `OSError` has the run as its `history`.
        resume: Go on from `path` if it exists, exactly as if the run had not been broken. The model must be the same.
            The size of the batches may change only between epochs.
        metadata: Plain JSON values to save. By default, a run that resumes or fine-tunes keeps those of its file.
        mesh: Split each batch by rows over all its devices. Every process passes the same, whole batches.
        progress: Whether to show a progress bar, on standard error or as a notebook's widget.

    >>> import funcrnn as fr, numpy as np
    >>> loss = lambda w, x: ((w * x - 3 * x) ** 2).mean()
    >>> w, history = fr.fit(loss, 0.0, fr.rmsprop(0.05), [np.ones(4)], steps=100, progress=False)
    >>> round(float(w), 1), history.stopped
    (3.0, 'finished')
    """
    unlimited = steps is None and epochs is None
    schedule = Schedule(
        steps=steps,
        epochs=1 if unlimited else epochs,
        report_every=report_every,
        validate_every=validate_every,
        save_every=save_every,
        patience=patience,
    )
    monitor = checked_monitor(monitor)
    _check_validation(validation, schedule, monitor)
    if path is None and resume:
        raise ValueError("`resume=True` needs `path`, the file that the run saves to.")
    if unlimited and patience:
        message = "With neither `epochs` nor `steps` the run ends after one epoch, whatever its `patience`."
        warnings.warn(f"{message} Pass an upper limit, such as `epochs=1000`.", RuntimeWarning, stacklevel=2)
    plain_values(metadata=metadata)  # what cannot be saved is refused now, and not after the work

    model, first_params = model_and_params(params)
    init_key, shuffle, was_given_key = None, 0, key is not None
    key = jax.random.key(0) if key is None else check_key(key)
    if model is not None:
        shuffle = _as_number(key)
        init_key, key = jax.random.split(key)
    options: Any = {"batch_size": batch_size, "metrics": metrics, "state": state}
    task, data = prepared(loss, params, batches, init_key=init_key, seed=0, **options)
    batches = reshuffled(data.batches, shuffle) if isinstance(data.batches, Batches) else data.batches
    _check_batches(batches, schedule.epochs)
    windows = task.window_settings(batches)
    task.check_like(windows, validation, "those of `validation`")
    held_out = None if validation is None else _held_out(task, validation, state, mesh)

    if not takes_key(task.loss) and (model is not None or not was_given_key):
        key = None
    # A loss that takes the user's key may keep it from some part on purpose, and a `ModelLoss` always hands it on.
    is_noise_as_meant = key is not None and (was_given_key or isinstance(task.loss, ModelLoss))
    jit = functools.partial(reusing_jit, on_trace=None if is_noise_as_meant else NoiseCheck().read_trace)
    training_loss = task.training_loss(class_weight)
    step = descent_step(training_loss, optimizer, clip=clip, mesh=mesh, trainable=task.trainable(), jit=jit)
    at_once = steps_in_a_call(batches, data.first) if mesh is None else 1
    start = Checkpoint(
        params=task.params,
        opt_state=optimizer.init(task.params),
        key=key,
        position=dict(START),
        state=task.first_state(data, state),
        metadata=metadata,
    )
    history, file = History(start, model=model, monitor=monitor), None
    walk = Walk(batches, schedule.epochs)

    with claimed(path, mesh):
        if path is not None:
            wishes = {"resume": resume, "fine_tunes": first_params is not None, "keep_best": bool(patience)}
            history, file = opened(path, history, walk, mesh, **wishes)
            if file.holds_run:
                task.check_like(windows_of(history.checkpoint.params), batches, f"those that are to resume {path}")
        run = TrainingRun(history, step=step, at_once=at_once, metrics=task.metrics, windows=windows)
        signals = StopSignals(saves=path is not None, shared=devices.is_shared(mesh))
        try:
            with progress_bar(progress, run.step, total_steps(batches, steps, schedule.epochs)) as bar, signals:
                loop = TrainingLoop(
                    run=run,
                    schedule=schedule,
                    validation=held_out,
                    callback=callback,
                    file=file,
                    mesh=mesh,
                    bar=bar,
                    signals=signals,
                )
                loop.train(walk.starting_at(run.now.position))
        except KeyboardInterrupt:
            signals.pass_on()
            raise
        finally:
            if file is not None and file.old_file is not None:
                warnings.warn(f"{path} held another model, which is kept as {file.old_file}.", stacklevel=2)
    for message in _bad_news(run, schedule, path):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    signals.pass_on()
    return history.checkpoint.result, history


def _as_number(key: jax.Array) -> int:
    """0 for `jax.random.key(0)`."""
    return int.from_bytes(np.asarray(jax.random.key_data(key) if is_key(key) else key).tobytes(), "little")


def _held_out(task: Task, source: Any, state: State, mesh: Mesh | None) -> Validation:
    data = task.held_out(source)
    check_batches("validation", data.batches)
    batches = list(map(devices.copied, data.batches)) if isinstance(data.batches, Iterator) else data.batches
    step = validation_step(task.loss, mesh, reusing_jit)
    return Validation(step, batches, task.first_state(data, state), task.metrics)


def _bad_news(run: TrainingRun, schedule: Schedule, path: FilePath | None) -> Iterator[str]:
    history = run.history
    kept = "kept" if path is None else f"saved in {path}"
    if history.checkpoint.best_params is not None:
        kept += ", and the best ones are the checkpoint's `.result`"
    if history.stopped == "non-finite":
        cause, advice = why_not_finite(run)
        yield f"Training stopped at step {run.step + 1}: {cause}. The parameters from before it are {kept}. {advice}"
    if history.stopped in ("interrupted", "terminated"):
        yield f"Training was {history.stopped} after step {run.step}. The parameters are {kept}."
    if not all(map(math.isfinite, history.validation["loss"])):
        yield "A validation loss was not finite. Look for NaN in its data, or for a token or class out of range."
    if history.stopped == "finished" and schedule.epochs is None and schedule.has_steps_after(run.step):
        yield f"The batches ran out after {run.step} steps. A generator gives one epoch: pass a list, or a function."


def _check_batches(batches: Any, epochs: int | None) -> None:
    if not callable(batches):
        check_batches("batches", batches)
    if isinstance(batches, Iterator) and epochs is not None and epochs > 1:
        raise ValueError(f"An iterator gives one epoch, not {epochs}. Pass a list, or a function `epoch -> iterator`.")


def _check_validation(validation: Any, schedule: Schedule, monitor: Monitor) -> None:
    given = {
        "validate_every": schedule.validate_every,
        "patience": schedule.patience,
        "monitor": monitor != LOWEST_LOSS,
    }
    if validation is None and (names := [name for name, value in given.items() if value]):
        raise ValueError(f"`{names[0]}` needs `validation`, the batches to validate on.")
    if given["monitor"] and not schedule.patience:
        raise ValueError(
            "`monitor` says what `patience` watches, and without `patience` a run returns its last parameters. "
            "For the best ones with no early stop, pass a `patience` as large as the number of epochs."
        )
