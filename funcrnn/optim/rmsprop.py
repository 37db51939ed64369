"""RMSProp over a tree of parameters: as a pure step, and as an optax transformation."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from funcrnn.cell import Params, PyTree
from funcrnn.optim import arithmetic
from funcrnn.optim.arithmetic import Slots
from funcrnn.optim.config import RMSPropConfig
from funcrnn.optim.trees import check_gradient, gradient_leaves, is_none, is_trainable
from funcrnn.values import is_traced


class RMSPropState(NamedTuple):
    """The number of updates so far, and the slots v, a and m: each a tree like the parameters, or None if unused.

    >>> import funcrnn as fr
    >>> isinstance(fr.rmsprop(0.1).init(1.0), fr.RMSPropState)
    True
    """

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mean_square: PyTree
    mean: PyTree
    momentum: PyTree


jax.export.register_namedtuple_serialization(RMSPropState, serialized_name="funcrnn.RMSPropState")


def rmsprop_init(config: RMSPropConfig, params: Params) -> RMSPropState:
    """RMSProp's state before the first step: a count, and only those slots that `config` needs.

    A slot has its parameter's shape, and is float32 for a 16-bit parameter. Integer leaves get none.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> state = fr.rmsprop_init(fr.RMSPropConfig(0.1), {"w": jnp.ones(2, jnp.bfloat16)})
    >>> state.mean_square["w"].dtype.name, state.momentum
    ('float32', None)
    """
    _check_config(config)
    leaves, structure = jax.tree.flatten(params, is_leaf=is_none)
    slots = [arithmetic.first_slots(config, jnp.asarray(leaf)) if is_trainable(leaf) else None for leaf in leaves]
    return _state_of(jnp.zeros((), jnp.int32), structure, slots)


def rmsprop_step(
    config: RMSPropConfig, params: Params, grads: PyTree, state: RMSPropState
) -> tuple[Params, RMSPropState]:
    """One step of RMSProp (Tieleman and Hinton, 2012). Returns the new parameters and the new state.

    In the default dialect, with a = 0 unless centered:

        v ← ρv + (1 − ρ)g²      a ← ρa + (1 − ρ)g      m ← μm + ηg / √(max(v − a², 0) + ε)      θ ← θ − m − ηλθ

    `grads` has the tree and the shapes of `params`. A None in it skips the parameters below it, and their slots. As in
    optax, conjugate what `jax.grad` gives for a complex parameter; `fit` does so itself.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> config, x = fr.RMSPropConfig(0.1, decay=0.95, momentum=0.1), jnp.array([1.0, 2.0])
    >>> x, state = fr.rmsprop_step(config, x, 2 * x, fr.rmsprop_init(config, x))
    >>> [round(value, 5) for value in x.tolist()]
    [0.55279, 1.55279]
    """
    _check_config(config)
    structure, updates, state = _updates(config, grads, state, params)
    pairs = zip(structure.flatten_up_to(params), updates, strict=True)
    return structure.unflatten(p if u is None else optax.apply_updates(p, u) for p, u in pairs), state


def rmsprop(
    learning_rate: ArrayLike | optax.Schedule,
    *,
    decay: ArrayLike | None = None,
    momentum: ArrayLike = 0.0,
    epsilon: ArrayLike | None = None,
    centered: bool = False,
    weight_decay: ArrayLike = 0.0,
    nesterov: bool = False,
    epsilon_in_root: bool | None = None,
    dialect: str = "tfjs",
) -> optax.GradientTransformation:
    """`rmsprop_step` as an optax transformation, with the settings of `RMSPropConfig`.

    Weight decay needs the parameters passed to `update`. The update for a None gradient is zero.

    >>> import funcrnn as fr, jax.numpy as jnp, optax
    >>> optimizer, x = optax.chain(optax.clip(1.0), fr.rmsprop(0.1, decay=0.75)), jnp.array(1.0)
    >>> updates, state = optimizer.update(2 * x, optimizer.init(x))
    >>> round(float(optax.apply_updates(x, updates)), 5)
    0.8
    """
    config = RMSPropConfig(
        learning_rate,
        decay=decay,
        momentum=momentum,
        epsilon=epsilon,
        centered=centered,
        weight_decay=weight_decay,
        nesterov=nesterov,
        epsilon_in_root=epsilon_in_root,
        dialect=dialect,
    )

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        structure, changes, state = _updates(config, updates, state, params)
        likes = structure.flatten_up_to(state.mean_square if params is None else params)
        changes = [
            jnp.zeros_like(like) if change is None and is_trainable(like) else change
            for change, like in zip(changes, likes, strict=True)
        ]
        return structure.unflatten(changes), state

    return optax.GradientTransformation(lambda params: rmsprop_init(config, params), update)


def _updates(config: RMSPropConfig, grads: PyTree, state: RMSPropState, params: Params) -> tuple[Any, list[Any], Any]:
    """The parameters' structure, the update of each leaf (None for one that is skipped), and the next state."""
    named, structure = jax.tree.flatten_with_path(state.mean_square, is_leaf=is_none)
    slots = _slots_of(config, state, structure)
    rate = _rate(config, state.count, has_params=params is not None)
    values = [None] * len(named) if params is None else _parameter_leaves(structure, params)
    updates: list[Any] = [None] * len(named)
    for i, grad in enumerate(gradient_leaves(grads, state.mean_square)):
        if grad is not None:
            check_gradient(named[i][0], grad, values[i], named[i][1])
            change, slots[i] = arithmetic.update(config, rate, grad, values[i], slots[i])
            updates[i] = change.astype(grad.dtype)
    return structure, updates, _state_of(optax.safe_increment(state.count), structure, slots)


