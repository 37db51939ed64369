"""Masks and resets around a step, and what keeps padding out of its values and gradients."""
