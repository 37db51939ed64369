"""The two files of an exported model. The preprocessor picks one loop: plain C, or one of three widths of vector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.stream import StreamProgram
from funcrnn.engine.targets.c.source import Machine
from funcrnn.engine.targets.export.constants import Packed, packed
from funcrnn.engine.targets.export.interface import Interface, Timing, scratch_is_in_state
from funcrnn.engine.targets.export.kernel import PLAIN, Kernel, c_type, kernel, scratch_name
from funcrnn.engine.targets.export.literals import initializer, literal
from funcrnn.engine.targets.export.names import Identifiers
from funcrnn.engine.targets.export.self_test import Recording, self_test

_MACHINES = Machine(64, 32, 1), Machine(32, 16, 1), Machine(16, 16, 1)

_CHOICE = """\
/* Written by funcrnn: the weights, the loop in plain C and with vectors, and the functions of {name}.h. */
#include "{name}.h"

#include <math.h>

/* The width of a vector: 64, 32 or 16, or 0 for plain C. */
#ifndef {width}
#if !defined(__clang__) && !(defined(__GNUC__) && __GNUC__ >= 9)
#define {width} 0
#elif defined(__AVX512VL__)
#define {width} 64
#elif defined(__AVX2__)
#define {width} 32
#elif defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__)
#define {width} 16
#else
#define {width} 0
#endif
#endif

#if {width} == 0
#define LANES 1
{lanes}
#else
#error "{width} must be 64, 32, 16 or 0"
#endif
#define PADDED(length) (((length) + LANES - 1) / LANES * LANES)

/* The maths depends on the order of its sums and on true division, which -ffast-math would change. */
#if defined(__clang__)
#if __clang_major__ >= 11 && (defined(__x86_64__) || defined(__i386__))
#pragma float_control(precise, on)
#elif __clang_major__ >= 11
#pragma clang fp reassociate(off)
#endif
#elif defined(__GNUC__) && (defined(__FAST_MATH__) || (defined(__GCC_IEC_559) && !__GCC_IEC_559 && {width}))
#pragma GCC optimize("no-fast-math")
#endif

#if {width} == 0
#define ALIGNED
#else
#define ALIGNED __attribute__((aligned({width})))
/* Vectors are an extension, and none is passed outside this file. */
#pragma GCC diagnostic ignored "-Wpedantic"
#if !defined(__clang__) || __clang_major__ >= 11
#pragma GCC diagnostic ignored "-Wpsabi"
#endif
#if !defined(__clang__)
/* Lanes past the end of an array are loaded, and never used. */
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#endif"""

_RUN = """\
{run} {{
#if {width} && defined(__SSE2__)
  /* A decaying state is many times slower unless subnormal numbers are flushed to zero. */
  const unsigned mode = __builtin_ia32_stmxcsr(), flushing = mode | 0x8040;
  if (mode != flushing) __builtin_ia32_ldmxcsr(flushing);
#endif
{steps}
#if {width} && defined(__SSE2__)
  if (mode != flushing) __builtin_ia32_ldmxcsr(mode);
#endif{result}
}}"""

_STEPS_THAT_SKIP = """\
  size_t count = 0;
  for (size_t t = 0; t < steps; ++t) {{
    uint8_t ready;
    loop({arguments});
    count += ready;
  }}"""


