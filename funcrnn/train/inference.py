"""`predict` and `evaluate`: a trained model on any number of examples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from funcrnn.built_in import is_built_in
from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.data.arrays import as_array, as_floats, is_pandas
from funcrnn.data.batch import Batch, Batches, OrderedBatches, check_count
from funcrnn.data.epochs import check_batches
from funcrnn.data.examples import read_examples
from funcrnn.data.padding import padder
from funcrnn.data.pairs import array_batches, is_one_sequence, sequences
from funcrnn.data.shuffle import ShuffledGroups
from funcrnn.layers.function import as_layer
from funcrnn.sequence.arguments import check_arguments, counted_steps
from funcrnn.train.run import mean_metrics
from funcrnn.train.step import validation_step
from funcrnn.train.supervised import run_model
from funcrnn.train.task import Task

# A few examples fill up a whole batch, so that one compiled program serves any number; but not past this many values.
_MOST_FILLED = 1 << 22


def predict(
    layer: Layer, params: Params, xs: Any, *, lengths: Any = None, mask: Any = None, batch_size: int = 64
) -> Any:
    """A model's outputs for any number of examples, in their order, as NumPy arrays. Dropout is off.

    It runs one batch at a time, all of one shape, so it compiles once. Each example starts from the initial state.

    Args:
        layer: The model.
        params: Its parameters.
        xs: An array (N, T, ...), or a tuple or dict of them. Or a list of sequences of any lengths; if the outputs have
            a time axis, they then come as a list. Or `fr.window_batches`, which are taken in order of time. Or a single
            sequence, such as a frame (T, D), whose output has no axis for examples.
        lengths, mask: (N,) and (N, T), for a padded array, as in `unroll`.
        batch_size: The number of examples to run at once.

    >>> import funcrnn as fr, jax, numpy as np
    >>> model, xs = fr.stack(fr.gru(8), fr.last(), fr.affine(1)), np.ones((100, 5, 3))
    >>> fr.predict(model, model.init(jax.random.key(0), xs), xs).shape
    (100, 1)
    """
    layer = as_layer(layer, "predict(layer, params, xs)")
    check_count("batch_size", batch_size)
    if isinstance(xs, Batch):
        if xs.resets is not None or isinstance(xs.data, tuple) or lengths is not None or mask is not None:
            raise ValueError(
                "`predict` takes a Batch that holds only inputs, one example in each row, and reads its own mask. "
                "For any other, pass the inputs from `batch.data`, with `mask=batch.mask`."
            )
        xs, mask = xs.data, xs.mask if xs.mask.ndim == 2 else None
    if isinstance(xs, Batches | Iterator | list):
        if lengths is not None or mask is not None:
            raise ValueError("`lengths` and `mask` are for a padded array. Lists and batches have their own.")
        if isinstance(xs, Batches):
            return _outputs(layer, params, _window_inputs(xs))[0]
        return _for_ragged(layer, params, xs, batch_size)
    xs = jax.tree.map(lambda x: as_floats(as_array(x, "xs")) if is_pandas(x) else as_array(x, "xs"), xs)
    if is_one_sequence(xs):
        one = jax.tree.map(lambda x: x[None, :, None] if x.ndim == 1 and x.dtype.kind == "f" else x[None], xs)
        lengths, mask = (None if flags is None else np.asarray(flags)[None] for flags in (lengths, mask))
        return jax.tree.map(lambda y: y[0], _for_arrays(layer, params, one, lengths, mask, 1))
    return _for_arrays(layer, params, sequences(xs), lengths, mask, batch_size)


def evaluate(
    loss: Callable[..., Any] | str,
    params: Params,
    batches: Any,
    *,
    batch_size: int | None = None,
    state: State = None,
    mesh: Mesh | None = None,
) -> dict[str, float]:
    """The loss and its other entries over all the batches, each counted by its weight, as in `fit`'s validation.

    The arguments are those of `fit`: a loss function and its parameters, or a loss's name and `(model, params)`.

    >>> import funcrnn as fr, numpy as np
    >>> fr.evaluate("mae", (fr.last(), {}), fr.window_batches(np.arange(100.0), 32, 5))
    {'loss': 1.0}
    """
    task = Task.of(loss, params, batch_size)
    if task.model is not None and task.params is None:
        raise TypeError("`evaluate` needs the model's parameters too: pass `(model, params)`.")
    batches, first = task.data("batches", batches, batch_size, None)
    check_batches("batches", batches)
    step = _kept_step(task.loss, mesh) if is_built_in(task.loss) else validation_step(task.loss, mesh)
    return mean_metrics(step, task.params, batches, task.first_state(first, state))


_kept_step = functools.lru_cache(16)(validation_step)
_kept_run = jax.jit(run_model, static_argnums=0)


def _outputs(layer: Layer, params: Params, batches: Iterable[tuple[Batch, int]]) -> tuple[PyTree, PyTree]:
    """The outputs and their valid steps, from each batch's first so many rows."""
    # As in `unroll`, code of the user's is traced again at each call: it may read something that has changed.
    run = functools.partial(_kept_run, layer) if is_built_in(layer) else jax.jit(functools.partial(run_model, layer))
    params, parts, running = jax.device_put(params), [], None
    for batch, rows in batches:
        layer.check_values(batch.data, batch.mask)
        running, finished = (run(params, batch)[0], rows), running
        parts += [] if finished is None else [_first_rows(*finished)]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts, *([_first_rows(*running)] if running else []))


