"""`predict`: a trained model on any number of examples."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from funcrnn.cell import Layer, Params, PyTree
from funcrnn.data.arrays import as_array, as_floats, check_not_grouped, is_pandas
from funcrnn.data.batch import Batch, Batches, check_count
from funcrnn.data.dates import check_if_regular
from funcrnn.data.examples import read_examples
from funcrnn.data.gaps import carried_forward, complete_steps
from funcrnn.data.inputs import is_ragged, leading_sequence, on_every_step, ragged_inputs, steps_of_example
from funcrnn.data.padding import padder
from funcrnn.data.pairs import array_batches, is_one_sequence, sequences
from funcrnn.data.shuffle import ShuffledGroups
from funcrnn.data.windows import Windows
from funcrnn.layers.function import as_layer
from funcrnn.sequence.arguments import check_arguments, counted_steps
from funcrnn.storage.trained_on import windows_of
from funcrnn.train.forward import run_model
from funcrnn.train.own_functions import compiled_for
from funcrnn.values import round_up

# A few examples fill up a batch, so that a few compiled programs serve any number; but not past this many values.
_MOST_FILLED = 1 << 22
_SMALL_BATCHES = 1, 8


def predict(
    layer: Layer, params: Params, xs: Any, *, lengths: Any = None, mask: Any = None, batch_size: int = 64
) -> Any:
    """A model's outputs for any number of examples, in their order, as NumPy arrays. Dropout is off.

    It runs one batch at a time, all of one shape, so it compiles once. Each example starts from the initial state.
    Lists and single sequences are padded to a few lengths.
    A model with code of your own is compiled again only if that code now computes something else.

    A NaN input that would make an output NaN gets the last value that its column had, as in `window_batches`. Steps
    before a column's first value are left out. An example with no other step gives NaN.

    If the model was trained on `window_batches`, data with other columns or settings is an error.

    Args:
        layer: The model.
        params: Its parameters.
        xs: An array (N, T, ...), or a tuple or dict of them. Or a list of sequences of any lengths; if the outputs have
            a time axis, they then come as a list. Or `fr.window_batches`, which are taken in order of time, and whose
            `scale` is undone. Or a single sequence, such as a frame (T, D), whose output has no axis for examples.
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
    check_not_grouped(xs)
    xs = list(xs) if isinstance(xs, Iterator) else xs
    _check_like_training(params, xs)
    if isinstance(xs, Batches) or is_ragged(xs):
        if lengths is not None or mask is not None:
            raise ValueError("`lengths` and `mask` are for a padded array. Lists and batches have their own.")
        if isinstance(xs, Batches):
            return _for_windows(layer, params, xs)
        return _for_ragged(layer, params, xs, batch_size)
    if is_pandas(xs):
        check_if_regular(xs, "the frame")
    xs = jax.tree.map(_as_input, xs, is_leaf=lambda node: isinstance(node, list))
    if is_one_sequence(xs):
        one = jax.tree.map(functools.partial(_as_batch, steps=steps_of_example(xs)), xs)
        lengths, mask = (None if flags is None else np.asarray(flags)[None] for flags in (lengths, mask))
        return jax.tree.map(lambda y: y[0], _for_arrays(layer, params, one, lengths, mask, 1))
    return _for_arrays(layer, params, sequences(xs), lengths, mask, batch_size)


def _check_like_training(params: Params, xs: Any) -> None:
    if (trained_on := windows_of(params)) is None:
        return
    if isinstance(xs, Windows):
        trained_on.check_windows(xs.settings.of_forecasts(), "these")
    else:
        trained_on.check_inputs(xs)


def _as_input(x: Any) -> np.ndarray:
    return as_floats(as_array(x, "xs")) if is_pandas(x) else as_array(x, "xs")


def _as_batch(x: np.ndarray, steps: int) -> np.ndarray:
    """One example's input as a batch of one. A sequence of single numbers gets an axis for its one feature."""
    return x[None, :, None] if x.shape == (steps,) and x.dtype.kind == "f" else x[None]


def _outputs(layer: Layer, params: Params, batches: Iterable[tuple[Batch, int]]) -> tuple[PyTree, PyTree]:
    """The outputs and their valid steps, from each batch's first so many rows."""
    if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(params)):
        params = jax.device_put(params)
    run, running, parts = None, None, []

    def finished(batch: Batch, rows: int, results: Any) -> PyTree:
        ys, valid = _first_rows(results, rows)
        if _has_nan(ys) and _has_nan(batch.data):  # a model may read NaN itself, so gaps are filled only now
            return _across_gaps(layer, params, batch, rows)
        return ys, valid

    for batch, rows in batches:
        layer.check_values(on_every_step(batch.data)[0], batch.mask)
        run = run or compiled_for(run_model, layer, params, batch)
        # The device works on this batch while the one before is fetched.
        running, before = (batch, rows, run(params, batch)[0]), running
        parts += [] if before is None else [finished(*before)]
    parts += [] if running is None else [finished(*running)]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _across_gaps(layer: Layer, params: Params, batch: Batch, rows: int) -> tuple[PyTree, PyTree]:
    """The outputs with each gap filled by its column's last value. Where there is none yet, they are NaN."""
    xs, timeless = on_every_step(batch.data)
    leaves, structure = jax.tree.flatten(batch.data)
    steps = jax.tree.leaves(xs)[0].shape[:2]
    given = mask = np.broadcast_to(batch.mask.reshape(steps[0], -1), steps)
    for k in (k for k, flag in enumerate(timeless) if not flag):
        leaves[k] = carried_forward(leaves[k], given)
        mask = mask & complete_steps(leaves[k])
    batch = Batch(structure.unflatten(leaves), mask)
    ys, valid = _first_rows(compiled_for(run_model, layer, params, batch)(params, batch)[0], rows)
    # A step that was left out keeps its place among the outputs, and padding stays zero.
    asked = jax.tree.map(lambda kept: given[:rows] if kept.shape == given[:rows].shape else kept, valid)
    return _nan_unless(jax.tree.map(lambda kept, own: kept | (~own & (kept.ndim == 2)), valid, asked), ys), asked


