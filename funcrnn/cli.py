"""The command line: `funcrnn train`, `funcrnn sample` and `funcrnn inspect`."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import io
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax

from funcrnn.atomic import check_writable
from funcrnn.train import language_model
from funcrnn.train.language_model import CELLS, Recipe
from funcrnn.train.text import Text, printable, read_text, text_of

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(str(message))
            return options.run(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # else Python complains again as it exits
    except OSError as error:
        _complain(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except (ValueError, ImportError, MemoryError, jax.errors.JaxRuntimeError) as error:
        _complain(f"error: {error}")
    return 1


def _train(options: argparse.Namespace) -> int:
    text = _text(options)
    recipe = _recipe(options, text)
    language_model.split(text, recipe)
    mesh = _mesh(options.devices, recipe)
    print(f"{len(text.tokens):,} characters of {len(text.alphabet)} kinds, read as {text.encoding}")
    print(language_model.explain(text, recipe))
    saving = {"path": options.out, "save_every": options.save_every, "resume": options.resume}
    history = language_model.train(text, recipe, mesh=mesh, progress=not options.quiet, **saving)
    if history.stopped == "interrupted":
        _complain("to go on, run the same command with --resume")
        return _INTERRUPTED
    if history.stopped == "non-finite":
        return 1
    losses = history.validation["loss"]
    print(printable(f"saved {options.out} after {history.step:,} steps"))
    print(f"validation loss {losses[-1] if recipe.patience is None else min(losses):.3f} nats/char")
    return 0


def _sample(options: argparse.Namespace) -> int:
    for piece in language_model.sample(
        options.model, options.prompt, options.length, options.temperature, options.seed
    ):
        print(printable(piece), end="", flush=True)
    print()
    return 0


def _inspect(options: argparse.Namespace) -> int:
    print(printable(importlib.import_module("funcrnn.interop").describe(options.file)))
    return 0


def _text(options: argparse.Namespace) -> Text:
    check_writable(options.out)
    if options.file is None:
        from pydoc_data.topics import topics

        return text_of("\n".join(dict.fromkeys(topics[name] for name in sorted(topics))))
    if os.path.exists(options.out) and os.path.samefile(options.file, options.out):
        raise ValueError(f"--out would overwrite the text, {options.file}. Name another file.")
    return read_text(options.file, options.encoding)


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
            raise ValueError(f"{options.out} was trained with {_flag(name)} {was}, so it cannot resume with {value}.")
    if given.get("steps", math.inf) < (done := saved.position["step"]):
        raise ValueError(f"{options.out} has had {done} steps already, and --steps counts from the start of the run.")
    return dataclasses.replace(recipe, **given)


def _mesh(count: int, recipe: Recipe) -> jax.sharding.Mesh | None:
    if count > jax.device_count():
        raise ValueError(f"--devices is {count}, but JAX finds {jax.device_count()}.")
    if recipe.batch_size % count:
        raise ValueError(f"--devices must divide the batch size, {recipe.batch_size}; got {count}.")
    return jax.make_mesh((count,), ("data",), devices=jax.devices()[:count]) if count > 1 else None


def _complain(message: str) -> None:
    print("funcrnn:", printable(" ".join(message.splitlines())), file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(f"error: {message} (see `{self.prog} --help`)")
        self.exit(2)


def _between(least: float, most: float) -> Callable[[str], Any]:
    """Reads a number of the type of `least`."""
    kind = type(least)

    def read(text: str) -> Any:
        try:
            if least <= kind(text) <= most:
                return kind(text)
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"must be {noun} from {least:,} to {most:,}; got {text!r}")

    return read


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"must be one that Python knows, such as latin-1; got {name!r}") from None
    return name


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_COUNT, _SEED = _between(1, 10**9), _between(0, 2**32 - 1)
_RECIPE_FLAGS = {
    "steps": (_COUNT, "training steps in all"),
    "hidden": (_between(1, 8192), "units in each recurrent layer"),
    "layers": (_between(1, 16), "recurrent layers"),
    "embedding": (_between(1, 8192), "width of a character's vector"),
    "dropout": (_between(0.0, 0.99), "rate of dropout after each recurrent layer"),
    "batch_size": (_between(1, 4096), "streams of text read side by side"),
    "window": (_between(1, 16384), "characters that a gradient reaches back over"),
    "learning_rate": (_between(0.0, 10), "RMSProp's highest rate, which falls to 0 by the last step"),
    "weight_decay": (_between(0.0, 10), "decoupled weight decay"),
    "seed": (_SEED, "seed of the first weights and of dropout"),
    "validate_every": (_COUNT, "steps between validations (default: 500, or more for a long text)"),
    "patience": (_COUNT, "stop after this many validations with no gain, and keep the best model"),
}


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="funcrnn", description="Recurrent networks for JAX.")
    commands = parser.add_subparsers(required=True, metavar="{train,sample,inspect}")

    def command(run: Callable[[argparse.Namespace], int], summary: str) -> Callable[..., Any]:
        subparser = commands.add_parser(run.__name__.lstrip("_"), help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    add = command(_train, "train a character language model, holding out the last 10 percent of the text")
    add("file", nargs="?", metavar="FILE", help="a text file (default: Python's own help topics)")
    add("--out", default="model.safetensors", metavar="MODEL", help="the file to write (default: %(default)s)")
    add("--resume", action="store_true", help="go on from MODEL, with its settings, if it exists")
    add("--cell", choices=CELLS, default=argparse.SUPPRESS, help=f"the recurrent cell (default: {Recipe.cell})")
    for name, (read, meaning) in _RECIPE_FLAGS.items():
        meaning += "" if getattr(Recipe, name) is None else f" (default: {getattr(Recipe, name)})"
        add(_flag(name), type=read, default=argparse.SUPPRESS, metavar="N", help=meaning)
    add("--save-every", type=_COUNT, default=100, metavar="N", help="steps between saves (default: %(default)s)")
    add("--devices", type=_COUNT, default=1, metavar="N", help="devices to split each batch over (default: 1)")
    add("--encoding", type=_encoding, help="the file's encoding (default: UTF-8, -16 or -32, or Windows-1252)")
    add("--quiet", action="store_true", help="show no progress bar")

    add = command(_sample, "write text with a trained model")
    add("model", metavar="MODEL", help="a file from `funcrnn train`")
    add("--prompt", default="", metavar="TEXT", help="text to continue")
    add("--length", type=_between(0, 10**9), default=500, metavar="N", help="characters to add (default: %(default)s)")
    add("--temperature", type=_between(0.0, 100), default=0.8, metavar="X", help="0 takes the likeliest (default: 0.8)")
    add("--seed", type=_SEED, default=0, metavar="N", help="seed of the draws (default: 0)")

    add = command(_inspect, "list the recurrent layers in another framework's file")
    add("file", metavar="FILE")
    return parser
