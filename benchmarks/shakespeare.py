"""Each layer's validation loss on one text, by the recipe of `funcrnn train`, at an equal size and number of steps."""

from __future__ import annotations

import argparse
import dataclasses
import time

import jax
from timing import machine, print_table

from funcrnn.cli import language_model
from funcrnn.cli.language_model import Recipe
from funcrnn.cli.text import read_text

CELLS = ("lstm", "mamba", "mamba2", "gated_delta_net", "gla", "mlstm", "rg_lru")


def count(recipe: Recipe, vocabulary: int) -> int:
    params, _ = jax.eval_shape(lambda: language_model.start(recipe.model(vocabulary), recipe))
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def sized(recipe: Recipe, vocabulary: int, wanted: int) -> Recipe:
    """With the width, a multiple of 8, that comes nearest to the number of parameters wanted."""
    for _ in range(3):
        width = recipe.hidden * (wanted / count(recipe, vocabulary)) ** 0.55
        recipe = dataclasses.replace(recipe, hidden=8 * round(width / 8))
    return recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--cells", nargs="+", choices=language_model.CELLS, default=CELLS)
    parser.add_argument("--parameters", type=int, default=150_000)
    parser.add_argument("--steps", type=int, default=600)
    options, rows = parser.parse_args(), []
    text = read_text(options.text, "utf-8")
    for cell in options.cells:
        recipe = Recipe(
            options.steps, cell, hidden=96, layers=2, batch_size=16, window=64, validate_every=options.steps
        )
        recipe, start = sized(recipe, len(text.alphabet), options.parameters), time.perf_counter()
        loss = language_model.train(text, recipe, progress=False).validation["loss"][-1]
        size = f"{count(recipe, len(text.alphabet)):,}"
        rows.append((cell, recipe.hidden, size, f"{loss:.3f}", time.perf_counter() - start))
    headers = ["cell", "width", "parameters", "nats/char", "seconds"]
    print_table(f"Two layers, {options.steps} steps of 16 × 64 characters; {machine()}", headers, rows)


if __name__ == "__main__":
    main()
