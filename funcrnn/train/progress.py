"""The progress bar of `fit`."""

from __future__ import annotations

import statistics
import sys
import warnings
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
