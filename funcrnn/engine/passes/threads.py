"""Shares the nests of a large step among threads, where its rows mix and so cannot be tasks.

Each nest is cut into bands along its outermost axis, and a thread takes the same band of each, so that its part of the
state stays in its own cache. Nests run together, as one `Part`, until one would touch what another thread's band has
written, or write what it has read. The threads meet there. For a stencil that is once in a step:

    part:  new[i, j] = u[i - 1, j] + u[i + 1, j] + ...    each band of i on its thread
           y[t, j] = new[0, j]                            on the thread that has the first band
    swap u, new

Each element is computed by the same operations whoever takes it, so the results do not depend on the threads.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from funcrnn.engine.passes import boxes, cost, traffic
from funcrnn.engine.passes.traffic import Touch
from funcrnn.engine.program import tensors as ir
from funcrnn.values import ceil_div, round_up

_FEWEST_TURNS = 2  # Of the outermost loop, in a band.


class _Deal(NamedTuple):
    """A nest, and the range of each of its axes for each thread that has some of it. `axis` is the one that is cut."""

    nest: ir.Nest
    axis: ir.Axis | None
    bands: dict[int, dict[ir.Axis, range]]

    def undivided(self) -> _Deal:
        return _Deal(self.nest, None, {0: boxes.ranges_of(self.nest)})

    def touches(self) -> Iterator[Touch]:
        for piece, ranges in self.bands.items():
            points = math.prod(map(len, ranges.values()))
            for store in self.nest.stores:
                for access in (*store.loads, store.target):
                    yield Touch(access.buffer, piece, boxes.box_of(access, ranges), access is store.target, points)


class _Region:
    """Nests in which no thread need wait for another."""

    def __init__(self) -> None:
        self.deals: list[_Deal] = []
        self._touches: dict[ir.Buffer, set[Touch]] = collections.defaultdict(set)

    def add(self, deal: _Deal) -> bool:
        """Says whether it could."""
        new: dict[ir.Buffer, set[Touch]] = collections.defaultdict(set)
        for touch in deal.touches():
            new[touch.buffer].add(touch)
        for buffer, touches in new.items():
            others = touches | self._touches[buffer]
            if any(touch.writes for touch in others) and any(_clash(a, b) for a in touches for b in others):
                return False
        for buffer, touches in new.items():
            self._touches[buffer] |= touches
        self.deals.append(deal)
        return True


def _clash(one: Touch, other: Touch) -> bool:
    return one.piece != other.piece and (one.writes or other.writes) and boxes.may_meet(one.box, other.box)


class Sharing:
    """`vector_of` has the axis that fills each nest's lanes, and learns the new nests.

    Attributes:
        has_divided: whether much of a step could be divided, even if moving its data would have cost more than that.
    """

    def __init__(self, pieces: int, vector_of: dict[ir.Nest, ir.Axis | None], lanes: int) -> None:
        self._pieces, self._vector_of, self._lanes = pieces, vector_of, lanes
        self.has_divided = False

    def applied_to(self, body: Sequence[ir.Instruction]) -> tuple[ir.Instruction, ...]:
        """What runs only once stays on one thread."""
        return tuple(dataclasses.replace(p, body=self._body(p.body)) if isinstance(p, ir.Block) else p for p in body)

    def _body(self, body: Sequence[ir.Instruction]) -> tuple[ir.Instruction, ...]:
        body = self.applied_to(body)
        alone = sum(self._cycles(part) for part in body if isinstance(part, ir.Nest))
        if alone < 2 * cost.LEAST_CYCLES_SAVED:
            return body
        done: list[ir.Instruction] = []
        stages: list[traffic.Stage] = []
        saved = 0.0
        for region in self._regions(body):
            if not isinstance(region, _Region):
                done.append(region)
                stages.append(region if isinstance(region, ir.Swap) else [])
            elif (own := self._saved(region)) >= cost.LEAST_CYCLES_SAVED:
                done.append(self._part(region))
                stages.append([touch for deal in region.deals for touch in deal.touches()])
                saved += own
            else:
                done += (deal.nest for deal in region.deals)
                stages.append([touch for deal in region.deals for touch in deal.undivided().touches()])
        enough = cost.LEAST_SHARE_SAVED * alone
        self.has_divided |= saved >= enough
        return tuple(done) if saved >= enough and saved - traffic.cycles(stages, self._pieces) >= enough else body

    def _cycles(self, nest: ir.Nest) -> float:
        return cost.cycles_of(nest, self._vector_of[nest], self._lanes)

    def _saved(self, region: _Region) -> float:
        loads = [0.0] * self._pieces
        for deal in region.deals:
            for piece, ranges in deal.bands.items():
                share = len(ranges[deal.axis]) / (deal.axis.extent or 1) if deal.axis else 1
                loads[piece] += share * self._cycles(deal.nest)
        return sum(loads) - max(loads)

    def _regions(self, body: Sequence[ir.Instruction]) -> Iterator[_Region | ir.Instruction]:
        region = _Region()
        for part in body:
            if not isinstance(part, ir.Nest):
                yield from (region, part)
                region = _Region()
                continue
            banded = [deal for deal in self._in_bands(part) if _Region().add(deal)]
            # A nest that has little work may as well run whole, if that spares the threads a meeting.
            is_light = self._cycles(part) < cost.LEAST_CYCLES_SAVED / 4
            deals = banded[:1] + (self._whole(part) if is_light or not banded else [])
            if not any(map(region.add, deals)):
                yield region
                region = _Region()
                region.add(deals[0])
        yield region

    def _in_bands(self, nest: ir.Nest) -> Iterator[_Deal]:
        """The ways to cut it, the best first. An axis along the vectors is cut only into whole ones."""
        vector = self._vector_of[nest]
        for axis in sorted(nest.axes, key=lambda axis: axis is vector):
            unit, extent = self._lanes if axis is vector else 1, axis.extent or 1
            if extent >= _FEWEST_TURNS * self._pieces * unit:
                size = round_up(ceil_div(extent, self._pieces), unit)
                bands = [range(start, min(start + size, extent)) for start in range(0, extent, size)]
                yield _Deal(nest, axis, {i: boxes.ranges_of(nest) | {axis: band} for i, band in enumerate(bands)})

    def _whole(self, nest: ir.Nest) -> list[_Deal]:
        """On any one thread, but best on the one whose band it writes."""
        target = nest.stores[0].target
        pairs = zip(target.indices, target.buffer.shape, strict=True)
        nearest = next((index.offset * self._pieces // size for index, size in pairs if size not in (1, None)), 0)
        pieces = sorted(range(self._pieces), key=lambda piece: abs(piece - nearest))
        return [_Deal(nest, None, {piece: boxes.ranges_of(nest)}) for piece in pieces]

    def _part(self, region: _Region) -> ir.Part:
        piece = ir.Axis(self._pieces)
        body: list[ir.Instruction] = []
        for nest, axis, bands in region.deals:
            if axis is None:
                body += self._only_on(piece, next(iter(bands)), nest)
                continue
            size, last = len(bands[0][axis]), bands[len(bands) - 1][axis]
            full = (axis.extent or 1) // size
            if full == self._pieces:
                body.append(self._band(nest, axis, ir.Index.of(piece).times(size), size))
            else:  # a loop of one turn, for the threads that have a whole band
                own, number = ir.Axis(full), ir.Index.of(piece)
                band = self._band(nest, axis, ir.Index.of(own).times(size), size)
                body.append(ir.Repeat(own, number.plus(1), (band,), most=full, start=number))
            if len(last) < size:
                body += self._only_on(piece, full, self._band(nest, axis, ir.Index(last.start), len(last)))
        return ir.Part(piece, tuple(body))

    def _band(self, nest: ir.Nest, axis: ir.Axis, start: ir.Index, size: int) -> ir.Nest:
        own = ir.Axis(size)
        stores = tuple(ir.rewritten(store, {axis: start.plus(ir.Index.of(own))}) for store in nest.stores)
        band = ir.Nest(tuple(own if other is axis else other for other in nest.axes), stores)
        self._vector_of[band] = own if self._vector_of[nest] is axis else self._vector_of[nest]
        return band

    def _only_on(self, piece: ir.Axis, number: int, nest: ir.Nest) -> list[ir.Instruction]:
        flag = ir.Buffer((), ir.BOOL)
        is_own = ir.Apply("eq", (ir.Position(ir.Index.of(piece)), ir.Number(number, ir.INT32)), ir.BOOL)
        testing = ir.Nest((), (ir.Store(ir.Load(flag, ()), is_own),))
        self._vector_of[testing] = None
        return [testing, ir.Branch(flag, (nest,))]
