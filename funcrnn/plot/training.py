"""The course of a run of `fit`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from funcrnn.display import printable
from funcrnn.plot.axes import given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def history(history: Any, ax: Axes | None = None, *, metric: str = "loss") -> Axes:
    """Draws the training and validation loss of a run of `fit` against the step, or another `metric` of the loss's.

    >>> import funcrnn as fr
    >>> _, record = fr.fit(lambda w, x: (w - x) ** 2, 0.0, fr.rmsprop(0.1), [1.0], steps=5, progress=False)
    >>> fr.plot.history(record).get_ylabel()
    'loss'
    """
    if not hasattr(history, "training"):
        raise TypeError(f"history takes the second result of `fit`; received {type(history).__name__}.")
    if metric not in history.training:
        raise ValueError(f"The history has no metric {metric!r}; it has {sorted(history.training.keys() - {'step'})}.")
    ax = given_or_new(ax)
    ax.plot(history.training["step"], history.training[metric], linewidth=1, label="training")
    if history.validation.get(metric):
        ax.plot(history.validation["step"], history.validation[metric], "o-", markersize=4, label="validation")
    ax.set_xlabel("step")
    ax.set_ylabel(printable(metric), parse_math=False, usetex=False)
    ax.legend()
    return ax
