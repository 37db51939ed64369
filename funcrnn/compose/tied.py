"""A language model whose output matrix is its embedding table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from funcrnn.cell import Params, PyTree, State
from funcrnn.compose.stack import CellStack
from funcrnn.layers.products import dot_transposed, output_type
from funcrnn.retiming import unmarked


class TiedStack(CellStack):
    """A stack of cells that starts with an embedding W, and multiplies its last output by Wᵀ."""

    def __repr__(self) -> str:
        return f"tied_{super().__repr__()}"

    def run(self, run_member: Callable[..., Any], params: Params, x: PyTree, state: State) -> tuple[PyTree, State]:
        h, state = super().run(run_member, params, x, state)
        h, table = unmarked(h), params[self.members[0][0]]["w"]
        return dot_transposed(h, table).astype(output_type(h, table)), state
