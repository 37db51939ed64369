"""Trees to and from named arrays, and a JSON outline of how they nest. docs/file-format.md is the specification."""

from __future__ import annotations

import collections
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.cell import PyTree
from funcrnn.quantized import Quantized
from funcrnn.retiming import LastState
from funcrnn.values import is_key

Arrays = dict[str, np.ndarray]


def encode(tree: PyTree, name: str, arrays: Arrays) -> Any:
    """Puts the leaves of `tree` into `arrays`, and returns its outline."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return _encode_leaf(tree, name, arrays)
    children = _children(tree)
    outline: dict[str, Any] = {"children": [[key, encode(node, _below(name, key), arrays)] for key, node in children]}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return {"kind": "namedtuple", "module": type(tree).__module__, "class": type(tree).__name__, **outline}
    return {"kind": {list: "list", tuple: "tuple", Quantized: "quantized"}.get(type(tree), "dict"), **outline}


def decode(outline: Any, name: str, arrays: Mapping[str, np.ndarray]) -> PyTree:
    if outline is None:
        return None
    if outline["kind"] == "array":
        return _decode_leaf(outline, arrays[name])
    children = {key: decode(node, _below(name, key), arrays) for key, node in outline["children"]}
    if outline["kind"] == "quantized":
        return Quantized(children["values"], children["scales"])
    if outline["kind"] == "namedtuple":
        return tuple.__new__(_namedtuple_class(outline, tuple(children)), children.values())
    return children if outline["kind"] == "dict" else {"list": list, "tuple": tuple}[outline["kind"]](children.values())


def shaped_like(like: PyTree, loaded: PyTree, name: str) -> PyTree:
    """The leaves of `loaded` in the containers of `like`. Raises a ValueError that names the first path to differ."""
    wanted, found = dict(named_leaves(like, name)), dict(named_leaves(loaded, name))
    found = _first_outputs(like, name) | found
    for path, leaf in wanted.items():
        if path not in found:
            others = [other for other in found if other not in wanted]
            raise ValueError(f"it has no {path}" + (f", but has {others[0]}" if others else ""))
        if _type_of(found[path]) != _type_of(leaf):
            raise ValueError(f"its {path} is {_type_of(found[path])}, where {_type_of(leaf)} is expected")
    if spare := [path for path in found if path not in wanted]:
        raise ValueError(f"it has {spare[0]}, which is not expected")
    return jax.tree.structure(like).unflatten(found[path] for path in wanted)


def named_leaves(tree: PyTree, name: str) -> list[tuple[str, Any]]:
    if jax.tree_util.all_leaves([tree]):
        return [(name, tree)]
    return [pair for key, node in _children(tree) for pair in named_leaves(node, _below(name, key))]


def _first_outputs(tree: PyTree, name: str) -> dict[str, Any]:
    """Zeros for the state of each `last` in the tree, by path. Files before format 3 have none."""
    if isinstance(tree, LastState):
        return {path: jnp.zeros_like(leaf) for path, leaf in named_leaves(tree, name)}
    children = [] if jax.tree_util.all_leaves([tree]) else _children(tree)
    return {path: zeros for key, node in children for path, zeros in _first_outputs(node, _below(name, key)).items()}


def _children(tree: PyTree) -> list[tuple[Any, Any]]:
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    return [(_plain_key(path[0]), node) for path, node in children]


def _plain_key(entry: Any) -> str | int:
    key = next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), entry)
    return key if type(key) in (str, int) else str(key)


def _below(name: str, key: str | int) -> str:
    return f"{name}/{str(key).replace('%', '%25').replace('/', '%2F')}"


def _type_of(leaf: Any) -> str:
    leaf = leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf)
    return f"{jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)}{list(leaf.shape)}"


def _encode_leaf(leaf: Any, name: str, arrays: Arrays) -> dict[str, Any]:
    if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float | complex):
        raise TypeError(
            f"Only arrays and numbers can be saved; {name} is a {type(leaf).__name__}. Put settings in `metadata`, and "
            "filter an Equinox model with `eqx.filter(model, eqx.is_array)`."
        )
    outline: dict[str, Any] = {"kind": "array"}
    if is_key(leaf):
        outline["prng"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
    array = np.asarray(leaf, order="C")
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"Only arrays of numbers can be saved; {name} has dtype {array.dtype}.")
    if array.dtype.name not in _STORED_AS_THEY_ARE:
        outline["dtype"], array = array.dtype.name, array[..., None].view(np.uint8)
    arrays[name] = array
    return outline


def _decode_leaf(outline: dict[str, Any], array: np.ndarray) -> Any:
    if "prng" in outline:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=outline["prng"])
    if "dtype" in outline:
        array = array.view(np.dtype(outline["dtype"]))[..., 0]
    # JAX would round 64-bit values to 32 bits, unless told not to.
    return jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array


_STORED_AS_THEY_ARE = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def _namedtuple_class(outline: dict[str, Any], fields: tuple[str, ...]) -> type:
    """The class itself if its module is imported already, else a stand-in. A file never causes an import or a call."""
    module = outline["module"]
    # A public class of ours, such as `Batch`, may have been in another module when the file was written.
    for place in (module, "funcrnn") if module.startswith("funcrnn.") else (module,):
        found = getattr(sys.modules.get(place), "__dict__", {}).get(outline["class"])
        if isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", None) == fields:
            return found
    return collections.namedtuple(outline["class"], fields)
