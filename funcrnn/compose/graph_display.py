"""A graph as a table, and as a drawing."""

from __future__ import annotations

import collections
import html
from collections.abc import Mapping
from typing import NamedTuple

from funcrnn.cell import Layer
from funcrnn.compose.wiring import WireEnd, Wiring
from funcrnn.display import printable, table

_WIDTH, _HEIGHT, _GAP, _DROP, _LANE = 132, 40, 24, 36, 10
_INK, _DELAYED = "#444", "#c2410c"


def as_table(layers: Mapping[str, Layer], wiring: Wiring, tied: Mapping[str, str]) -> str:
    rows = [("node", "layer", "inputs"), *((name, "(input)", "") for name in wiring.inputs)]
    for name, sources in wiring.feeds:
        layer = repr(layers[name]) + (f", tied to {tied[name]}" if name in tied else "")
        rows.append((name, layer, ", ".join(map(str, sources))))
    return table([*rows, ("", "(output)", ", ".join(map(str, wiring.outputs)))])


class _Box(NamedTuple):
    title: str
    detail: str
    sources: tuple[WireEnd, ...]
    row: int
    column: int

    @property
    def left(self) -> int:
        return _GAP + self.column * (_WIDTH + _GAP)

    @property
    def top(self) -> int:
        return _DROP + self.row * (_HEIGHT + _DROP)


def as_svg(layers: Mapping[str, Layer], wiring: Wiring) -> str:
    """Nodes run from top to bottom. A wire that is delayed, or skips a row, goes round by a lane of its own source."""
    boxes = _placed(layers, wiring)
    edge = max(box.left for box in boxes.values()) + _WIDTH + _GAP
    lanes: dict[WireEnd, int] = {}
    wires = []
    for box in boxes.values():
        for port, source in enumerate(box.sources):
            direct = not source.delay and boxes[source.node].row == box.row - 1
            lane = None if direct else lanes.setdefault(source, edge + _LANE * len(lanes))
            wires.append(_wire(source, boxes[source.node], box, port, lane))
    width, height = edge + _LANE * len(lanes) + _GAP, max(box.top for box in boxes.values()) + _HEIGHT + _DROP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="11"><rect width="{width}" height="{height}" fill="white"/>'
        f"{''.join(wires)}{''.join(map(_box, boxes.values()))}</svg>"
    )


def _placed(layers: Mapping[str, Layer], wiring: Wiring) -> dict[str, _Box]:
    entries = [(name, name, "input", ()) for name in wiring.inputs]
    entries += [(name, name, repr(layers[name]), sources) for name, sources in wiring.feeds]
    entries += [(f"output {k}", str(source), "output", (source,)) for k, source in enumerate(wiring.outputs)]
    boxes: dict[str, _Box] = {}
    filled: collections.Counter[int] = collections.Counter()
    for key, title, detail, sources in entries:
        row = 1 + max((boxes[s.node].row for s in sources if not s.delay), default=0 if sources else -1)
        boxes[key] = _Box(title, detail, sources, row, filled[row])
        filled[row] += 1
    return boxes


def _wire(source: WireEnd, start: _Box, end: _Box, port: int, lane: int | None) -> str:
    x0, y0 = start.left + _WIDTH // 2, start.top + _HEIGHT
    x1, y1 = end.left + _WIDTH * (port + 1) // (len(end.sources) + 1), end.top
    if lane is None:
        route = f"C{x0} {y0 + _DROP // 2} {x1} {y1 - _DROP // 2} {x1} {y1 - 5}"
    else:
        route = f"V{y0 + 3 + 2 * (start.column % 6)}H{lane}V{y1 - 12 - 3 * ((end.column + port) % 4)}H{x1}V{y1 - 5}"
    colour, dashes = (_DELAYED, ' stroke-dasharray="4 3"') if source.delay else (_INK, "")
    label = (
        "" if lane is None and not source.port else _text(str(source), x1 + 5, y1 - 2, f'font-size="9" fill="{colour}"')
    )
    return (
        f'<path class="wire" d="M{x0} {y0}{route}" fill="none" stroke="{colour}"{dashes}/>'
        f'<path d="M{x1} {y1}l-3 -6h6z" fill="{colour}"/>{label}'
    )


def _box(box: _Box) -> str:
    fill = "#f3f4f6" if box.detail in ("input", "output") else "#dbeafe"
    middle, centred = box.left + _WIDTH // 2, 'text-anchor="middle" fill="#111"'
    title = _text(box.title, middle, box.top + 16, f'{centred} font-weight="bold"')
    return (
        f"<g><title>{html.escape(printable(f'{box.title}: {box.detail}'))}</title>"
        f'<rect x="{box.left}" y="{box.top}" width="{_WIDTH}" height="{_HEIGHT}" rx="6" fill="{fill}" stroke="{_INK}"/>'
        f"{title}{_text(box.detail, middle, box.top + 31, centred)}</g>"
    )


def _text(text: str, x: int, y: int, style: str) -> str:
    text = printable(text)
    return f'<text x="{x}" y="{y}" {style}>{html.escape(text if len(text) <= 21 else text[:20] + "…")}</text>'
