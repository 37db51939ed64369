"""RMSProp's settings, and the dialects that fill in those left unset."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from funcrnn.values import is_traced


class RMSPropDialect(NamedTuple):
    decay: float
    epsilon: float
    epsilon_in_root: bool = True
    first_mean_square: float = 0.0


DIALECTS = {
    "tfjs": RMSPropDialect(0.9, 1e-7),
    "tf1": RMSPropDialect(0.9, 1e-10, first_mean_square=1.0),
    "keras": RMSPropDialect(0.9, 1e-7),
    "optax": RMSPropDialect(0.9, 1e-8),
    "torch": RMSPropDialect(0.99, 1e-8, epsilon_in_root=False),
}

_NOT_NEGATIVE = ("finite and not negative", lambda x: (x >= 0) & (x < np.inf))
_NUMBERS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "learning_rate": _NOT_NEGATIVE,
    "decay": ("in [0, 1)", lambda x: (x >= 0) & (x < 1)),
    "momentum": ("in [0, 1]", lambda x: (x >= 0) & (x <= 1)),
    "epsilon": _NOT_NEGATIVE,
    "weight_decay": _NOT_NEGATIVE,
}
_FLAGS = ("centered", "nesterov", "epsilon_in_root")
_TFJS_CLASSES = ("RMSProp", "RMSPropOptimizer")


@dataclasses.dataclass(frozen=True)
class RMSPropConfig:
    """RMSProp's settings: a pytree whose numbers may be traced, vmapped and differentiated, and whose flags are static.

    Attributes:
        learning_rate: η, a number or an optax schedule. The first update uses `schedule(0)`.
        decay: ρ, the weight of the past in the running means. None takes the dialect's.
        momentum: μ. A plain zero allocates no slot.
        epsilon: ε. None takes the dialect's.
        centered: Divide by the gradient's running deviation, in place of its root mean square.
        weight_decay: λ, as θ ← θ − ηλθ. The "torch" dialect adds λθ to the gradient instead.
        nesterov: Step along the momentum as it will be at the next update.
        epsilon_in_root: √(v + ε) if true, √v + ε if false. None takes the dialect's.
        dialect: Whose arithmetic and defaults: "tfjs", "tf1", "keras", "optax" or "torch".

    >>> import funcrnn as fr
    >>> config = fr.RMSPropConfig(0.01, dialect="torch")
    >>> config.decay, config.epsilon
    (0.99, 1e-08)
    >>> fr.RMSPropConfig.from_dict(config.to_dict()) == config
    True
    """

    learning_rate: ArrayLike | optax.Schedule
    _: dataclasses.KW_ONLY
    decay: ArrayLike | None = None
    momentum: ArrayLike = 0.0
    epsilon: ArrayLike | None = None
    centered: bool = False
    weight_decay: ArrayLike = 0.0
    nesterov: bool = False
    epsilon_in_root: bool | None = None
    dialect: str = "tfjs"
    _replaced: dataclasses.InitVar[Any] = None  # `dataclasses.replace` passes the config that it copies
    _unset = frozenset[str]()

    def __post_init__(self, _replaced: RMSPropConfig | None) -> None:
        if not isinstance(self.dialect, str) or self.dialect not in DIALECTS:
            raise ValueError(f"dialect must be one of {', '.join(map(repr, DIALECTS))}; got {self.dialect!r}.")
        defaults = {"momentum": 0.0, "weight_decay": 0.0, **DIALECTS[self.dialect]._asdict()}
        unset = {name for name, value in _settings(self).items() if value is None}
        unset |= set() if _replaced is None else _left_unset(_replaced, self)
        vars(self).update({name: defaults.get(name) for name in unset}, _unset=frozenset(unset))
        for name in _traceable(self):
            _check_number(name, getattr(self, name))
        for name in _FLAGS:
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} must be True or False, and cannot be traced; got {getattr(self, name)!r}.")

    def to_dict(self) -> dict[str, Any]:
        """Every setting as a plain value, ready for `json.dumps`."""
        if callable(self.learning_rate):
            raise ValueError("A schedule has no JSON form. Save the schedule's own arguments, and a number here.")
        return {name: np.asarray(value).item() for name, value in _settings(self).items()}

    def to_tfjs(self, class_name: str = "RMSProp") -> dict[str, Any]:
        """`{"className": ..., "config": ...}`, whose "config" is what TensorFlow.js's `getConfig` returns.

        TensorFlow.js before 1.2 calls the class "RMSPropOptimizer".
        """
        _check_tfjs_class(class_name)
        ours = self.to_dict()
        foreign = [name for name in ("weight_decay", "nesterov") if ours[name]]
        foreign += [f"dialect={self.dialect!r}"] if self.dialect in ("tf1", "torch") else []
        foreign += [] if self.epsilon_in_root else ["epsilon outside the root"]
        if foreign:
            raise ValueError(f"TensorFlow.js's RMSProp cannot express {' or '.join(foreign)}. Use `to_dict`.")
        config = {name: ours[name] for name in ("decay", "momentum", "epsilon", "centered")}
        return {"className": class_name, "config": {"learningRate": ours["learning_rate"], **config}}

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> RMSPropConfig:
        """Reads what `to_dict` or `to_tfjs` wrote, or what TensorFlow.js's `getConfig` returned."""
        if not isinstance(settings, Mapping):
            raise TypeError(f"Settings must be a dict, as from `json.loads`; got {type(settings).__name__}.")
        if "config" in settings:
            _check_tfjs_class(settings.get("className", settings.get("class_name")))
            return cls.from_dict(settings["config"])
        ours = {"learning_rate" if name == "learningRate" else name: value for name, value in settings.items()}
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in ours if name not in known]:
            raise ValueError(f"RMSProp has no setting {unknown[0]!r}. Its settings are {', '.join(known)}.")
        if "learning_rate" not in ours:
            raise ValueError(f"The settings need a 'learning_rate' or a 'learningRate'; got only {list(settings)}.")
        return cls(**ours)


