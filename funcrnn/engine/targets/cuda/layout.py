"""Places a program on the chip: which thread holds which weights, and what lies where in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from funcrnn.engine.targets.cuda.device import Device
from funcrnn.engine.targets.cuda.lanes import AHEAD, FIXED, Fold, LanePiece, Lanes, Matmul, Read, arguments_of
from funcrnn.engine.targets.cuda.rows import program as ir
from funcrnn.values import ceil_div, round_up

CHUNK = 16
"""The bytes in which operands and weights move."""
WARP = 32
RING_TURNS = 32
POLLS_AT_ONCE = 8
ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "tf32": 4, "float32": 4, "float64": 8}


class Team(NamedTuple):
    """The choices from which a layout follows. A team of `blocks` blocks takes `rows` rows through all steps."""

    scope: str
    """How the blocks talk: "block" (they do not), "cluster" or "grid"."""
    blocks: int
    rows: int
    workers: int
    """The threads of a block that multiply."""
    apart: bool
    """Whether the lanes are further threads, which read and write the streams while the workers multiply."""
    tensor_cores: bool


class ProductTiling(NamedTuple):
    """One product in one block. See kernel/product.cuh."""

    element: str
    groups: int
    across: int
    splits: int
    chunks: int

    @property
    def on_tensor_cores(self) -> bool:
        return self.element not in ("float32", "float64")

    @property
    def workers(self) -> int:
        return self.groups * self.splits * (WARP if self.on_tensor_cores else 1)

    @property
    def slots(self) -> int:
        """The chunks of weights that each worker holds."""
        return self.chunks * self.across // (2 if self.on_tensor_cores else 1)

    @property
    def columns(self) -> int:
        return self.groups * self.across * (16 if self.on_tensor_cores else 1)

    @property
    def pitch(self) -> int:
        """The length of a row of partial sums, padded so that a warp's stores fall in different banks."""
        return self.columns + (4 if self.on_tensor_cores else 0)


@dataclass(frozen=True)
class Message:
    """See kernel/exchange.cuh."""

    phase: int
    part_bytes: int
    inbox_bytes: int
    at: int
    ring_at: int


@dataclass(frozen=True)
class PlacedProduct:
    matmul: Matmul
    tiling: ProductTiling
    message: Message
    partials_at: int
    in_registers: int
    spilled_at: int


