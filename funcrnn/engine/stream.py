"""The engine's entrance for a step whose parameters are final: it becomes C files, or a function of one frame."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.graph.jaxprs import opened, trace_open
from funcrnn.engine.lower.stream import in_memory, lower_stream
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.export.files import files
from funcrnn.engine.targets.export.frame import CompiledFrame
from funcrnn.engine.targets.export.interface import Timing
from funcrnn.engine.targets.export.self_test import Recording

_MOST_WEIGHTS_AS_TEXT = 1 << 25


class FinalStep:
    """`step(params, x, state) -> (y, state)` at these parameters, for an `x` and a state like these. Raises `Unfit`.

    With `skips_outputs`, the step has one row, and gives `((y, ready), state)`: y counts only where `ready` is true.
    """

    def __init__(
        self,
        step: Callable[[Any, Any, Any], tuple[Any, Any]],
        params: Any,
        x: Any,
        state: Any,
        *,
        skips_outputs: bool = False,
    ) -> None:
        leaves, structure = jax.tree.flatten((params, state, x))
        names = [*_names("param", params), *_names("state", state), *_names("x", x)]
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray | np.generic)}
        output_names: list[str] = []

        def flat(*values: Any) -> list[Any]:
            given = dict(zip(arrays, values, strict=True))
            params, state, x = structure.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves))
            y, state = step(params, x, state)
            output_names[:] = [*_names("y", y[0]), "ready"] if skips_outputs else _names("y", y)
            return jax.tree.leaves((state, y))

        graph, captured = trace_open(flat, list(arrays.values()))
        weights = [*captured, *list(arrays.values())[: len(arrays) - len(jax.tree.leaves((state, x)))]]
        names = [*["constant"] * len(captured), *(names[i] for i in arrays)]
        self._first = jax.tree.leaves(state)
        self._results = [(var.shape, var.dtype) for var in graph.outputs]
        self._stream = lower_stream(opened(graph), weights, len(self._first), names, output_names, skips_outputs)

    def c_files(self, name: str, timing: Timing, xs: Any, ys: Any, tolerance: float) -> tuple[str, str]:
        """The header and the source, for a batch of one. The self-test expects `ys` for `xs`, with time first."""
        if (count := sum(array.size for array in self._stream.constants.values())) > _MOST_WEIGHTS_AS_TEXT:
            raise Unfit(f"it has {count:,} weights, and a C file takes {_MOST_WEIGHTS_AS_TEXT:,}; use `compile_step`")
        first, xs, ys = (list(map(in_memory, jax.tree.leaves(tree))) for tree in (self._first, xs, ys))
        return files(self._stream, name, timing, first, Recording(xs, ys, tolerance))

    def compiled(self) -> Callable[[Sequence[bytes]], list[np.ndarray]]:
        """From the bytes of the leaves of (state, x) to the leaves of (state, y). No leaf may be 16-bit, or a key."""
        return CompiledFrame(self._stream, [(shape, jnp.dtype(dtype)) for shape, dtype in self._results])


def _names(root: str, tree: Any) -> list[str]:
    paths = (jax.tree_util.keystr(path, simple=True, separator=" ") for path, _ in jax.tree.leaves_with_path(tree))
    return [f"{root} {path}".strip() for path in paths]
