"""The command line: `funcrnn train`, `funcrnn sample`, `funcrnn inspect` and `funcrnn export`."""

from __future__ import annotations

import io
import os
import sys
import warnings
from collections.abc import Sequence

import jax

from funcrnn.cli import commands, export
from funcrnn.cli.flags import parser
from funcrnn.cli.terminal import complain


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    options = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)  # such as where an old model was kept
            warnings.showwarning = lambda message, *_, **__: complain(str(message))
            return getattr(export if options.command == "export" else commands, options.command)(options)
    except KeyboardInterrupt:
        return commands.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # else Python complains again as it exits
    except OSError as error:
        complain(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except (ValueError, ImportError, MemoryError, jax.errors.JaxRuntimeError) as error:
        complain(f"error: {error}")
    return 1
