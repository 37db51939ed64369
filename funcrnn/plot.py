"""Plots, with matplotlib: `pip install 'funcrnn[plot]'`. Each function takes axes, or makes some, and returns them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from funcrnn.cell import Params, PyTree, State
from funcrnn.cells.gru import GRU
from funcrnn.cells.lstm import LSTM
from funcrnn.compose import graph_axes
from funcrnn.compose.graph import Graph
from funcrnn.compose.paths import by_path, printable
from funcrnn.sequence.arguments import check_arguments
from funcrnn.sequence.inside import gate_values, stepping_cell, total_gradients
from funcrnn.sequence.unroll import unroll
from funcrnn.sequence.wrappers import with_states

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from funcrnn.train.history import History

__all__ = ["gates", "gradient_flow", "history", "states", "text", "wiring"]

_MOST_PIECES = 5000
_LINE_HEIGHT = 1.9  # in widths of a character


def history(history: History, ax: Axes | None = None) -> Axes:
    """Draws the training and validation loss of a run of `fit` against the step.

    >>> import funcrnn as fr
    >>> _, record = fr.fit(lambda w, x: (w - x) ** 2, 0.0, fr.rmsprop(0.1), [1.0], steps=5, progress=False)
    >>> fr.plot.history(record).get_ylabel()
    'loss'
    """
    if not hasattr(history, "training"):
        raise TypeError(f"history takes the second result of `fit`; received {type(history).__name__}.")
    ax = _axes(ax)
    ax.plot(history.training["step"], history.training["loss"], linewidth=1, label="training")
    if history.validation["step"]:
        ax.plot(history.validation["step"], history.validation["loss"], "o-", markersize=4, label="validation")
    ax.set(xlabel="step", ylabel="loss")
    ax.legend()
    return ax


def gradient_flow(
    layer: Any,
    params: Params,
    xs: PyTree,
    d_outputs: PyTree,
    state: State = None,
    *,
    d_state: State = None,
    label: str | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draws ‖∂L/∂sₜ‖ against t on a log scale, with a line for each leaf of the state s. The arguments are `bptt`'s.

    The gradient is the total one: `bptt`'s `states`, and what reaches sₜ from within step t, through its output or, for
    an LSTM's c, through h. The norm is over rows and units, in float64. Where it is 0 or not finite the line has a gap.
    `label` goes before the leaves' names in the legend.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> def add(params, x, h):
    ...     h = h + x
    ...     return h, h
    >>> fr.plot.gradient_flow(add, None, jnp.zeros(4), jnp.ones(4), 0.0).lines[0].get_ydata().tolist()
    [4.0, 3.0, 2.0, 1.0]
    """
    gradients = total_gradients(layer, params, xs, d_outputs, state, d_state, **options)
    leaves = _batch_major(by_path(gradients), layer, xs, state, options)
    ax, colour = _axes(ax), None
    for k, (name, leaf) in enumerate(leaves.items()):
        norms = np.hypot.reduce(np.abs(leaf), axis=(0, 2), initial=0)
        shown = np.where(np.isfinite(norms) & (norms > 0), norms, np.nan)
        style = {"linestyle": "--", "color": colour} if k and len(leaves) == 2 else {}
        (line,) = ax.plot(shown, label=_literal(" ".join(filter(None, [label, name]))) or None, **style)
        colour = line.get_color()
    ax.set(xlabel="step", ylabel="norm of the gradient at the state", yscale="log")
    if named := [line for line in ax.lines if not str(line.get_label()).startswith("_child")]:
        _plain(ax.legend(named, [str(line.get_label()) for line in named]).get_texts())
    return ax


