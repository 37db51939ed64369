"""The linear recurrences with no loop over single steps, for accelerators. Sequences are (B, T, ...).

Every exponent is a plain sum of log decays, which are at most 0. None is a difference of two running sums: that
overflows under strong decay, loses the small terms beside a large one, and has no value at a cut, where one is −∞.

A state or a gradient can overflow although every input is finite, and 0 · ∞ is NaN. So where a decay is 0, as at a cut,
the value is left out and not multiplied, or an overflow in one episode would reach the others. It is left out both
before and after each product, since the backward pass meets the two in the opposite order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcrnn.cell import PyTree
from funcrnn.values import over_features

CHUNK = 64


def linear_attention(
    S: Array, q: Array, k: Array, v: Array, g: Array, beta: Array | None = None, *, cuts: Array | None = None
) -> tuple[Array, Array]:
    """S' = diag(eᵍ) S + k uᵀ and y = S'ᵀq, where u is v, or with `beta` the delta rule's β(v − (eᵍS)ᵀk).

    S is (B, heads..., K, V). The last axis of q and k is K, of v is V, of g is K or 1, and of beta is 1. An axis of
    heads along which q and k do not differ may have size 1 in them. `cuts`, (B, T), are true where g is −∞.
    """
    length, cuts = q.shape[1], None if cuts is None else over_features(cuts, q)
    q, k, v, g, beta, cuts = jax.tree.map(lambda a: jnp.moveaxis(_in_chunks(a), 2, -2), (q, k, v, g, beta, cuts))
    since_start, until_end = jnp.exp(jnp.cumsum(g, -2)), jnp.exp(_sum_of_later(g))
    sees_start, reaches_end, same_episode = _reach(cuts)
    one_decay, w = g.shape[-1] == 1, None
    if beta is not None:
        # u = v − wS within a chunk.
        sides = beta * jnp.concatenate([v, _decayed(since_start, k)], -1)
        overlaps = _only(same_episode, _scores(beta * k, k, g))
        solved = _unit_lower_solve(overlaps, sides, jnp.matmul if cuts is None else _weighted_sums)
        v, w = jnp.split(solved, [v.shape[-1]], -1)

    def carry_on(S: Array, chunk: Any) -> tuple[Array, Any]:
        k, v, w, until_end, sees_start, reaches_end, decay = chunk
        u = v if w is None else v - _read(sees_start, w, S)
        if one_decay:
            added = _only(reaches_end, k).mT @ _decayed(until_end, u)
        else:
            added = _decayed(until_end, k).mT @ _only(reaches_end, u)
        return _decayed(decay.mT, S) + added, (S, u)

    S, (starts, u) = lax.scan(carry_on, S, (k, v, w, until_end, sees_start, reaches_end, since_start[..., -1:, :]))
    if one_decay:
        from_before = _decayed(since_start, _read(sees_start, q, starts))
    else:
        from_before = _read(sees_start, _decayed(since_start, q), starts)
    scores = _only(same_episode, _scores(q, k, g))
    if cuts is not None:
        from_within = _product_over_steps(scores, u)
    else:
        # Only the delta rule's u depends on the state, and so may have overflowed at a later step.
        from_within = scores @ u if beta is None else _weighted_sums(scores, u)
    return _from_chunks(jnp.moveaxis(from_before + from_within, -2, 2), length), S


def diagonal(
    h: Array, inputs: PyTree, coefficients: Callable[[Any], tuple[Array, Array]], read: Callable[[Array, Any], Array]
) -> tuple[Array, Array]:
    """h' = eᵍ ⊙ h + b and y = read(h', inputs), where g, b = coefficients(inputs), and inputs of zero change nothing.

    Only one chunk's states exist at a time, in the backward pass too.
    """

    def compose(earlier: Any, later: Any) -> Any:
        return later[0] * earlier[0], _decayed(later[0], earlier[1]) + later[1]

    def carry_on(h: Array, chunk: PyTree) -> tuple[Array, Array]:
        g, b = coefficients(chunk)
        a, b = lax.associative_scan(compose, (jnp.exp(g), b), axis=1)
        hs = _decayed(a, h[:, None]) + b
        return hs[:, -1], read(hs, chunk)

    h, ys = lax.scan(jax.checkpoint(carry_on, prevent_cse=False), h, jax.tree.map(_in_chunks, inputs))
    return _from_chunks(ys, jax.tree.leaves(inputs)[0].shape[1]), h


def _decayed(decay: Array, value: Array) -> Array:
    is_cut = decay == 0
    return jnp.where(is_cut, 0, decay * jnp.where(is_cut, 0, value))


def _reach(cuts: Array | None) -> tuple[Array | None, Array | None, Array | None]:
    """Which steps are in their chunk's first episode, which in its last, and which pairs in the same one.

    `cuts` is (..., C, 1). None stands for all.
    """
    if cuts is None:
        return None, None, None
    episode = jnp.cumsum(cuts, -2, jnp.int32)
    return episode == 0, episode == episode[..., -1:, :], episode == episode.mT


def _only(kept: Array | None, values: Array) -> Array:
    return values if kept is None else jnp.where(kept, values, 0)


def _read(sees: Array | None, queries: Array, S: Array) -> Array:
    """`queries @ S` at the steps that see this state, and zero at the others."""
    return _only(sees, _only(sees, queries) @ S)


def _weighted_sums(weights: Array, values: Array) -> Array:
    """`weights @ values`, where a value that is not finite spoils only the sums that give it a weight."""
    finite = jnp.isfinite(values).all(-1, keepdims=True)
    spoiled = ((weights != 0) & ~finite.mT).any(-1, keepdims=True)
    return jnp.where(spoiled, jnp.nan, weights @ jnp.where(finite, values, 0))


def _product_over_steps(weights: Array, values: Array) -> Array:
    """`_weighted_sums`, whose backward pass is `_weighted_sums` too.

    A `custom_vjp` would rule out forward mode, which a linear solve with a transpose of its own does not. So the
    product is the y that solves x = values, y − weights x = 0.
    """
    return lax.custom_linear_solve(
        lambda pair: (pair[0], pair[1] - weights @ pair[0]),
        (values, jnp.zeros_like(values)),
        solve=lambda _, pair: (pair[0], pair[1] + _weighted_sums(weights, pair[0])),
        transpose_solve=lambda _, pair: (pair[0] + _weighted_sums(weights.mT, pair[1]), pair[1]),
    )[1]


def _unit_lower_solve(a: Array, sides: Array, product: Callable[[Array, Array], Array]) -> Array:
    """The x for which x + (the part of `a` below the diagonal) x = `sides`."""
    below = jnp.tril(a, -1)
    inverse = _unit_lower_inverse(lax.stop_gradient(below))
    return lax.custom_linear_solve(
        lambda x: x + below @ x,
        sides,
        solve=lambda _, b: product(inverse, b),
        transpose_solve=lambda _, b: product(inverse.mT, b),
    )


def _scores(q: Array, k: Array, g: Array) -> Array:
    """qₜ · (exp(gₛ₊₁ + … + gₜ) ⊙ kₛ) at [t, s], and 0 where s is after t. The operands are (..., C, K)."""
    size = g.shape[-2]
    if g.shape[-1] == 1:
        between = jnp.cumsum(jnp.tril(jnp.broadcast_to(g, (*g.shape[:-1], size)), -1), -2)
        return jnp.tril(_decayed(jnp.exp(between), q @ k.mT))
    # With a decay for each key, a block is a product only if its decays are split at a step that lies between its
    # keys and its queries. So the triangle is built by doubling: two small ones, and the square under the first.
    blocks, half = (q * k).sum(-1)[..., None, None], 1
    while half < size:
        (_, late_q), (early_k, _), (early_g, late_g) = (
            jnp.unstack(a.reshape(*a.shape[:-2], -1, 2, half, a.shape[-1]), axis=-3) for a in (q, k, g)
        )
        square = (late_q * jnp.exp(jnp.cumsum(late_g, -2))) @ (early_k * jnp.exp(_sum_of_later(early_g))).mT
        early, late = jnp.unstack(blocks.reshape(*blocks.shape[:-3], -1, 2, half, half), axis=-3)
        blocks, half = jnp.block([[early, jnp.zeros_like(square)], [square, late]]), 2 * half
    return blocks.squeeze(-3)


def _unit_lower_inverse(a: Array) -> Array:
    """The inverse of I + the part of `a` below the diagonal, by halves.

    A power series would overflow where keys repeat. On a CPU, two batches of `triangular_solve` at once can deadlock.
    """
    half = a.shape[-1] // 2
    if not half:
        return jnp.ones_like(a)
    early, late = jnp.split(_unit_lower_inverse(jnp.concatenate([a[..., :half, :half], a[..., half:, half:]])), 2)
    square = jnp.matmul(late, jnp.matmul(a[..., half:, :half], early, precision="highest"), precision="highest")
    return jnp.block([[early, jnp.zeros_like(square)], [-square, late]])


def _sum_of_later(g: Array) -> Array:
    later = jnp.concatenate([g[..., 1:, :], jnp.zeros_like(g[..., :1, :])], -2)
    return lax.cumsum(later, g.ndim - 2, reverse=True)


def _in_chunks(a: Array) -> Array:
    """(B, T, ...) as (chunks, B, C, ...), with zeros after the end. C is a power of two."""
    size = min(CHUNK, 1 << (a.shape[1] - 1).bit_length())
    a = jnp.pad(a, [(0, 0), (0, -a.shape[1] % size), *[(0, 0)] * (a.ndim - 2)])
    return a.reshape(a.shape[0], a.shape[1] // size, size, *a.shape[2:]).swapaxes(0, 1)


def _from_chunks(a: Array, length: int) -> Array:
    return lax.collapse(a.swapaxes(0, 1), 1, 3)[:, :length]
