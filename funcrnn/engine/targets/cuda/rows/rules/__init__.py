"""One file for each family of primitives. A rule sees only the parameters that graph/operations.py lists for it."""
