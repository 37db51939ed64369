"""One file for each family of primitives. A rule sees only the parameters that trace/operations.py lists for it."""
