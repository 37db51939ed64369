"""`fit`: checks its arguments, and joins the pieces of training."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import jax
from jax.sharding import Mesh

from funcrnn import devices
from funcrnn.cell import Params, PyTree, State, check_key
from funcrnn.data.batch import check_count
from funcrnn.data.epochs import check_batches, total_steps, walk
from funcrnn.storage import architecture
from funcrnn.storage.checkpoint import Checkpoint, FilePath, plain_values
from funcrnn.train.history import History
from funcrnn.train.loop import TrainingLoop
from funcrnn.train.progress import progress_bar
from funcrnn.train.run import START, TrainingRun, resumed
from funcrnn.train.run_file import claimed
from funcrnn.train.several_steps import steps_in_a_call
from funcrnn.train.step import train_step, validation_step
from funcrnn.train.stopping import StopSignals
from funcrnn.train.task import Task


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

        fr.fit("mse", model, optimizer, (xs, ys))      # a named loss and a model, which it initialises
        fr.fit("mse", (model, params), optimizer, batches)
        fr.fit(loss, params, optimizer, batches)       # any loss function

    With a model, it passes on each batch's mask and resets, turns dropout on, and skips targets that are NaN.

    Ctrl-C and a non-finite loss both end the run with a warning, and the last good parameters are saved and returned.
    `history.stopped` says why it ended. With a `path`, SIGTERM saves the run and then exits the process.

    Args:
        loss: `loss(params, batch)` gives the mean over the batch's rows. Or it gives a dict: "loss"; "weight", the
            number of terms in that mean, such as `mask.sum()`; and any other means to record. With a model, it is
            "mse", "mae", "huber", "softmax_ce", "sigmoid_ce", or a function of (prediction, target) for each entry.
        params: The first parameters. Or a model, or the pair `(model, params)`, as `load_model` gives.
        batches: Any iterable, gone through once an epoch, or a function from the epoch's number to one. With a
            model, a batch holds `(inputs, targets)`; or pass one such pair with all the examples.
        batch_size: For a pair with all the examples. By default, 32.
        steps, epochs: The run ends at whichever comes first, counted from its very start. With neither, one epoch.
        state: The first recurrent state. With it, `loss(params, batch, state)` returns `(loss, state)`, and the state
            is carried from batch to batch, with no gradient. Validation starts from this one each time.
        key: With it, the loss gets a fresh `key=` at each step. In validation it gets None. With a model, it
            also draws the first parameters, and is `jax.random.key(0)` by default.
        clip: The largest global norm of the gradient.
        validation: Batches to evaluate every `validate_every` steps (by default, every epoch) and at the end.
        patience: Stop after this many validations in a row with no new lowest loss, and return the best parameters.
            In a saved file they are `.result`; `.params` are the last ones, from which a run resumes.
        callback: `callback(params, history)`, called at each report. A result of True stops the run.
        report_every: The steps between reports. Only a report, a validation or a save waits for the device.
        path: A file to save to every `save_every` steps and at the end, with `metadata`. It must be new or funcrnn's
            own. If the last save fails, the `OSError` has the run as its `history`.
        resume: Go on from `path` if it exists, exactly as if the run had not been broken.
        mesh: Split each batch by rows over all its devices. Every process passes the same, whole batches.
        progress: Whether to show a progress bar.

    >>> import funcrnn as fr, numpy as np
    >>> loss = lambda w, x: ((w * x - 3 * x) ** 2).mean()
    >>> w, history = fr.fit(loss, 0.0, fr.rmsprop(0.05), [np.ones(4)], steps=100, progress=False)
    >>> round(float(w), 1), history.stopped
    (3.0, 'finished')
    """
    unlimited = steps is None and epochs is None
    epochs = 1 if unlimited else epochs
    task = Task.of(loss, params, batch_size)
    batches, first = task.data("batches", batches, batch_size, 0)
    validation, first_held_out = task.data("validation", validation, batch_size, None)
    _check_data(batches, epochs, validation, validate_every=validate_every, patience=patience)
    _check_counts(steps=steps, epochs=epochs, report_every=report_every, save_every=save_every)
    if path is None and resume:
        raise ValueError("`resume=True` needs `path`, the file that the run saves to.")
    if unlimited and patience:
        message = "With neither `epochs` nor `steps` the run ends after one epoch, whatever its `patience`."
        warnings.warn(f"{message} Pass an upper limit, such as `epochs=1000`.", RuntimeWarning, stacklevel=2)
    plain_values(metadata=metadata)  # what cannot be saved is refused now, and not after the work
    if path is not None and task.model is not None:
        architecture.encode(task.model)
    if task.model is not None:
        init_key, key = jax.random.split(jax.random.key(0) if key is None else check_key(key))
        task = task.started(init_key, first)
    step, score = train_step(task.loss, optimizer, clip=clip, mesh=mesh), validation_step(task.loss, mesh)
    state, held_out_state = task.first_state(first, state), task.first_state(first_held_out, state)
    fresh = Checkpoint(task.params, optimizer.init(task.params), key, dict(START), state, metadata=metadata)
    held_out = list(map(devices.copied, validation)) if isinstance(validation, Iterator) else validation
    signals = StopSignals(saves=path is not None, shared=devices.is_shared(mesh))

    def validate() -> None:
        run.validate(score, signals.watching(cast(Any, held_out)), held_out_state, keep_best=bool(patience))

    with claimed(path, mesh):
        history = resumed(path, fresh, mesh, keep_best=bool(patience)) if resume and path else History(fresh)
        history.model = task.model
        run = TrainingRun(history, task.loss, step, steps_in_a_call(batches, first) if mesh is None else 1)
        every, validating = (report_every, validate_every, save_every), None if held_out is None else validate
        with progress_bar(progress, run.step, total_steps(batches, steps, epochs)) as bar, signals:
            loop = TrainingLoop(run, *every, validating, patience, callback, path, mesh, bar, epochs, signals)
            loop.train(walk(batches, run.now.position, epochs), math.inf if steps is None else steps)
    for message in _bad_news(run, steps if epochs is None else None, path):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    signals.pass_on()
    return history.checkpoint.result, history


