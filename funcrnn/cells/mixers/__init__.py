"""Whole mixing layers around a linear recurrence: one paper a file. `mixer.py` runs them, on a loop or in chunks."""
