"""Random row programs, and ways to run one."""

import jax
import jax.numpy as jnp
import numpy as np

from funcrnn.engine.program import rows as ir
from funcrnn.engine.targets import cpu
from funcrnn.engine.targets.cpu.tuning import Tuning
from tests.engine import rows_oracle
from tests.support import assert_close

FLOAT32, FLOAT64, BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(bool)
NARROW = (np.dtype(jnp.bfloat16), np.dtype(np.float16))


def compiled(program, operands, tuned=None):
    """The program as a function of no arguments."""
    rows, steps, *arrays = operands
    function = jax.jit(lambda arrays: cpu.run(program, ir.Operands(rows, steps, *arrays), tuned))
    return lambda: jax.tree.map(np.asarray, function(arrays))


def assert_matches_reference(program, operands, tuned=None):
    with jax.enable_x64(program.dtype == FLOAT64):
        actual, expected = compiled(program, operands, tuned)(), rows_oracle.run(program, operands)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want, {8: 1e-12, 4: 3e-5, 2: 1e-2, 1: 0}[got.dtype.itemsize])


def random_tuning(rng, rows):
    groups, rows_at_once = (int(rng.integers(1, most + 1)) for most in (min(rows, 3), rows))
    block_rows = rows_at_once + int(rng.choice([0, 3, 4 * rows, 250]))
    pipelined, *packs, hoist, lean_loop = (rng.random(5) < [0.3, 0.6, 0.6, 0.5, 0.3]).tolist()
    members, tile_columns = int(rng.choice([1, 1, 2, 3, 4])), int(rng.choice([1, 1000, 3000, 30_000]))
    return Tuning(groups, members, pipelined, rows_at_once, block_rows, tile_columns, *packs, hoist, lean_loop)


