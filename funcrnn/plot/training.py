"""The course of a run of `fit`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from funcrnn.plot.axes import given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from funcrnn.train.history import History


def history(history: History, ax: Axes | None = None) -> Axes:
    """Draws the training and validation loss of a run of `fit` against the step.

    >>> import funcrnn as fr
    >>> _, record = fr.fit(lambda w, x: (w - x) ** 2, 0.0, fr.rmsprop(0.1), [1.0], steps=5, progress=False)
    >>> fr.plot.history(record).get_ylabel()
    'loss'
    """
    if not hasattr(history, "training"):
        raise TypeError(f"history takes the second result of `fit`; received {type(history).__name__}.")
    ax = given_or_new(ax)
    ax.plot(history.training["step"], history.training["loss"], linewidth=1, label="training")
    if history.validation["step"]:
        ax.plot(history.validation["step"], history.validation["loss"], "o-", markersize=4, label="validation")
    ax.set(xlabel="step", ylabel="loss")
    ax.legend()
    return ax
