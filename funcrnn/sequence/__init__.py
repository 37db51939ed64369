"""Layers over sequences: the one place that joins cells to the engine."""
