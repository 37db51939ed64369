"""The two things that a person does with a running fit: watch it, and interrupt it."""

from __future__ import annotations

import contextlib
import signal
import statistics
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from funcrnn.train.history import History


def progress_bar(shown: bool, start: int, total: int | None) -> Any:
    """A widget in a notebook and a bar in a terminal. In a log it is redrawn rarely."""
    with warnings.catch_warnings(action="ignore"):  # without ipywidgets it warns, and then draws text, which is fine
        from tqdm.auto import tqdm
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    hidden = not shown or jax.process_index() > 0
    pace = {"mininterval": 0.2} if watched else {"mininterval": 10, "maxinterval": 60}
    return tqdm(initial=start, total=total, unit="step", disable=hidden, dynamic_ncols=watched, **pace)  # type: ignore


def show(bar: Any, history: History) -> None:
    losses = {"loss": history.training["loss"][-10:], "validation": history.validation["loss"][-1:]}
    text = ", ".join(f"{name} {statistics.fmean(values):#.4g}" for name, values in losses.items() if values)
    bar.set_postfix_str(text, refresh=False)
    bar.update(history.step - bar.n)


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C into an event, so that a run can stop between steps. A second is raised as usual."""
    pressed = threading.Event()
    ours = threading.current_thread() is threading.main_thread()
    if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return

    def note(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
