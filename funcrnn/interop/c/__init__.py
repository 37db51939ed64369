"""Models as C files."""
