"""Saving and loading: one safetensors file, as docs/file-format.md lays it out."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from funcrnn import devices
from funcrnn.atomic import write_atomically
from funcrnn.cell import Params, PyTree, State
from funcrnn.data.window_settings import WindowSettings
from funcrnn.display import Table, shortened
from funcrnn.storage import migration, tree_codec
from funcrnn.storage.trained_on import note_windows, windows_of

FORMAT = 3
FilePath = str | os.PathLike[str]


class Checkpoint(NamedTuple):
    """What a file holds. Whatever was not saved is None.

    Attributes:
        params: The parameters.
        opt_state: The optimiser's state.
        key: A random key.
        position: The place in the data. `fit` writes `{"step": ..., "epoch": ..., "batch": ...}`.
        state: The recurrent state, carried from one batch to the next.
        best_params: The parameters with the lowest validation loss, if `fit` had `patience`. Use `.result`.
        metadata: Plain JSON values, such as the model's sizes.

    >>> import funcrnn as fr
    >>> fr.Checkpoint({"w": 1.0}).opt_state is None
    True
    """

    params: Params
    opt_state: PyTree = None
    key: Any = None
    position: Any = None
    state: State = None
    best_params: Params = None
    metadata: Any = None

    @property
    def result(self) -> Params:
        """The parameters to use, as `fit` returned them: the best if it had `patience`, else the last."""
        return self.params if self.best_params is None else self.best_params

    def __repr__(self) -> str:
        return self._table()

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _table(self) -> Table:
        def contents(name: str, part: Any) -> str:
            if name in ("position", "metadata"):
                return shortened(repr(part))
            sizes = [math.prod(getattr(leaf, "shape", ())) for leaf in jax.tree.leaves(part)]
            return "a random key" if name == "key" else f"arrays: {len(sizes)}, numbers: {sum(sizes):,}"

        parts = [(name, contents(name, part)) for name, part in self._asdict().items() if part is not None]
        return Table.of([("Checkpoint", "holds"), *parts])


def save(
    path: FilePath,
    params: Params,
    *,
    opt_state: PyTree = None,
    key: jax.Array | None = None,
    position: Any = None,
    state: State = None,
    metadata: Any = None,
) -> None:
    """Writes one safetensors file, atomically: after a crash, `path` is the old file or the new one.

    `params`, `opt_state` and `state` are trees of arrays; `position` and `metadata` are plain JSON values. Among many
    processes only the first writes, but all must call this if any array is sharded between them.

    >>> import funcrnn as fr, jax.numpy as jnp, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fr.save(f"{folder}/model.safetensors", {"w": jnp.ones(2)}, position=7)
    ...     saved = fr.load(f"{folder}/model.safetensors")
    >>> saved.params["w"].tolist(), saved.position
    ([1.0, 1.0], 7)
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`save` takes the path first and then the parameters; got a {type(path).__name__} first.")
    write(path, Checkpoint(params, opt_state, key, position, state, metadata=metadata))


def load(path: FilePath, params: Params = None, *, opt_state: PyTree = None, state: State = None) -> Checkpoint:
    """Reads a file that `save` or `fit` wrote. It unpickles nothing and imports nothing.

    Dicts, lists, tuples and named tuples come back as they were, and other containers as dicts. Pass a tree as
    `params`, `opt_state` or `state` to get that part in the same containers, and an error that names any path, shape or
    dtype that differs. Its values are not read, so it may come from `jax.eval_shape`.

    >>> import funcrnn as fr, jax.numpy as jnp, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fr.save(f"{folder}/model.safetensors", {"w": jnp.ones(2)})
    ...     fr.load(f"{folder}/model.safetensors", {"w": jnp.ones(3)})  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: ... does not fit: its params/w is float32[2], where float32[3] is expected.
    """
    return shaped_like(path, read(path)[0], params=params, opt_state=opt_state, state=state)


def write(path: FilePath, checkpoint: Checkpoint, history: PyTree = None, model: Any = None) -> None:
    parts = checkpoint._asdict() | {"history": history}
    plain = plain_values(position=parts.pop("position"), metadata=parts.pop("metadata"))
    arrays: tree_codec.Arrays = {}
    trees = {name: tree_codec.encode(devices.local(tree), name, arrays) for name, tree in parts.items()}
    header = {"format": FORMAT, "crc32": _checksum(arrays), "trees": trees, **plain}
    header |= {} if model is None else {"model": model}
    if windows := windows_of(checkpoint.params):
        header["windows"] = dataclasses.asdict(windows)
    header["header_crc32"] = _header_checksum(header, arrays)
    if jax.process_index() == 0:
        write_atomically(path, safetensors.numpy.save(arrays, {"funcrnn": json.dumps(header)}))