def _first_rows(tree: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda array: np.asarray(array)[:rows], tree)


def _for_arrays(layer: Layer, params: Params, xs: PyTree, lengths: Any, mask: Any, batch_size: int) -> PyTree:
    leaves = jax.tree.leaves(xs)
    settings, arrays = check_arguments(xs, None, lengths=lengths, mask=mask, batched=True)
    count, mask = settings.rows, counted_steps(np, settings, arrays.lengths, arrays.mask)
    if not count:
        one = Batch(jax.tree.map(lambda x: np.ones((1, *x.shape[1:]), x.dtype), xs), np.ones(1, bool))
        like = jax.eval_shape(lambda: run_model(layer, params, one)[0][0])
        return jax.tree.map(lambda y: np.zeros((0, *y.shape[1:]), y.dtype), like)
    size = _rows(count, batch_size, sum(leaf[0].size for leaf in leaves))

    def with_mask(batch: Batch) -> tuple[Batch, int]:
        return Batch(batch.data[0], batch.mask if mask is None else batch.data[1]), int(batch.mask.sum())

    return _outputs(layer, params, map(with_mask, array_batches((xs, mask), size, None)))[0]


def _for_ragged(layer: Layer, params: Params, examples: Iterable[Any], batch_size: int) -> Any:
    examples = list(examples)
    if examples and isinstance(examples[0], Batch):
        raise TypeError("`predict` takes the examples themselves, or `fr.window_batches`; received a list of batches.")
    data = read_examples(examples)
    count, steps = len(data.lengths), int(data.lengths.max())
    size = _rows(count, batch_size, steps * sum(column.zeros(1).size for column in data.columns))
    pad = padder(data, size)
    ys, valid = _outputs(layer, params, ((pad((rows, steps)), len(rows)) for rows in ShuffledGroups(count, size, None)))
    return jax.tree.map(
        lambda y, kept: y if kept.ndim == 1 else list(map(np.compress, kept, y, [0] * count)), ys, valid
    )


def _window_inputs(batches: Batches) -> Iterator[tuple[Batch, int]]:
    if not isinstance(batches, OrderedBatches):
        raise TypeError("These batches have lost the examples' order. Pass `predict` the list of examples itself.")
    return ((batch._replace(data=batch.data[0]), rows) for batch, rows in batches.in_order())


def _rows(count: int, batch_size: int, values_in_a_row: int) -> int:
    return batch_size if batch_size * values_in_a_row <= _MOST_FILLED else min(count, batch_size)
