"""Row programs written out by hand, each with random operands."""

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.targets.cuda.rows import program as ir


class Builder:
    """Collects a program's values, and draws an array for each thing that it reads."""

    def __init__(self, rows, steps, dtype=np.float32, stored=None, precise=True):
        self.rows, self.steps, self.precise = rows, steps, precise
        self.dtype, self.stored = np.dtype(dtype), np.dtype(stored or dtype)
        self.values, self.stream_types = [], []
        self.operands = ir.Operands(rows, steps, [], [], [], [], [])
        self.rng = np.random.default_rng(0)

    def add(self, value):
        self.values.append(value)
        return ir.Span(len(self.values) - 1, 0, value.width)

    def stream(self, width, time_major=False, array=None):
        array = self._normal(self.rows, self.steps, width).astype(self.stored) if array is None else array
        self.stream_types.append(ir.Stream(width, array.dtype, time_major))
        return self._read(ir.Input, self.operands.streams, array.swapaxes(0, 1) if time_major else array)

    def state(self, width):
        return self._read(ir.Carried, self.operands.states, self._normal(self.rows, width))

    def context(self, width):
        return self._read(ir.Context, self.operands.contexts, self._normal(self.rows, width))

    def vector(self, width):
        return self._read(ir.Vector, self.operands.vectors, self._normal(width))

    def map(self, operation, *operands):
        spans = [span if isinstance(span, ir.Span) else self.add(ir.Literal(span)) for span in operands]
        width = max(span.width for span in spans)
        return self.add(ir.Map(operation, tuple(repeat(span, width) for span in spans), width))

    def concat(self, *pieces):
        return self.add(ir.Concat(pieces, sum(piece.width for piece in pieces)))

    def product(self, operand, width, transposed=False):
        matrix = (0.7 * self._normal(operand.width, width) / operand.width**0.5).astype(self.stored)
        self.operands.matrices.append(matrix.T if transposed else matrix)
        return self.add(ir.Product(operand, len(self.operands.matrices) - 1, transposed, width, self.precise))

    def finish(self, next_states, outputs, *, reverse=False, masked=False):
        """With `masked`, a third of the steps are inactive and hold NaN."""
        active = self._mask() if masked else None
        written = tuple((ir.Stream(span.width, self.stored, n % 2 == 1), span) for n, span in enumerate(outputs))
        streams = tuple(self.stream_types)
        return ir.Program(
            self.dtype, tuple(self.values), streams, tuple(next_states), written, reverse, active
        ), self.operands

    def _mask(self):
        mask = self.rng.random((self.rows, self.steps, 1)) < 0.67
        for array, stream in zip(self.operands.streams, self.stream_types, strict=True):
            (array.swapaxes(0, 1) if stream.time_major else array)[~mask[..., 0]] = np.nan
        self.stream(1, array=mask)
        return len(self.stream_types) - 1

    def _normal(self, *shape):
        return self.rng.standard_normal(shape, self.dtype)

    def _read(self, kind, arrays, array):
        arrays.append(array)
        return self.add(kind(len(arrays) - 1, array.shape[-1]))


def repeat(span, width):
    return span if span.width == width else ir.Span(span.value, span.start, width, repeated=True)


def columns(span, start, width):
    return ir.Span(span.value, span.start + start, width)


