"""Plots, with matplotlib: `pip install funcrnn[plot]`. Each function takes axes, or makes some, and returns them."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from funcrnn.train.history import History

__all__ = ["history"]


def history(history: History, ax: Axes | None = None) -> Axes:
    """Draws the training and validation loss of a run of `fit` against the step.

    >>> import funcrnn as fr, funcrnn.plot
    >>> _, record = fr.fit(lambda w, x: (w - x) ** 2, 0.0, fr.rmsprop(0.1), [1.0], steps=5, progress=False)
    >>> funcrnn.plot.history(record).get_ylabel()
    'loss'
    """
    ax = _axes(ax)
    ax.plot(history.training["step"], history.training["loss"], linewidth=1, label="training")
    if history.validation["step"]:
        ax.plot(history.validation["step"], history.validation["loss"], "o-", markersize=4, label="validation")
    ax.set(xlabel="step", ylabel="loss")
    ax.legend()
    return ax


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: run `pip install 'funcrnn[plot]'`.") from error
    return pyplot.subplots()[1]
