"""Words the reasons for which a lowering declines."""

from __future__ import annotations

import os
import pathlib

import jax

from funcrnn.engine.graph.nodes import GraphNode
from funcrnn.engine.program.unfit import Unfit

_OURS = pathlib.Path(__file__).parents[2]
_LIBRARIES = tuple(
    f"{folder}{os.sep}" for folder in (pathlib.Path(jax.__file__).parent, _OURS / "engine", _OURS / "sequence")
)
_PRESETS = jax.lax.DotAlgorithmPreset
_FAST = (jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH, _PRESETS.TF32_TF32_F32)
FULL_PRECISION = (jax.lax.Precision.HIGHEST, _PRESETS.DEFAULT, _PRESETS.F32_F32_F32, _PRESETS.TF32_TF32_F32_X3)


def at_line(node: GraphNode, message: str, *enclosing: GraphNode, advice: str | None = None) -> str:
    """The message, with the file and line at which the user's code made the node."""
    tracebacks = (getattr(own.source_info, "traceback", None) for own in (node, *enclosing))
    frames = (frame for traceback in tracebacks if traceback for frame in traceback.frames)
    frame = next(
        (f for f in frames if not f.file_name.startswith(_LIBRARIES) and "contextlib" not in f.file_name), None
    )
    place = f" ({frame.file_name}:{frame.line_num})" if frame else ""
    return message + place + (f"; {advice}" if advice else "")


def check_algorithm(node: GraphNode) -> None:
    """Raises `Unfit` if the product asks for arithmetic that a program does not have."""
    precision = node.params["precision"]
    if any(part not in (*_FAST, *FULL_PRECISION) for part in jax.tree.leaves(precision)):
        raise Unfit(f"asks for the algorithm {precision}")
    widest = 4 if isinstance(precision, _PRESETS) and precision != _PRESETS.DEFAULT else node.outputs[0].dtype.itemsize
    if any(var.dtype.itemsize > widest for var in node.inputs):
        raise Unfit("narrows its operands")
