"""One table of JAX's primitives, and their forms in simpler ones, for native code and for ONNX."""