def split(span, count):
    return [columns(span, n * span.width // count, span.width // count) for n in range(count)]


def matrices_of(operands):
    return tuple(jax.ShapeDtypeStruct(matrix.shape, matrix.dtype) for matrix in operands.matrices)


def normalized(b, x):
    centered = b.map("sub", x, b.map("mul", b.add(ir.Reduce("add", x)), 1 / x.width))
    variance = b.map("mul", b.add(ir.Reduce("add", b.map("mul", centered, centered))), 1 / x.width)
    return b.map("mul", b.map("mul", centered, b.map("rsqrt", b.map("add", variance, 1e-3))), b.vector(x.width))


def lstm(b, width, norm=lambda b, x: x, **how):
    h, c = b.state(width), b.state(width)
    i, f, g, o = split(b.map("add", b.stream(4 * width), norm(b, b.product(h, 4 * width))), 4)
    i, f, g, o = b.map("logistic", i), b.map("logistic", f), b.map("tanh", g), b.map("logistic", o)
    new_c = b.map("add", b.map("mul", f, c), b.map("mul", i, g))
    new_h = b.map("mul", o, b.map("tanh", norm(b, new_c)))
    return b.finish([new_h, new_c], [new_h, b.concat(i, f, g, o), c], **how)


def layer_norm_lstm(b, width, **how):
    return lstm(b, width, normalized, **how)


def lstm_backward(b, width, **how):
    """The shape of an LSTM's backward step: many streams, and a transposed product of a concatenation."""
    dh, dc = b.map("add", b.state(width), b.stream(width)), b.state(width)
    gates = [b.map("logistic", gate) for gate in split(b.stream(4 * width, time_major=True), 4)]
    dc = b.map("add", dc, b.map("mul", b.map("mul", dh, gates[3]), b.map("tanh", b.stream(width))))
    dz = b.concat(*(b.map("mul", b.map("mul", gate, b.map("sub", 1.0, gate)), dc) for gate in gates))
    return b.finish([b.product(dz, width, transposed=True), b.map("mul", dc, gates[1])], [dz], reverse=True, **how)


def gru_before(b, width, **how):
    """Two products, the second of which waits for the first."""
    h, x = b.state(width), b.stream(3 * width, time_major=True)
    r, z = split(b.map("logistic", b.map("add", columns(x, 0, 2 * width), b.product(h, 2 * width))), 2)
    n = b.map("tanh", b.map("add", columns(x, 2 * width, width), b.product(b.map("mul", r, h), width)))
    new = b.map("add", n, b.map("mul", z, b.map("sub", h, n)))
    return b.finish([new], [new], **how)


def elementwise(b, width, **how):
    """No product and no reduction, so blocks never meet. The two states swap."""
    first, second = b.state(width), b.state(width)
    new = b.map("add", b.map("mul", first, b.map("logistic", b.stream(width))), b.context(width))
    return b.finish([second, new], [new, first], **how)


def awkward(b, width, **how):
    """Unequal widths, a scalar state, a column of a product broadcast, a delay line, and every reduction."""
    h, count, line, x = b.state(width), b.state(1), b.state(6), b.stream(width + 3)
    z = b.product(b.concat(h, repeat(count, 2), line), 2 * width + 4)
    gate = b.map("logistic", columns(z, 0, 1))
    spread = b.map("sub", b.add(ir.Reduce("max", z)), b.add(ir.Reduce("min", b.map("add", h, 5.0))))
    wide = b.map("tanh", b.map("mul", columns(z, 4, 2 * width), gate))
    mixed = b.map("add", b.product(wide, width, transposed=True), b.product(h, width))
    new = b.map("tanh", b.map("add", b.map("mul", mixed, b.map("sin", spread)), columns(x, 3, width)))
    new_line = b.concat(columns(line, 3, 3), b.map("mul", columns(z, 1, 3), b.map("cos", columns(x, 1, 1))))
    outputs = [b.concat(new, spread, repeat(gate, 3)), x, b.vector(2)]
    return b.finish([new, b.map("tanh", b.map("add", count, spread)), new_line], outputs, **how)


def every_operation(b):
    """Each operation on every pair of some ordinary and some extreme numbers. It needs one row and one step."""
    numbers = np.array(
        [0, -0.0, 1, -1, 0.3, -2.5, 3, 1e-6, -1e-20, 20, -40, 200, -200, np.inf, -np.inf, np.nan], b.dtype
    )
    left, right = (b.stream(numbers.size**2, array=grid.reshape(1, 1, -1)) for grid in np.meshgrid(numbers, numbers))
    results = [b.map(name, left) for name in ir.UNARY] + [b.map(name, left, right) for name in ir.BINARY]
    literals = [b.map("add", left, number) for number in (np.inf, -np.inf, np.nan, 0.1)]
    return b.finish([], [*results, b.map("select", left, right, 7.0), *literals])


BFLOAT16 = np.dtype(jnp.bfloat16)
