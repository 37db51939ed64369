"""The means of a loss and its metrics over a set of batches."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from funcrnn.cell import Params, PyTree, State
from funcrnn.train.metrics import MetricFunctions, on_host
from funcrnn.train.objective import Metrics, fault_in, recorded, weight_of


@dataclasses.dataclass(frozen=True)
class Validation:
    """`step` is from `validation_step`, and `state` is the first one."""

    step: Callable[..., tuple[Metrics, State]]
    batches: Iterable[PyTree]
    state: State
    metrics: MetricFunctions

    def means(self, params: Params, through: Callable[[Iterable[Any]], Iterable[Any]] = iter) -> dict[str, float]:
        """Each batch counts by its weight. The batches are read `through` a function, which may break off."""
        results, state = [], self.state
        for batch in through(self.batches):
            metrics, state = self.step(params, batch, state)
            results.append(metrics)
        results = jax.device_get(results)
        if fault := next(filter(None, map(fault_in, results)), None):
            raise ValueError(fault)
        if not sum(metrics["weight"] for metrics in results):
            raise ValueError("The data to evaluate gave no batch with any weight. Is it empty, or is every target NaN?")
        return {name: _mean(name, results) for name in recorded(results[0])} | on_host(self.metrics, results)


def _mean(name: str, results: list[Metrics]) -> float:
    weights = [float(weight_of(name, metrics)) for metrics in results]
    return float(np.average([metrics[name] for metrics in results], weights=weights)) if any(weights) else math.nan
