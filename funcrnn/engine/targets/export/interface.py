"""The names and the signatures of an exported model, and its header."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping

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
{sizes}{rate}

/* Plain data: copy it to fork a stream. */
typedef struct {{
{fields}
}} {name}_state;

/* Sets the first state. Call it before the first step. */
void {name}_reset({name}_state *state);

/* One step. An output may be the very array of an input of its size and type. */
{step};

/* Many steps, one after another in memory. Faster than a call for each. */
{run};

/* Defined if {name}.c is compiled with -D{macro}_SELF_TEST. Runs recorded inputs, and returns the number of
 * outputs that differ from funcrnn's: 0 if all is well. */
int {name}_self_test(void);

#ifdef __cplusplus
}}
#endif

#endif
"""


class Interface:
    """Attributes:
    fields: the name of each state in the struct.
    now, over_time: the name of each input and output, in the function for one step and in that for many.
    """

    def __init__(self, stream: StreamProgram, name: str, sample_rate: float | None) -> None:
        self._sample_rate = sample_rate
        self.stream, self.name, self.macro = stream, name, name.upper()
        in_struct, arguments = Identifiers(), Identifiers()
        self.fields = {
            state: in_struct.new(state.name.replace("scratch", "own scratch").removeprefix("state") or "value")
            for state in stream.states
        }
        self.now = {buffer: arguments.new(buffer.name) for buffer in (*stream.inputs, *stream.outputs)}
        self.over_time = {buffer: f"{own[0]}s{own[1:]}" for buffer, own in self.now.items()}

    def signature(self, start: str, over_time: bool, count: str = "size_t") -> str:
        names = self.over_time if over_time else self.now
        pointers = (f"{'const ' * (b in self.stream.inputs)}{c_type(b.dtype)} *{names[b]}" for b in names)
        parameters = [f"{self.name}_state *state", *pointers, *[f"{count} steps"] * over_time]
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
        rate = ""
        if self._sample_rate:
            facts.insert(0, ("Sample rate", f"{self._sample_rate} Hz; at any other, the model sounds different"))
            rate = f"\n\n/* Steps a second. */\n#define {self.macro}_SAMPLE_RATE {self._sample_rate}"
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
            rate=rate,
            fields="\n".join(fields) or "  char unused; /* the model has no state */",
            step=self.signature(f"void {self.name}_step", False),
            run=self.signature(f"void {self.name}_run", True),
        )


def scratch_is_in_state(kernels: list[Kernel]) -> bool:
    """An audio thread's stack is small."""
    return any(kernel.scratch_bytes > _LARGEST_STACK for kernel in kernels)


def _shape(shape: tuple[int, ...]) -> str:
    return f"shape ({', '.join(map(str, shape))})" if shape else "one number"
