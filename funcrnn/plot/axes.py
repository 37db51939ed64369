"""Where every plot begins."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def given_or_new(ax: Axes | None, **figure: Any) -> Axes:
    if ax is not None:
        if not hasattr(ax, "plot"):
            raise TypeError(
                f"`ax` must be one matplotlib Axes; received {type(ax).__name__}. Pass the rest by keyword."
            )
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: run `pip install 'funcrnn[plot]'`.") from error
    return pyplot.subplots(layout="tight", **figure)[1]
