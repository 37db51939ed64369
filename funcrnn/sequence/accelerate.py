"""`accelerate`: every loop in a function, whoever wrote it, on funcrnn's engine."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

import jax

from funcrnn.sequence.explain import Explanation, placement
from funcrnn.values import is_array, is_traced, partition

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)

# A `jit` that has run before would otherwise find its old program, and never show its loops.
_INSIDE = jax.make_user_context(False)


class Accelerated(Protocol[Arguments, Result]):
    """What `accelerate` returns: an ordinary function, with one attribute."""

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...

    def explain(self, *args: Any, **kwargs: Any) -> Explanation: ...


def accelerate(fn: Callable[Arguments, Result]) -> Accelerated[Arguments, Result]:
    """The same function, with every loop inside it run as native code, however deep and whoever wrote it.

    That is every `lax.scan`, `fori_loop`, `while_loop` and `lax.map`, also inside libraries, `jit`, `cond`,
    `checkpoint`, `shard_map` and custom derivatives. A loop that would not gain stays exactly as it was, and
    `accelerate(fn).explain(*args)` says which it is, and why.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> @fr.accelerate
    ... def halvings(x):
    ...     return jax.lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]
    >>> int(halvings(jnp.float32(1000)))
    10
    >>> halvings.explain(jnp.float32(1000)).forward
    'fused'

    It works inside and outside every JAX transformation. The fastest order is `jax.jit(jax.grad(fr.accelerate(fn)))`:
    the backward loop is then funcrnn's own, and stores less than JAX's. It does not compile `fn` by itself, so
    arguments and results may be anything, and Python code may look at concrete values.

    Args:
        fn: any function.

    Returns:
        The function, with an attribute `explain`. That takes the same arguments, and gives an `Explanation` with a row
        for each loop: its file and line, its path, and the reason if that is not native code. It traces the function
        and runs nothing, so a `jax.ShapeDtypeStruct` will do for an array.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, as in accelerate(fn)(x); received {type(fn).__name__}.")

    # Libraries leave marks on functions, as Flax's `compact` does. The attributes of an object would not hold for ours.
    @functools.wraps(fn, updated=("__dict__",) if inspect.isfunction(fn) else ())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        # On first use: `jax.extend` is slow to import.
        from funcrnn.engine.accelerate import bind_accelerated
        from funcrnn.engine.intercept import intercepting, is_eager

        with _INSIDE(True) if is_eager() else contextlib.nullcontext(), intercepting(bind_accelerated):
            return fn(*args, **kwargs)

    result: Any = accelerated
    result.explain = functools.partial(_explain, fn)
    return result


def _explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    from funcrnn.engine.accelerate import describe_loops  # on first use: `jax.extend` is slow to import

    def is_abstract(leaf: Any) -> bool:
        return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)

    arrays, rebuilt = partition((args, kwargs), is_abstract)

    def traced(arrays: list[Any]) -> list[Any]:
        args, kwargs = rebuilt(arrays)
        return list(filter(is_traced, jax.tree.leaves(fn(*args, **kwargs))))

    platform, devices = placement(arrays)
    return Explanation(platform, tuple(describe_loops(jax.make_jaxpr(traced)(arrays), platform, devices)))
