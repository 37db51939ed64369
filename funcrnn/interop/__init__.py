"""Trained recurrent layers from other frameworks, and ours for them. Format libraries are imported on first use."""

from funcrnn.interop.exporting import to_keras, to_onnx, to_torch
from funcrnn.interop.importing import describe, from_arrays, from_module, load, tensors

__all__ = ["describe", "from_arrays", "from_module", "load", "tensors", "to_keras", "to_onnx", "to_torch"]
