"""What early stopping watches."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

Monitor = tuple[str, str]  # an entry of the validation, and "min" or "max"
LOWEST_LOSS: Monitor = "loss", "min"

_WORDS = {
    "min": {"loss", "error", "err", "mae", "mse", "rmse", "mape", "smape", "mase", "nll", "perplexity", "pinball"},
    "max": {"accuracy", "acc", "auc", "f1", "precision", "recall", "r2"},
}


def checked_monitor(monitor: Any) -> Monitor:
    """A name alone will do if one of its words says which way is better, as in "top5_accuracy"."""
    if isinstance(monitor, str):
        words = set(re.split(r"[^a-z0-9]+", monitor.lower()))
        directions = [direction for direction, known in _WORDS.items() if words & known]
        if len(directions) != 1:
            raise ValueError(
                f"Is a higher {monitor!r} better, or a lower one? Pass `monitor=({monitor!r}, 'max')`, or 'min'."
            )
        return monitor, directions[0]
    is_pair = isinstance(monitor, tuple | list) and len(monitor) == 2
    if not is_pair or not isinstance(monitor[0], str) or monitor[1] not in ("min", "max"):
        raise ValueError(f"`monitor` is an entry's name, or a name and 'min' or 'max'; received {monitor!r}.")
    return monitor[0], monitor[1]


def check_watched(monitor: Monitor, names: Collection[str]) -> None:
    if monitor[0] not in names:
        raise ValueError(
            f"`monitor` names {monitor[0]!r}, and the entries are {sorted(names)}. It is always the validation's entry "
            "that is watched. To add one, pass `metrics`, or return it in the loss's dict."
        )
