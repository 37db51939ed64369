"""Passes that arrange a tensor program. `pipeline.py` lists them in order, and `cost.py` has their numbers."""
