"""Multi-query associative recall (Arora et al., 2023, arXiv:2312.04927), by models with equally many parameters.

A sequence lists pairs of a key and a value, and then the keys again in another order. Each must be answered with its
value. The pairs are new in every sequence, so they can only be held in the state. Training starts with two different
pairs, listed over and over, and reaches the full number halfway.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import machine, print_table

import funcrnn as fr

WIDTH, KEYS, ROWS = 64, 64, 32
LAYERS: dict[str, Callable[[], Any]] = {
    "lstm": lambda: fr.stack(fr.lstm(56), fr.affine(WIDTH)),
    "mamba": lambda: fr.mamba(WIDTH),
    "mamba2": lambda: fr.mamba2(WIDTH, state_size=32),
    "gated_delta_net": lambda: fr.gated_delta_net(WIDTH, heads=2, key_size=32, value_size=48),
    "gla": lambda: fr.gla(WIDTH, heads=2, key_size=32, value_size=48, kernel=4),
    "mlstm": lambda: fr.mlstm(WIDTH, heads=2, key_size=32, value_size=48, kernel=4),
    "rg_lru": lambda: fr.rg_lru(WIDTH, inner_size=128),
}


def batch(rng: np.random.Generator, rows: int, pairs: int, different: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens (rows, 3 · pairs), and the answers to the last third."""
    chosen = np.arange(pairs) % different
    keys, values = rng.random((rows, KEYS)).argsort(1)[:, chosen], rng.integers(KEYS, size=(rows, KEYS))[:, chosen]
    order = rng.random((rows, pairs)).argsort(1)
    listed = np.stack([keys, KEYS + values], -1).reshape(rows, -1)
    return np.concatenate([listed, np.take_along_axis(keys, order, 1)], 1), np.take_along_axis(values, order, 1)


def train(layer: Any, pairs: int, steps: int, rate: float, seed: int) -> tuple[int, float]:
    """The number of parameters, and the accuracy on 1,000 new sequences."""
    block = fr.residual(fr.stack(fr.rms_norm(), layer))
    model = fr.stack(fr.embedding(2 * KEYS, WIDTH), block, fr.rms_norm(), fr.affine(KEYS))
    rng = np.random.default_rng(seed)
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99))

    def answers(params: Any, tokens: Any) -> jax.Array:
        return fr.unroll(model, params, tokens)[0][:, -pairs:]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, moments: Any, tokens: Any, values: Any) -> tuple[Any, Any]:
        loss = jax.grad(lambda p: optax.softmax_cross_entropy_with_integer_labels(answers(p, tokens), values).mean())
        changes, moments = optimizer.update(loss(params), moments, params)
        return optax.apply_updates(params, changes), moments

    params = jax.jit(model.init)(jax.random.key(seed), jnp.zeros((1, 1), int))
    moments = jax.jit(optimizer.init)(params)
    for step in range(steps):
        different = min(pairs, round(2 * (pairs / 2) ** (2 * step / steps)))
        params, moments = update(params, moments, *batch(rng, ROWS, pairs, different))
    tokens, values = batch(rng, 1000, pairs, pairs)
    accuracy = np.mean(np.argmax(answers(params, tokens), -1) == values)
    return sum(leaf.size for leaf in jax.tree.leaves(params)), float(accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--pairs", type=int, choices=range(1, KEYS + 1), metavar="N", default=16)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--rate", type=float, default=1e-2)
    parser.add_argument("--seed", type=int, default=0)
    options, rows = parser.parse_args(), []
    for name in options.layers:
        start = time.perf_counter()
        size, accuracy = train(LAYERS[name](), options.pairs, options.steps, options.rate, options.seed)
        rows.append((name, f"{size:,}", f"{accuracy:.1%}", time.perf_counter() - start))
    title = f"Recall of {options.pairs} pairs after {options.steps} steps; {machine()}"
    print_table(title, ["layer", "parameters", "accuracy", "seconds"], rows)


if __name__ == "__main__":
    main()
