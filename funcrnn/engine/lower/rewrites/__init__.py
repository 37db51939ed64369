"""Primitives that are written in JAX, in terms of those that have a rule. Each takes a node and arrays."""
