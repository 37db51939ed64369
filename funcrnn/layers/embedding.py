"""A table of vectors, looked up by token id."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from funcrnn.cell import Params, PyTree, State
from funcrnn.display import describe
from funcrnn.layers.base import Stateless, settings
from funcrnn.layers.checks import check_params
from funcrnn.layers.initializers import Initializer, draw, standard_normal
from funcrnn.layers.products import widened
from funcrnn.values import is_traced


@settings
class Embedding(Stateless):
    """y = W[x], for integer ids x of any shape and `w` of (vocabulary, size).

    An id outside 0 ≤ x < vocabulary is an error, unless its step is masked, wherever the layer stands in a model.
    Under `jit` the ids cannot be read, and such an id gives a vector of NaN.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> layer, tokens = fr.embedding(65, 8), jnp.array([3, 1, 4])
    >>> layer.step(layer.init(jax.random.key(0), tokens), tokens)[0].shape
    (3, 8)
    """

    vocabulary: int
    size: int
    _: dataclasses.KW_ONLY
    dtype: Any = None
    w_init: Initializer = standard_normal

    sizes = "vocabulary", "size"

    def init(self, key: Array, xs: PyTree) -> Params:
        return {"w": draw(self.w_init, key, self.dtype, self.vocabulary, self.size)}

    def step(self, params: Params, x: Array, state: State = None, *, key: Array | None = None) -> tuple[Array, None]:
        x = self.checked_ids(params, x)
        # Looking up in the widened table makes the gradient's sums float32.
        rows = widened(params["w"]).at[x].get(mode="fill", wrap_negative_indices=False)
        return rows.astype(jnp.result_type(params["w"])), None

    def checked_ids(self, params: Params, x: Array) -> Array:
        check_params(self, params, {"w": (self.vocabulary, self.size)})
        self.check_values(x, None)
        return checkpoint_name(x, cast(str, _IdCheck(self)))

    def check_values(self, xs: PyTree, mask: Any) -> None:
        if not hasattr(xs, "dtype") or not jnp.issubdtype(xs.dtype, jnp.integer):
            raise TypeError(
                f"{self!r} takes one array of integer token ids; received {describe(xs)}. "
                "Convert ids with `x.astype(int)`; for features, use `fr.affine`."
            )
        check_ids(f"{self!r} takes token ids", xs, mask, self.vocabulary, "Raise `vocabulary`")


@dataclasses.dataclass(frozen=True)
class _IdCheck:
    """Marks traced ids. `unroll` calls it with their values, where it can have them."""

    layer: Embedding

    @property
    def vocabulary(self) -> int:
        """`generate` reads it, so as to draw only ids that the layer has."""
        return self.layer.vocabulary

    def __call__(self, ids: Any, mask: Any) -> None:
        self.layer.check_values(ids, mask)


def check_ids(subject: str, ids: Any, mask: Any, count: int, fix: str) -> None:
    """Refuses concrete ids outside [0, count), at the steps that `mask` keeps."""
    if not isinstance(ids, np.ndarray | jax.Array) or is_traced(ids) or is_traced(mask):
        return
    if isinstance(ids, jax.Array) and not ids.is_fully_addressable:
        return
    values = np.asarray(ids)
    wrong = (values < 0) | (values >= count)
    if mask is not None:
        wrong &= np.expand_dims(np.asarray(mask, bool), tuple(range(np.ndim(mask), values.ndim)))
    if wrong.any():
        where = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(
            f"{subject} from 0 to {count - 1}; received {values[where]} at index {where}. "
            f"{fix}, or mark padding with `lengths` or `mask`."
        )
