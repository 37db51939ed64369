"""Data as batches: padded, packed, or cut into windows and streams."""