def _rate(config: RMSPropConfig, count: jax.Array, *, has_params: bool) -> Any:
    rate = config.learning_rate(count) if callable(config.learning_rate) else config.learning_rate
    if has_params or arithmetic.is_plain_zero(config.weight_decay):
        return rate
    if _known_non_zero(config.weight_decay):
        raise ValueError("Weight decay needs the parameters: call `update(grads, state, params)`.")
    # `inject_hyperparams` traces even the default of 0. Any other value must not be dropped in silence.
    return jnp.where(config.weight_decay == 0, rate, jnp.nan)


def _known_non_zero(setting: Any) -> bool:
    return not is_traced(setting) and bool(np.any(setting))


def _parameter_leaves(structure: Any, params: Params) -> list[Any]:
    try:
        return structure.flatten_up_to(params)
    except ValueError as error:
        raise ValueError(f"The state was made for other parameters: {error}") from None


def _slots_of(config: RMSPropConfig, state: RMSPropState, structure: Any) -> list[Any]:
    if jax.tree.leaves(state.mean_square):
        if config.centered != (state.mean is not None):
            raise ValueError(f"The state was not made with centered={config.centered}. Make it with this config.")
        if state.momentum is None and _known_non_zero(config.momentum):
            raise ValueError("The state was made with momentum=0, so it has no slot for it. Make it with this config.")
    columns = [[None] * structure.num_leaves if tree is None else structure.flatten_up_to(tree) for tree in state[1:]]
    return [None if v is None else Slots(v, a, m) for v, a, m in zip(*columns, strict=True)]


def _state_of(count: Any, structure: Any, slots: list[Any]) -> RMSPropState:
    v, a, m = ([None if leaf is None else leaf[i] for leaf in slots] for i in range(3))
    optional = (structure.unflatten(column) if jax.tree.leaves(column) else None for column in (a, m))
    return RMSPropState(count, structure.unflatten(v), *optional)


def _check_config(config: Any) -> None:
    if not isinstance(config, RMSPropConfig):
        raise TypeError(f"The first argument must be an `RMSPropConfig`; got {type(config).__name__}.")
