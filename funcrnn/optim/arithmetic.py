"""RMSProp for one array.

    v ← ρv + (1 − ρ)|g|²
    a ← ρa + (1 − ρ)g                    if centered, else a = 0
    d = √(max(v − |a|², 0) + ε)          or √max(v − |a|², 0) + ε
    m ← μm + ηg/d                        "torch": m ← μm + g/d
    θ ← θ − m − ηλθ                      "torch": θ ← θ − ηm, having first added λθ to g

With Nesterov momentum the step takes ηg/d + μm in place of m.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funcrnn.optim.config import DIALECTS, RMSPropConfig


class Slots(NamedTuple):
    v: jax.Array
    a: jax.Array | None
    m: jax.Array | None


def first_slots(config: RMSPropConfig, param: jax.Array) -> Slots:
    """Slots of at least 32 bits, laid out across devices as `param` is."""
    zeros = jnp.zeros_like(param, jnp.promote_types(param.dtype, jnp.float32))
    v = (zeros if _in_two_parts(config, zeros) else zeros.real) + DIALECTS[config.dialect].first_mean_square
    return Slots(v, zeros if config.centered else None, None if is_plain_zero(config.momentum) else zeros.copy())


def update(config: RMSPropConfig, rate: Any, grad: jax.Array, param: Any, slots: Slots) -> tuple[jax.Array, Slots]:
    """What to add to `param`, and the new slots. `param` may be None where there is no weight decay."""
    if _in_two_parts(config, slots.v):
        real, imaginary = (
            update(config, rate, *jax.tree.map(part, (grad, param, slots))) for part in (jnp.real, jnp.imag)
        )
        return jax.tree.map(jax.lax.complex, real, imaginary)

    v, a, m = slots
    # Rounding the settings first gives the same bits whether they are traced or not.
    settings = (rate, config.decay, config.momentum, config.epsilon, config.weight_decay)
    eta, rho, mu, epsilon, lam = (jnp.real(jnp.asarray(setting)).astype(v.dtype) for setting in settings)
    wide = jnp.promote_types(v.dtype, jnp.complex64) if jnp.iscomplexobj(grad) else v.dtype
    torch = config.dialect == "torch"
    pull = 0 if param is None or is_plain_zero(config.weight_decay) else lam * jnp.asarray(param, wide)

    g = _squarable(grad.astype(wide) + pull if torch else grad.astype(wide))
    v = rho * v + (1 - rho) * _abs_square(g)
    a = None if a is None else rho * a + (1 - rho) * g
    variance = v if a is None else jnp.maximum(v - _abs_square(a), 0)
    d = _root(variance + epsilon) if config.epsilon_in_root else _root(variance) + epsilon
    step = _quotient(g if torch else eta * g, d)
    if m is not None:
        m = mu * m + step
        step = step + mu * m if config.nesterov else m
    return -(eta * step if torch else step + eta * pull), Slots(v, a, m)


def is_plain_zero(setting: Any) -> bool:
    """Whether a setting is zero for good. A JAX array is not: a sweep or a schedule may put another in its place."""
    return not isinstance(setting, jax.Array) and jnp.ndim(setting) == 0 and setting == 0


def _in_two_parts(config: RMSPropConfig, array: jax.Array) -> bool:
    """PyTorch treats a complex number as two real ones."""
    return config.dialect == "torch" and jnp.iscomplexobj(array)


def _squarable(g: jax.Array) -> jax.Array:
    """`g` capped so that |g|² is finite. Then v can always decay, and g/d keeps the size that it has without a cap."""
    if jnp.iscomplexobj(g):
        return jax.lax.complex(_squarable(g.real), _squarable(g.imag))
    limit = float(jnp.finfo(g.dtype).max) ** 0.5 / 2
    return jnp.clip(g, -limit, limit)


def _abs_square(x: jax.Array) -> jax.Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2


def _root(x: jax.Array) -> jax.Array:
    """√x, with a derivative of 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _quotient(x: jax.Array, d: jax.Array) -> jax.Array:
    """x/d, and no move where d is 0, as it can be with ε = 0."""
    return jnp.where(d == 0, 0, x / jnp.where(d == 0, 1, d).astype(x.dtype))
