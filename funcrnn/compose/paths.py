"""Parameters by path: finding, replacing and listing them."""

from __future__ import annotations

import difflib
import fnmatch
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params
from funcrnn.display import Table


def find_params(params: Params, pattern: str = "*") -> dict[str, Array]:
    """The arrays whose path matches, as `{path: array}`. It is an error if none does.

    A path is the names from the root, joined by "/". A pattern matches whole names anywhere in it, and may use `*`:
    "lstm_0/u" is one matrix, "u" is every recurrent matrix, and "lstm_*" is all that the LSTMs have. One that
    starts with "/" matches only from the root.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> params = fr.stack(fr.gru(8), fr.affine(2)).init(jax.random.key(0), jnp.ones((1, 3)))
    >>> list(fr.find_params(params, "w"))
    ['affine_0/w', 'gru_0/w']
    """
    arrays = by_path(params)
    found = {path: array for path, array in arrays.items() if matches(path, pattern)}
    if not found:
        raise unknown_path(pattern, arrays)
    return found


def replace_params(params: Params, changes: Mapping[str, Any]) -> Params:
    """A copy of `params` with new arrays at these exact paths. Each must have the old shape, and takes the old type.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> fr.replace_params({"head": {"b": jnp.zeros(2)}}, {"head/b": [1, 2]})["head"]["b"].tolist()
    [1.0, 2.0]
    """
    arrays = by_path(params)
    for path, value in changes.items():
        if path not in arrays:
            raise unknown_path(path, arrays)
        old, new = arrays[path], jnp.asarray(value, jnp.result_type(arrays[path]))
        if new.shape != jnp.shape(old):
            raise ValueError(f"The parameter {path!r} has shape {jnp.shape(old)}; its replacement has {new.shape}.")
        arrays[path] = new
    return jax.tree.structure(params).unflatten(arrays.values())


def summary(params: Params) -> str:
    """A table of every parameter's path, shape, type and count, with their total.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> print(fr.summary(fr.stack(head=fr.affine(500)).init(jax.random.key(0), jnp.ones((1, 3)))))
    path    shape     type     count
    head/b  (500,)    float32    500
    head/w  (3, 500)  float32  1,500
    total                      2,000
    """
    arrays = {path: leaf if hasattr(leaf, "shape") else jnp.asarray(leaf) for path, leaf in by_path(params).items()}
    counts = {path: math.prod(array.shape) for path, array in arrays.items()}
    rows = [(path, str(tuple(array.shape)), str(array.dtype), f"{counts[path]:,}") for path, array in arrays.items()]
    total = f"{sum(counts.values()):,}"
    rows = [("path", "shape", "type", "count"), *rows, ("total", "", "", total)]
    return Table.of([(*row[:-1], row[-1].rjust(max(len("count"), len(total)))) for row in rows])


def path_of(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def by_path(params: Params) -> dict[str, Any]:
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(params)}


def matches(path: str, pattern: str) -> bool:
    start = "" if pattern.startswith("/") else "*/"
    return fnmatch.fnmatchcase(f"/{path}/", f"{start}{pattern.replace('[', '[[]')}/*")


def unknown_path(path: str, arrays: Mapping[str, Any]) -> ValueError:
    nearest = difflib.get_close_matches(path, arrays, cutoff=0)
    return ValueError(f"No parameter has the path {path!r}. The nearest are {nearest}; `fr.summary` lists them all.")
