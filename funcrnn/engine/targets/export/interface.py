"""The names and the signatures of an exported model, and its header."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.stream import StreamProgram
from funcrnn.engine.targets.export import counts
from funcrnn.engine.targets.export.kernel import Kernel, c_type, scratch_name
from funcrnn.engine.targets.export.names import Identifiers

_LARGEST_STACK = 64 << 10

_HEADER = """\
/* {name}: a recurrent model for one stream, written by funcrnn.
 *
{facts}
 *
 * Compile {name}.c as C99 or C++, and link the maths library. Arrays are row-major.
 * Nothing is allocated and nothing global changes, so each stream needs only a state of its own.
 */
#ifndef {guard}
#define {guard}

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* The elements of each argument at one step. */
{sizes}{timing}

/* Plain data: copy it to fork a stream. */
typedef struct {{
{fields}
}} {name}_state;

/* Sets the first state. Call it before the first step. */
void {name}_reset({name}_state *state);

/* One step. An output may be the very array of an input of its size and type.{step_result} */
{step};

/* Many steps, one after another in memory.{run_result} */
{run};

/* Defined if {name}.c is compiled with -D{macro}_SELF_TEST. Runs recorded inputs, and returns the number of
 * outputs that differ from funcrnn's: 0 if all is well. */
int {name}_self_test(void);

#ifdef __cplusplus
}}
#endif

