"""The character language model behind the command line, written with funcrnn's public functions alone."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import funcrnn as fr
from funcrnn.cell import Params, State
from funcrnn.cli.text import TokenizedText, encode

_MIXERS = {name: getattr(fr, name) for name in ("mamba", "mamba2", "gated_delta_net", "gla", "mlstm", "rg_lru")}
CELLS = {"lstm": fr.lstm, "gru": fr.gru, "elman": fr.elman, **_MIXERS}
_GATES = {"lstm": 4, "gru": 3, "elman": 1}
_SAMPLED_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything but the text that decides what a run ends with."""

    steps: int = 3000
    cell: str = "lstm"
    hidden: int = 256
    layers: int = 1
    embedding: int = 64
    dropout: float = 0.0
    batch_size: int = 32
    window: int = 100
    learning_rate: float = 5e-3
    weight_decay: float = 0.1
    seed: int = 0
    validate_every: int | None = None
    patience: int | None = None

    def model(self, vocabulary: int) -> Any:
        layer = [CELLS[self.cell](self.hidden), *([fr.dropout(self.dropout)] if self.dropout else [])]
        embedding, head = fr.embedding(vocabulary, self.embedding), fr.affine(vocabulary)
        if self.cell not in _MIXERS:
            return fr.stack(embedding, *layer * self.layers, head)
        blocks = {f"block_{index}": fr.residual(fr.stack(fr.rms_norm(), *layer)) for index in range(self.layers)}
        return fr.stack(embedding, fr.affine(self.hidden), **blocks, norm=fr.rms_norm(), head=head)

    def least_bytes(self, vocabulary: int, devices: int) -> int:
        """A lower bound on what a training step holds on each device, in float32."""
        if self.cell in _MIXERS:
            shapes = jax.eval_shape(CELLS[self.cell](self.hidden).init, jax.random.key(0), np.zeros(self.hidden, "f"))
            gates, each_layer = shapes["w"].shape[1], sum(leaf.size for leaf in shapes.values())
            weights = self.embedding * self.hidden + self.layers * each_layer
        else:
            gates = _GATES[self.cell] * self.hidden
            weights = gates * (self.embedding + (2 * self.layers - 1) * self.hidden)
        weights += vocabulary * (self.embedding + self.hidden)
        each_character = self.embedding + self.layers * (gates + self.hidden) + gates + 2 * vocabulary
        # The weights and their mean squares, before and after the step, and the gradient.
        return 4 * (5 * weights + self.batch_size * self.window * each_character // devices)

    def optimizer(self) -> optax.GradientTransformation:
        warmup = self.steps // 50
        rise = optax.linear_schedule(self.learning_rate / 10, self.learning_rate, warmup)
        fall = optax.linear_schedule(self.learning_rate, 0.0, self.steps - warmup)
        schedule = optax.join_schedules([rise, fall], [warmup])
        # A mean over thousands of characters has gradients so small that the usual ε inside the root would damp them.
        return fr.rmsprop(schedule, decay=0.95, epsilon=1e-8, epsilon_in_root=False, weight_decay=self.weight_decay)


def loss(model: Any, params: Params, batch: fr.Batch, state: State, key: Any = None) -> tuple[dict[str, Any], State]:
    """Nats for each next character. Padding comes only at the streams' ends, so the loop itself needs no mask."""
    inputs, targets = (tokens.astype(jnp.int32) for tokens in batch.data)
    starts = jnp.asarray(batch.resets)[:, 0]
    state = jax.tree.map(lambda carried: jnp.where(starts.reshape(-1, *[1] * (carried.ndim - 1)), 0, carried), state)
    logits, state = fr.unroll(model, params, inputs, state, key=key)
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return {"loss": nats.mean(where=batch.mask), "weight": batch.mask.sum()}, state


def split(text: TokenizedText, recipe: Recipe) -> tuple[fr.Batches, fr.Batches]:
    """Streams of (character, next character) from the first 90% of the text, and from the last 10%."""
    cut = len(text.tokens) * 9 // 10
    parts = text.tokens[:cut], text.tokens[cut:]
    training, validation = (fr.stream_batches((t[:-1], t[1:]), recipe.batch_size, recipe.window) for t in parts)
    return training, validation


@functools.partial(jax.jit, static_argnums=(0, 1))
def start(model: Any, recipe: Recipe) -> tuple[Params, State]:
    """The first parameters and the first state."""
    tokens = np.zeros((recipe.batch_size, 1), np.int32)
    params = model.init(jax.random.key(recipe.seed), tokens)
    return params, model.initial_state(params, tokens[:, 0])


def explain(text: TokenizedText, recipe: Recipe) -> Any:
    model = recipe.model(len(text.alphabet))
    return fr.explain(model, start(model, recipe)[0], np.zeros((recipe.batch_size, recipe.window), np.int32))


def train(text: TokenizedText, recipe: Recipe, **fit_options: Any) -> fr.History:
    """Trains, and returns the history."""
    model = recipe.model(len(text.alphabet))
    training, validation = split(text, recipe)
    params, state = start(model, recipe)
    return fr.fit(
        functools.partial(loss, model) if recipe.dropout else lambda *arguments: loss(model, *arguments),
        (model, params),
        recipe.optimizer(),
        training,
        steps=recipe.steps,
        state=state,
        key=jax.random.fold_in(jax.random.key(recipe.seed), 1) if recipe.dropout else None,
        clip=1.0,
        validation=validation,
        validate_every=recipe.validate_every or max(500, 5 * len(validation)),
        patience=recipe.patience,
        metadata={"recipe": dataclasses.asdict(recipe), "alphabet": text.alphabet, "text_crc32": text.checksum()},
        **fit_options,
    )[1]


def load(path: str) -> tuple[fr.Checkpoint, Recipe]:
    saved = fr.load(path)
    try:
        recipe = Recipe(**saved.metadata["recipe"])
        if not 0 < recipe.layers <= len(saved.params):
            raise ValueError
        model = recipe.model(len(saved.metadata["alphabet"]))
        expected = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), np.int32))
        chex.assert_trees_all_equal_shapes(saved.params, expected)
    except (LookupError, TypeError, ValueError, AssertionError):
        raise ValueError(f"{path} does not hold a language model from `funcrnn train`.") from None
    return saved, recipe


def sample(path: str, prompt: str, length: int, temperature: float, seed: int) -> Iterator[str]:
    """The prompt, and then `length` characters, in pieces. With no prompt, it starts as if after a line's end."""
    saved, recipe = load(path)
    alphabet, params = saved.metadata["alphabet"], saved.result
    model = recipe.model(len(alphabet))
    tokens = encode(prompt or ("\n" if "\n" in alphabet else alphabet[0]), alphabet)
    state, known = model.initial_state(params, tokens[:1]), tokens[None, :-1]
    for done in range(0, known.shape[1], _SAMPLED_AT_ONCE):  # a long prompt's logits would fill the memory
        state = fr.unroll(model, params, known[:, done : done + _SAMPLED_AT_ONCE], state)[1]
    yield prompt
    written = tokens[None]
    for done in range(0, length, _SAMPLED_AT_ONCE):
        choices = {"key": jax.random.fold_in(jax.random.key(seed), done), "temperature": temperature}
        written, state = fr.generate(model, params, written[:, -1:], _SAMPLED_AT_ONCE, state, **choices)
        yield "".join(alphabet[token] for token in written.tolist()[0][: length - done])
