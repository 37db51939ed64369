"""What a layer holds at each step: its states, its gates and the gradient that reaches it."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

import numpy as np

from funcrnn.cell import Params, PyTree, State
from funcrnn.cells.gru import GRU
from funcrnn.cells.lstm import LSTM
from funcrnn.compose.members import Wrapper
from funcrnn.compose.paths import by_path
from funcrnn.display import printable
from funcrnn.plot.axes import given_or_new
from funcrnn.plot.watching import Record, Records, recorded_gates, recorded_gradients, recorded_states

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    A float32 gradient is itself 0 below about 1e-38. `label` goes before the leaves' names in the legend.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> def add(params, x, h):
    ...     h = h + x
    ...     return h, h
    >>> fr.plot.gradient_flow(add, None, jnp.zeros(4), jnp.ones(4), 0.0).lines[0].get_ydata().tolist()
    [4.0, 3.0, 2.0, 1.0]
    """
    records = recorded_gradients(layer, params, xs, d_outputs, state, d_state, options)
    leaves = _by_name(records, layer, hide_masked=False)
    ax, colour = given_or_new(ax), None
    for k, (name, leaf) in enumerate(leaves.items()):
        norms = np.hypot.reduce(np.abs(leaf), axis=(0, 2), initial=0)
        shown = np.where(np.isfinite(norms) & (norms > 0), norms, np.nan)
        style = {"linestyle": "--", "color": colour} if k and len(leaves) == 2 else {}
        (line,) = ax.plot(shown, label=_literal(" ".join(filter(None, [label, name]))) or None, **style)
        colour = line.get_color()
    ax.set(xlabel="step", ylabel="norm of the gradient at the state", yscale="log")
    if named := [line for line in ax.lines if not str(line.get_label()).startswith("_child")]:
        # Older versions of matplotlib leave out a label that starts with an underscore.
        for entry, line in zip(ax.legend(named, [" "] * len(named)).get_texts(), named, strict=True):
            entry.set(text=line.get_label(), usetex=False)
    return ax


def states(
    layer: Any, params: Params, xs: PyTree, state: State = None, *, row: int = 0, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draws one row's states as a heat map of units by steps, with a band for each leaf. The arguments are `unroll`'s.

    Each band is divided by its largest magnitude, which its label gives. Complex states show their magnitudes.
    Masked steps are grey. A layer after a stride or a pool has fewer steps, and is stretched to the same width.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, xs = fr.lstm(4), jnp.ones((5, 3))
    >>> fr.plot.states(cell, cell.init(jax.random.key(0), xs), xs).images[0].get_array().shape
    (8, 5)
    """
    records, bands = recorded_states(layer, params, xs, state, options), {}
    for name, band in _one_row(records, row, layer).items():
        largest = np.abs(band[np.isfinite(band)]).max(initial=0)
        bands[f"{name or 'state'} (max {largest:.3g})"] = band / (largest or 1)
    return _heat_map(bands, ax, cmap="RdBu_r", vmin=-1, vmax=1)


def gates(
    layer: Any, params: Params, xs: PyTree, state: State = None, *, row: int = 0, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draws one row's gates as a heat map of units by steps, from shut (0) to open (1). The arguments are `unroll`'s.

    A gate is any sigmoid in the step, so this works for your own cells too. An LSTM's are named i, f, o and a GRU's
    r, z; others are numbered in the order in which the step computes them. A hard sigmoid is not found, and the sigmoid
    inside a SiLU is. Masked steps are grey.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, xs = fr.gru(4), jnp.ones((5, 3))
    >>> [name.get_text() for name in fr.plot.gates(cell, cell.init(jax.random.key(0), xs), xs).get_yticklabels()]
    ['r', 'z']
    """
    records = recorded_gates(layer, params, xs, state, options)
    if not records:
        raise ValueError(f"gates draws the sigmoids in a step, and {layer!r} has none. Use `fr.plot.states`.")
    named = {names: record._replace(values=_named_gates(record)) for names, record in records.items()}
    return _heat_map(_one_row(named, row, layer), ax, cmap="viridis", vmin=0, vmax=1)


def _named_gates(record: Record) -> collections.OrderedDict[str, Any]:
    """An `OrderedDict`, since JAX would sort the keys of a plain one."""
    cell, count = record.cell, len(record.values)
    while isinstance(cell, Wrapper):
        cell = cell.layer
    known = "rz" if type(cell) is GRU else ("io" if cell.coupled else "ifo") if type(cell) is LSTM else ""
    names = known if len(known) == count else [f"gate {k + 1}" for k in range(count)]
    return collections.OrderedDict(zip(names, record.values, strict=True))


def _by_name(records: Records, layer: Any, *, hide_masked: bool) -> dict[str, np.ndarray]:
    """Each leaf by its path, as (B, T, units) in double precision. T is that of the longest."""
    leaves = {}
    for names, record in records.items():
        for path, leaf in by_path(record.values).items():
            if 0 in leaf.shape[:2]:
                raise ValueError(
                    f"There is nothing to draw: (B, T) is {leaf.shape[:2]}. Pass at least one step of one row."
                )
            values = np.asarray(leaf, np.complex128 if np.iscomplexobj(leaf) else np.float64)
            values = values.reshape(*leaf.shape[:2], -1)
            if hide_masked and record.mask is not None:
                values = np.where(np.asarray(record.mask)[..., None], values, np.nan)
            if values.size:
                leaves["/".join(filter(None, [*names, path]))] = values
    if not leaves:
        raise ValueError(f"There is nothing to draw: {layer!r} has no state. Pass a recurrent layer.")
    longest = max(leaf.shape[1] for leaf in leaves.values())
    return {name: leaf[:, np.arange(longest) * leaf.shape[1] // longest] for name, leaf in leaves.items()}


def _one_row(records: Records, row: int, layer: Any) -> dict[str, np.ndarray]:
    """Each leaf as (units, T), with NaN at masked steps, and the magnitude of what is complex."""
    leaves = _by_name(records, layer, hide_masked=True)
    rows = len(next(iter(leaves.values())))
    if not -rows <= row < rows:
        raise ValueError(f"`row` must be one of the batch's {rows} rows; received {row}.")
    return {name: (np.abs(leaf) if np.iscomplexobj(leaf) else leaf)[row].T for name, leaf in leaves.items()}


def _heat_map(bands: dict[str, np.ndarray], ax: Axes | None, **colours: Any) -> Axes:
    ax = given_or_new(ax)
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


def _literal(name: str) -> str:
    return printable(name).replace("$", r"\$")
