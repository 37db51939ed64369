"""Says which path a call of `unroll` takes, and why."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Callable
from typing import Any

import jax
import jax.core

from funcrnn.cell import Layer, Params, PyTree, State
from funcrnn.display import Table, printable, table
from funcrnn.engine.choose import LoopReport
from funcrnn.engine.run import LoopCall
from funcrnn.engine.targets import UNTRIED
from funcrnn.sequence import call
from funcrnn.sequence.arguments import as_layer, check_arguments
from funcrnn.values import partition

_MEANINGS = {
    "fused": "native code",
    "hoisted": "lax.scan with its products moved out",
    "scan": "lax.scan",
    "chunked": "chunked form",
    "batched": "all steps at once",
    "none": "no gradient",
}
_IN_TIME = "Parallel in time is tried at each call, and used wherever the step forgets its start."
_NO_LOOP = "No loop was found. JAX unrolls a Python `for` as it traces, so write the loop with `lax.scan`."


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. It prints as a table.

    Attributes:
        platform: "cpu", "cuda", "tpu" and so on.
        loops: one entry for each loop, cell or stateless layer, in running order.
        reading: how `xs` was read, if it was guessed to have no batch axis.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> report = fr.explain(fr.tanh(), {}, jnp.ones((2, 5, 3)))
    >>> report.forward, report.reasons
    ('batched', ())
    """

    platform: str
    loops: tuple[LoopReport, ...]
    reading: str | None = None

    @property
    def forward(self) -> str:
        """The slowest path of any loop: "scan", "hoisted", "fused" (native code) or "chunked"; else "batched"."""
        return _slowest([loop.forward for loop in self.loops])

    @property
    def backward(self) -> str:
        """The same for the backward pass."""
        return _slowest([loop.backward for loop in self.loops])

    @property
    def reasons(self) -> tuple[str, ...]:
        """What keeps loops from running as native code."""
        pairs = ((loop.name, reason) for loop in self.loops for reason in (loop.forward_reason, loop.backward_reason))
        return tuple(dict.fromkeys(f"{printable(name)}: {printable(reason)}" for name, reason in pairs if reason))

    def __repr__(self) -> str:
        return "\n".join([table(self._rows()), *self._notes()])

    def _repr_html_(self) -> str:
        return Table.of(self._rows())._repr_html_() + "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())

    def _notes(self) -> list[str]:
        untried = self.platform == "cuda" and any(any(loop.compiled) for loop in self.loops)
        in_time = any(any(loop.in_time) for loop in self.loops)
        notes = (
            not self.loops and _NO_LOOP,
            self.reading,
            in_time and _IN_TIME,
            untried and f"Check the results: {UNTRIED}.",
        )
        return [*self.reasons, *(note for note in notes if note)]

    def _rows(self) -> list[tuple[str, ...]]:
        def words(path: str, compiled: bool, in_time: bool) -> str:
            general = " in the general kernel" if compiled and self.platform == "cuda" else ""
            return _MEANINGS[path] + general + (", parallel in time" if in_time else "")

        def row(loop: LoopReport) -> tuple[str, ...]:
            forward, backward = map(words, (loop.forward, loop.backward), loop.compiled, loop.in_time)
            return printable(loop.name), forward, backward + (", hand-written" if loop.handwritten else "")

        return [(f"on {self.platform}", "forward", "backward"), *map(row, self.loops)]


def explain(
    layer: Layer | Callable[..., Any], params: Params, xs: PyTree, state: State = None, **options: Any
) -> Explanation:
    """Says which path `unroll` takes, forward and backward, and what keeps a cell from native code.

    It takes all of `unroll`'s arguments, and runs nothing, so a `jax.ShapeDtypeStruct` will do for an array.

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> def bent(params, x, h):
    ...     h = (x + h).at[:, 0].apply(jnp.cos)
    ...     return h, h
    >>> report = fr.explain(bent, None, jnp.ones((2, 5, 3, 3)), jnp.zeros((2, 3, 3)))
    >>> report.forward == "fused"
    False
    >>> print(report.reasons[0])  # doctest: +ELLIPSIS
    bent: `scatter[update_jaxpr]` ... (...:2); write `a.at[i].set(f(a[i]))`
    """
    layer = as_layer(layer)
    settings, arrays = check_arguments(xs, state, **options)
    platform, devices = placement((params, arrays))
    loops: dict[tuple[str, ...], LoopReport] = {}

    def observe(names: tuple[str, ...], run: LoopCall, has_chunked_form: bool = False) -> None:
        if has_chunked_form and platform != "cpu":
            loops[names] = LoopReport("/".join(names), "chunked", "chunked", None, None)
        else:
            loops[names] = run.describe("/".join(names), platform, devices)

    abstract, rebuilt = partition((params, arrays), lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    jax.eval_shape(lambda leaves: call.run(layer, settings, *rebuilt(leaves), observer=observe), abstract)
    guessed = options.get("batched") is None and not settings.batched
    reading = f"The input is read as one sequence of {settings.steps} steps, not as a batch." if guessed else None
    return Explanation(platform, tuple(loops.values()), reading)


def placement(tree: PyTree) -> tuple[str, int]:
    """The platform and the number of devices that a call with these arrays would run on."""
    arrays = [a for a in jax.tree.leaves(tree) if isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer)]
    arrays = [array for array in arrays if array.committed] or arrays
    devices = {device for array in arrays for device in array.devices()} or {jax.devices()[0]}
    device = next(iter(devices))
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform, len(devices)


def _slowest(paths: list[str]) -> str:
    return next((path for path in ("scan", "hoisted", "fused", "chunked") if path in paths), "batched")
