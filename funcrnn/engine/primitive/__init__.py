"""The loop as a JAX primitive, with one file for each transformation's rule."""