class RandomProgram:
    """Values of a few widths, wired at random. Every operation is continuous and tame, so rounding cannot grow."""

    def __init__(self, rng, rows, steps, widths, dtype=FLOAT32, size=25, masked=False):
        self.rng, self.widths, self.dtype = rng, widths, dtype
        self.values, self.streams = [], []
        self.operands = ir.Operands(rows, steps, [], [], [], [], [])
        self.mask = self._draw_mask() if masked else np.ones((rows, steps), bool)
        for leaf in (self._stream, self._state, self._context, self._vector):
            for _ in range(rng.integers(0, 4)):
                leaf(self._pick(widths))
        self._add(ir.Literal(0.75))
        growers = [self._map] * 4 + [self._affine] * 2 + [self._concat, self._reduce, self._select]
        for _ in range(size):
            self._pick(growers)(self._pick(widths))
        next_states = tuple(self._next_state(state.shape[1]) for state in self.operands.states)
        outputs = tuple(self._output(self._pick(widths)) for _ in range(rng.integers(1, 4)))
        sums = tuple(term for _ in range(rng.integers(0, 3)) for term in self._sums())
        if masked:
            self._store(self.mask[..., None])
        active = len(self.streams) - 1 if masked else None
        values, streams = tuple(self.values), tuple(self.streams)
        self.program = ir.Program(dtype, values, streams, next_states, outputs, sums, self._chance(0.5), active)

    def _pick(self, options):
        return options[self.rng.integers(len(options))]

    def _chance(self, probability):
        return bool(self.rng.random() < probability)

    def _normal(self, *shape):
        return self.rng.standard_normal(shape, self.dtype)

    def _draw_mask(self):
        rows, steps, *_ = self.operands
        lengths = self.rng.integers(0, steps + 1, (rows, 1))
        return (np.arange(steps) < lengths) & (self.rng.random((rows, steps)) < self._pick([1, 1, 0.6, 0.6, 0]))

    def _add(self, value):
        self.values.append(value)
        return ir.Span(len(self.values) - 1, 0, value.width)

    def _leaf(self, kind, arrays, array):
        arrays.append(array)
        return self._add(kind(len(arrays) - 1, array.shape[-1]))

    def _store(self, array):
        self.streams.append(ir.Stream(array.shape[-1], array.dtype, self._chance(0.5)))
        return self._leaf(
            ir.Input, self.operands.streams, array.swapaxes(0, 1) if self.streams[-1].time_major else array
        )

    def _stored_type(self):
        return self._pick([self.dtype] * 6 + [FLOAT32, *NARROW])

    def _stream(self, width):
        array = np.where(self.mask[..., None], self._normal(*self.mask.shape, width), np.nan)
        return self._store(array.astype(self._stored_type()))

    def _state(self, width):
        return self._leaf(ir.Carried, self.operands.states, self._normal(self.operands.rows, width))

    def _context(self, width):
        return self._leaf(ir.Context, self.operands.contexts, self._normal(self.operands.rows, width))

    def _vector(self, width):
        return self._leaf(ir.Vector, self.operands.vectors, self._normal(width))

    def _span(self, width, may_repeat=True):
        """Most often the whole of a recent value, since that is what the optimisations look for."""
        whole = [i for i, value in enumerate(self.values) if value.width == width]
        if whole and self._chance(0.75):
            return ir.Span(self._pick(whole[-2:] if self._chance(0.5) else whole), 0, width)
        if may_repeat and self._chance(0.4):
            index = int(self.rng.integers(len(self.values)))
            return ir.Span(index, int(self.rng.integers(self.values[index].width)), width, True)
        if not (wide := [i for i, value in enumerate(self.values) if value.width >= width]):
            return self._stream(width)
        index = self._pick(wide)
        return ir.Span(index, int(self.rng.integers(self.values[index].width - width + 1)), width)

    def _apply(self, operation, *operands):
        return self._add(ir.Map(operation, operands, operands[0].width))

    def _map(self, width, depth=2):
        def operand():
            return self._map(width, depth - 1) if depth and self._chance(0.4) else self._span(width)

        if self._chance(0.3):
            return self._apply(self._pick(["tanh", "logistic", "neg", "abs"]), operand())
        result = self._apply(self._pick(["add", "add", "sub", "mul", "mul", "max"]), operand(), operand())
        return self._apply("tanh", result) if depth == 2 else result

    def _select(self, width):
        which = self._store(self.rng.random((*self.mask.shape, self._pick([1, width]))) < 0.5)
        return self._apply(
            "select", ir.Span(which.value, 0, width, which.width == 1), self._span(width), self._span(width)
        )

    def _product(self, width):
        operand, transposed = self._span(self._pick(self.widths), may_repeat=False), self._chance(0.4)
        matrix = (0.5 * self._normal(operand.width, width) / operand.width**0.5).astype(self._stored_type())
        self.operands.matrices.append(matrix.T if transposed else matrix)
        return self._add(ir.Product(operand, len(self.operands.matrices) - 1, transposed, width))

    def _affine(self, width):
        total = self._product(width)
        for _ in range(self._pick([0, 1, 2, 2, 6])):
            terms = [total, self._product(width) if self._chance(0.6) else self._span(width)]
            total = self._apply("add", *terms[:: self._pick([1, -1])])
        return total

    def _concat(self, width):
        first = self._pick([w for w in [*self.widths, 1] if w < width] or [width])
        pieces = [self._map(w) if self._chance(0.5) else self._span(w) for w in (first, width - first) if w]
        return self._add(ir.Concat(tuple(pieces), width))

    def _reduce(self, width):
        terms = self._map(width, depth=0) if self._chance(0.5) else self._span(width, may_repeat=False)
        return self._apply("tanh", self._add(ir.Reduce(self._pick(ir.REDUCTIONS), terms)))

    def _next_state(self, width):
        return self._pick([self._span, self._map, self._concat, self._product])(width)

    def _output(self, width):
        return ir.Stream(width, self._stored_type(), self._chance(0.5)), self._span(width)

    def _sums(self):
        right, *lefts = (self._span(self._pick(self.widths), may_repeat=False) for _ in range(3))
        return [ir.Sum(left, right) for left in (*lefts, None) if self._chance(0.6)]
