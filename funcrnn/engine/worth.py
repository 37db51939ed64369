"""When native code is worth having. The rules read only a loop's shape; `benchmarks/auto.py` checks them."""

from __future__ import annotations

import math

from funcrnn.engine.graph.adaptive import must_be_repeatable
from funcrnn.engine.graph.jaxprs import with_inner_nodes
from funcrnn.engine.graph.loop import SNAPSHOT_INTERVAL, Loop
from funcrnn.engine.graph.nodes import Var
from funcrnn.engine.graph.quantized import quantized_block
from funcrnn.engine.lower.narrow import narrow_sources
from funcrnn.engine.lower.placement import large_states, weight_products
from funcrnn.engine.program.products import MANY_WEIGHTS

# A scan with fewer steps, and fewer numbers made in all, is over in some tens of microseconds on either path. It would
# have to run ten thousand times to win back the compiling.
_FEWEST_STEPS, _LEAST_WORK = 48, 200_000
_MANY_NARROW_WEIGHTS = 200_000  # Widening so many takes XLA longer than a native call takes.
_LARGE_ARRAY = 12_000  # A step on smaller arrays is too short for XLA to share among threads.
_LARGE_TRANSFORM = 512 << 10  # Bytes. On 256 x 256 points we are 1.5 times as fast if real, and 0.3 to 0.55 if complex.
# States that are multiplied by weights are dear to make again. With 6 MB of them, replaying was a fifth slower.
_FEW_STATE_BYTES = 16 << 20
MOST_OPERATIONS = 20_000
"""A longer step runs on `lax.scan`. On a Zen 5, building 2,500 operations took 1.4 s, and 10,000 5.8 s."""


def too_long(loop: Loop) -> str | None:
    count = len(list(with_inner_nodes(loop.body.nodes)))
    # Any limit could fall between an adaptive solve and its longer gradient, and XLA would round that otherwise.
    if count > MOST_OPERATIONS and not must_be_repeatable(loop):
        return f"the step has {count:,} operations, and native code takes {MOST_OPERATIONS:,}; write some as a loop"
    return None


def has_large_transforms(loop: Loop) -> str | None:
    """Why XLA is faster, or None. It transforms a row at a time, and shares the rows among threads."""
    transforms = (node for node in with_inner_nodes(loop.body.nodes) if node.name == "fft")
    arrays = (var for node in transforms for var in (*node.inputs, *node.outputs))
    if any(var.nbytes >= _LARGE_TRANSFORM and var.aval.size > var.shape[-1] for var in arrays):
        return "the step has Fourier transforms that outgrow the cache, which XLA does faster"
    return None


def too_short(loop: Loop) -> str | None:
    """Why `lax.scan` is as good, or None. A cell is run over and over, so any gain repays its compiling."""
    if loop.has_inner_loop or must_be_repeatable(loop):  # XLA does not always round alike when it repeats a step.
        return None
    if loop.steps == 1:
        is_worth_it = _narrow_weights(loop.opened()) >= _MANY_NARROW_WEIGHTS
    else:
        is_worth_it = loop.has_rows or is_long(loop) or _weights(loop.opened()) >= MANY_WEIGHTS
    return None if is_worth_it else "the loop is too short to gain from being compiled"


def is_long(loop: Loop) -> bool:
    work = loop.steps * math.prod(level.size for level in loop.maps) * sum(var.aval.size for var in loop.varying)
    return loop.steps >= _FEWEST_STEPS or work >= _LEAST_WORK


def may_need_threads(loop: Loop) -> bool:
    """Whether a step can be so long that it matters if its work can be shared among threads."""
    products = (node for node in loop.body.nodes if node.name in ("dot_general", "conv_general_dilated"))
    return any(var.aval.size >= _LARGE_ARRAY for var in (*loop.varying, *(v for n in products for v in n.inputs)))


def replayed_states(loop: Loop) -> list[Var]:
    """Those of an opened loop that the backward pass should make again from snapshots."""
    states = large_states(loop)
    if loop.backend == "compiled":
        return states
    are_few = loop.steps * sum(var.nbytes for var in states) < _FEW_STATE_BYTES
    are_dear = any(var in states for node in weight_products(loop, loop.body.nodes) for var in node.inputs)
    return [] if loop.steps <= SNAPSHOT_INTERVAL or (are_few and are_dear) else states


def _matrices(loop: Loop) -> list[Var]:
    return [var for node in weight_products(loop, loop.body.nodes) for var in node.inputs if var not in loop.varying]


def _weights(loop: Loop) -> int:
    return sum(var.aval.size for var in _matrices(loop))


def _narrow_weights(loop: Loop) -> int:
    narrow = (var for var in _matrices(loop) if narrow_sources(loop.body, var) or quantized_block(loop.body, var))
    return sum(var.aval.size for var in narrow)