def files(
    stream: StreamProgram, name: str, timing: Timing, first: Sequence[np.ndarray], recording: Recording
) -> tuple[str, str]:
    """The header and the source. `first` is the first state, from which the recording starts."""
    ready = packed(stream)
    interface = Interface(ready.stream, name, timing)
    identifiers = Identifiers(*(f"{name}_{end}" for end in ("state", "reset", "step", "run", "self_test")))
    names = {
        **{buffer: identifiers.new(buffer.name) for buffer in ready.stream.constants},
        **{state: f"state->{field}" for state, field in interface.fields.items()},
        **interface.in_loop,
    }
    plain = kernel(ready, PLAIN, names)
    kernels = {machine.vector_bytes: kernel(ready, machine, names) for machine in _MACHINES}
    in_state, width = scratch_is_in_state([plain, *kernels.values()]), f"{interface.macro}_VECTOR_BYTES"
    lanes = "\n".join(f"#elif {width} == {size}\n#define LANES {own.lanes}" for size, own in kernels.items())
    loops: dict[str, list[str]] = {}
    for size, own in {0: plain, **kernels}.items():
        loops.setdefault(_loop(interface, own, in_state), []).append(f"{width} == {size}")
    parts = [
        _CHOICE.format(name=name, width=width, lanes=lanes),
        *(_constant(ready, buffer, names[buffer]) for buffer in ready.stream.constants),
        "#if" + "#elif".join(f" {' || '.join(tests)}\n\n{text}\n\n" for text, tests in loops.items()) + "#endif",
        _reset(interface, dict(zip(stream.states, first, strict=True))),
        _run(interface, width),
        _step(interface),
        self_test(interface, recording),
    ]
    return interface.header(plain, kernels), "\n\n".join(parts) + "\n"


def _run(interface: Interface, width: str) -> str:
    if not interface.stream.skips_outputs:
        arguments = ", ".join(["state", *interface.over_time.values(), "(ptrdiff_t)steps"])
        return _RUN.format(run=interface.run, width=width, steps=f"  loop({arguments});", result="")
    places = (
        f"{own} + {'count' if buffer in interface.outputs else 't'} * {interface.size(buffer)}"
        for buffer, own in interface.over_time.items()
    )
    steps = _STEPS_THAT_SKIP.format(arguments=", ".join(["state", *places, "&ready", "1"]))
    return _RUN.format(run=interface.run, width=width, steps=steps, result="\n  return count;")


def _step(interface: Interface) -> str:
    call = f"{interface.name}_run({', '.join(['state', *interface.now.values(), '1'])})"
    return f"{interface.step} {{\n  {'return (int)' * interface.stream.skips_outputs}{call};\n}}"


def _constant(ready: Packed, buffer: ir.Buffer, name: str) -> str:
    array = ready.stream.constants[buffer]
    if buffer not in ready.padded:
        return f"static const {c_type(buffer.dtype)} {name}[{buffer.size}] = {initializer(array.ravel())};"
    array = array.reshape(-1, array.shape[-1]) if array.ndim > 1 else array
    sizes = f"[{len(array)}]" * (array.ndim > 1) + f"[PADDED({array.shape[-1]})]"
    return f"static const {c_type(buffer.dtype)} {name}{sizes} ALIGNED = {initializer(array)};"


def _loop(interface: Interface, own: Kernel, in_state: bool) -> str:
    scratch = [
        f"  {c_type(dtype)} *const {scratch_name(dtype)} = state->{scratch_name(dtype)};"
        if in_state
        else f"  {c_type(dtype)} {scratch_name(dtype)}[{length}] ALIGNED;"
        for dtype, length in own.scratch.items()
    ]
    start = "static void loop" if own.lanes == 1 else "static __attribute__((noinline)) void loop"
    unused = ["  (void)state;"] * (not interface.fields)
    lines = [interface.loop(start) + " {", *unused, *scratch, *own.lines, "}"]
    return "\n\n".join([*own.definitions, "\n".join(lines)])


def _reset(interface: Interface, first: Mapping[ir.Buffer, np.ndarray]) -> str:
    arrays, loops = [], []
    for state, field in interface.fields.items():
        values = first[state].ravel()
        if values.size and values.tobytes() == values[:1].tobytes() * values.size:
            value = literal(values[0])
        elif values.size:
            arrays.append(f"  static const {c_type(state.dtype)} first_{field}[] = {initializer(values, '    ')};")
            value = f"first_{field}[i]"
        else:
            continue
        loops.append(f"  for (size_t i = 0; i < {state.size}; ++i) state->{field}[i] = {value};")
    name = interface.name
    return "\n".join([f"void {name}_reset({name}_state *state) {{", *arrays, *(loops or ["  state->unused = 0;"]), "}"])
