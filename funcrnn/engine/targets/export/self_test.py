"""The self-test of an exported model: recorded inputs and outputs, to run on the target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from funcrnn.engine.targets.export.interface import Interface
from funcrnn.engine.targets.export.kernel import c_type
from funcrnn.engine.targets.export.literals import initializer, literal

_DIFFERS = """\
/* A NaN is told by its bits, which -ffast-math cannot assume away. */
static int is_nan({real} a) {{
  union {{ {real} number; uint{bits}_t bits; }} both;
  both.number = a;
  return (uint{bits}_t)(both.bits << 1) > {infinity}u;
}}

static int differs({real} a, {real} b, {real} tolerance) {{
  return is_nan(a) || is_nan(b) ? is_nan(a) != is_nan(b) : a != b && (a - b > tolerance || b - a > tolerance);
}}
"""


class Recording(NamedTuple):
    """Time is first, and `ys` has only the steps that give an output.

    The tolerance is a share of each output's largest size.
    """

    xs: Sequence[np.ndarray]
    ys: Sequence[np.ndarray]
    tolerance: float


def self_test(interface: Interface, recording: Recording) -> str:
    stream, name, (xs, ys, share) = interface.stream, interface.name, recording
    recorded = dict(zip((*stream.inputs, *interface.outputs), (*xs, *ys), strict=True))
    arrays, arguments, checks = [], ["&state"], []
    for buffer, values in recorded.items():
        own, size, kind = interface.now[buffer], interface.size(buffer), c_type(buffer.dtype)
        if not buffer.size:
            arguments.append("NULL")
            continue
        arrays.append(f"  static const {kind} recorded_{own}[] = {initializer(values.ravel(), '    ')};")
        if buffer in stream.inputs:
            arguments.append(f"recorded_{own} + t * {size}")
            continue
        arrays.append(f"  {kind} new_{own}[{size}];")
        arguments.append(f"new_{own}")
        pair = f"new_{own}[i]", f"recorded_{own}[count * {size} + i]"
        if buffer.dtype.kind == "f":
            tolerance = buffer.dtype.type(share * np.abs(values[np.isfinite(values)]).max(initial=1e-30))
            test = f"differs({', '.join(pair)}, {literal(tolerance)})"
        else:
            test = " != ".join(pair)
        checks.append(f"    for (size_t i = 0; i < {size}; ++i)\n      wrong += {test};")
    widths = [buffer.dtype.itemsize for buffer in stream.outputs if buffer.dtype.kind == "f" and buffer.size]
    real = np.dtype(f"f{max(widths, default=4)}")
    infinity = hex(int(real.type(np.inf).view(f"u{real.itemsize}")) << 1)
    lines = [
        f"#ifdef {interface.macro}_SELF_TEST",
        *[_DIFFERS.format(real=c_type(real), bits=8 * real.itemsize, infinity=infinity)] * bool(widths),
        f"int {name}_self_test(void) {{",
        *arrays,
        f"  {name}_state state;",
        "  int wrong = 0;",
        "  size_t count = 0;",
        f"  {name}_reset(&state);",
        f"  for (size_t t = 0; t < {len(xs[0]) if xs else len(ys[0])}; ++t) {{",
        *_one_step(f"{name}_step({', '.join(arguments)})", len(ys[0]), stream.skips_outputs),
        *checks,
        "    ++count;",
        "  }",
        f"  return wrong + (count != {len(ys[0])});",
        "}",
        "#endif",
    ]
    return "\n".join(lines)


def _one_step(call: str, outputs: int, skips_outputs: bool) -> list[str]:
    if not skips_outputs:
        return [f"    {call};"]
    return [f"    if (!{call}) continue;", f"    if (count == {outputs}) return wrong + 1;"]