def _nan_unless(known: PyTree, ys: PyTree) -> PyTree:
    def one(flags: np.ndarray, y: np.ndarray) -> np.ndarray:
        if flags.all() or y.dtype.kind in "iub":
            return y
        return np.where(flags.reshape(flags.shape + (1,) * (y.ndim - flags.ndim)), y, np.nan).astype(y.dtype)

    return jax.tree.map(one, known, ys)


def _has_nan(tree: PyTree) -> bool:
    return any(np.isnan(leaf).any() for leaf in jax.tree.leaves(tree))


def _first_rows(tree: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda array: np.asarray(array)[:rows], tree)


def _for_arrays(layer: Layer, params: Params, xs: PyTree, lengths: Any, mask: Any, batch_size: int) -> PyTree:
    settings, arrays = check_arguments(leading_sequence(xs), None, lengths=lengths, mask=mask, batched=True)
    count, mask = settings.rows, counted_steps(np, settings, arrays.lengths, arrays.mask)
    if not count:
        one = Batch(jax.tree.map(lambda x: np.ones((1, *x.shape[1:]), x.dtype), xs), np.ones(1, bool))
        like = jax.eval_shape(lambda: run_model(layer, params, one)[0][0])
        return jax.tree.map(lambda y: np.zeros((0, *y.shape[1:]), y.dtype), like)
    if count == 1 and mask is None and isinstance(xs, np.ndarray) and settings.steps and _ignores_padding(layer):
        return _for_one(layer, params, xs)
    size = _rows(count, batch_size, sum(leaf[0].size for leaf in jax.tree.leaves(xs)))

    def with_mask(batch: Batch) -> tuple[Batch, int]:
        return Batch(batch.data[0], batch.mask if mask is None else batch.data[1]), int(batch.mask.sum())

    return _outputs(layer, params, map(with_mask, array_batches((xs, mask), size, None)))[0]


def _for_one(layer: Layer, params: Params, xs: np.ndarray) -> PyTree:
    """One example, as a server gets them: each may have a length of its own."""
    steps = xs.shape[1]
    padded = np.zeros((1, _rounded(steps), *xs.shape[2:]), xs.dtype)
    padded[:, :steps] = xs
    ys, valid = _outputs(layer, params, [(Batch(padded, np.arange(padded.shape[1])[None] < steps), 1)])
    return jax.tree.map(lambda y, kept: y if kept.ndim == 1 else y[:, kept[0]], ys, valid)


def _rounded(steps: int) -> int:
    """Up to one of four lengths between a power of two and the next, so that few compile and little is padding."""
    return round_up(steps, max(8, 1 << max(0, steps.bit_length() - 3)))


def _ignores_padding(part: Any) -> bool:
    """Our own layers do. One that is imported may be made for one length, and one of the user's may read no mask."""
    if isinstance(part, tuple):
        return all(map(_ignores_padding, part))
    if not isinstance(part, Layer):
        return True
    is_ours = type(part).__module__.startswith(("funcrnn.cell", "funcrnn.layers.", "funcrnn.compose."))
    return is_ours and all(map(_ignores_padding, vars(part).values()))


def _for_ragged(layer: Layer, params: Params, examples: Any, batch_size: int) -> Any:
    if isinstance(examples, list) and examples and isinstance(examples[0], Batch):
        raise TypeError("`predict` takes the examples themselves, or `fr.window_batches`; received a list of batches.")
    data = read_examples(ragged_inputs(examples), steps_of_example)
    count, steps = len(data.lengths), int(data.lengths.max())
    steps = _rounded(steps) if _ignores_padding(layer) else steps
    size = _rows(count, batch_size, steps * sum(column.zeros(1).size for column in data.columns))
    pad = padder(data, size)
    ys, valid = _outputs(layer, params, ((pad((rows, steps)), len(rows)) for rows in ShuffledGroups(count, size, None)))
    return jax.tree.map(
        lambda y, kept: y if kept.ndim == 1 else list(map(np.compress, kept, y, [0] * count)), ys, valid
    )


def _for_windows(layer: Layer, params: Params, batches: Batches) -> PyTree:
    if not isinstance(batches, Windows):
        raise TypeError("These batches have lost the examples' order. Pass `predict` the list of examples itself.")
    ys, valid = _outputs(layer, params, ((b._replace(data=b.data[0]), rows) for b, rows in batches.in_order()))
    return batches.unscaled(_nan_unless(valid, ys))


def _rows(count: int, batch_size: int, values_in_a_row: int) -> int:
    rows = min([batch_size, *(small for small in _SMALL_BATCHES if small >= count)])
    return rows if rows * values_in_a_row <= _MOST_FILLED else min(count, rows)