def states(
    layer: Any, params: Params, xs: PyTree, state: State = None, *, row: int = 0, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draws one row's states as a heat map of units by steps, with a band for each leaf. The arguments are `unroll`'s.

    Each band is divided by its largest magnitude, which its label gives. Masked steps are grey.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, xs = fr.lstm(4), jnp.ones((5, 3))
    >>> fr.plot.states(cell, cell.init(jax.random.key(0), xs), xs).images[0].get_array().shape
    (8, 5)
    """
    (_, values), _ = unroll(with_states(stepping_cell(layer)), params, xs, state, **options)
    bands = {}
    for name, band in _one_row(by_path(values), row, layer, xs, state, options).items():
        largest = np.abs(band[np.isfinite(band)]).max(initial=0)
        bands[f"{name or 'state'} / {largest:.3g}"] = band / (largest or 1)
    return _heat_map(bands, ax, cmap="RdBu_r", vmin=-1, vmax=1)


def gates(
    layer: Any, params: Params, xs: PyTree, state: State = None, *, row: int = 0, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draws one row's gates as a heat map of units by steps, from shut (0) to open (1). The arguments are `unroll`'s.

    A gate is any sigmoid in the step, so this works for your own cells too. An LSTM's are named i, f, o and a GRU's
    r, z; others are numbered in the order in which the step computes them. Masked steps are grey.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, xs = fr.gru(4), jnp.ones((5, 3))
    >>> [name.get_text() for name in fr.plot.gates(cell, cell.init(jax.random.key(0), xs), xs).get_yticklabels()]
    ['r', 'z']
    """
    values = gate_values(layer, params, xs, state, **options)
    if not values:
        raise ValueError(f"gates draws the sigmoids in a step, and {layer!r} has none. Use `fr.plot.states`.")
    known = "rz" if type(layer) is GRU else ("io" if layer.coupled else "ifo") if type(layer) is LSTM else ""
    names = known if len(known) == len(values) else [f"gate {k + 1}" for k in range(len(values))]
    bands = _one_row(dict(zip(names, values, strict=True)), row, layer, xs, state, options)
    return _heat_map(bands, ax, cmap="viridis", vmin=0, vmax=1)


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
    ax = _axes(ax, figsize=(0.1 * grid.shape[1] + 1, 0.1 * _LINE_HEIGHT * len(grid) + 0.6))
    bound = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    image = ax.imshow(grid, "coolwarm", vmin=-bound, vmax=bound, alpha=0.6, aspect=_LINE_HEIGHT, interpolation="none")
    ax.figure.colorbar(image, cax=ax.inset_axes((1.02, 0, 0.015, 1)))
    ax.set_axis_off()
    ax.apply_aspect()
    size = 72 * ax.bbox.width / ax.figure.dpi / grid.shape[1] / 0.602  # a monospaced letter is 0.602 em wide
    for piece, line, column in pieces:
        ax.text(column - 0.5, line + 0.25, piece, family="monospace", size=size, parse_math=False, usetex=False)
    return ax


def wiring(graph: Any, ax: Axes | None = None) -> Axes:
    """Draws the nodes and wires of an `fr.graph`, from the inputs at the top. Delayed wires are dashed.

    >>> import funcrnn as fr
    >>> rnn = fr.graph({"sum": fr.affine(8), "h": fr.tanh()}, ["x, h[t-1] -> sum -> h"], outputs="h")
    >>> "h[t-1]" in [label.get_text() for label in fr.plot.wiring(rnn).texts]
    True
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"wiring draws what `fr.graph` returns; received {graph!r}. Print other layers.")
    svg = graph._repr_svg_()
    ax = _axes(ax, figsize=graph_axes.inches(svg), gridspec_kw={"left": 0, "right": 1, "bottom": 0, "top": 1})
    graph_axes.draw(svg, ax)
    return ax


def _batch_major(leaves: dict[str, Any], layer: Any, xs: PyTree, state: State, options: Any) -> dict[str, np.ndarray]:
    """Each leaf as (B, T, units), in double precision."""
    if not leaves:
        raise ValueError(f"There is nothing to draw: {layer!r} has no state. Pass a recurrent layer.")
    settings, _ = check_arguments(stepping_cell(layer), xs, state, **options)

    def arranged(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf, np.complex128 if np.iscomplexobj(leaf) else np.float64)
        leaf = leaf[None] if not settings.batched else leaf.swapaxes(0, 1) if settings.time_major else leaf
        if not leaf.size:
            raise ValueError(
                f"There is nothing to draw: (B, T) is {leaf.shape[:2]}. Pass at least one step of one row."
            )
        return leaf.reshape(*leaf.shape[:2], -1)

    return {name: arranged(leaf) for name, leaf in leaves.items()}


def _one_row(leaves: dict[str, Any], row: int, layer: Any, xs: PyTree, state: State, options: Any) -> dict[str, Any]:
    """Each leaf as (units, T), with NaN at masked steps, and the magnitude of what is complex."""
    arranged = _batch_major(leaves, layer, xs, state, options)
    rows, steps, _ = next(iter(arranged.values())).shape
    if not -rows <= row < rows:
        raise ValueError(f"`row` must be one of the batch's {rows} rows; received {row}.")
    counts = np.ones((rows, steps), bool)
    if (mask := options.get("mask")) is not None:
        counts &= np.asarray(np.transpose(mask) if options.get("time_major") else mask, bool)
    if (lengths := options.get("lengths")) is not None:
        counts &= np.arange(steps) < np.reshape(lengths, (-1, 1))
    real = {name: np.abs(leaf) if np.iscomplexobj(leaf) else leaf for name, leaf in arranged.items()}
    return {name: np.where(counts[row], leaf[row].T, np.nan) for name, leaf in real.items()}


def _heat_map(bands: dict[str, np.ndarray], ax: Axes | None, **colours: Any) -> Axes:
    ax = _axes(ax)
    image = ax.imshow(np.concatenate(list(bands.values())), aspect="auto", interpolation="nearest", **colours)
    heights = np.array([len(band) for band in bands.values()])
    ends = np.cumsum(heights) - 0.5
    for end in ends[:-1]:
        ax.axhline(end, color="white", linewidth=4)
        ax.axhline(end, color="black", linewidth=1)
    ax.set_yticks(ends - heights / 2, [_literal(name) for name in bands], usetex=False)
    ax.set(xlabel="step", ylabel="units", facecolor="0.6")
    ax.locator_params(axis="x", integer=True)
    ax.figure.colorbar(image, ax=ax)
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


def _literal(name: str) -> str:
    return printable(name).replace("$", r"\$")


def _plain(texts: Any) -> None:
    for label in texts:
        label.set_usetex(False)


def _axes(ax: Axes | None, **figure: Any) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: run `pip install 'funcrnn[plot]'`.") from error
    return pyplot.subplots(**figure)[1]
