"""A tensor program that stands alone: it holds its weights, and keeps a state from one call to the next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.unfit import Unfit


@dataclass(frozen=True)
class StreamProgram:
    """The body copies the states to temporaries, runs `STEPS` steps, and copies them back.

    Inputs and outputs have time first. An array of complex numbers, or of keys, has a last dimension of 2.
    A buffer's name is the user's own text.

    With `skips_outputs`, the last output is a flag, and the others are written only at the steps where it is true.
    """

    states: tuple[ir.Buffer, ...]
    inputs: tuple[ir.Buffer, ...]
    outputs: tuple[ir.Buffer, ...]
    constants: Mapping[ir.Buffer, np.ndarray]
    body: tuple[ir.Instruction, ...]
    skips_outputs: bool = False

    def __post_init__(self) -> None:
        if calls := ir.calls_of(self.body):
            raise Unfit(f"the step needs the routine `{calls[0].routine}`, which only funcrnn's own library has")

    @property
    def program(self) -> ir.TensorProgram:
        return ir.TensorProgram((*self.inputs, *self.constants), (*self.states, *self.outputs), self.body)
