"""Runs a step over time. It knows no cell."""
