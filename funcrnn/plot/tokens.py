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
_FEWEST_COLUMNS = 30  # so that a few words do not fill the axes with huge letters
_FEWEST_LINES = 4  # that the colour bar needs for its labels


def text(tokens: str | Sequence[str], activity: Any, *, columns: int = 80, ax: Axes | None = None) -> Axes:
    """Writes text on a colour for each token's activity: red above zero, and blue below.

    `tokens` is a string, or T strings such as words, at most 5,000. `activity` is (T,). Lines wrap at `columns`.
    Words are set apart, unless one of them has white space of its own. Each character takes one column. Dollar signs
    are never read as maths, and control characters are written as escapes.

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
    width = max(min(columns, _FEWEST_COLUMNS), *(column + len(piece) for piece, _, column in pieces))
    grid = np.full((pieces[-1][1] + 1, width), np.nan)
    bar_lines = max(len(grid), _FEWEST_LINES)
    for (piece, line, column), value in zip(pieces, values, strict=True):
        grid[line, column : column + len(piece)] = value
    ax = given_or_new(ax, figsize=(0.1 * width + 1, 0.1 * _LINE_HEIGHT * bar_lines + 0.6))
    bound = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    image = ax.imshow(grid, "coolwarm", vmin=-bound, vmax=bound, alpha=0.6, aspect=_LINE_HEIGHT, interpolation="none")
    bar_height = bar_lines / len(grid)
    ax.figure.colorbar(image, cax=ax.inset_axes((1 + 1 / width, (1 - bar_height) / 2, 1 / width, bar_height)))
    ax.set_axis_off()
    for piece, line, column in pieces:
        ax.text(column - 0.5, line + 0.25, piece, family="monospace", parse_math=False, usetex=False, in_layout=False)
    _keep_letters_in_their_columns(ax, ax.texts[-len(pieces) :], width)
    return ax


def _keep_letters_in_their_columns(ax: Axes, pieces: Sequence[Any], columns: int) -> None:
    """Sizes the letters each time that they are drawn, since the figure's layout may still resize the axes."""
    from matplotlib.artist import Artist

    class Resizer(Artist):
        zorder = 0  # before the text

        def draw(self, renderer: Any) -> None:
            column_in_points = 72 * ax.bbox.width / ax.figure.dpi / columns
            for piece in pieces:
                piece.set_size(column_in_points / 0.602)  # a monospaced letter is 0.602 em wide

    ax.add_artist(Resizer())


def _typeset(tokens: Sequence[str], columns: int) -> list[tuple[str, int, int]]:
    """Each token as it is written, with its line and its first column."""
    joined = "".join(tokens)
    are_bare_words = len(joined) > len(tokens) and not any(map(str.isspace, joined))
    gap = 1 if are_bare_words else 0
    pieces, line, column = [], 0, 0
    for token in tokens:
        piece = printable(token.replace("\n", " "))
        if column and column + len(piece) > columns:
            line, column = line + 1, 0
        pieces.append((piece, line, column))
        line, column = (line + 1, 0) if token.endswith("\n") else (line, column + len(piece) + gap)
    return pieces
