"""Writes any model as ONNX: `timeline` traces it, `convert` walks the trace, and `rules` translate each primitive."""
