"""Trained recurrent layers from other frameworks, and ours for them. Format libraries are imported on first use."""

# The function `load` takes the place of its module here, so reach that module only with `from ... import`.
from funcrnn.interop.export import as_equinox, as_nnx, to_c, to_keras, to_onnx, to_torch
from funcrnn.interop.load import describe, from_arrays, from_module, load, load_model, tensors

__all__ = [
    "as_equinox",
    "as_nnx",
    "describe",
    "from_arrays",
    "from_module",
    "load",
    "load_model",
    "tensors",
    "to_c",
    "to_keras",
    "to_onnx",
    "to_torch",
]
