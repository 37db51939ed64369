"""Tells nine speakers apart on Japanese Vowels, with a bidirectional LSTM of 64."""

from __future__ import annotations

import argparse
import pathlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from timing import machine, print_table

import funcrnn as fr

GOAL, SEEDS, ROWS, EPOCHS = 96.5, 5, 30, 40
ENCODER, HEAD, CONFIG = fr.bidirectional(fr.lstm(64)), fr.affine(9), fr.RMSPropConfig(2e-3)


class Utterances(NamedTuple):
    frames: Any
    lengths: Any
    speakers: Any


def read(path: pathlib.Path) -> Utterances:
    """A line after `@data` is the features, separated by colons, and then the speaker. Padding is NaN."""
    lines = [line.split(":") for line in path.read_text("utf-8-sig").partition("@data")[2].split()]
    utterances = [np.array([feature.split(",") for feature in line[:-1]], np.float32).T for line in lines]
    lengths = np.array([len(utterance) for utterance in utterances])
    frames = [np.pad(u, [(0, lengths.max() - len(u)), (0, 0)], constant_values=np.nan) for u in utterances]
    return Utterances(np.stack(frames), lengths, np.array([int(line[-1]) - 1 for line in lines]))


def logits(params: Any, data: Utterances) -> jax.Array:
    _, state = fr.unroll(ENCODER, params["encoder"], data.frames, lengths=data.lengths)
    return HEAD.step(params["head"], (state["forward"].h, state["backward"].h))[0]


@jax.jit
def accuracy(seed: int, train: Utterances, test: Utterances) -> jax.Array:
    def update(carry: Any, rows: jax.Array) -> tuple[Any, None]:
        data = jax.tree.map(lambda array: array[rows], train)
        gradients = jax.grad(lambda params: fr.softmax_ce()(logits(params, data), data.speakers).mean())(carry[0])
        return fr.rmsprop_step(CONFIG, carry[0], gradients, carry[1]), None

    encoder_key, head_key, *epoch_keys = jax.random.split(jax.random.key(seed), 2 + EPOCHS)
    params = {"encoder": ENCODER.init(encoder_key, train.frames), "head": HEAD.init(head_key, (jnp.zeros(64),) * 2)}
    batches = jax.vmap(lambda key: jax.random.permutation(key, len(train.frames)))(jnp.stack(epoch_keys))
    (params, _), _ = jax.lax.scan(update, (params, fr.rmsprop_init(CONFIG, params)), batches.reshape(-1, ROWS))
    return 100 * jnp.mean(logits(params, test).argmax(-1) == test.speakers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=pathlib.Path, default=pathlib.Path("../shared/data"))
    folder = parser.parse_args().data
    paths = [folder / f"JapaneseVowels_{part}.ts" for part in ("TRAIN", "TEST")]
    if not all(path.is_file() for path in paths):
        parser.error(f"{folder} must hold {paths[0].name} and {paths[1].name}")
    train, test = map(read, paths)
    mean, deviation = np.nanmean(train.frames, (0, 1)), np.nanstd(train.frames, (0, 1))
    train, test = (data._replace(frames=(data.frames - mean) / deviation) for data in (train, test))
    scores = np.array([accuracy(seed, train, test) for seed in range(SEEDS)], float)
    rows = [*enumerate(scores), ("mean", f"{scores.mean():.1f} ± {scores.std(ddof=1):.1f}")]
    print_table(f"Japanese Vowels; {machine()}", ["seed", "test accuracy, %"], rows)
    if scores.mean() < GOAL:
        raise SystemExit(f"The mean is under {GOAL}%.")


if __name__ == "__main__":
    main()
