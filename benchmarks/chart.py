"""The charts of the CPU benchmarks' ratios."""

from __future__ import annotations

import pathlib

import matplotlib
from matplotlib.figure import Figure

_BLUES = ("#b7d3f0", "#7fb0e3", "#3f83cf", "#1a5499")


def draw(ratios: dict[str, dict[tuple[str, str], float]], machine: str, path: pathlib.Path) -> None:
    """One panel for each table, with a group of bars for each cell, and a bar for each shape."""
    cells = [list(dict.fromkeys(cell for cell, _ in table)) for table in ratios.values()]
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(ratios), sharey=True, squeeze=False, width_ratios=list(map(len, cells)))[0]
    for axes, (title, table), names in zip(panels, ratios.items(), cells, strict=True):
        shapes = list(dict.fromkeys(shape for _, shape in table))
        width = 0.88 / len(shapes)
        for index, shape in enumerate(shapes):
            places = [place + (index - (len(shapes) - 1) / 2) * width for place in range(len(names))]
            bars = axes.bar(
                places, [table[name, shape] for name in names], 0.92 * width, color=_BLUES[index % 4], label=shape
            )
            axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=1, bbox={"color": "white", "pad": 0.3})
        axes.axhline(1, color="#444444", linewidth=1, linestyle="--")
        axes.set_xticks(range(len(names)), names)
        axes.set_title(title, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Times as fast as the fastest peer")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(
        handles, labels, title=f"B, T, D, H, on {machine}", loc="outside lower center", ncols=4, frameon=False
    )
    _save(figure, path)


def draw_cases(ratios: dict[str, dict[str, float]], label: str, path: pathlib.Path) -> None:
    """A row for each case, with a bar for each table. The scale is logarithmic, and the bars start at 1."""
    names = list(dict.fromkeys(name for table in ratios.values() for name in table))
    figure = Figure(figsize=(9, 1 + 0.33 * len(names)), layout="constrained")
    axes, height = figure.subplots(), 0.84 / len(ratios)
    for index, (title, table) in enumerate(ratios.items()):
        places = [names.index(name) + (index - (len(ratios) - 1) / 2) * height for name in table]
        lengths = [ratio - 1 for ratio in table.values()]
        bars = axes.barh(places, lengths, height, left=1, color=_BLUES[3 - 2 * index], label=title)
        axes.bar_label(bars, [f"{ratio:.1f}" for ratio in table.values()], fontsize=8, padding=2)
    axes.axvline(1, color="#444444", linewidth=1)
    axes.set_xscale("log")
    axes.set_xlim(left=0.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_xlabel(label)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(ratios), frameon=False)
    _save(figure, path)


def _save(figure: Figure, path: pathlib.Path) -> None:
    with matplotlib.rc_context({"svg.hashsalt": "funcrnn", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