def read(path: FilePath) -> tuple[Checkpoint, Any, Any]:
    """The checkpoint, the history as NumPy arrays, and the architecture as JSON values or None."""
    header, arrays = _read_file(path)
    try:
        # Asking for the field as well notices a later version that has turned into a 1.
        if (header["format"] != 1 or "header_crc32" in header) and header.get("header_crc32") != _header_checksum(
            header, arrays
        ):
            raise ValueError("its header does not match its checksum")
        if header["crc32"] != _checksum(arrays):
            raise ValueError("its values do not match their checksum")
        parts = {name: tree_codec.decode(outline, name, arrays) for name, outline in header["trees"].items()}
        parts |= {"params": parts["params"], "position": header["position"], "metadata": header["metadata"]}
        model = migration.upgraded(header.get("model"), header["format"])
        if "windows" in header:
            windows = {field.name: header["windows"][field.name] for field in dataclasses.fields(WindowSettings)}
            for name in ("params", "best_params"):
                note_windows(parts.get(name), WindowSettings(**windows))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from None
    return Checkpoint(*(parts.get(name) for name in Checkpoint._fields)), parts.get("history"), model


def shaped_like(path: FilePath, saved: Checkpoint, **likes: PyTree) -> Checkpoint:
    """`saved`, with each part that is named in `likes` compared with that tree and put into its containers."""
    try:
        given = {name: like for name, like in likes.items() if like is not None}
        parts = {name: tree_codec.shaped_like(like, getattr(saved, name), name) for name, like in given.items()}
    except ValueError as error:
        raise ValueError(f"{path} does not fit: {error}.") from None
    return saved._replace(**parts)


def is_ours(path: FilePath) -> bool:
    """Whether the file has a header that `write` made, of any version."""
    if not os.path.isfile(path):
        return False
    try:
        with safetensors.safe_open(path, "np") as file:
            return "funcrnn" in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def plain_values(**values: Any) -> dict[str, Any]:
    """`values` as JSON would give them back, with arrays as numbers and lists."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | jax.Array):
            return value.tolist()
        raise TypeError(f"{' and '.join(values)} must be plain JSON values; got a {type(value).__name__}.")

    return json.loads(json.dumps(values, default=plain))


def _read_file(path: FilePath) -> tuple[dict[str, Any], tree_codec.Arrays]:
    with open(path, "rb") as raw:
        start = raw.read(24)
    try:
        with safetensors.safe_open(path, "np") as file:
            header = _header(path, file.metadata() or {})
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} {_why_unreadable(start, error)}") from None


def _header(path: FilePath, metadata: Mapping[str, str]) -> dict[str, Any]:
    if "funcrnn" not in metadata:
        raise ValueError(f"{path} was not written by funcrnn. For other frameworks' weights, use `fr.interop.load`.")
    try:
        header = json.loads(metadata["funcrnn"])
        newer = header["format"] > FORMAT
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError(f"{path} is damaged: its header gives no format version.") from None
    if newer:
        raise ValueError(f"{path} has format {header['format']}, and this funcrnn reads up to {FORMAT}. Upgrade it.")
    return header


def _why_unreadable(start: bytes, error: Exception) -> str:
    if not start:
        return "is empty."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull`."
    if start[8:9] == b"{" or start[4:8] == bytes(len(start[4:8])):
        return f"is truncated or damaged ({error})."
    return "is not a safetensors file. For other frameworks' weights, use `fr.interop.load`."


def _header_checksum(header: Mapping[str, Any], arrays: tree_codec.Arrays) -> int:
    """It covers every field, known to this version or not, and what safetensors says of each tensor."""
    fields = {name: value for name, value in header.items() if name != "header_crc32"}
    tensors = [[name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays)]
    return zlib.crc32(json.dumps([fields, tensors]).encode())


def _checksum(arrays: tree_codec.Arrays) -> int:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].tobytes(), crc)
    return crc
