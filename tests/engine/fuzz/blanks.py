"""Fills in a template: `{name}` is the attribute of `Blanks`, and `<<a;b>>` is a or b."""

import math
import re
from functools import cached_property

from tests.engine.fuzz.builder import INTEGERS, names_in


def fill(builder, template, operand, per_row):
    """The template's expression. With `per_row` it is written for one row, and mapped over the batch."""
    blanks = Blanks(builder, operand, () if per_row else builder.batch)
    text = re.sub(r"<<(.*?)>>", lambda choices: builder.random.choice(choices[1].split(";")), template)
    text = text.format_map(blanks)
    names = ", ".join(names_in(text))
    return f"jax.vmap(lambda {names}: {text})({names})" if per_row and builder.batch else text


class Blanks:
    """A blank is drawn when it is first read, and is the same wherever it occurs in one template."""

    def __init__(self, builder, operand, batch):
        self.builder, self.random, self.batch = builder, builder.random, batch
        self.v, self.real, self.shape = operand, repr(builder.real), (*batch, *operand.shape)
        self.rank, self.axes = len(self.shape), list(range(len(batch), len(self.shape)))
        self.integer = operand.dtype if operand.kind == "i" else self.random.choice(INTEGERS)
        if self.axes:
            self.axis = self.random.choice(self.axes)
            self.to, self.n = ":, " * self.axis, self.shape[self.axis]  # `v[{to}0]` indexes that axis
            self.k, self.place = self.random.randint(1, min(self.n, 4)), self.random.randrange(self.n)
            self.some_axes = tuple(sorted(self.random.sample(self.axes, self.random.randint(1, len(self.axes)))))
            self.order = (*range(len(batch)), *self.random.sample(self.axes, len(self.axes)))
            self.count = math.prod(self.shape[axis] for axis in self.some_axes)

    def __getitem__(self, name):
        return getattr(self, name)

    def _other(self, dtype, *besides):
        return self.builder.another(self.v.shape, dtype, (self.v, *besides))

    # The operand `v` as a real, integer, boolean and complex array; then a second array of each type.
    a = cached_property(lambda self: self.builder.converted(self.v, self.builder.real))
    i = cached_property(lambda self: self.builder.converted(self.v, self.integer))
    m = cached_property(lambda self: self.builder.converted(self.v, "bool"))
    z = cached_property(lambda self: self.builder.converted(self.v, self.builder.complex))
    u = cached_property(lambda self: self._other(self.v.dtype))
    b = cached_property(lambda self: self._other(self.builder.real, self.a))
    j = cached_property(lambda self: self._other(self.integer, self.i))
    flag = cached_property(lambda self: self._other("bool"))
    y = cached_property(lambda self: self._other(self.builder.complex, self.z))

    # The operand within a domain. `exact` holds eighths, on which 16-bit rounding and overflow are the same anywhere.
    unit = cached_property(lambda self: self.builder.line(f"0.9 * jnp.tanh({self.a})"))
    positive = cached_property(lambda self: self.builder.line(f"1.4 + jnp.tanh({self.a})"))
    exact = cached_property(lambda self: self.builder.line(f"jnp.floor(8 * {self.unit} + 0.37) / 8"))

    # Parameters: one that broadcasts against the operand, a scalar, and a square matrix for its last axis.
    w = cached_property(lambda self: self.builder.param(self.shape[self.random.randint(0, self.rank) :]))
    scalar = cached_property(lambda self: self.builder.param(()))
    square = cached_property(lambda self: self.builder.param(self.shape[-1:] * 2, self.shape[-1] ** -0.5))

    # Computed indices, some of them out of range.
    index = cached_property(lambda self: self._indices(()))
    indices = cached_property(lambda self: self._indices((self.k,)))
    index_each = cached_property(lambda self: self._indices(self.v.shape))

    def _indices(self, shape):
        source = self.builder.another(shape, "int32")
        return self.builder.line(f"{source} * 5 % {self.n + 5} - 2")

    @cached_property
    def places(self):
        """`k` constant indices, which may repeat or be negative, and are sometimes out of range."""
        reach = self.n + 2 * self.builder.chance(0.3)
        return f"np.array({[self.random.randrange(-reach, reach) for _ in range(self.k)]})"

    @cached_property
    def distinct(self):
        """`k` constant indices that differ even when clipped: XLA leaves the order of writes to one place open."""
        places = self.random.sample(range(self.n), self.k)
        shifts = [self.random.choice([0, -self.n, 2 * (place == self.n - 1)]) for place in places]
        return f"np.array({[place + shift for place, shift in zip(places, shifts, strict=True)]})"

    @cached_property
    def part(self):
        return f"{self.u}[{self.to}:{self.k}]"

    @cached_property
    def real_part(self):
        return f"{self.b}[{self.to}:{self.k}]"

    @cached_property
    def padding(self):
        def widths(size):
            low = self.random.randint(-min(2, size - 1), 2)
            return low, self.random.randint(-min(2, size - 1 + min(low, 0)), 2), self.random.choice([0, 0, 1, 2])

        return [widths(size) if axis in self.some_axes else (0, 0, 0) for axis, size in enumerate(self.shape)]

    @cached_property
    def window(self):
        return tuple(self.random.randint(1, n) if axis in self.axes else n for axis, n in enumerate(self.shape))

    @cached_property
    def corner(self):
        return tuple(self.random.randint(-1, n) if axis in self.axes else 0 for axis, n in enumerate(self.shape))

    @cached_property
    def new_shape(self):
        return (*self.batch, *self.random.sample(self.v.shape, len(self.v.shape)))

    @cached_property
    def window_gather(self):
        """The arguments of `lax.gather` for two windows along the axis, with the axis that counts them put anywhere."""
        counted = self.random.randint(len(self.batch), self.rank)
        offsets = tuple(axis for axis in range(self.rank + 1) if axis != counted)
        sizes = tuple(self.k if axis == self.axis else size for axis, size in enumerate(self.shape))
        starts = [[self.random.randint(0, self.n - self.k + 1)] for _ in range(2)]
        return f"np.array({starts}), lax.GatherDimensionNumbers({offsets}, (), ({self.axis},)), {sizes}"

    @cached_property
    def window_scatter(self):
        numbers = f"lax.ScatterDimensionNumbers({tuple(range(self.rank))}, (), ({self.axis},))"
        return f"np.array([{self.place}]), {self.real_part}, {numbers}"

    @cached_property
    def sliding(self):
        """The window, strides and padding of `lax.reduce_window`, along the axis."""
        window, strides = (
            tuple(own if axis == self.axis else 1 for axis in range(self.rank))
            for own in (self.k, self.random.randint(1, 3))
        )
        return f"{window}, {strides}, {self.random.choice(['SAME', 'VALID'])!r}"

    @cached_property
    def convolution(self):
        """In one or two dimensions, with any strides, padding, dilations and groups."""
        draw, groups = self.random.randint, self.random.choice([1, 1, 2, 3])
        space = [draw(5, 9) for _ in range(draw(1, 2))]
        image = self.builder.resized(self.a, (draw(1, 2), groups * draw(1, 3), *space))
        shape = groups * draw(1, 3), image.shape[1] // groups, *(draw(1, 3) for _ in space)
        kernel = self.builder.param(shape, math.prod(shape[1:]) ** -0.5)
        strides, spread, dilation = (tuple(draw(1, 2) for _ in space) for _ in range(3))
        padding = [(draw(0, 2), draw(0, 2)) for _ in space]
        return (
            f"lax.conv_general_dilated({image}, {kernel}, {strides}, {padding}, {spread}, {dilation}, None, {groups})"
        )

    # A small matrix; a symmetric positive definite one; one that needs pivoting; and a right-hand side.
    side = cached_property(lambda self: self.random.choice([1, 2, 2, 3, 3, 4, 5, 8]))
    matrix = cached_property(lambda self: self.builder.resized(self.unit, (self.side, self.side)))
    right = cached_property(lambda self: self.builder.another((self.side, self.random.randint(1, 3)), self.a.dtype))

    @cached_property
    def definite(self):
        return self.builder.line(f"{self.matrix} @ {self.matrix}.mT / {self.side} + jnp.eye({self.side})[{self._new}]")

    @cached_property
    def regular(self):
        rows = self.random.sample(range(self.side), self.side)
        return self.builder.line(f"{self.matrix} / {self.side} + 1.5 * np.eye({self.side}, dtype={self.real})[{rows}]")

    @cached_property
    def spread(self):
        """Symmetric, with eigenvalues that lie well apart."""
        steps = f"np.diag(np.arange(1, {self.side} + 1, dtype={self.real}))"
        return self.builder.line(f"({self.matrix} + {self.matrix}.mT) / (8 * {self.side}) + {steps}")

    @property
    def _new(self):
        return "None" if self.builder.batch else "..."

    shared_product = cached_property(lambda self: self._product(shared=True))
    row_product = cached_property(lambda self: self._product(shared=False))

    def _product(self, shared):
        """Any einsum of the operand with weights, or with another array of its own row."""
        own, new = "ijklmno"[: len(self.v.shape)], "xy"[: self.random.choice([0, 1, 1, 1, 2])]
        sizes = dict(zip(own + new, (*self.v.shape, *self.builder.shape(len(new), 70)), strict=True))
        roles = {letter: self.random.choice(["summed", "summed", "free", "batch"]) for letter in own}
        other, result = (
            [letter for letter in own + new if roles.get(letter) != left_out] for left_out in ("free", "summed")
        )
        self.random.shuffle(other)
        if self.builder.chance(0.4):
            self.random.shuffle(result)
        shape = tuple(sizes[letter] for letter in other)
        if max(math.prod(shape), math.prod(sizes[letter] for letter in result)) > 5000:
            return f"{self.a} * {self.b}"
        scale, row = math.prod(sizes[c] for c in own if roles[c] == "summed") ** -0.5, "b" * len(self.batch)
        second = self.builder.param(shape) if shared else self.builder.another(shape, self.a.dtype, [self.a])
        pair = [(row + own, self.a), ("".join(other) if shared else row + "".join(other), second)]
        (left, a), (right, b) = self.random.sample(pair, 2)
        return f"{scale:.2} * jnp.einsum('{left},{right}->{row}{''.join(result)}', {a}, {b})"
