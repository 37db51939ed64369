"""Makes a failing case smaller, one change at a time, for as long as it fails in the same way."""

import dataclasses

from tests.engine.fuzz.builder import names_in
from tests.engine.fuzz.cases import Options
from tests.engine.fuzz.check import with_options


def shrink(case, still_fails):
    for field in dataclasses.fields(Options):
        if field.name != "backend" and getattr(case.options, field.name) != field.default:
            case = _first(case, [with_options(case, **{field.name: field.default})], still_fails)
    for y in case.ys:
        case = _first(case, [dataclasses.replace(case, ys=tuple(n for n in case.ys if n != y))], still_fails)
    for line in reversed(case.lines):
        if line in case.live_lines():
            case = _first(case, _without(case, line), still_fails)
    return case


def _first(case, candidates, still_fails):
    return next(filter(still_fails, candidates), case)


def _without(case, line):
    """The case with a constant in the line's place, or an input or one of the line's operands."""
    shape = (*(() if case.by_row else case.batch), *line.shape)
    operands = [value for value in case.lines if value.name in names_in(line.expression)]
    alike = [v.name for v in (*case.state, *case.xs, *operands) if (v.shape, v.dtype) == (line.shape, line.dtype)]
    for expression in (f"noise({shape}, '{line.dtype}')", *alike):
        lines = tuple(old._replace(expression=expression) if old == line else old for old in case.lines)
        yield dataclasses.replace(case, lines=lines)
