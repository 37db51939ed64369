"""Builds a stream for this machine, as a function of one frame that Python calls through ctypes."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.program.stream import StreamProgram
from funcrnn.engine.runtime import compiler, loader
from funcrnn.engine.targets.c.source import Machine
from funcrnn.engine.targets.export.constants import Packed, packed
from funcrnn.engine.targets.export.kernel import Kernel, c_type, kernel, scratch_name
from funcrnn.values import ceil_div, round_up

_LINE = 64
_LARGEST_STACK = 32 << 10
_MOST_ARGUMENTS = 1024  # of a call through ctypes

_SOURCE = """\
#include <math.h>
#include <stddef.h>
#include <stdint.h>
{definitions}
static __attribute__((noinline)) void loop({parameters}) {{
  const ptrdiff_t steps = 1;
{lines}
}}
void funcrnn_frame({parameters}) {{
#if defined(__SSE2__)
  const unsigned mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode | 0x8040);
  loop({arguments});
  __builtin_ia32_ldmxcsr(mode);
#elif defined(__aarch64__)
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  __asm__ volatile("msr fpcr, %0" : : "r"(mode | 1 << 24) : "memory");
  loop({arguments});
  __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
#else
  loop({arguments});
#endif
}}
"""


class CompiledFrame:
    """Raises `CompilerError`. The weights are not in the source, so other weights find the same code in the cache.

    `results` has the shape and the type of each new state and each output, as NumPy is to see it.
    """

    def __init__(self, stream: StreamProgram, results: Sequence[tuple[tuple[int, ...], np.dtype]]) -> None:
        found, ready = compiler.find(), packed(stream)
        stream = ready.stream
        given, made = (*stream.states, *stream.inputs), (*stream.states, *stream.outputs)
        if len(given) + len(made) + 2 > _MOST_ARGUMENTS:
            raise compiler.CompilerError(f"the step takes and gives over {_MOST_ARGUMENTS - 2} arrays")
        names = {buffer: f"a{i}" for i, buffer in enumerate((*made, *stream.inputs, *stream.constants))}
        own = kernel(ready, Machine(found.vector_bytes, found.registers, 1), names, in_strips=True)
        self._weights, lines = _weights(ready, own, names)
        self._scratch_bytes, declarations = _scratch(own)
        lines += declarations
        lines += (
            f"  __builtin_memcpy({names[s]}, old_{names[s]}, {s.size * s.dtype.itemsize});" for s in stream.states
        )
        parameters = {
            "weights": "const char",
            "scratch": "char",
            **{"old_" * (buffer in stream.states) + names[buffer]: f"const {c_type(buffer.dtype)}" for buffer in given},
            **{names[buffer]: c_type(buffer.dtype) for buffer in made},
        }
        source = _SOURCE.format(
            definitions="\n".join(own.definitions),
            parameters=", ".join(f"{kind} *restrict {name}" for name, kind in parameters.items()),
            lines="\n".join([*lines, *own.lines]),
            arguments=", ".join(parameters),
        )
        self._function = loader.Library(found.library(source)).function("funcrnn_frame")
        self._results = results
        self._pointers = [(ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_buffer for shape, dtype in results]

    def __call__(self, given: Sequence[bytes]) -> list[np.ndarray]:
        """From the bytes of each state and each input. Several threads may call it at once."""
        results: list[Any] = [np.empty(shape, dtype) for shape, dtype in self._results]
        scratch = _aligned(self._scratch_bytes) if self._scratch_bytes else None
        pointers = [pointer(result) for pointer, result in zip(self._pointers, results, strict=True)]
        self._function(self._weights, scratch, *given, *pointers)
        return results


def _aligned(size: int) -> Any:
    memory: Any = np.empty(size + _LINE, np.uint8)
    return (ctypes.c_char * size).from_buffer(memory, -memory.ctypes.data % _LINE)


def _offsets(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate((round_up(size, _LINE) for size in sizes), initial=0))


def _weights(ready: Packed, own: Kernel, names: Mapping[ir.Buffer, str]) -> tuple[Any, list[str]]:
    """All constants in one block of memory, and the lines that point into it."""
    constants = ready.stream.constants
    shapes: dict[ir.Buffer, tuple[int, ...]] = {buffer: (buffer.size,) for buffer in constants}
    for buffer in ready.padded:
        rows, columns, width = math.prod(buffer.shape[:-1]), buffer.shape[-1], own.strips.get(buffer)
        shapes[buffer] = (ceil_div(columns, width), rows, width) if width else (rows, round_up(columns, own.lanes))
    *offsets, total = _offsets([math.prod(shape) * buffer.dtype.itemsize for buffer, shape in shapes.items()])
    memory, lines = _aligned(total), []
    ctypes.memset(memory, 0, total)
    for (buffer, shape), offset in zip(shapes.items(), offsets, strict=True):
        width, values = shape[-1], constants[buffer].reshape(shape[-2] if len(shape) > 1 else 1, -1)
        for i, strip in enumerate(np.ndarray(shape, buffer.dtype, memory, offset).reshape(-1, len(values), width)):
            strip[:, : values.shape[1] - i * width] = values[:, i * width : (i + 1) * width]
        row = f"[{width}]" if len(shape) == 2 and len(buffer.shape) > 1 else ""
        lines.append(f"  const {c_type(buffer.dtype)} (*{names[buffer]}){row} = (const void *)(weights + {offset});")
    return memory, lines


def _scratch(own: Kernel) -> tuple[int, list[str]]:
    """The bytes that each call must bring, and the lines that declare the scratch."""
    *offsets, total = _offsets([length * dtype.itemsize for dtype, length in own.scratch.items()])
    on_stack = total <= _LARGEST_STACK
    return 0 if on_stack else total, [
        f"  {c_type(dtype)} {scratch_name(dtype)}[{length}] __attribute__((aligned({_LINE})));"
        if on_stack
        else f"  {c_type(dtype)} *{scratch_name(dtype)} = (void *)(scratch + {offset});"
        for (dtype, length), offset in zip(own.scratch.items(), offsets, strict=True)
    ]
