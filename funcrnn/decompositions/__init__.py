"""JAX's primitives in terms of simpler ones, for the targets that lack them: generated code and ONNX."""
