"""Flax, Equinox and Haiku."""
