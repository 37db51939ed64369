"""Names, tables and trees of arrays as text for people. Whatever came from a user or a file stays text."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import Any

import jax

_LONGEST = 400


def printable(text: str) -> str:
    """`text` with control characters written as escapes, so that it cannot act on a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    rows = [[printable(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Table(str):
    """Text in columns under a heading. A prompt shows it without quotes, and a notebook as HTML."""

    rows: Sequence[Sequence[str]] = ()

    @classmethod
    def of(cls, rows: Sequence[Sequence[str]]) -> Table:
        made = cls(table(rows))
        made.rows = rows
        return made

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            cells = (f'<{tag} style="text-align: left">{html.escape(printable(text))}</{tag}>' for text in row)
            return f"<tr>{''.join(cells)}</tr>"

        return f"<table>{line('th', self.rows[0])}{''.join(line('td', row) for row in self.rows[1:])}</table>"


def shortened(text: str, longest: int = 100) -> str:
    return text if len(text) <= longest else f"{text[:longest]}..."


def describe(tree: Any) -> str:
    """A pytree with each array written as `float32[2, 3]`."""

    def leaf(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else type(x).__name__

    if isinstance(tree, list) and len(tree) > 8:
        return f"a list of {len(tree)} items"
    return shortened(str(jax.tree.map(leaf, tree)).replace("'", ""), _LONGEST)
