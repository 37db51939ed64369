"""Runs loops on XLA itself: as a plain scan, as a hoisted one, or some steps at a time."""
