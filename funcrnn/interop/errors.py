"""Errors and warnings of one line, in which text from a file stays text."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator

from funcrnn import display


class Refusal(ValueError):
    """An error whose message already names its cause."""


def printable(text: str, limit: int = 200) -> str:
    """A file's text can be of any length, so it is cut short too."""
    return display.printable(display.shortened(text, limit))


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Says which file or layer a refusal is about."""
    try:
        yield
    except Refusal as error:
        raise Refusal(printable(f"{subject}: {error}", limit=1000)) from error.__cause__


@contextlib.contextmanager
def as_damage(form: str) -> Iterator[None]:
    """Format libraries meet a damaged file with exceptions of every type. Here they become one."""
    try:
        yield
    except (Refusal, ImportError, MemoryError, PermissionError, Warning):
        raise
    except Exception as error:
        cause = printable(f"{type(error).__name__}: {error}")
        raise Refusal(f"this {form} file is truncated or damaged; save or download it again ({cause})") from error


def warn(message: str) -> None:
    """Points at the caller of the public function."""
    frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    depth = sum(1 for _ in itertools.takewhile(lambda module: module.startswith("funcrnn.interop"), frames))
    warnings.warn(printable(message, limit=1000), stacklevel=depth + 1)
