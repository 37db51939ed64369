"""`ctc_decode`: labels from the outputs of a model that was trained with a CTC loss.

A *path* has one symbol for each frame. Merging its repeats and then dropping its blanks gives its *labelling*.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from funcrnn.display import describe
from funcrnn.sequence.arguments import check_arguments, counted_steps
from funcrnn.sequence.prompt import check_beams
from funcrnn.values import is_integer, is_traced


class _Prefixes(NamedTuple):
    """K labellings of the frames so far, for one row.

    Attributes:
        labels: (K, T), with blanks after each one's `lengths`.
        ends_blank, ends_label: the log probability of its paths that end in a blank, and in its last label.
        shared: (K, K), the number of first labels that two have in common. It tells which extends which.
    """

    labels: Array
    lengths: Array
    ends_blank: Array
    ends_label: Array
    shared: Array


def ctc_decode(
    logits: ArrayLike, lengths: ArrayLike | Any = None, *, beams: int = 1, blank: int = 0
) -> tuple[Array, Array]:
    """The likeliest labelling that is found, for a model trained with a CTC loss such as `optax.ctc_loss`.

    Args:
        logits: (B, T, V), or (T, V) for one sequence. A row whose every valid frame is 0 or more and sums to 1 is read
            as probabilities.
        lengths: (B,), each row's valid frames. After strides or pools, get them from `fr.output_lengths`.
        beams: 1 takes the likeliest symbol at each frame. More run a prefix beam search (Hannun et al., 2014,
            arXiv:1408.2873), which adds up the paths that give the same labels.
        blank: The blank symbol. -1 is the last.

    Returns:
        The labels, (B, T), padded with the blank; and how many each row has, (B,).

    >>> import funcrnn as fr, jax
    >>> labels, count = fr.ctc_decode(jax.nn.one_hot(jax.numpy.array([2, 2, 0, 2, 1, 1]), 3))
    >>> labels[:count].tolist()
    [2, 2, 1]
    """
    logits = logits if isinstance(logits, Array) else np.asarray(logits)
    if logits.ndim not in (2, 3) or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise ValueError(f"logits must be floating, of shape (B, T, V) or (T, V); received {describe(logits)}.")
    symbols = logits.shape[-1]
    if not is_integer(blank) or not -symbols <= blank < symbols:
        raise ValueError(f"blank must be one of the {symbols} symbols, counted from 0; received {blank!r}.")
    _check_lengths_fit(lengths, logits.shape[-2])
    settings, arrays = check_arguments(logits, None, lengths=lengths)
    valid = counted_steps(np if settings.concrete else jnp, settings, arrays.lengths, np.ones(logits.shape[:-1], bool))
    if settings.concrete and (np.isnan(logits).any(-1) & valid).any():
        raise ValueError("The logits hold a NaN. If it is in the padding, pass `lengths`.")
    choices = check_beams(beams), int(blank) % symbols
    if settings.batched:
        return _decoded(logits, valid, *choices)
    labels, counts = _decoded(logits[None], valid[None], *choices)
    return labels[0], counts[0]


def _check_lengths_fit(lengths: Any, frames: int) -> None:
    if lengths is None or any(map(is_traced, jax.tree.leaves(lengths))):
        return
    if (longest := np.asarray(lengths).max(initial=0)) > frames:
        raise ValueError(
            f"lengths must count the logits' frames, of which there are {frames}; received {longest}. "
            "If the model has strides or pools, pass `fr.output_lengths(model, lengths)`."
        )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _decoded(logits: Array, valid: Array, beams: int, blank: int) -> tuple[Array, Array]:
    if beams == 1 or not logits.shape[1]:
        return jax.vmap(functools.partial(_best_path, blank=blank))(logits, valid)
    return jax.vmap(functools.partial(_best_prefix, beams=beams, blank=blank))(logits, valid)


def _best_path(logits: Array, valid: Array, blank: int) -> tuple[Array, Array]:
    path = lax.argmax(logits, 1, jnp.int32)
    before = jnp.concatenate([jnp.full(1, blank, jnp.int32), path])[:-1]
    is_label = valid & (path != blank) & (path != before)
    places = jnp.where(is_label, jnp.cumsum(is_label, dtype=jnp.int32) - 1, len(path))
    return jnp.full_like(path, blank).at[places].set(path, mode="drop"), is_label.sum(dtype=jnp.int32)


def _best_prefix(logits: Array, valid: Array, beams: int, blank: int) -> tuple[Array, Array]:
    def read_frame(prefixes: _Prefixes, frame: tuple[Array, Array]) -> tuple[_Prefixes, None]:
        chances, counts = frame
        return jax.tree.map(functools.partial(jnp.where, counts), _extended(prefixes, chances, blank), prefixes), None

    impossible = jnp.full(beams, -jnp.inf, float)
    empty = _Prefixes(
        labels=jnp.full((beams, len(logits)), blank, jnp.int32),
        lengths=jnp.zeros(beams, jnp.int32),
        ends_blank=impossible.at[0].set(0),
        ends_label=impossible,
        shared=jnp.zeros((beams, beams), jnp.int32),
    )
    found, _ = lax.scan(read_frame, empty, (_log_probabilities(logits, valid), valid))
    return found.labels[0], found.lengths[0]


def _log_probabilities(outputs: Array, valid: Array) -> Array:
    """From one row's logits, or from its probabilities: a model's logits never sum to 1 in every frame."""
    rounding = max(4 * float(jnp.finfo(outputs.dtype).eps), 1e-4)
    outputs = outputs.astype(float)
    is_distribution = (outputs >= 0).all(1) & (jnp.abs(outputs.sum(1) - 1) <= rounding)
    logits = jnp.where((is_distribution | ~valid).all(), jnp.log(jnp.abs(outputs)), outputs)
    return jax.nn.log_softmax(logits)


def _extended(old: _Prefixes, chances: Array, blank: int) -> _Prefixes:
    """The likeliest prefixes after one more frame, best first. Each old one may stay as it is, or grow by a label."""
    beams, symbols = len(old.lengths), jnp.arange(len(chances), dtype=jnp.int32)[None]
    last = old.labels[jnp.arange(beams), jnp.maximum(old.lengths - 1, 0)]
    total = jnp.logaddexp(old.ends_blank, old.ends_label)
    stays_blank, stays_label = total + chances[blank], old.ends_label + chances[last]
    # To grow by its own last label, a prefix needs a blank in between.
    grows = chances[None] + jnp.where(symbols == last[:, None], old.ends_blank[:, None], total[:, None])
    grows = jnp.where(symbols == blank, -jnp.inf, grows)

    # A prefix that grows into one that is already there adds its paths to that one's.
    possible = total > -jnp.inf
    is_parent = (old.shared == old.lengths[:, None]) & (old.lengths[None] == old.lengths[:, None] + 1)
    is_parent &= possible[:, None] & possible[None]
    parents = jnp.where(is_parent.any(0), is_parent.argmax(0), beams)
    stays_label = jnp.logaddexp(stays_label, grows.at[parents, last].get(mode="fill", fill_value=-np.inf))
    grows = grows.at[parents, last].set(-jnp.inf, mode="drop")

    scores, places = lax.top_k(jnp.concatenate([jnp.logaddexp(stays_blank, stays_label), grows.ravel()]), beams)
    has_grown = places >= beams
    grown_from, label = jnp.divmod(places - beams, len(chances))
    source = jnp.where(has_grown, grown_from, places)
    end = jnp.where(has_grown, old.lengths[source], old.labels.shape[1])
    labels = old.labels[source].at[jnp.arange(beams), end].set(label, mode="drop")
    # Only differences matter, and keeping the best at 0 keeps their digits over any number of frames.
    ends_blank = jnp.where(has_grown, -jnp.inf, stays_blank[source]) - scores[0]
    ends_label = jnp.where(has_grown, scores, stays_label[source]) - scores[0]
    shared = _grown_shared(old.shared[source][:, source], labels, blank)
    return _Prefixes(labels, old.lengths[source] + has_grown.astype(jnp.int32), ends_blank, ends_label, shared)


def _grown_shared(shared: Array, labels: Array, blank: int) -> Array:
    """Each prefix has grown by one label at most, so two have at most one more in common than they had."""
    following = jnp.take_along_axis(labels, shared, 1, mode="fill", fill_value=blank)
    return shared + ((following == following.T) & (following != blank)).astype(jnp.int32)
