"""The commands' flags, each with its range."""

from __future__ import annotations

import argparse
import importlib.metadata
from collections.abc import Callable
from typing import Any, NoReturn

from funcrnn.cli.export import TARGETS
from funcrnn.cli.language_model import CELLS, Recipe
from funcrnn.cli.terminal import complain


class _OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"error: {message} (see `{self.prog} --help`)")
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


def _version() -> str:
    return next((found.version for found in importlib.metadata.distributions(name="funcrnn")), "(not installed)")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_COUNT, _SEED = _between(1, 10**9), _between(0, 2**32 - 1)
_CELL = "the recurrent layer; mamba and those after it go in residual blocks"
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


def parser() -> argparse.ArgumentParser:
    top = _OneLineParser(prog="funcrnn", description="Recurrent networks for JAX.")
    top.add_argument("--version", action="version", version=f"funcrnn {_version()}")
    commands = top.add_subparsers(dest="command", required=True, metavar="{train,sample,inspect,export}")

    def command(name: str, summary: str) -> Callable[..., Any]:
        return commands.add_parser(name, help=summary, description=summary).add_argument

    add = command("train", "train a character language model, holding out the last 10 percent of the text")
    add("file", nargs="?", metavar="FILE", help="a text file (default: Python's own help topics)")
    add("--out", default="model.safetensors", metavar="MODEL", help="the file to write (default: %(default)s)")
    add("--resume", action="store_true", help="go on from MODEL, with its settings, if it exists")
    add("--cell", choices=CELLS, default=argparse.SUPPRESS, help=f"{_CELL} (default: {Recipe.cell})")
    for name, (read, meaning) in _RECIPE_FLAGS.items():
        meaning += "" if getattr(Recipe, name) is None else f" (default: {getattr(Recipe, name)})"
        add(flag(name), type=read, default=argparse.SUPPRESS, metavar="N", help=meaning)
    add("--save-every", type=_COUNT, default=100, metavar="N", help="steps between saves (default: %(default)s)")
    add("--devices", type=_COUNT, default=1, metavar="N", help="devices to split each batch over (default: 1)")
    add("--encoding", type=_encoding, help="the file's encoding (default: detected)")
    add("--quiet", action="store_true", help="show no progress bar")

    add = command("sample", "write text with a trained model")
    add("model", metavar="MODEL", help="a file from `funcrnn train`")
    add("--prompt", default="", metavar="TEXT", help="text to continue")
    add("--length", type=_between(0, 10**9), default=500, metavar="N", help="characters to add (default: %(default)s)")
    add("--temperature", type=_between(0.0, 100), default=0.8, metavar="X", help="0 takes the likeliest (default: 0.8)")
    add("--seed", type=_SEED, default=0, metavar="N", help="seed of the draws (default: 0)")

    add = command("inspect", "list the recurrent layers in another framework's file, or the contents of funcrnn's own")
    add("file", metavar="FILE")

    add = command("export", "write a model in a form that runs without JAX")
    add("model", metavar="MODEL", help="a file from `fr.save_model` or `funcrnn train`, or a Keras or audio model")
    add("--to", required=True, choices=TARGETS, help="the form to write")
    add("--out", metavar="PATH", help="C: the folder (default: this one). ONNX: the file (default: MODEL's name)")
    add("--name", help="C: starts the names of the files and functions (default: MODEL's name)")
    add("--lengths", action="store_true", help="ONNX: take each row's length as an input")
    add("--no-state", action="store_true", help="ONNX: take no state, and start each call afresh")
    as_scan = "ONNX: write every cell as a Scan, for a runtime without recurrent nodes"
    add("--scan", action="store_true", help=as_scan)
    return top
