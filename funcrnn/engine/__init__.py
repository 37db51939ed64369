"""Runs a step over time. It knows no cell. `run.py` is the way in; docs/architecture.md shows the way through."""