class KernelLayout:
    """Every size and address of the kernel for one team."""

    def __init__(self, lanes: Lanes, matrices: Sequence[jax.ShapeDtypeStruct], team: Team, device: Device) -> None:
        self.lanes, self.team, self.device = lanes, team, device
        self.real_bytes = np.dtype(lanes.program.dtype).itemsize
        self.units = self.share(lanes.widths[-1])
        self.segment = math.gcd(self.units, WARP)
        self.lane_threads = round_up(team.rows * self.units, WARP)
        self.first_worker = self.lane_threads if team.apart else 0
        tilings = [self._tiling(matmul, matrices[matmul.product.matrix]) for matmul in lanes.matmuls]
        busiest = max((round_up(tiling.workers, WARP) for tiling in tilings), default=0)
        self.threads = max(self.lane_threads, self.first_worker + busiest)
        self.shared_bytes = self.ring_bytes = 0
        self.folds = {
            phase: self._fold_message(phase) for phase in sorted({lanes.phases[n] for n in lanes.of_kind(Fold)})
        }
        operands = [
            self._operand_message(matmul, tiling) for matmul, tiling in zip(lanes.matmuls, tilings, strict=True)
        ]
        self.messages = [*operands, *self.folds.values()]
        self.cleared_bytes = self.shared_bytes
        self.spare_registers = self._registers_per_thread() - self._working_registers(tilings)
        self.products = [self._place(*product) for product in zip(lanes.matmuls, tilings, operands, strict=True)]
        self.depth, self.queues = self._queues()

    @property
    def fits(self) -> bool:
        return self.threads <= 1024 and self.shared_bytes <= self.device.shared_bytes and self.spare_registers >= 0

    @property
    def rows_together(self) -> int:
        """The rows that a plain product takes at a time."""
        return max(n for n in range(1, 5) if self.team.rows % n == 0)

    def share(self, width: int) -> int:
        """The columns of a piece that each block holds: whole chunks of any element."""
        return round_up(ceil_div(width, self.team.blocks), 8)

    def offsets(self, pieces: Sequence[LanePiece]) -> list[int]:
        """Where each piece starts among a block's columns of them all, and lastly where they end."""
        return [sum(self.share(piece.width) for piece in pieces[:n]) for n in range(len(pieces) + 1)]

    def teams(self, rows: int) -> int:
        """How many teams are launched. Each takes further rows when it has finished."""
        wanted = ceil_div(rows, self.team.rows)
        return min(wanted, self.device.processors // self.team.blocks) if self.team.scope == "grid" else wanted

    def product_cycles(self, tiling: ProductTiling, results: int) -> float:
        """An estimate of the time from a whole operand to the lanes' having their results."""
        warps, rows = ceil_div(tiling.workers, WARP), self.team.rows
        if tiling.on_tensor_cores:
            passes = ceil_div(rows, 8)
            chain = 24 * tiling.chunks / (4 if tiling.across < 3 else 2)
            arithmetic = passes * max(chain, 7 * ceil_div(warps, 4) * tiling.slots)
            memory = passes * warps * (tiling.chunks + 4 * tiling.across)
        else:
            arithmetic = rows * max(1.5, ceil_div(warps, 4)) * (4.4 * tiling.slots + tiling.chunks + tiling.across)
            memory = rows * warps * (2 * tiling.chunks + tiling.across)
        reading = tiling.splits * results * max(4, self.lane_threads // WARP)
        return max(arithmetic, memory) + 0.3 * min(arithmetic, memory) + reading

    def _tiling(self, matmul: Matmul, matrix: jax.ShapeDtypeStruct) -> ProductTiling:
        tilings = self._tilings(matmul, self._element(matmul.product, np.dtype(matrix.dtype)))
        return min(tilings, key=lambda tiling: self.product_cycles(tiling, len(matmul.results)))

    def _element(self, product: ir.Product, stored: np.dtype) -> str:
        if self.team.tensor_cores and self.real_bytes == 4:
            if stored.name in ("bfloat16", "float16"):
                return stored.name
            if not product.precise:
                return "tf32"
        return f"float{8 * self.real_bytes}"

    def _tilings(self, matmul: Matmul, element: str) -> Iterator[ProductTiling]:
        plain = element in ("float32", "float64")
        hands, columns, grain = (self.team.workers, 1, 1) if plain else (self.team.workers // WARP, 16, 4)
        tiles = ceil_div(self.offsets(matmul.results)[-1], columns)
        grains = ceil_div(self.team.blocks * self.offsets(matmul.terms)[-1] * ELEMENT_BYTES[element], CHUNK * grain)
        least = ceil_div(tiles, hands)
        for across in range(least, max(least, min(tiles, 8)) + 1):
            groups = ceil_div(tiles, across)
            each = ceil_div(grains, min(hands // groups, 32))
            yield ProductTiling(element, groups, across, ceil_div(grains, each), each * grain)

    def _reserve(self, size: int) -> int:
        at, self.shared_bytes = self.shared_bytes, self.shared_bytes + round_up(size, CHUNK)
        return at

    def _message(self, phase: int, part: int, inbox: int) -> Message:
        size = {"block": 2 * inbox, "cluster": CHUNK + 2 * part + 2 * inbox, "grid": part + inbox}[self.team.scope]
        ring_at, self.ring_bytes = self.ring_bytes, self.ring_bytes + round_up(part * self.team.blocks, 128)
        return Message(phase, part, inbox, self._reserve(size), ring_at)

    def _fold_message(self, phase: int) -> Message:
        numbers = len(self.lanes.of_kind(Fold, phase)) * self.team.rows * self.units // self.segment
        part = round_up(numbers * self.real_bytes, CHUNK)
        return self._message(phase, part, part * self.team.blocks)

    def _operand_message(self, matmul: Matmul, tiling: ProductTiling) -> Message:
        part = self.offsets(matmul.terms)[-1] * ELEMENT_BYTES[tiling.element] * self.team.rows
        return self._message(matmul.phase, part, tiling.splits * tiling.chunks * self.team.rows * CHUNK)

    def _registers_per_thread(self) -> int:
        """Each quarter of a multiprocessor has 16,384 registers for its warps."""
        return min(255, 16384 // (WARP * ceil_div(self.threads, 4 * WARP)) // 8 * 8)

    def _working_registers(self, tilings: Sequence[ProductTiling]) -> int:
        """An estimate of the registers that hold anything but weights."""
        lanes, words = self.lanes, self.real_bytes // 4
        crossing = {a for n in lanes.live for a in arguments_of(lanes.nodes[n]) if lanes.phases[a] < lanes.phases[n]}
        held = len(crossing) + len({n for n in crossing if lanes.phases[n] == AHEAD}) + sum(map(len, lanes.outputs))
        held += len({n for n in lanes.of_kind(Read) if lanes.phases[n] != FIXED})
        rows = self.rows_together
        sums = [4 * max(t.across, 4) if t.on_tensor_cores else rows * (t.across * words + 4) for t in tilings]
        polls = min(
            POLLS_AT_ONCE, max((ceil_div(m.inbox_bytes, CHUNK * self.threads) for m in self.messages), default=0)
        )
        return 28 + min(held * words, 100) + max([*sums, 4 * polls if self.team.scope == "grid" else 0])

    def _place(self, matmul: Matmul, tiling: ProductTiling, message: Message) -> PlacedProduct:
        partials_at = self._reserve(tiling.splits * self.team.rows * tiling.pitch * self.real_bytes)
        in_registers = min(tiling.slots, max(0, self.spare_registers // 4))
        self.spare_registers -= 4 * in_registers
        spilled_at = self._reserve((tiling.slots - in_registers) * tiling.workers * CHUNK)
        return PlacedProduct(matmul, tiling, message, partials_at, in_registers, spilled_at)

    def _queues(self) -> tuple[int, dict[int, int]]:
        """How many steps of the streams are under way, and the address of each piece's queue."""
        reads = self.lanes.of_kind(Read, AHEAD)
        step_bytes = self.lane_threads * self.real_bytes
        room = min(32 << 10, self.device.shared_bytes - self.shared_bytes)
        depth = next((depth for depth in (8, 4) if depth * step_bytes * len(reads) <= room), 2)
        return depth, {n: self._reserve(depth * step_bytes) for n in reads}
