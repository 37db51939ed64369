"""What every built-in layer has in common: frozen settings, a name and a short repr."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import pkgutil
import re
from typing import Any, ClassVar, NamedTuple, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp

from funcrnn.cell import Cell, Layer
from funcrnn.display import describe
from funcrnn.layers.checks import check_sizes

T = TypeVar("T")

# What other libraries give a layer as a keyword is here a layer of its own.
_IN_PLACE_OF = {
    "activation": " Put the function after it in a stack, as in `fr.stack(fr.affine(8), jax.nn.relu)`.",
    "batch_first": " The batch axis is first, unless you pass `time_major=True` to `fr.unroll`.",
    "bidirectional": " Wrap it in `fr.bidirectional`.",
    "dropout": " Put `fr.dropout(rate)` beside it in `fr.stack`.",
    "num_layers": " Put several layers in `fr.stack`.",
    "recurrent_dropout": " Wrap it in `fr.recurrent_dropout`.",
    "return_sequences": " A layer gives every step. For only the last, put `fr.last()` after it in `fr.stack`.",
}

STORABLE: dict[str, Any] = {}


def storable(part: T) -> T:
    """Lets a saved file name this function, or this dataclass, as a layer's setting. Layers need no mark."""
    STORABLE[cast(Any, part).__name__] = part
    return part


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def settings(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass that keeps the repr of `Builtin`, and explains an argument that it does not take."""
    made: Any = dataclasses.dataclass(frozen=True, repr=False)(cls)
    init, positional = made.__init__, made.__match_args__
    names = [field.name for field in dataclasses.fields(made) if field.repr]
    accepted = inspect.signature(init).parameters.keys()

    @functools.wraps(init)
    def checked(self: Builtin, *arguments: Any, **keywords: Any) -> None:
        if len(arguments) > len(positional):
            raise TypeError(
                f"{self.constructor} takes {', '.join(positional) or 'no setting'} by position; "
                f"received {describe(arguments)}. {self.advice_on_arguments}"
            )
        if unknown := sorted(keywords.keys() - accepted):
            raise TypeError(
                f"{self.constructor} has no setting {unknown[0]!r}; it has {', '.join(names) or 'none'}."
                + _IN_PLACE_OF.get(unknown[0], "")
            )
        init(self, *arguments, **keywords)

    made.__init__ = checked
    return made


@settings
class Builtin(Layer):
    """A layer that prints as the call that makes it, leaving out the defaults."""

    # Set by `fr.freeze`: patterns of the parameters that do not train, or with "!" first of those that do after all.
    frozen: tuple[str, ...] = dataclasses.field(default=(), kw_only=True, repr=False)

    never_trained: ClassVar[Any] = ()  # the names of parameters, such as statistics, that no `freeze` sets free
    advice_on_arguments: ClassVar[str] = "Other settings go by keyword, and `init` reads the input's width by itself."
    arity: ClassVar[Any] = 1, 1  # the fewest and the most inputs that a graph may wire to it; None is no limit
    input_names: ClassVar[Any] = ()  # by which a wire may name them
    sizes: ClassVar[tuple[str, ...]] = ()  # the settings that must be counts
    made_by: ClassVar[str] = ""  # the public name, where it is not the class's in snake case

    def __post_init__(self) -> None:
        check_sizes(self, **{name: getattr(self, name) for name in self.sizes})
        if not isinstance(self.frozen, tuple) or not all(isinstance(rule, str) for rule in self.frozen):
            raise TypeError(f"{self.constructor}: `frozen` is a tuple of patterns. Set it with `fr.freeze(layer)`.")
        if (dtype := vars(self).get("dtype")) is not None:
            if not jnp.issubdtype(dtype, jnp.floating):
                raise TypeError(f"{self.constructor}: `dtype` must be a floating-point type; received {dtype!r}.")
            self._settle(dtype=jnp.dtype(dtype).name)

    @property
    def constructor(self) -> str:
        return self.made_by or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower().lstrip("_")

    @property
    def kind(self) -> str:
        return self.constructor

    def __repr__(self) -> str:
        given = [(field, getattr(self, field.name)) for field in dataclasses.fields(self) if field.repr]
        required = [shown(value) for field, value in given if field.default is dataclasses.MISSING]
        changed = [
            f"{field.name}={shown(value)}"
            for field, value in given
            if field.default is not dataclasses.MISSING and value != field.default
        ]
        return f"{self.constructor}({', '.join(required + changed)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: _by_name(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            self._settle(**{name: pkgutil.resolve_name(value.name) if isinstance(value, JaxFunctionName) else value})

    def _settle(self, **values: Any) -> None:
        """Puts settings in their normal form, from `__post_init__`."""
        for name, value in values.items():
            object.__setattr__(self, name, value)


class Stateless(Builtin, Cell):
    """A built-in cell whose state is None."""


class JaxFunctionName(NamedTuple):
    """Stands for a function such as `jnp.tanh` in a pickle or a copy, which would otherwise make an unequal one."""

    name: str


def _by_name(value: Any) -> Any:
    for module in (jax.nn, jnp, jax.lax) if callable(value) else ():
        if name := next((name for name, function in vars(module).items() if function is value), None):
            return JaxFunctionName(f"{module.__name__}:{name}")
    return value


def shown(value: Any) -> str:
    return repr(value) if isinstance(value, Layer) else getattr(value, "__name__", repr(value))
