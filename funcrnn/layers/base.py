"""What every built-in layer has in common: frozen settings, a name and a short repr."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any, ClassVar, TypeVar, dataclass_transform

from funcrnn.cell import Cell, Layer
from funcrnn.display import describe

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def settings(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass that keeps the repr of `Builtin`, and explains one argument too many."""
    made: Any = dataclasses.dataclass(frozen=True, repr=False)(cls)
    init, positional = made.__init__, made.__match_args__

    @functools.wraps(init)
    def checked(self: Builtin, *arguments: Any, **keywords: Any) -> None:
        if len(arguments) > len(positional):
            raise TypeError(
                f"{self.constructor} takes {', '.join(positional) or 'no setting'} by position; "
                f"received {describe(arguments)}. {self.advice_on_arguments}"
            )
        init(self, *arguments, **keywords)

    made.__init__ = checked
    return made


@settings
class Builtin(Layer):
    """A layer that prints as the call that makes it, leaving out the defaults."""

    advice_on_arguments: ClassVar[str] = "Other settings go by keyword, and `init` reads the input's width by itself."

    @property
    def constructor(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower().lstrip("_")

    @property
    def kind(self) -> str:
        return self.constructor

    @property
    def arity(self) -> tuple[int, int | None]:
        """The fewest and the most inputs that a graph may wire to this layer."""
        return 1, 1

    def __repr__(self) -> str:
        given = [(field, getattr(self, field.name)) for field in dataclasses.fields(self) if field.repr]
        required = [shown(value) for field, value in given if field.default is dataclasses.MISSING]
        changed = [
            f"{field.name}={shown(value)}"
            for field, value in given
            if field.default is not dataclasses.MISSING and value != field.default
        ]
        return f"{self.constructor}({', '.join(required + changed)})"

    def _settle(self, **values: Any) -> None:
        """Puts settings in their normal form, from `__post_init__`."""
        for name, value in values.items():
            object.__setattr__(self, name, value)


class Stateless(Builtin, Cell):
    """A built-in cell whose state is None."""


def shown(value: Any) -> str:
    return repr(value) if isinstance(value, Layer) else getattr(value, "__name__", repr(value))
