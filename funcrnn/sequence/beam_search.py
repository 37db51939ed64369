"""`beam_search`: the likeliest continuations of a prompt."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from funcrnn.cell import Cell, Layer, Params, PyTree, State, call_step
from funcrnn.sequence.arguments import checked_steps
from funcrnn.sequence.prompt import check_beams, checked_prompt, checked_stop, compiles_once, read_prompt, stepping_cell
from funcrnn.sequence.vocabulary import Vocabulary, checked_vocabulary
from funcrnn.values import is_traced, over_features


class _Texts(NamedTuple):
    """Tokens (B, K, steps), each with its last one repeated to the end; their log probabilities; and their lengths."""

    tokens: Array
    scores: Array
    lengths: Array


class _Search(NamedTuple):
    """The `live` texts may go on. Each has a last `token` (B, K), and a `state` that has read the ones before it."""

    time: Array
    live: _Texts
    token: Array
    state: State
    finished: _Texts


def beam_search(
    layer: Layer | Callable[..., Any],
    params: Params,
    prompt: ArrayLike | Any,
    steps: int,
    state: State = None,
    *,
    beams: int = 4,
    stop: int | Sequence[int] | None = None,
    length_penalty: float | Array = 0.0,
    lengths: ArrayLike | Any = None,
    mask: ArrayLike | Any = None,
) -> tuple[Array, Array]:
    """Searches for the likeliest continuations, with a model whose step maps tokens (B,) to logits (B, V).

    At each step it keeps the `beams` likeliest unfinished texts. A text that ends in a `stop` token is set aside, if it
    is among that step's `beams` likeliest. The search ends once no unfinished text can beat those. It reads the
    model's outputs as `generate` does.

    The step always sees B rows, one beam of each. So context for each row, such as an encoder's memory (B, S, H) and
    its mask, goes into `params` as it does for `unroll`, and is not copied for each beam.

    Args:
        prompt: (B, T) token ids, or (T,) for one sequence. Each row needs at least one.
        steps: the most new tokens.
        state: the state before the prompt, as for `unroll`.
        beams: the width of the search, and the number of results.
        stop: the end token, or several. A text repeats it to the end, which adds nothing to its score.
        length_penalty: texts are ranked by score / length ** length_penalty, where the length counts the new tokens
            and the end token. 0 favours short texts, and 1 ranks by the mean log probability.
        lengths: (B,), for prompts that are padded at their ends.
        mask: (B, T), true at the prompt's real tokens, for padding anywhere else.

    Returns:
        The new tokens, (B, beams, steps), and their total log probabilities, (B, beams), best first. If there are
        fewer possible texts than beams, the rest have a score of −∞.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> chances = jnp.array([[0.0, 0.6, 0.4], [0.4, 0.3, 0.3], [0.0, 0.0, 1.0]])  # of the next token, given this one
    >>> def model(params, token, state):
    ...     return jnp.log(chances[token]), state
    >>> tokens, scores = fr.beam_search(model, None, [0], 2, beams=2)
    >>> tokens.tolist(), [round(chance, 2) for chance in jnp.exp(scores).tolist()]
    ([[2, 2], [1, 0]], [0.4, 0.24])
    """
    cell = stepping_cell(layer, "beam_search")
    sizes = checked_steps(steps), check_beams(beams)
    if not is_traced(length_penalty) and not _is_finite_number(length_penalty):
        raise ValueError(f"length_penalty must be a finite number, such as 0 or 1; received {length_penalty!r}.")
    ids, mask = checked_prompt(cell, prompt, lengths, mask)
    ends = checked_stop(stop)
    choices = jnp.zeros(0, jnp.int32) if ends is None else ends, jnp.asarray(length_penalty, float)
    is_batch = ids.ndim == 2
    if not is_batch:
        ids, mask, state = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), (ids, mask, state))
    vocabulary = checked_vocabulary("beam_search", cell, params, ids, state, ends)
    run = _compiled if compiles_once(cell, params, state) else _search
    tokens, scores = run(cell, *sizes, vocabulary, params, (ids, mask, state), *choices)
    return (tokens, scores) if is_batch else (tokens[0], scores[0])


def _is_finite_number(value: Any) -> bool:
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return is_scalar and math.isfinite(value)


def _search(
    cell: Cell, steps: int, beams: int, vocabulary: Vocabulary, params: Params, start: Any, stop: Array, penalty: Array
) -> tuple[Array, Array]:
    token, state = read_prompt(cell, params, *start)
    rows = len(token)

    def rank(scores: Array, lengths: Any) -> Array:
        return scores / jnp.maximum(lengths, 1).astype(scores.dtype) ** penalty

    def best_of(*groups: _Texts) -> _Texts:
        texts = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *groups)
        return _taken(texts, lax.top_k(rank(texts.scores, texts.lengths), beams)[1])

    def one_beam(token: Array, state: State) -> tuple[Array, State]:
        outputs, state = call_step(cell, params, token, state, None)
        chances = jax.nn.log_softmax(vocabulary.logits(outputs).astype(float))
        return vocabulary.without_unreadable(chances, stop), state

    def extend(search: _Search) -> _Search:
        chances, state = jax.vmap(one_beam, 1, 1)(search.token, search.state)
        texts, parents, tokens = _candidates(search, chances, len(stop))
        stops = (tokens[..., None] == stop[None, None]).any(-1)
        ending = stops & (jnp.arange(stops.shape[1])[None] < beams)
        finished = best_of(search.finished, texts._replace(scores=jnp.where(ending, texts.scores, -jnp.inf)))
        scores, kept = lax.top_k(jnp.where(stops, -jnp.inf, texts.scores), beams)
        live = _taken(texts, kept)._replace(scores=scores)
        return _Search(search.time + 1, live, _taken(tokens, kept), _taken(state, _taken(parents, kept)), finished)

    def may_improve(search: _Search) -> Array:
        """A score only falls, so a live text ranks highest either at once or at the greatest length."""
        best = search.live.scores[:, 0]
        bound = jnp.maximum(rank(best, search.time), rank(best, steps))
        settled = bound <= rank(search.finished.scores[:, -1], search.finished.lengths[:, -1])
        return (search.time < steps) & ~settled.all()

    # All beams start alike, so only the first counts.
    none = _Texts(
        jnp.zeros((rows, beams, steps), jnp.int32),
        jnp.full((rows, beams), -jnp.inf, float),
        jnp.zeros((rows, beams), jnp.int32),
    )
    token, state = jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], beams, 1), (token, state))
    first = _Search(jnp.int32(0), none._replace(scores=none.scores.at[:, 0].set(0)), token, state, none)
    last = lax.while_loop(may_improve, extend, first)
    return best_of(last.finished, last.live)[:2]


_compiled = jax.jit(_search, static_argnums=(0, 1, 2))


def _candidates(search: _Search, chances: Array, stop_count: int) -> tuple[_Texts, Array, Array]:
    """The likeliest texts with one more token, best first, with the beam that each comes from and its new token.

    There are enough to fill the beams even if every beam's stop tokens are among them.
    """
    rows, beams, vocabulary = chances.shape
    before = search.live.scores[..., None]
    # A beam that holds no text may have read any token, and so have chances of NaN.
    totals = jnp.where(before == -jnp.inf, before, before + chances).reshape(rows, beams * vocabulary)
    scores, places = lax.top_k(totals, beams * min(1 + stop_count, vocabulary))
    parents, tokens = jnp.divmod(places, vocabulary)
    is_new = jnp.arange(search.live.tokens.shape[2], dtype=jnp.int32)[None, None] >= search.time
    history = jnp.where(is_new, tokens[..., None], _taken(search.live.tokens, parents))
    return _Texts(history, scores, jnp.full_like(tokens, search.time + 1)), parents, tokens


def _taken(tree: PyTree, beams: Array) -> Any:
    """For each row, these beams of every leaf."""
    return jax.tree.map(lambda leaf: jnp.take_along_axis(leaf, over_features(beams, leaf), 1), tree)
