"""The progress bar of `fit`."""

from __future__ import annotations

import statistics
import sys
import warnings
from typing import Any

import jax

from funcrnn.display import printable
from funcrnn.train.history import History, Table


def progress_bar(shown: bool, start: int, total: int | None) -> Any:
    """A widget in a notebook and a bar in a terminal. In a log it is a line of figures, never cut, and rare."""
    with warnings.catch_warnings(action="ignore"):  # without ipywidgets it warns, and then draws text, which is fine
        from tqdm.auto import tqdm
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    hidden = not shown or jax.process_index() > 0
    pace = {"mininterval": 0.2} if watched else {"mininterval": 10, "maxinterval": 60, "ncols": 0}
    return tqdm(initial=start, total=total, unit="step", disable=hidden, dynamic_ncols=watched, **pace)  # type: ignore


def show(bar: Any, history: History, epochs: int | None) -> None:
    """The epoch, the means of the last ten steps, and the latest validation."""
    epoch = history.checkpoint.position["epoch"] + 1
    bar.set_description_str(f"epoch {epoch}" + ("" if epochs is None else f"/{epochs}"), refresh=False)
    parts = [f"{name} {mean}" for name, mean in _means(history.training, 10)]
    parts += [
        f"validation {'' if name == 'loss' else f'{name} '}{mean}" for name, mean in _means(history.validation, 1)
    ]
    bar.set_postfix_str(", ".join(parts), refresh=False)
    bar.update(history.step - bar.n)


def _means(table: Table, count: int) -> list[tuple[str, str]]:
    names = sorted(table.keys() - {"step"}, key=lambda name: (name != "loss", name)) if table["step"] else []
    return [(printable(name), f"{statistics.fmean(table[name][-count:]):#.4g}") for name in names]
