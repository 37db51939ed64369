"""From a graph to a tensor program (`program/tensors.py`), which the C generator takes."""
