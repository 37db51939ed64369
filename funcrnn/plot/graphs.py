"""Copies a graph's drawing onto matplotlib axes, so that the plot and a notebook's own picture are one layout."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from funcrnn.compose.graph import LayerGraph
from funcrnn.plot.axes import given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PIXELS_AN_INCH = 96


def wiring(graph: Any, ax: Axes | None = None) -> Axes:
    """Draws the nodes and wires of an `fr.graph`, from the inputs at the top. Delayed wires are dashed.

    >>> import funcrnn as fr
    >>> rnn = fr.graph({"sum": fr.affine(8), "h": fr.tanh()}, ["x, h[t-1] -> sum -> h"], outputs="h")
    >>> "h[t-1]" in [label.get_text() for label in fr.plot.wiring(rnn).texts]
    True
    """
    if not isinstance(graph, LayerGraph):
        raise TypeError(f"wiring draws what `fr.graph` returns; received {graph!r}. Print other layers.")
    root = ElementTree.fromstring(graph._repr_svg_())
    width, height = float(root.attrib["width"]), float(root.attrib["height"])
    inches = width / _PIXELS_AN_INCH, height / _PIXELS_AN_INCH
    ax = given_or_new(ax, figsize=inches, gridspec_kw={"left": 0, "right": 1, "bottom": 0, "top": 1})
    _draw(root, width, height, ax)
    return ax


def _draw(root: ElementTree.Element, width: float, height: float, ax: Any) -> None:
    from matplotlib.patches import FancyBboxPatch, PathPatch

    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    ax.set_axis_off()
    points = 72 * min(ax.bbox.width / width, ax.bbox.height / height) / ax.figure.dpi
    for element in root.iter():
        tag, given = element.tag.rpartition("}")[2], element.attrib
        colours = {"facecolor": given.get("fill"), "edgecolor": given.get("stroke", "none"), "linewidth": 0.8}
        if tag == "rect" and "rx" in given:
            x, y, across, down, radius = (float(given[name]) for name in ("x", "y", "width", "height", "rx"))
            ax.add_patch(FancyBboxPatch((x, y), across, down, f"round,pad=0,rounding_size={radius}", **colours))
        elif tag == "path":
            style = "--" if "stroke-dasharray" in given else "-"
            ax.add_patch(PathPatch(_path(given["d"]), linestyle=style, **colours))
        elif tag == "text":
            ax.text(
                float(given["x"]),
                float(given["y"]),
                element.text,
                color=given["fill"],
                fontsize=0.9 * points * float(given.get("font-size", root.attrib["font-size"])),
                fontweight=given.get("font-weight", "normal"),
                horizontalalignment="center" if given.get("text-anchor") == "middle" else "left",
                parse_math=False,
                usetex=False,
            )


def _path(commands: str) -> Any:
    """An SVG path of lines and cubic curves."""
    from matplotlib.path import Path

    codes = {"M": Path.MOVETO, "C": Path.CURVE4, "Z": Path.CLOSEPOLY}
    points, kinds, x, y = [], [], 0.0, 0.0
    for command, arguments in re.findall(r"([A-Za-z])([^A-Za-z]*)", commands):
        numbers, letter = [float(number) for number in arguments.split()], command.upper()
        x0, y0 = (x, y) if command.islower() else (0.0, 0.0)
        numbers = {"H": [*numbers, y - y0], "V": [x - x0, *numbers], "Z": [0.0, 0.0]}.get(letter, numbers)
        for dx, dy in zip(numbers[::2], numbers[1::2], strict=True):
            x, y = x0 + dx, y0 + dy
            points.append((x, y))
            kinds.append(codes.get(letter, Path.LINETO))
    return Path(points, kinds)
