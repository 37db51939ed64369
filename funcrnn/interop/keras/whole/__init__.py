"""A whole Keras model as a stack or a graph."""
