"""Whether a layer draws from its key. A module needs a key for training only if its layer does."""

from __future__ import annotations

from typing import Any

import jax
import jax.extend.core

from funcrnn.cell import Layer, Params, PyTree
from funcrnn.sequence.unroll import unroll


def draws_noise(layer: Layer, params: Params, xs: PyTree) -> bool:
    def draws(key: jax.Array | None) -> int:
        traced = jax.make_jaxpr(lambda: unroll(layer, params, xs, key=key, backend="scan", backward="autodiff"))()
        return _draws_in(traced)

    with_key = draws(jax.random.key(0))
    return with_key > 0 and with_key > draws(None)  # a cell may also draw from a key of its own


def _draws_in(jaxpr: Any) -> int:
    count = 0
    for equation in jaxpr.eqns:
        inside = (value for value in jax.tree.leaves(dict(equation.params)) if _is_jaxpr(value))
        count += (equation.primitive.name == "random_bits") + sum(map(_draws_in, inside))
    return count


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, jax.extend.core.Jaxpr | jax.extend.core.ClosedJaxpr)
