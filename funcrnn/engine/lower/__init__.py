"""From a graph to a tensor program (`program/tensors.py`)."""