RMSPropConfig._replaced = property(lambda config: config)  # pyright: ignore
_PARAMETERS = [*inspect.signature(RMSPropConfig).parameters.values()][:-1]
RMSPropConfig.__signature__ = inspect.Signature(_PARAMETERS)  # pyright: ignore


def _settings(config: RMSPropConfig) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def _left_unset(old: RMSPropConfig, new: RMSPropConfig) -> set[str]:
    """The settings that the old dialect filled in, and that `dataclasses.replace` only carried over."""
    names = {name for name in old._unset if getattr(new, name) is getattr(old, name)}
    # A number that the caller passed is another object. A flag is not, so there the choice is told.
    if "epsilon_in_root" in names and DIALECTS[new.dialect].epsilon_in_root != old.epsilon_in_root:
        warnings.warn(
            f"With dialect={new.dialect!r}, epsilon_in_root becomes {not old.epsilon_in_root}. Pass "
            f"`epsilon_in_root=None` to accept that, or set it to {old.epsilon_in_root} in a second `replace`.",
            stacklevel=5,
        )
    return names


def _check_tfjs_class(name: Any) -> None:
    if name not in _TFJS_CLASSES:
        raise ValueError(f"TensorFlow.js's class name must be 'RMSProp' or 'RMSPropOptimizer'; got {name!r}.")


def _check_number(name: str, value: Any) -> None:
    if is_traced(value):
        return
    if isinstance(value, bool) or not isinstance(value, int | float | np.number | np.ndarray | jax.Array):
        raise TypeError(f"{name} must be a number; got {value!r}.")
    rule, holds = _NUMBERS[name]
    if not holds(np.real(np.asarray(value)).astype(np.float64)).all():
        raise ValueError(f"{name} must be {rule}; got {value}.")


def _traceable(config: RMSPropConfig) -> tuple[str, ...]:
    return tuple(name for name in _NUMBERS if name != "learning_rate" or not callable(config.learning_rate))


def _flatten(config: RMSPropConfig) -> tuple[list[tuple[Any, Any]], Any]:
    names = _traceable(config)
    static = tuple(sorted((name, value) for name, value in _settings(config).items() if name not in names))
    return [(jax.tree_util.GetAttrKey(name), getattr(config, name)) for name in names], (names, static)


def _unflatten(structure: Any, numbers: Any) -> RMSPropConfig:
    # No checks here: JAX also builds configs out of gradients, axis numbers and placeholders.
    names, static = structure
    config = object.__new__(RMSPropConfig)
    vars(config).update([*zip(names, numbers, strict=True), *static])
    return config


jax.tree_util.register_pytree_with_keys(RMSPropConfig, _flatten, _unflatten)
