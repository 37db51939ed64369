"""Compiles a function of a loss on one batch, and decides which rows the loss sees, on one device or on a mesh."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from funcrnn import devices
from funcrnn.cell import PyTree, State
from funcrnn.data.batch import without_empty_rows
from funcrnn.train.objective import Objective
from funcrnn.values import is_key

Jit = Callable[[Callable[..., Any]], Callable[..., Any]]
Body = Callable[..., tuple[Any, State]]

_SEES_EMPTY_ROWS = (
    "A batch has empty rows that only fill it up, and the loss gives no weight and cannot run without them. Take means "
    'with `where=batch.row_mask`, and return a dict with that mask\'s sum as "weight".'
)
_RUNS_ON_EACH_DEVICE = (
    "The loss gives no weight, and cannot run on the whole batch at once. So each device calls it on its own rows, and "
    'their results count equally. Return a dict with the number of terms in its mean as "weight".'
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepKey:
    """`fold_in(key, step)`, left to the compiled step. Making it, or passing a typed key, can outlast a small step."""

    bits: jax.Array
    step: np.uint32
    implementation: Any = dataclasses.field(metadata={"static": True})  # None for a key that is not typed

    @classmethod
    def source(cls, key: jax.Array) -> Callable[[int], StepKey]:
        bits, implementation = (jax.random.key_data(key), jax.random.key_impl(key)) if is_key(key) else (key, None)
        return lambda step: cls(bits, np.uint32(step), implementation)

    def key(self) -> jax.Array:
        key = jax.random.wrap_key_data(self.bits, impl=self.implementation) if self.implementation else self.bits
        return jax.random.fold_in(key, self.step)


class BatchStep:
    """`body(objective, *shared) -> (shared results, state)`, compiled. The parameters come first in `shared`.

    A loss that gives a weight is a mean of so many terms. So it can leave out empty rows by itself, and each device can
    take its own rows, in native code. Of any other loss nothing is known. It is given the whole batch without its empty
    rows, and XLA shares that one computation among the devices.
    """

    def __init__(self, body: Body, loss: Callable[..., Any], mesh: Mesh | None, jit: Jit) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            example = '`jax.make_mesh((jax.device_count(),), ("data",))`'
            raise TypeError(f"mesh must be one such as {example}; got {mesh!r}.")
        self._loss, self._mesh = loss, mesh
        self._gives_weight: bool | None = None  # known once the loss has been traced
        self._can_run_whole = True
        self._compiled = functools.cache(lambda way, axes: jit(functools.partial(way, body, axes)))

    def __call__(self, shared: Any, batch: PyTree, state: State, key: Any) -> Any:
        batch = devices.copied(batch)
        examples = without_empty_rows(batch)
        if self._gives_weight is None and (examples is not batch or self._mesh is not None):
            axes, arguments = self._placed(shared[:1], batch, state)
            jax.eval_shape(functools.partial(self._on_each_device, Objective.evaluate, axes), *arguments, key)

        if examples is not batch and not self._gives_weight:
            try:
                return self._run(shared, examples, state, key)
            except (TypeError, ValueError):  # the loss, or its state, is made for one number of rows
                warnings.warn(_SEES_EMPTY_ROWS, RuntimeWarning, stacklevel=1)
        return self._run(shared, batch, state, key)

    def _run(self, shared: Any, batch: PyTree, state: State, key: Any) -> Any:
        axes, arguments = self._placed(shared, batch, state)
        on_each_device = self._compiled(self._on_each_device, axes)
        if not axes or self._gives_weight or not self._can_run_whole:
            return on_each_device(*arguments, key)
        try:
            return self._compiled(self._on_whole_batch, axes)(*arguments, key)
        except (NameError, TypeError, ValueError):  # it names an axis of the mesh, say, or insists on native code
            results = on_each_device(*arguments, key)
        self._can_run_whole = False
        warnings.warn(_RUNS_ON_EACH_DEVICE, RuntimeWarning, stacklevel=1)
        return results

    def _placed(self, shared: Any, batch: PyTree, state: State) -> tuple[tuple[str, ...], Any]:
        """The axes of the mesh that split the rows, and the three trees on their devices."""
        if self._mesh is None:
            return (), (shared, batch, state)
        axes = devices.dividing_axes((batch, state), self._mesh) if self._mesh.size > 1 else ()
        return axes, (devices.placed(shared, self._mesh), *devices.placed((batch, state), self._mesh, axes))

    def _on_each_device(
        self, body: Body, axes: tuple[str, ...], shared: Any, batch: PyTree, state: State, key: Any
    ) -> Any:
        run = functools.partial(self._on_rows, body, axes)
        if self._mesh is not None:
            whole, (rows, state_rows) = PartitionSpec(), devices.row_specs((batch, state), axes)
            specs: Any = {"in_specs": (whole, rows, state_rows, whole), "out_specs": (whole, state_rows)}
            # Unchecked, a loss that works on one device works here as it is, and its gradient stays on its device.
            run = jax.shard_map(run, mesh=self._mesh, check_vma=False, **specs)
        return run(shared, batch, state, key)

    def _on_whole_batch(
        self, body: Body, axes: tuple[str, ...], shared: Any, batch: PyTree, state: State, key: Any
    ) -> Any:
        mesh = cast(Mesh, self._mesh)

        def run(shared: Any, batch: PyTree, state: State, key: Any) -> Any:
            automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(axes))
            by_rows = _shardings(automatic, devices.row_specs((batch, state), axes))
            batch, state = jax.lax.with_sharding_constraint((batch, state), by_rows)
            return self._on_rows(body, (), shared, batch, state, key)

        if not mesh.explicit_axes:
            return run(shared, batch, state, key)
        # With explicit axes, the loss would have to say how its arrays are split.
        results = _shardings(mesh, (PartitionSpec(), devices.row_specs(state, axes)))
        return cast(Any, jax.sharding.auto_axes(run, out_sharding=results))(shared, batch, state, key)

    def _on_rows(self, body: Body, axes: tuple[str, ...], shared: Any, batch: PyTree, state: State, key: Any) -> Any:
        key = key.key() if isinstance(key, StepKey) else key
        return body(Objective(self._loss, batch, state, key, axes, self._note_weight), *shared)

    def _note_weight(self, gives_weight: bool) -> None:
        self._gives_weight = gives_weight


def _shardings(mesh: Mesh, specs: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(NamedSharding, mesh), specs)