#endif
"""


_STEP_RESULT = "\n * Returns 1 if the step gave an output. Otherwise it returns 0, and leaves the outputs as they are."
_RUN_RESULT = """
 * Returns the number of outputs, which are one after another too. Leave room for steps / {macro}_STRIDE, rounded up."""


class Timing(NamedTuple):
    """Attributes:
    sample_rate: the steps a second that the model was made for, if that is known.
    stride: the steps from one output to the next.
    delay: the steps after a reset that give no output, if that is known.
    """

    sample_rate: float | None
    stride: int
    delay: int | None


class Interface:
    """Attributes:
    fields: the name of each state in the struct.
    outputs: those that the caller gets. The flag of a stream that skips outputs is not among them.
    now, over_time, in_loop: each input's and output's name, in the functions for one step and many, and in the loop.
    """

    def __init__(self, stream: StreamProgram, name: str, timing: Timing) -> None:
        self._timing = timing
        self.outputs = stream.outputs[:-1] if stream.skips_outputs else stream.outputs
        self.stream, self.name, self.macro = stream, name, name.upper()
        in_struct, arguments = Identifiers(), Identifiers()
        self.fields = {
            state: in_struct.new(state.name.replace("scratch", "own scratch").removeprefix("state") or "value")
            for state in stream.states
        }
        self.now = {buffer: arguments.new(buffer.name) for buffer in (*stream.inputs, *self.outputs)}
        self.over_time = {buffer: f"{own[0]}s{own[1:]}" for buffer, own in self.now.items()}
        self.in_loop = self.over_time | dict.fromkeys(stream.outputs[len(self.outputs) :], "ready")

    @property
    def step(self) -> str:
        return self._signature(f"{'int' if self.stream.skips_outputs else 'void'} {self.name}_step", self.now)

    @property
    def run(self) -> str:
        start = f"{'size_t' if self.stream.skips_outputs else 'void'} {self.name}_run"
        return self._signature(start, self.over_time, "size_t steps")

    def loop(self, start: str) -> str:
        return self._signature(start, self.in_loop, "ptrdiff_t steps")

    def _signature(self, start: str, names: Mapping[ir.Buffer, str], *more: str) -> str:
        pointers = (f"{'const ' * (b in self.stream.inputs)}{c_type(b.dtype)} *{names[b]}" for b in names)
        parameters = [f"{self.name}_state *state", *pointers, *more]
        line = f"{start}({', '.join(parameters)})"
        return line if len(line) <= 116 else f"{start}(\n    " + ",\n    ".join(parameters) + ")"

    def size(self, buffer: ir.Buffer) -> str:
        return f"{self.macro}_{self.now[buffer].upper()}_SIZE"

    def header(self, plain: Kernel, kernels: Mapping[int, Kernel]) -> str:
        stream, every = self.stream, [plain, *kernels.values()]
        fields = [
            f"  {c_type(state.dtype)} {name}[{state.size}];"
            + f" /* {_shape(state.shape[1:])} */" * (len(state.shape) > 2)
            for state, name in self.fields.items()
            if state.size
        ]
        state_bytes = sum(state.size * state.dtype.itemsize for state in stream.states)
        weights = sum(array.nbytes for array in stream.constants.values())
        widest = max(kernel.scratch_bytes for kernel in every)
        if scratch_is_in_state(every):
            for dtype in dict.fromkeys(dtype for kernel in every for dtype in kernel.scratch):
                length = max(kernel.scratch.get(dtype, 0) for kernel in every)
                fields.append(f"  {c_type(dtype)} {scratch_name(dtype)}[{length}];")
                state_bytes += length * dtype.itemsize
            stack = "no arrays: the scratch is in the state"
        else:
            stack = f"{plain.scratch_bytes:,} bytes of arrays in plain C, and up to {widest:,} with vectors"
        work = counts.operations(stream.body)
        kinds = sorted(work, key=lambda kind: (kind != counts.MULTIPLY_ADDS, kind == counts.OTHERS, kind))
        facts = [
            *((name, f"{c_type(buffer.dtype)}, {_shape(buffer.shape[2:])}") for buffer, name in self.now.items()),
            ("Constants", f"{weights:,} bytes; with vectors, each row is padded to a whole one"),
            ("State", f"{state_bytes:,} bytes"),
            ("Stack", stack),
            ("One step", ", ".join(f"{work[kind]:,} {kind}" for kind in kinds if work[kind]) or "no arithmetic"),
        ]
        timing_facts, timing_macros = self._about_timing()
        facts = [*timing_facts, *facts]
        width = max(len(label) for label, _ in facts) + 2
        return _HEADER.format(
            name=self.name,
            macro=self.macro,
            guard=f"FUNCRNN_{self.name}_H",
            facts="\n".join(
                textwrap.fill(text, 116, initial_indent=f" * {label:{width}}", subsequent_indent=" * " + " " * width)
                for label, text in facts
            ),
            sizes="\n".join(f"#define {self.size(buffer)} {buffer.size}" for buffer in self.now),
            timing="".join(f"\n\n{macro}" for macro in timing_macros),
            fields="\n".join(fields) or "  char unused; /* the model has no state */",
            step=self.step,
            run=self.run,
            step_result=_STEP_RESULT * stream.skips_outputs,
            run_result=_RUN_RESULT.format(macro=self.macro)
            if stream.skips_outputs
            else " Faster than a call for each.",
        )

    def _about_timing(self) -> tuple[list[tuple[str, str]], list[str]]:
        """Lines for the comment at the top, and macros."""
        (rate, stride, delay), facts, macros = self._timing, [], []
        if rate:
            facts.append(("Sample rate", f"{rate} Hz; at any other, the model sounds different"))
            macros.append(f"/* Steps a second. */\n#define {self.macro}_SAMPLE_RATE {rate}")
        if self.stream.skips_outputs:
            start = "" if delay is None else f", from step number {delay + 1:,} on"
            pace = "each step" if stride == 1 else f"every {stride:,} steps"
            facts.append(("Outputs", f"one for {pace}{start}; the work below is that of a step which gives one"))
            macros.append(f"/* The steps from one output to the next. */\n#define {self.macro}_STRIDE {stride}")
        return facts, macros


def scratch_is_in_state(kernels: list[Kernel]) -> bool:
    """An audio thread's stack is small."""
    return any(kernel.scratch_bytes > _LARGEST_STACK for kernel in kernels)


def _shape(shape: tuple[int, ...]) -> str:
    return f"shape ({', '.join(map(str, shape))})" if shape else "one number"
