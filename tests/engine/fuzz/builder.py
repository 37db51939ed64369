"""Writes a step line by line. Each line is run on tracers as it is written, which gives its shape and type."""

import math
import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from tests.engine.fuzz.vocabulary import NAMES

SIZES = (1, 2, 3, 5, 8, 16, 17, 33, 64, 70)
INTEGERS = ("int32", "int32", "uint8", "int8", "uint32")
LARGEST_ROW = 1200


class Value(NamedTuple):
    """A variable of the step. `shape` leaves the batch axis out. An input has no `expression`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    expression: str | None = None

    def __str__(self):
        return self.name

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def kind(self):
        return np.dtype(self.dtype).kind.replace("u", "i")


def names_in(source):
    return sorted(set(re.findall(r"\b[hxv]\d+\b", source)))


class Builder:
    """`batch` is `(rows,)` if the step is written with a batch axis, and else empty."""

    def __init__(self, random, batch, real, sizes):
        self.random, self.batch, self.real, self.sizes = random, batch, real, sizes
        self.complex = "complex64" if real == "float32" else "complex128"
        self.values, self.params = [], {}
        self.scope = {**NAMES, "p": {}}

    def chance(self, probability):
        return self.random.random() < probability

    def shape(self, rank, largest=LARGEST_ROW):
        shape = []
        for _ in range(rank):
            shape.append(self.random.choice([size for size in self.sizes if size * math.prod(shape) <= largest]))
        return tuple(self.random.sample(shape, rank))

    def input(self, name, shape, dtype):
        self.scope[name] = jnp.zeros((*self.batch, *shape), dtype)
        self.values.append(Value(name, shape, dtype))
        return self.values[-1]

    def param(self, shape, scale=0.7):
        name = f"w{len(self.params)}"
        self.params[name] = tuple(shape), scale
        self.scope["p"][name] = jnp.zeros(shape, self.real)
        return f'p["{name}"]'

    def line(self, expression):
        name = f"v{len(self.values)}"
        array = self.scope[name] = eval(expression, self.scope)
        assert array.shape[: len(self.batch)] == self.batch, expression
        self.values.append(Value(name, array.shape[len(self.batch) :], array.dtype.name, expression))
        return self.values[-1]

    def reshaped(self, value, shape):
        return value if value.shape == shape else self.line(f"{value}.reshape({(*self.batch, *shape)})")

    def resized(self, value, shape):
        """Something of this shape that depends on `value`: a product with weights, or a part or repetition of it."""
        size = math.prod(shape)
        if value.size != size:
            flat = self.reshaped(value, (value.size,))
            if value.kind == "f" and value.size * size < 20_000 and self.chance(0.5):
                value = self.line(f"{flat} @ {self.param((value.size, size), value.size**-0.5)}")
            else:
                whole = flat if size < value.size else f"jnp.tile({flat}, {-(-size // value.size)})"
                value = self.line(f"{whole}[..., {self.random.choice([f':{size}', f'-{size}:'])}]")
        return self.reshaped(value, shape)

    def converted(self, value, dtype):
        """Thresholds lie off the round numbers, on which exact results and saturated functions land."""
        kind = Value("", (), dtype).kind
        if value.dtype == dtype:
            return value
        if value.kind == kind or value.kind == "b":
            return self.line(f"{value}.astype('{dtype}')")
        if value.kind == "i":
            return self.converted(self.line(f"({value} % 7).astype('{self.real}') / 3 - 0.9"), dtype)
        if value.kind == "c":
            return self.converted(self.line(f"{value}.real - 0.6 * {value}.imag"), dtype)
        spelling = {
            "b": f"{value} > 0.13",
            "i": f"jnp.floor(5 * {value} + 0.37).astype('int32').astype('{dtype}')",
            "c": f"lax.complex({value}, jnp.cos({value}))",
        }
        return self.line(spelling[kind])

    def like(self, value, shape, dtype):
        return self.converted(self.resized(value, shape), dtype)

    def another(self, shape, dtype, besides=()):
        """Some earlier value in this shape and type, with a preference for those that already have the shape."""
        others = [value for value in self.values if value not in besides] or self.values
        fitting = [value for value in others if value.shape == shape]
        return self.like(self.random.choice(fitting if fitting and self.chance(0.8) else others), shape, dtype)
