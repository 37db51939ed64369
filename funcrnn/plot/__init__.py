"""Plots, with matplotlib: `pip install 'funcrnn[plot]'`. Each function takes axes, or makes some, and returns them."""

from funcrnn.plot.graphs import wiring
from funcrnn.plot.steps import gates, gradient_flow, states
from funcrnn.plot.tokens import text
from funcrnn.plot.training import history

__all__ = ["gates", "gradient_flow", "history", "states", "text", "wiring"]
