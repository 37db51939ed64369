"""Text, coloured by a number for each token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from funcrnn.display import printable
from funcrnn.plot.axes import given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PIECES = 5000
_LINE_HEIGHT = 1.9  # in widths of a character


def text(tokens: str | Sequence[str], activity: Any, *, columns: int = 80, ax: Axes | None = None) -> Axes:
    """Writes text on a colour for each token's activity: red above zero, and blue below.

    `tokens` is a string, or T strings such as words, at most 5,000. `activity` is (T,). Lines wrap at `columns`.

    >>> import funcrnn as fr
    >>> [piece.get_text() for piece in fr.plot.text(["not ", "bad"], [-1.0, 0.5]).texts]
    ['not ', 'bad']
    """
    values = np.asarray(activity, np.float64)
    if values.shape != (len(tokens),) or not all(isinstance(token, str) for token in tokens):
        raise ValueError(
            f"text takes T strings and activity of shape (T,); received {len(tokens)} tokens and {values.shape}. "
            "Decode the tokens, and pick one row and one unit, as in `ys[0, :, unit]`."
        )
    if not 0 < len(tokens) <= _MOST_PIECES or columns < 1:
        raise ValueError(
            f"text draws 1 to {_MOST_PIECES:,} tokens in 1 column or more; got {len(tokens):,}, {columns}."
        )
    pieces = _typeset(tokens, columns)
    grid = np.full((pieces[-1][1] + 1, max(columns, *(column + len(piece) for piece, _, column in pieces))), np.nan)
    for (piece, line, column), value in zip(pieces, values, strict=True):
        grid[line, column : column + len(piece)] = value
    ax = given_or_new(ax, figsize=(0.1 * grid.shape[1] + 1, 0.1 * _LINE_HEIGHT * len(grid) + 0.6))
    bound = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    image = ax.imshow(grid, "coolwarm", vmin=-bound, vmax=bound, alpha=0.6, aspect=_LINE_HEIGHT, interpolation="none")
    ax.figure.colorbar(image, cax=ax.inset_axes((1.02, 0, 0.015, 1)))
    ax.set_axis_off()
    ax.apply_aspect()
    size = 72 * ax.bbox.width / ax.figure.dpi / grid.shape[1] / 0.602  # a monospaced letter is 0.602 em wide
    for piece, line, column in pieces:
        ax.text(column - 0.5, line + 0.25, piece, family="monospace", size=size, parse_math=False, usetex=False)
    return ax


def _typeset(tokens: Sequence[str], columns: int) -> list[tuple[str, int, int]]:
    """Each token as it is written, with its line and its first column."""
    pieces, line, column = [], 0, 0
    for token in tokens:
        piece = printable(token.replace("\n", " "))
        if column and column + len(piece) > columns:
            line, column = line + 1, 0
        pieces.append((piece, line, column))
        line, column = (line + 1, 0) if token.endswith("\n") else (line, column + len(piece))
    return pieces
