"""What each command does. It returns the exit status."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import math
import os

import jax

from funcrnn.atomic import check_writable
from funcrnn.cli import language_model
from funcrnn.cli.flags import flag
from funcrnn.cli.language_model import Recipe
from funcrnn.cli.terminal import complain, escaped
from funcrnn.cli.text import Text, read_text, text_of
from funcrnn.compose.paths import summary
from funcrnn.display import printable
from funcrnn.train import checkpoint

INTERRUPTED = 130


def train(options: argparse.Namespace) -> int:
    text = _text(options)
    recipe = _recipe(options, text)
    language_model.split(text, recipe)
    mesh = _mesh(options.devices, recipe)
    print(f"{len(text.tokens):,} characters of {len(text.alphabet)} kinds, read as {text.encoding}")
    print(language_model.explain(text, recipe))
    if options.resume:
        complain(
            f"resuming from {options.out}" if os.path.exists(options.out) else f"no {options.out} yet: starting afresh"
        )
    saving = {"path": options.out, "save_every": options.save_every, "resume": options.resume}
    history = language_model.train(text, recipe, mesh=mesh, progress=not options.quiet, **saving)
    if history.stopped == "interrupted":
        complain("to go on, run the same command with --resume")
        return INTERRUPTED
    if history.stopped == "non-finite":
        return 1
    losses = history.validation["loss"]
    print(escaped(f"saved {options.out} after {history.step:,} steps"))
    print(f"validation loss {losses[-1] if recipe.patience is None else min(losses):.3f} nats/char")
    return 0


def sample(options: argparse.Namespace) -> int:
    for piece in language_model.sample(
        options.model, options.prompt, options.length, options.temperature, options.seed
    ):
        print(escaped(piece), end="", flush=True)
    print()
    return 0


def inspect(options: argparse.Namespace) -> int:
    describe = (
        _describe_ours if checkpoint.is_ours(options.file) else importlib.import_module("funcrnn.interop").describe
    )
    print(escaped(describe(options.file)))
    return 0


def _describe_ours(path: str) -> str:
    saved, history = checkpoint.read(path)
    parts = [name for name, part in saved._asdict().items() if part is not None]
    lines = [f"funcrnn: {', '.join(parts)}"]
    for name, table in (history or {}).items():
        if len(table["step"]):
            lines.append(f"{name} loss {table['loss'][-1]:.4g} at step {int(table['step'][-1]):,}")
    if saved.metadata is not None:
        lines.append(f"metadata: {json.dumps(saved.metadata, ensure_ascii=False):.1000}")
    return "\n".join([*map(printable, lines), summary(saved.params)])


def _text(options: argparse.Namespace) -> Text:
    check_writable(options.out)
    _check_replaceable(options)
    if options.file is None:
        from pydoc_data.topics import topics

        return text_of("\n".join(dict.fromkeys(topics[name] for name in sorted(topics))))
    return read_text(options.file, options.encoding)


def _check_replaceable(options: argparse.Namespace) -> None:
    if not os.path.exists(options.out) or not os.path.getsize(options.out):
        return
    if options.file is not None and os.path.samefile(options.file, options.out):
        raise ValueError(f"--out would overwrite the text, {options.file}. Name another file.")
    if not options.resume and not checkpoint.is_ours(options.out):
        raise ValueError(f"--out would overwrite {options.out}, which is no funcrnn model. Name another, or delete it.")


def _recipe(options: argparse.Namespace, text: Text) -> Recipe:
    """The flags given, over the defaults; or, on resuming, over the saved run's, of which only `steps` may change."""
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Recipe) if field.name in options}
    if not (options.resume and os.path.exists(options.out)):
        return Recipe(**given)
    saved, recipe = language_model.load(options.out)
    if saved.metadata.get("text_crc32") != text.checksum():
        raise ValueError(f"{options.out} was trained on another text. Pass the same file, or leave out --resume.")
    for name, value in given.items():
        if name != "steps" and value != (was := getattr(recipe, name)):
            raise ValueError(f"{options.out} was trained with {flag(name)} {was}, so it cannot resume with {value}.")
    if given.get("steps", math.inf) < (done := saved.position["step"]):
        raise ValueError(f"{options.out} has had {done} steps already, and --steps counts from the start of the run.")
    return dataclasses.replace(recipe, **given)


def _mesh(count: int, recipe: Recipe) -> jax.sharding.Mesh | None:
    if count > jax.device_count():
        raise ValueError(f"--devices is {count}, but JAX finds {jax.device_count()}.")
    if recipe.batch_size % count:
        raise ValueError(f"--devices must divide the batch size, {recipe.batch_size}; got {count}.")
    return jax.make_mesh((count,), ("data",), devices=jax.devices()[:count]) if count > 1 else None
