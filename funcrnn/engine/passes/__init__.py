"""Passes that arrange a tensor program: rows, tiles, fusion, schedule, layout and reuse."""
