"""Recurrent networks for JAX: write a cell once, as a pure function, and run it over time on a fused loop."""

from funcrnn.cell import Cell, Layer

__all__ = [
    "Cell",
    "Layer",
]
