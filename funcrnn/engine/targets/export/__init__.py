"""Writes a `Stream` as C that needs nothing of ours: no tasks, no heap, and weights that are packed already.

`constants` packs the weights. `kernel` writes the loop for one width of vector, or with `scalars` for none, through
`printing`. `files` makes a header and a source file of all widths; `frame` builds the machine's own, for Python.
"""
