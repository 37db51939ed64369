"""One file for each family of primitives. A rule takes a builder, a node and tensors, and gives tensors."""
