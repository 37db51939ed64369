"""What a run takes from the file that it saves to: the whole run if it resumes, and the metadata if it fine-tunes."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any

import numpy as np
from jax.sharding import Mesh

from funcrnn import devices
from funcrnn.cell import Layer, Params
from funcrnn.data.epochs import Walk
from funcrnn.storage import architecture, checkpoint, tree_codec
from funcrnn.storage.checkpoint import Checkpoint, FilePath
from funcrnn.storage.model_file import describe_model
from funcrnn.train.history import History
from funcrnn.train.monitor import LOWEST_LOSS, Monitor
from funcrnn.train.run_file import RunFile


def opened(
    path: FilePath, fresh: History, walk: Walk, mesh: Mesh | None, *, resume: bool, fine_tunes: bool, keep_best: bool
) -> tuple[History, RunFile]:
    """Where the run starts, and its file. A run that `fine_tunes` was given its parameters."""
    history, stored_model = fresh, None if fresh.model is None else architecture.encode(fresh.model)
    holds_run = resume and os.path.exists(path)
    if holds_run:
        history, stored_model = _resumed(path, fresh, walk, stored_model, keep_best=keep_best)
    elif fine_tunes and fresh.checkpoint.metadata is None:
        metadata = _inherited_metadata(path, fresh.checkpoint.params)
        history = dataclasses.replace(fresh, checkpoint=fresh.checkpoint._replace(metadata=metadata))
    if resume and len(set(steps := devices.of_every_process(history.step, mesh))) > 1:
        raise ValueError(f"Every process must resume from the same {path}; they found it at steps {steps}.")
    return history, RunFile(path, mesh, holds_run=holds_run, architecture=stored_model, walk=walk)


def _resumed(path: FilePath, fresh: History, walk: Walk, stored_model: Any, *, keep_best: bool) -> tuple[History, Any]:
    """The run in the file, compared with `fresh`, and the architecture to save with it."""
    saved, tables, saved_model = checkpoint.read(path)
    if tables is None:
        raise ValueError(f"{path} was not written by `fit`, so there is no run to resume. Pass its `.result` to `fit`.")
    if fresh.model is not None and saved_model is not None:
        _check_same_model(path, fresh.model, stored_model, saved_model)
    saved = _fitted(path, saved, fresh.checkpoint)
    if keep_best:
        _check_best_kept(path, saved, tables, fresh.monitor)
    if "epoch" in tables:
        walk.recall(saved.position, tables["epoch"])
    history = dataclasses.replace(
        fresh,
        checkpoint=saved if keep_best else saved._replace(best_params=None),
        training=_as_lists(tables["training"]),
        validation=_as_lists(tables["validation"]),
    )
    return history, saved_model if stored_model is None else stored_model


def _inherited_metadata(path: FilePath, params: Params) -> Any:
    """The file's metadata, if `params` may have come from it: they have an array of the same path and shape."""
    if not checkpoint.is_ours(path):
        return None
    try:
        saved = checkpoint.read(path)[0]
    except ValueError:  # a damaged file is put aside like any other
        return None
    own, theirs = (
        {(name, np.shape(leaf)) for name, leaf in tree_codec.named_leaves(tree, "")} for tree in (params, saved.params)
    )
    return saved.metadata if own & theirs else None


def _check_same_model(path: FilePath, model: Layer, stored_model: Any, saved_model: Any) -> None:
    if json.dumps(stored_model) == json.dumps(saved_model):
        return
    try:  # an earlier version may have written the same model in other words
        if architecture.decode(saved_model, {}) == model:
            return
    except (architecture.MissingCustom, ValueError, TypeError):
        pass
    raise ValueError(
        f"{path} holds a run of another architecture, so {model!r} cannot resume it. Pass the model from "
        f"`fr.load_model(path)`, or name another file. The file's model is:\n{describe_model(path, saved_model)}"
    )


def _fitted(path: FilePath, saved: Checkpoint, fresh: Checkpoint) -> Checkpoint:
    """`saved`, in the containers of `fresh`, and with its metadata if it has any."""
    if (saved.state is None) != (fresh.state is None):
        raise ValueError(f"To resume {path}, pass `state` if and only if the run that wrote it did.")
    if saved.key is None:
        saved = saved._replace(key=fresh.key)
    elif fresh.key is None:
        raise ValueError(f"The run in {path} drew random numbers, so to resume it the loss must take a `key`.")
    likes = {"params": fresh.params, "opt_state": fresh.opt_state, "state": fresh.state}
    if saved.best_params is not None:
        likes["best_params"] = fresh.params
    saved = checkpoint.shaped_like(path, saved, **likes)
    return saved if fresh.metadata is None else saved._replace(metadata=fresh.metadata)


def _check_best_kept(path: FilePath, saved: Checkpoint, tables: Any, monitor: Monitor) -> None:
    watched = LOWEST_LOSS
    for name, sign in tables.get("monitor", {}).items():
        watched = name, "max" if sign[0] > 0 else "min"
    fix = "or pass the file's `.result` to a new run."
    if saved.best_params is not None and watched != monitor:
        raise ValueError(f"The best parameters in {path} were chosen by `monitor={watched}`. Resume with that, {fix}")
    if saved.best_params is None and np.isfinite(tables["validation"].get(monitor[0], [])).any():
        raise ValueError(
            f"{path} was trained without `patience`, so its best parameters were not kept. Resume without it, {fix}"
        )


def _as_lists(table: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: np.asarray(column, int if name == "step" else float).tolist() for name, column in table.items()}
