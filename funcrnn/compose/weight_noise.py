"""Noise on a cell's recurrent weights, drawn once for a sequence: recurrent dropout and DropConnect."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax import Array

from funcrnn.cell import Cell, Layer, Params, PyTree, State, call_step, member_key, overrides
from funcrnn.compose.paths import by_path, matches, path_of
from funcrnn.compose.wrappers import REACH_INSIDE, CellWrapper, around_cells, as_cell, cells_held
from funcrnn.layers.base import settings
from funcrnn.layers.checks import check_rate
from funcrnn.layers.dropout import keep_mask, with_mask
from funcrnn.layers.function import LayerLike
from funcrnn.layers.products import DroppedRows


def recurrent_dropout(layer: LayerLike, rate: float, *, weights: str | Sequence[str] = "u") -> Layer:
    """Variational dropout on the recurrent connections (Gal and Ghahramani, 2016, arXiv:1512.05287).

    Each sequence draws one mask m, of zeros and 1 / (1 − rate), and every product hU becomes (m ⊙ h)U. The state that
    is carried on is never scaled. A built-in cell with no recurrent matrix has m on what it adds to its state instead.
    It is on only with a key. Names, parameters and state are those of `layer`; in a composite, each cell has its mask.

    For a cell of your own, name its recurrent matrices in `weights` and write their products as `h @ params["u"]`. Or
    give the cell a method `with_dropout(params, keep)`, which returns the parameters to run with; `keep` is m, shaped
    like the state's first leaf. In a graph, `weights` may be paths, such as "*/w_1".

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, xs = fr.recurrent_dropout(fr.gru(8), 0.25), jnp.ones((2, 5, 3))
    >>> fr.unroll(cell, cell.init(jax.random.key(0), xs), xs, key=jax.random.key(1))[0].shape
    (2, 5, 8)
    """
    return _around(RecurrentDropout, "recurrent_dropout", layer, rate, weights)


def drop_connect(layer: LayerLike, rate: float, *, weights: str | Sequence[str] = "u") -> Layer:
    """DropConnect (Wan et al., 2013), as in the weight-dropped LSTM (Merity et al., 2017, arXiv:1708.02182).

    Each element of the named weights is zeroed with probability `rate`, and the others are divided by 1 − rate. One
    mask serves every row and step of a call. It is on only with a key. Names, parameters and state are those of
    `layer`. `weights` are parameter names, looked for in each cell of a composite, or paths such as "*/w_1".

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, xs = fr.drop_connect(fr.lstm(8), 0.5), jnp.ones((2, 5, 3))
    >>> fr.unroll(cell, cell.init(jax.random.key(0), xs), xs, key=jax.random.key(1))[0].shape
    (2, 5, 8)
    """
    return _around(DropConnect, "drop_connect", layer, rate, weights)


def _around(wrapper: Callable[..., Cell], owner: str, layer: LayerLike, rate: float, weights: Any) -> Layer:
    names = (weights,) if isinstance(weights, str) else weights
    if not (isinstance(names, tuple | list) and names and all(isinstance(name, str) for name in names)):
        raise TypeError(f"{owner}: `weights` is a parameter's name or path, or a list of them; received {weights!r}.")
    if any("/" in name for name in names):
        return wrapper(as_cell(layer, owner), rate, weights=tuple(names))
    return around_cells(layer, owner, lambda cell: wrapper(cell, rate, weights=tuple(names)), for_weights=True)


@settings
class WeightNoise(CellWrapper):
    rate: float
    _: dataclasses.KW_ONLY
    weights: tuple[str, ...] = ("u",)

    @property
    def draws_noise(self) -> bool:
        return True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate(self, self.rate)

    def step(self, params: Params, x: PyTree, state: State = None, *, key: Array | None = None) -> tuple[Any, Any]:
        """Outside `unroll`, the mask comes from this step's key: pass the same one to hold it."""
        if key is None:
            return call_step(self.layer, params, x, state, None)
        state = self.initial_state(params, x) if state is None else state
        cell, params = self.draw_noise(key, params, x, state)
        return call_step(cell, params, x, state, member_key(key, "layer"))

    def _changed(self, key: Array, params: Params, change: Callable[[Any, Array], Any]) -> Params:
        """`params` with `change` applied to each of the named weights, with a key of its own."""
        paths = list(by_path(params))
        if missing := [name for name in self.weights if not any(matches(path, name) for path in paths)]:
            raise ValueError(
                f"{self.constructor} found no parameter {missing[0]!r} in {self.layer!r}, which has {paths}. "
                "Name the weights to drop with `weights=`."
            )
        if self.weights == ("u",) and len(cells := cells_held(self.layer)) > sum(matches(path, "u") for path in paths):
            message = f"{self.constructor} finds fewer matrices `u` than cells in {self.layer!r}, which has {cells}."
            warnings.warn(f"{message} {REACH_INSIDE}", stacklevel=1)

        def leaf(keys: Any, array: Array) -> Any:
            path = path_of(keys)
            return change(member_key(key, path), array) if any(matches(path, n) for n in self.weights) else array

        return jax.tree.map_with_path(leaf, params)


class DropConnect(WeightNoise):
    def draw_noise(self, key: Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        params = self._changed(key, params, lambda key, w: with_mask(w, keep_mask(key, self.rate, w.shape)))
        return self.layer.draw_noise(member_key(key, "layer"), params, x, state)


class RecurrentDropout(WeightNoise):
    # It hands its cell stand-ins for arrays, which no other wrapper should meet.
    wrap_members = False

    def draw_noise(self, key: Array, params: Params, x: PyTree, state: State) -> tuple[Cell, Params]:
        cell, params = self.layer.draw_noise(member_key(key, "layer"), params, x, state)
        if self.weights == ("u",) and overrides(cell, "with_dropout"):
            return cell, cell.with_dropout(params, keep_mask(key, self.rate, jax.tree.leaves(state)[0].shape))
        rows = jax.tree.leaves((state, x))[0].shape[0]

        def dropped_rows(key: Array, u: Array) -> DroppedRows:
            if u.ndim != 2:
                raise ValueError(f"recurrent_dropout acts on matrices; {self.weights} names one of shape {u.shape}.")
            return DroppedRows(u, keep_mask(key, self.rate, (rows, u.shape[0])))

        cell, noisy = _without_foreign_backward(cell), self._changed(key, params, dropped_rows)
        self._check_products(lambda params: call_step(cell, params, x, state, key), params, noisy)
        return cell, noisy

    def _check_products(self, step: Callable[[Params], Any], params: Params, noisy: Params) -> None:
        try:
            jax.eval_shape(lambda: step(noisy))
        except (TypeError, AttributeError, ValueError) as error:
            jax.eval_shape(lambda: step(params))
            raise TypeError(
                f"recurrent_dropout needs {self.layer!r} to use {self.weights} only as `h @ u` or `h @ u[:, a:b]`. "
                "Write the products so, or give the cell a method `with_dropout(params, keep)`."
            ) from error


@settings
class WithoutBackward(CellWrapper):
    """Hides a hand-written backward pass."""

    def map_members(self, change: Callable[[Any], Any]) -> Self:
        return self


def _without_foreign_backward(cell: Any) -> Any:
    """A user's backward pass knows nothing of the mask, so `jax.vjp` takes its place."""
    if isinstance(cell, Cell) and cell.has_backward and not type(cell).backward.__module__.startswith("funcrnn."):
        return WithoutBackward(cell)
    return cell.map_members(_without_foreign_backward)
