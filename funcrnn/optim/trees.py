"""Lines gradients up with the parameters, and says where they differ."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import PyTree


def is_none(node: Any) -> bool:
    return node is None


def is_trainable(leaf: Any) -> bool:
    is_number = isinstance(leaf, float | complex | np.generic | np.ndarray | jax.Array)
    return is_number and jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)


def gradient_leaves(grads: PyTree, like: PyTree) -> list[jax.Array | None]:
    """One gradient for each leaf of `like`, None counting as a leaf. A None in `grads` stands for a whole subtree."""
    named, structure = jax.tree.flatten_with_path(grads, is_leaf=is_none)
    try:
        subtrees = structure.flatten_up_to(like)
    except ValueError:
        raise _other_tree(grads, like) from None
    leaves = []
    for (_, grad), subtree in zip(named, subtrees, strict=True):
        below = jax.tree.structure(subtree, is_leaf=is_none)
        if grad is None or getattr(grad, "dtype", None) == jax.dtypes.float0:
            leaves += [None] * below.num_leaves
        elif below == jax.tree.structure(0):
            leaves.append(jnp.asarray(grad) if is_trainable(grad) else jnp.asarray(grad, float))
        else:
            raise _other_tree(grads, like)
    return leaves


def check_gradient(path: Any, grad: jax.Array, param: Any, slot: jax.Array | None) -> None:
    where = "params" + jax.tree_util.keystr(path)
    if slot is None:
        raise TypeError(f"{where} is not floating point, so its gradient must be None. To train it, make it a float.")
    if param is not None and jnp.shape(param) != slot.shape:
        raise ValueError(f"The state was made for other parameters: {where} was {slot.shape}, now {jnp.shape(param)}.")
    if grad.shape != slot.shape:
        raise ValueError(f"A gradient must have its parameter's shape: {where} is {slot.shape}; got {grad.shape}.")
    if param is not None and jnp.iscomplexobj(grad) != jnp.iscomplexobj(param):
        raise TypeError(f"A gradient is complex if its parameter is: {where} is {param.dtype}; got {grad.dtype}.")


def _other_tree(grads: PyTree, like: PyTree) -> ValueError:
    given, wanted = (
        [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree, is_leaf=is_none)]
        for tree in (grads, like)
    )
    skipped = [jax.tree_util.keystr(path) for path, grad in jax.tree.leaves_with_path(grads, is_none) if grad is None]
    covered = [p for p in wanted if p in given or p.startswith(tuple(skipped))]
    faults = [f"there is no gradient for params{p}" for p in wanted if p not in covered]
    faults += [f"grads{g} matches no parameter" for g in given if not any(p.startswith(g) for p in covered)]
    fault = faults[0] if faults else f"expected {jax.tree.structure(like)}, got {jax.tree.structure(grads)}"
    return ValueError(f"The gradients must have the parameters' tree, with None for any to skip: {fault}.")
