"""Fourier transforms of any length, as a few products with small matrices. A complex array is a pair of real ones.

A length n = r m is split as Cooley and Tukey split it: transforms of length r, a factor for each element, and then
transforms of length m. Each stage leaves its digit of the frequency ahead of those that are done (Stockham's order),
so nothing is ever transposed. With r about the width of a vector, a stage is one dense product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.decompositions.complex import Pair, multiply
from funcrnn.values import ceil_div, round_up

_RADIX = 16  # One vector of float32 with AVX-512.
_LONGEST_IN_ONE_STAGE = 32  # Two stages of under 8 points would leave most lanes empty.
_LARGEST_PRIME = 128  # A stage takes 4 r products a point, and Bluestein's two longer transforms about 1,000.


def fft(a: Any, *, fft_type: Any, fft_lengths: Sequence[int]) -> Any:
    """As `lax.fft`."""
    kind, (*others, length) = fft_type.name, fft_lengths
    sign = 1 if kind in ("IFFT", "IRFFT") else -1
    scale = 1 / math.prod(fft_lengths) if sign > 0 else 1

    def along_the_others(parts: Sequence[Array]) -> Sequence[Array]:
        for axis, size in enumerate(others, -len(fft_lengths)):
            parts = _transform([part.swapaxes(axis, -1) for part in parts], size, sign)
            parts = [part.swapaxes(axis, -1) for part in parts]
        return parts

    if kind == "RFFT":
        return along_the_others(_transform([a], length, sign, kept=length // 2 + 1))
    if kind != "IRFFT":
        return along_the_others(_transform(a, length, sign, scale=scale))
    # A frequency stands for its mirror image too, unless it is its own.
    frequencies = np.arange(length // 2 + 1)
    is_own_image = (frequencies == 0) | (2 * frequencies == length)
    real, imaginary = along_the_others(a)
    doubled = [jnp.where(is_own_image, real, 2 * real), jnp.where(is_own_image, 0, 2 * imaginary)]
    return _transform(doubled, length, sign, scale=scale, real_only=True)[0]


def _transform(
    parts: Sequence[Array], length: int, sign: int, kept: int = 0, scale: float = 1, real_only: bool = False
) -> Sequence[Array]:
    """The first `kept` frequencies, or all, along the last axis. What is missing of `parts` counts as zeros."""
    kept, radices = kept or length, _radices(length)
    if max(radices) > _LARGEST_PRIME:
        return _as_convolution(parts, length, sign, kept, scale)
    batch, left, done = parts[0].shape[:-1], length, 1
    for radix in radices:
        left //= radix
        digits = ceil_div(parts[0].shape[-1], left * done)
        x = jnp.stack([_padded(part, digits * left * done) for part in parts], -2)
        x = x.reshape(*batch, len(parts), digits, left, done)
        if left > 1:
            y = _stage(x, _roots(digits, radix, radix, sign))
            y = multiply(y, _pair(_roots(left, radix, left * radix, sign)[:, :, None], y[0]))
        else:
            y = _stage(x, scale * _roots(digits, ceil_div(kept, done), radix, sign), real_only)
        parts, done = [part.reshape(*batch, -1) for part in y], done * radix
    return [part[..., :kept] for part in parts]


def _stage(x: Array, roots: np.ndarray, real_only: bool = False) -> list[Array]:
    """From (..., part, digit, left, done) to parts of (..., left, frequency, done)."""
    cosines, sines = np.real(roots), np.imag(roots)
    matrix = np.array([[cosines, sines], [-sines, cosines]], x.dtype)  # (part, part out, digit, k)
    matrix, summed = matrix[: x.shape[-4], : 1 if real_only else 2], (x.ndim - 4, x.ndim - 3)
    # The last axis of a product fills the vectors, so it must be a long one.
    if x.shape[-1] == 1:
        y = lax.dot_general(x, matrix, ((summed, (0, 2)), ((), ())), "highest")
        return [part.swapaxes(-1, -2) for part in jnp.unstack(y, axis=-2)]
    y = lax.dot_general(matrix, x, (((0, 2), summed), ((), ())), "highest")
    return [jnp.moveaxis(part, 0, -2) for part in jnp.unstack(y)]


def _as_convolution(parts: Sequence[Array], length: int, sign: int, kept: int, scale: float) -> Sequence[Array]:
    """Bluestein's way: with j k = (j² + k² - (k - j)²) / 2, a transform is a convolution, which may be longer."""
    longer = _smooth_length(2 * length - 1)
    chirp = np.exp(sign * 1j * np.pi / length * (np.arange(length) ** 2 % (2 * length)))
    kernel = np.concatenate([chirp, np.zeros(longer - 2 * length + 1), chirp[:0:-1]]).conj()

    x = parts if len(parts) == 2 else (parts[0], jnp.zeros_like(parts[0]))
    x = _transform(multiply(list(x), _pair(chirp[: x[0].shape[-1]], x[0])), longer, -1)
    x = _transform(multiply(list(x), _pair(np.fft.fft(kernel) / longer, x[0])), longer, 1, kept)
    return multiply(list(x), _pair(scale * chirp[:kept], x[0]))


def _radices(length: int) -> list[int]:
    """Factors whose product is the length: as large as `_RADIX` allows, or else prime."""
    if length <= _LONGEST_IN_ONE_STAGE:
        return [length]
    small = next((r for r in range(_RADIX, 1, -1) if length % r == 0), None)
    radix = small or next((r for r in range(_RADIX, math.isqrt(length) + 1) if length % r == 0), length)
    return [radix] if radix == length else [radix, *_radices(length // radix)]


def _smooth_length(least: int) -> int:
    """A power of two times a number up to `_RADIX`."""
    unit = 1 << max(least.bit_length() - _RADIX.bit_length() + 1, 0)
    return round_up(least, unit)


def _roots(rows: int, columns: int, order: int, sign: int) -> np.ndarray:
    """Powers of a root of unity, whose zeros are exact."""
    roots = np.exp(sign * 2j * np.pi / order * (np.outer(range(rows), range(columns)) % order))
    real, imaginary = (np.where(abs(part) < 1e-15, 0, part) for part in (np.real(roots), np.imag(roots)))
    return real + 1j * imaginary


def _pair(numbers: np.ndarray, like: Array) -> Pair:
    return [jnp.asarray(part.astype(like.dtype)) for part in (np.real(numbers), np.imag(numbers))]


def _padded(a: Array, length: int) -> Array:
    return jnp.pad(a, [*[(0, 0)] * (a.ndim - 1), (0, length - a.shape[-1])]) if length > a.shape[-1] else a
