"""What a model of tokens reads and gives, as told from a trace of its step."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcrnn.cell import Cell, Params, State, call_step
from funcrnn.display import describe
from funcrnn.engine.graph.jaxprs import ALL_CALLS
from funcrnn.sequence.prompt import compiles_once
from funcrnn.sequence.squashed import gives_probabilities
from funcrnn.sequence.states import first_state
from funcrnn.values import is_traced

if TYPE_CHECKING:  # it is slow to import, so functions do that on first use
    from jax.extend import core


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The tokens of one model.

    Attributes:
        size: The number of its outputs.
        readable: How many of those tokens its embedding has a row for.
        is_squashed: Whether its outputs are probabilities.
    """

    size: int
    readable: int
    is_squashed: bool

    def logits(self, outputs: Array) -> Array:
        return jnp.log(outputs.astype(float)) if self.is_squashed else outputs

    def without_unreadable(self, scores: Array, stop: Array | None) -> Array:
        """(B, V) scores, with −∞ for the tokens that the model could not read next. It need not read a stop token."""
        if self.readable == self.size:
            return scores
        tokens = jnp.arange(self.size, dtype=jnp.int32)
        allowed = tokens < self.readable
        if stop is not None:
            allowed |= (tokens[:, None] == stop[None]).any(1)
        return jnp.where(allowed[None], scores, -jnp.inf)


def checked_vocabulary(caller: str, cell: Cell, params: Params, prompt: Array, state: State, stop: Any) -> Vocabulary:
    """`prompt` is (B, T), and `stop` is a vector or None."""
    find = _found_once if compiles_once(cell, params, state) else _found
    vocabulary = find(caller, cell, params, prompt, state)
    size, readable = vocabulary.size, vocabulary.readable

    if stop is not None and is_traced(stop):
        unreadable_stops = len(stop)  # at most
    else:
        stops = set() if stop is None else set(np.asarray(stop).tolist())
        if impossible := sorted(token for token in stops if not 0 <= token < size):
            raise ValueError(
                f"stop must be one of the model's {size} tokens, 0 to {size - 1}; received {impossible[0]}, which it "
                "can never give. For no stop token, pass None."
            )
        unreadable_stops = sum(token >= readable for token in stops)

    if readable + unreadable_stops < size:
        warnings.warn(
            f"The model gives {size} logits, but its embedding has only {readable} tokens, so {caller} leaves out the "
            f"others. End the model with `fr.affine({readable})`, or pass any end token as `stop`.",
            stacklevel=3,
        )
    return vocabulary


def _found(caller: str, cell: Cell, params: Params, prompt: Array, state: State) -> Vocabulary:
    rows, token = len(prompt), jnp.zeros_like(prompt[:, 0])
    state = first_state(cell, params, token, state, rows, None)
    trace = jax.make_jaxpr(lambda token: call_step(cell, params, token, state, None)[0], return_shape=True)
    step, logits = trace(token)
    if getattr(logits, "ndim", 0) != 2 or len(logits) != rows or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise TypeError(
            f"{caller} needs a step that gives logits of shape ({rows}, vocabulary); {cell.kind} gave "
            f"{describe(logits)}. End the model with `fr.affine(vocabulary)`."
        )
    size = logits.shape[1]
    readable = min([size, *_embedding_sizes(step.jaxpr, step.jaxpr.invars[0])])
    return Vocabulary(size, readable, gives_probabilities(step.jaxpr))


_found_once = jax.jit(_found, static_argnums=(0, 1))


def _embedding_sizes(jaxpr: core.Jaxpr, token: Any) -> Iterator[int]:
    """The vocabulary of each embedding that is given `token`. An embedding marks its ids with a `name`."""
    from jax.extend import core

    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        for position in (position for position, operand in enumerate(eqn.invars) if operand is token):
            if name == "name" and hasattr(eqn.params["name"], "vocabulary"):
                yield eqn.params["name"].vocabulary
            elif name == "convert_element_type":
                yield from _embedding_sizes(jaxpr, eqn.outvars[0])
            elif name in ALL_CALLS:
                body = next(iter(core.jaxprs_in_params(eqn.params)))
                yield from _embedding_sizes(body, body.invars[position])
