"""`generate`: reads a prompt, and then feeds a model its own tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from funcrnn.cell import Cell, Layer, Params, State, call_step, check_key
from funcrnn.sequence.arguments import checked_steps
from funcrnn.sequence.prompt import checked_prompt, checked_stop, compiles_once, read_prompt, stepping_cell
from funcrnn.sequence.sampling import drawn, seeds_of
from funcrnn.sequence.unroll import unroll
from funcrnn.sequence.vocabulary import Vocabulary, checked_vocabulary
from funcrnn.values import by_row, is_traced

_STEPS_BETWEEN_LOOKS = 64  # at whether every row has stopped


class _Choices(NamedTuple):
    """The arguments that may change without compiling again. The key is None for the likeliest tokens."""

    key: Any
    temperature: Any
    top_k: Any
    top_p: Any
    stop: Any


def generate(
    layer: Layer | Callable[..., Any],
    params: Params,
    prompt: ArrayLike | Any,
    steps: int,
    state: State = None,
    *,
    key: Array | None = None,
    temperature: float | Array = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | Sequence[int] | None = None,
    lengths: ArrayLike | Any = None,
    mask: ArrayLike | Any = None,
) -> tuple[Array, State]:
    """Continues a prompt, with a model whose step maps tokens (B,) to logits (B, V). Dropout is off.

    A model that ends in a softmax or a sigmoid gives probabilities, and their logarithms are its logits. If it has more
    logits than its `fr.embedding` has tokens, a warning says so, and of the others only a `stop` token can be drawn.

    Args:
        prompt: (B, T) token ids, or (T,) for one sequence. Each row needs at least one.
        steps: the number of new tokens.
        state: the state before the prompt, as for `unroll`.
        key: needed unless the temperature is 0.
        temperature: divides the logits. 0 takes the likeliest token.
        top_k: draws from the k likeliest tokens, and any that tie with them.
        top_p: draws from the fewest likeliest tokens whose probabilities, after `top_k`, add up to this.
        stop: a token, or several. A row that draws one repeats it to the end, and its state is held. The work ends soon
            after every row has stopped.
        lengths: (B,), for prompts that are padded at their ends.
        mask: (B, T), true at the prompt's real tokens, for padding on the left or anywhere else.

    Returns:
        The new tokens, (B, steps), and the state that has read all but the last of them. So to go on, pass that state
        and a prompt that starts with `tokens[:, -1:]`.

    >>> import funcrnn as fr, jax
    >>> def count(params, token, state):
    ...     return jax.nn.one_hot((token + 1) % 10, 10), state
    >>> fr.generate(count, None, [[3, 4], [7, 0]], 5, lengths=[2, 1], temperature=0, stop=0)[0].tolist()
    [[5, 6, 7, 8, 9], [8, 9, 0, 0, 0]]
    """
    cell = stepping_cell(layer, "generate")
    steps = checked_steps(steps)
    ids, mask = checked_prompt(cell, prompt, lengths, mask)
    choices = _checked_choices(key, temperature, top_k, top_p, stop)
    is_batch = ids.ndim == 2
    if not is_batch:
        ids, mask, state = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), (ids, mask, state))
    vocabulary = checked_vocabulary("generate", cell, params, ids, state, choices.stop)
    run = _compiled if compiles_once(cell, params, state) else _generate
    results = run(cell, steps, vocabulary, params, (ids, mask, state), choices)
    return results if is_batch else jax.tree.map(lambda leaf: leaf[0], results)


def _generate(
    cell: Cell, steps: int, vocabulary: Vocabulary, params: Params, start: Any, choices: _Choices
) -> tuple[Array, State]:
    token, state = read_prompt(cell, params, *start)
    rows = len(token)

    def step(fixed: Any, seeds: Array | None, carry: Any) -> tuple[Array, Any]:
        (params, choices), (token, state, left) = fixed, carry
        read = token if left is None else jnp.where(left > 0, token, 0)  # the embedding may lack a stop token
        outputs, new_state = call_step(cell, params, read, state, None)
        logits = vocabulary.without_unreadable(vocabulary.logits(outputs), choices.stop)
        new = drawn(logits, seeds, choices.temperature, choices.top_k, choices.top_p)
        if left is None:
            return new, (new, new_state, None)
        new, new_state = by_row(left > 0, (new, new_state), (token, state))
        stops = (new[:, None] == choices.stop[None]).any(1)
        return new, (new, new_state, jnp.where(stops, 0, left - 1))

    def run(count: int, start: Any, carry: Any) -> tuple[Array, Any]:
        seeds = None if choices.key is None else seeds_of(choices.key, rows, start + jnp.arange(count, dtype=jnp.int32))
        return unroll(step, (params, choices._replace(key=None)), seeds, carry, steps=count, batched=True)

    if choices.stop is None or steps <= _STEPS_BETWEEN_LOOKS:
        left = None if choices.stop is None else jnp.full(rows, steps, jnp.int32)
        tokens, (_, state, _) = run(steps, 0, (token, state, left))
        return tokens, state
    return _until_all_stop(run, steps, (token, state, jnp.full(rows, steps, jnp.int32)))


_compiled = jax.jit(_generate, static_argnums=(0, 1))


def _until_all_stop(run: Callable[..., Any], steps: int, carry: Any) -> tuple[Array, State]:
    size = _STEPS_BETWEEN_LOOKS

    def run_block(so_far: Any) -> Any:
        start, tokens, carry = so_far
        new, carry = run(size, start, carry)
        return start + size, lax.dynamic_update_slice_in_dim(tokens, new, start, 1), carry

    tokens = jnp.full((len(carry[0]), steps + -steps % size), -1, jnp.int32)
    _, tokens, (last, state, _) = lax.while_loop(
        lambda so_far: (so_far[2][2] > 0).any(), run_block, (jnp.int32(0), tokens, carry)
    )
    return jnp.where(tokens < 0, last[:, None], tokens)[:, :steps], state


def _checked_choices(key: Any, temperature: Any, top_k: Any, top_p: Any, stop: Any) -> _Choices:
    def number(name: str, value: Any, rule: str, holds: Callable[[Any], Any]) -> Any:
        if value is None and name != "temperature":
            return None
        plain: Any = value if is_traced(value) else np.asarray(value)
        if plain.ndim or not (is_traced(value) or (jnp.issubdtype(plain.dtype, jnp.number) and holds(plain))):
            raise ValueError(f"{name} must be {rule}; received {value!r}.")
        return plain.astype("float32")

    temperature = number("temperature", temperature, "a finite number, 0 or more", lambda t: 0 <= t < np.inf)
    top_k = number("top_k", top_k, "an integer of 1 or more, or None", lambda k: k.dtype.kind != "f" and k >= 1)
    top_p = number("top_p", top_p, "a probability above 0, or None", lambda p: 0 < p <= 1)
    stop = checked_stop(stop)
    if not is_traced(temperature) and temperature == 0:
        return _Choices(None, None, None, None, stop)
    if key is None:
        raise ValueError("Drawing needs a key. Pass key=jax.random.key(seed), or temperature=0 for the likeliest.")
    return _Choices(check_key(key), temperature, top_k, top_p, stop)
