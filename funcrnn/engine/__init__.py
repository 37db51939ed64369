"""Runs a step over time. It knows no cell. docs/architecture.md shows the way through."""
