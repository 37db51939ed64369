"""Keras 2, Keras 3 and TensorFlow.js, which share one description of a layer."""
