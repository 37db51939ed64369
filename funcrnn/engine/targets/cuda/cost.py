"""An estimate of the time that a layout takes: a weighted count of what one step does."""

from __future__ import annotations

import collections

from funcrnn.engine.targets.cuda.lanes import Fold, LaneOperation
from funcrnn.engine.targets.cuda.layout import CHUNK, WARP, KernelLayout
from funcrnn.values import ceil_div

# A least-squares fit to the times of some 1,500 layouts of LSTMs and GRUs, 64 to 768 wide, on an H100 80GB HBM3.
NANOSECONDS = {
    "step": 13,
    "block exchanges": 73,
    "cluster exchanges": 170,
    "grid exchanges": 850,
    "cluster peers": 6.4,
    "grid peers": 1.6,
    "cluster kilobytes": 28,
    "grid kilobytes": 12,
    "cluster megabytes in all": 95,
    "grid megabytes in all": 78,
    "warps at barriers": 1.8,
    "products": 13,
    "plain cycles": 0.43,
    "tensor cycles": 0.58,
    "kilobytes of weights in shared memory": 3.5,
    "operations": 0.14,
    "folds": 42,
    "block streams": 5.3,
    "block streams apart": 3.9,
    "team streams": 1.5,
    "team streams apart": 2.2,
}


def nanoseconds_per_step(layout: KernelLayout, rows: int) -> float:
    """The time in which all rows advance one step."""
    return waves(layout, rows) * sum(NANOSECONDS[name] * count for name, count in counts(layout, rows).items())


def waves(layout: KernelLayout, rows: int) -> int:
    """How many teams run one after another. A cluster lies within one group of 16 to 18 processors."""
    team, processors = layout.team, layout.device.processors
    in_groups = team.scope == "cluster" and team.blocks > 2
    at_once = processors // 18 * (16 // team.blocks) if in_groups else processors // team.blocks
    return ceil_div(ceil_div(rows, team.rows), max(1, at_once)) * ceil_div(team.blocks, processors)


def counts(layout: KernelLayout, rows: int) -> dict[str, float]:
    """How much of each thing in `NANOSECONDS` one team does in a step."""
    team, lanes, scope = layout.team, layout.lanes, layout.team.scope
    exchanges = len({message.phase for message in layout.messages})
    crowding = max(2, layout.lane_threads / (4 * WARP))
    streams = f"{'block' if scope == 'block' else 'team'} streams{' apart' if team.apart else ''}"
    total: dict[str, float] = collections.defaultdict(float, {"step": 1, f"{scope} exchanges": exchanges})
    total["warps at barriers"] = (exchanges + len(layout.products)) * layout.threads / WARP
    total["operations"] = crowding * len(lanes.of_kind(LaneOperation))
    total["folds"] = crowding * len(lanes.of_kind(Fold))
    total[streams] = crowding * (len(layout.queues) + sum(map(len, lanes.outputs)))
    if scope != "block":
        received = sum(message.part_bytes for message in layout.messages) * team.blocks
        running = team.blocks * ceil_div(rows, team.rows) / waves(layout, rows)
        total[f"{scope} peers"] = exchanges * team.blocks
        total[f"{scope} kilobytes"] = received / 2**10
        total[f"{scope} megabytes in all"] = received * running / 2**20
    for product in layout.products:
        tiling = product.tiling
        passes = ceil_div(team.rows, 8 if tiling.on_tensor_cores else layout.rows_together)
        spilled = (tiling.slots - product.in_registers) * tiling.workers * CHUNK
        cycles = layout.product_cycles(tiling, len(product.matmul.results))
        total["products"] += 1
        total["tensor cycles" if tiling.on_tensor_cores else "plain cycles"] += cycles
        total["kilobytes of weights in shared memory"] += passes * spilled / 2**10
    return total