def _bad_news(run: TrainingRun, steps: int | None, path: FilePath | None) -> Iterator[str]:
    kept = "kept" if path is None else f"saved in {path}"
    if run.history.checkpoint.best_params is not None:
        kept += ", and the best ones are the checkpoint's `.result`"
    if run.history.stopped == "non-finite":
        cause = "the update is not finite" if math.isfinite(run.failed_loss) else f"the loss is {run.failed_loss}"
        yield (
            f"Training stopped at step {run.step + 1}: {cause}. The parameters from before it are {kept}. "
            "Look for NaN in the data or for a token or class out of range, lower the learning rate, or clip the "
            "gradient."
        )
    if run.history.stopped in ("interrupted", "terminated"):
        yield f"Training was {run.history.stopped} after step {run.step}. The parameters are {kept}."
    if not all(map(math.isfinite, run.history.validation["loss"])):
        yield "A validation loss was not finite. Look for NaN in its data, or for a token or class out of range."
    if run.history.stopped == "finished" and run.step < (1 if steps is None else steps):
        yield f"The batches ran out after {run.step} steps. A generator gives one epoch: pass a list, or a function."


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None:
            check_count(name, count)


def _check_data(batches: Any, epochs: int | None, validation: Any, **needing_validation: int | None) -> None:
    if not callable(batches):
        check_batches("batches", batches)
    if isinstance(batches, Iterator) and isinstance(epochs, int) and epochs > 1:
        raise ValueError(f"An iterator gives one epoch, not {epochs}. Pass a list, or a function `epoch -> iterator`.")
    _check_counts(**needing_validation)
    if validation is not None:
        check_batches("validation", validation)
    elif given := [name for name, value in needing_validation.items() if value is not None]:
        raise ValueError(f"`{given[0]}` needs `validation`, the batches to validate on.")
