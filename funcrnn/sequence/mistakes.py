"""The usual causes of a failed call, which the error itself cannot see from where it is raised."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from funcrnn.cell import Params, PyTree


@contextlib.contextmanager
def naming_the_cause(params: Params, xs: PyTree, otherwise: str | None = None) -> Iterator[None]:
    """Adds the likely cause to an error. None of these is refused beforehand: a bare function may take any pytree."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError) and (cause := _cause(params, xs) or otherwise):
            error.args = (f"{error} {cause}",)
        raise


def _cause(params: Params, xs: PyTree) -> str | None:
    if hasattr(params, "shape") and isinstance(xs, Mapping):
        return "params and xs look swapped: the order is (layer, params, xs)."
    if _is_ours(params, "Checkpoint"):
        return "params is a whole Checkpoint: pass its `.result`, or its `.params` for those of the last step."
    if _is_ours(xs, "Batch"):
        return "xs is a whole Batch: pass the inputs from `batch.data`, with `lengths=batch.lengths`."
    if isinstance(xs, list) and all(hasattr(item, "shape") for item in xs):
        return "A list as xs means several inputs. If it is a batch of sequences, use `fr.pad_sequences`."
    if any(type(leaf).__module__.partition(".")[0] in ("torch", "pandas") for leaf in jax.tree.leaves(xs)):
        return "xs must hold NumPy or JAX arrays: convert it with `np.asarray`."
    return None


def _is_ours(value: Any, name: str) -> bool:
    return type(value).__name__ == name and type(value).__module__.startswith("funcrnn.")
