"""What each command does. It returns the exit status."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os

import jax

import funcrnn as fr
from funcrnn.cli import language_model
from funcrnn.cli.flags import flag
from funcrnn.cli.language_model import Recipe
from funcrnn.cli.memory import check_fits, host_memory
from funcrnn.cli.terminal import complain, escaped
from funcrnn.cli.text import TokenizedText, read_text, text_of
from funcrnn.display import printable
from funcrnn.storage import checkpoint
from funcrnn.storage.model_file import describe_model
from funcrnn.train.run_file import claimed

INTERRUPTED = 130
_ABOUT_THE_TABLE = """\
The table says how each layer runs over time, and how its gradient does. Native code is the fastest;
lax.scan is JAX's own loop; a layer with no memory takes all steps at once."""


def train(options: argparse.Namespace) -> int:
    if options.file is not None and os.path.realpath(options.file) == os.path.realpath(options.out):
        raise ValueError(f"--out would overwrite the text, {options.file}. Name another file.")
    with claimed(options.out, None):  # `fit` asks too, but only once the text is read and the model built
        recipe, text_checksum = _recipe(options)
    mesh = _mesh(options.devices, recipe)
    _check_memory(recipe, 1, options.devices)
    text = _text(options)
    if text_checksum not in (None, text.checksum()):
        raise ValueError(f"{options.out} was trained on another text. Pass the same file, or leave out --resume.")
    needed = max(20, -(-10 * (recipe.batch_size * recipe.window + 1) // 9))
    if len(text.tokens) < needed:
        raise ValueError(
            f"The text is too short: it has {len(text.tokens):,} characters, and one batch with a tenth held out needs "
            f"{needed:,}. Use more text, or lower --batch-size or --window."
        )
    _check_memory(recipe, len(text.alphabet), options.devices)
    print(f"{len(text.tokens):,} characters of {len(text.alphabet)} kinds, read as {text.encoding}")
    if options.encoding is None and not text.encoding.lower().startswith(("utf", "ascii")):
        complain(f"{text.encoding} is a guess: if it is wrong, name the encoding with --encoding")
    print(f"{_ABOUT_THE_TABLE}\n{language_model.explain(text, recipe)}")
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
    describe = _describe_ours if checkpoint.is_ours(options.file) else fr.interop.describe
    print(escaped(describe(options.file)))
    return 0


def _describe_ours(path: str) -> str:
    saved, history, model = checkpoint.read(path)
    parts = [name for name, part in saved._asdict().items() if part is not None]
    lines = [f"funcrnn: {', '.join(parts)}"]
    for name in ("training", "validation") if history else ():
        if len((table := history[name])["step"]):
            lines.append(f"{name} loss {table['loss'][-1]:.4g} at step {int(table['step'][-1]):,}")
    if saved.metadata is not None:
        lines.append(f"metadata: {json.dumps(saved.metadata, ensure_ascii=False):.1000}")
    if saved.best_params is not None:
        lines.append("the best parameters are `fr.load(path).result`")
    layers = [] if model is None else ["", describe_model(path, model), ""]
    return "\n".join([*map(printable, lines), *layers, fr.summary(saved.params)])


def _text(options: argparse.Namespace) -> TokenizedText:
    if options.file is None:
        from pydoc_data.topics import topics

        return text_of("\n".join(dict.fromkeys(topics[name] for name in sorted(topics))))
    return read_text(options.file, options.encoding)


def _check_memory(recipe: Recipe, vocabulary: int, devices: int) -> None:
    own = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    needed = recipe.least_bytes(vocabulary, devices) * (1 if own else devices)
    fix = "Lower --hidden, --layers, --embedding, --batch-size or --window."
    check_fits("A training step", needed, own or host_memory(), fix)


def _recipe(options: argparse.Namespace) -> tuple[Recipe, int | None]:
    """The flags given, over the defaults. On resuming, the saved run's, and the checksum of its text."""
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Recipe) if field.name in options}
    if not (options.resume and os.path.exists(options.out)):
        return Recipe(**given), None
    saved, recipe = language_model.load(options.out)
    for name, value in given.items():
        if name != "steps" and value != (was := getattr(recipe, name)):
            raise ValueError(f"{options.out} was trained with {flag(name)} {was}, so it cannot resume with {value}.")
    if given.get("steps", math.inf) < (done := saved.position["step"]):
        raise ValueError(f"{options.out} has had {done} steps already, and --steps counts from the start of the run.")
    return dataclasses.replace(recipe, **given), saved.metadata.get("text_crc32", -1)


def _mesh(count: int, recipe: Recipe) -> jax.sharding.Mesh | None:
    if count > jax.device_count():
        raise ValueError(
            f"--devices is {count}, but JAX finds {jax.device_count()}. Leave it out: a CPU is one device, however "
            "many cores it has."
        )
    if recipe.batch_size % count:
        raise ValueError(f"--devices must divide the batch size, {recipe.batch_size}; got {count}.")
    return jax.make_mesh((count,), ("data",), devices=jax.devices()[:count]) if count > 1 else None
