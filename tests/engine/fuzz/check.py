"""Compares funcrnn with the oracle on one case.

A difference is never tolerated. But a last bit can flip a comparison or an `argmax`, so data on which the oracle
disagrees with *itself* after a nudge of a few bits says nothing, and other data is drawn. A case agrees only once two
draws have. One that never gets there is "unsettled", and is not counted as agreeing.
"""

import contextlib
import dataclasses
import re
import traceback
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from funcrnn.engine.targets import time
from tests.engine.fuzz import runs
from tests.support import UNOPTIMISED

TOLERANCE = {"float32": 5e-5, "float64": 1e-10}
TIMES_WORSE = 5
DRAWS, AGREEING_DRAWS, NUDGES = 12, 2, 8
# A gradient that is zero on paper is rounding noise, so no leaf counts as smaller than this share of the largest.
SMALLEST_SHARE = 0.01
# Without this XLA may skip a rounding to 16 bits.
EXACT = {"xla_allow_excess_precision": False}
QUICK = EXACT | UNOPTIMISED | {"xla_cpu_parallel_codegen_split_count": 1}


class Outcome(NamedTuple):
    """`declined` is the reason for which the case's backend refused it; it then ran on "auto"."""

    verdict: str
    detail: str = ""
    declined: str | None = None

    @property
    def failed(self):
        return self.verdict not in ("agreed", "unsettled")


@contextlib.contextmanager
def _x64_in_every_thread(enabled):
    """`jax.enable_x64` holds for one thread, and XLA may run a callback on any."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", enabled)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


def check(case, *, optimise=False):
    with _x64_in_every_thread(case.real == "float64"), jax.default_matmul_precision("highest"):
        data, declined = runs.draw_data(case, 0), None
        oracle = _compiled(case, runs.on_lax_scan, data, QUICK)
        run, flags = runs.on_scan if case.family == "scan" else runs.on_unroll, EXACT if optimise else QUICK
        try:
            try:
                ours = _compiled(case, run, data, flags)
            except ValueError as error:
                if not (
                    refusal := re.match(rf'backend="{case.options.backend}" cannot.*?(?=\. [A-Z]|$)', str(error), re.M)
                ):
                    raise
                declined, ours = refusal[0], _compiled(with_options(case, backend="auto"), run, data, flags)
            return Outcome(*_compare(case, ours, oracle), declined)
        except Exception:
            return Outcome("raised", traceback.format_exc(-6), declined)


def with_options(case, **changes):
    return dataclasses.replace(case, options=dataclasses.replace(case.options, **changes))


LOW_THRESHOLDS = {
    "lower.builder": {"_PARTIAL_SUMS": 2},
    "lower.pieces": {"_SMALLEST_GRID": 3, "_LEAST_MIDDLE": 0.3},
    "lower.padding": {"_FEWEST_STEPS": 2},
    "lower.placement": {"MANY_WEIGHTS": 4, "_ROWS_FOR_CACHED": 0, "_FEWEST_ROWS_TOTALLED": 0},
    "passes.groups": {"MANY_WEIGHTS": 4},
    "passes.products": {"is_large_matrix": lambda height, width: min(height, width) > 1},
    "passes.layout": {"_FEWEST_VECTORS_ALIGNED": 0},
    "passes.cost": {
        **dict.fromkeys(("LEAST_CYCLES_SAVED", "LEAST_SHARE_SAVED", "CYCLES_PER_LINE_MOVED"), 1e-3),
        **dict.fromkeys(("SMALLEST_SWAPPED", "FEWEST_POINTS_BRANCHED", "MANY_WEIGHTS_FOR_FEW_ROWS"), 2),
        **{"SHORTEST_SIDE_TO_PACK": 2, "LEAST_WORK_TO_PACK": 0, "CYCLES_PER_LINE_HIDDEN": 0},
        **{"CYCLES_PER_THREAD": 1, "LEAST_SHARE_OF_PRODUCTS": 0, "LONGEST_FUNCTION": 300, "USUAL_FUNCTION": 100},
    },
}


@contextlib.contextmanager
def _thresholds_lowered():
    with contextlib.ExitStack() as stack:
        for module, values in LOW_THRESHOLDS.items():
            stack.enter_context(mock.patch.multiple(f"funcrnn.engine.{module}", **values))
        yield


def _compiled(case, run, data, flags):
    in_time = time.forced() if case.options.in_time else contextlib.nullcontext()
    as_if_large = _thresholds_lowered() if case.options.as_if_large else contextlib.nullcontext()
    always = mock.patch("funcrnn.engine.on_cpu.must_be_repeatable", return_value=True)
    repeatable = always if case.options.repeatable else contextlib.nullcontext()
    with (
        mock.patch("funcrnn.engine.targets.c.cores", return_value=case.options.cores),
        in_time,
        as_if_large,
        repeatable,
    ):
        executable = jax.jit(runs.program(case, run)).lower(data).compile(flags)
    return lambda data: jax.tree.map(np.asarray, executable(data))


def _compare(case, ours, oracle):
    agreeing, tolerance, found = 0, TOLERANCE[case.real], {}
    for number in range(DRAWS):
        data = runs.draw_data(case, number)
        expected = oracle(data)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected)):
            continue
        found = differences(ours(data), expected, tolerance)
        if found and case.options.long:
            found = _worse_than_lax_scan(case, data, ours(data), expected)
        agreeing += not found
        if agreeing == AGREEING_DRAWS:
            return "agreed", ""
        for nudged in _nudged(data) if found else ():
            for leaf in differences(oracle(nudged), expected, tolerance / 2):
                found.pop(leaf, None)
        if found:
            return "differed", "\n".join(f"draw {number}, {leaf}: {how}" for leaf, how in found.items())
    return "unsettled", "the oracle is not finite, or too sensitive, on nearly every draw"


def _worse_than_lax_scan(case, data, actual, expected):
    """Over thousands of steps `lax.scan` has rounding errors too. A leaf differs if ours is many times further off."""

    def widened(leaf):
        return np.asarray(leaf, np.promote_types(leaf.dtype, "float64")) if leaf.dtype.kind in "fc" else leaf

    with _x64_in_every_thread(True):
        twin, wide = dataclasses.replace(case, real="float64"), jax.tree.map(widened, data)
        exact = _compiled(twin, runs.on_lax_scan, wide, QUICK)(wide)
    names = [part + jax.tree_util.keystr(path) for part in exact for path, _ in jax.tree.leaves_with_path(exact[part])]
    found = differences(actual, expected, TOLERANCE[case.real])
    for name, *leaves in zip(names, *map(jax.tree.leaves, (exact, actual, expected)), strict=True):
        ours, theirs = (np.abs(1.0 * leaf - leaves[0]).max(initial=0) for leaf in leaves[1:])
        if ours <= TIMES_WORSE * theirs:
            found.pop(name, None)
    return found


def _nudged(data):
    """The data, moved by a few of its last bits in random directions, and in the opposite ones."""
    for number in range(2 * NUDGES):
        rng, size = np.random.default_rng(number // 2), (-1) ** number * 2 ** (1 + number // 4)

        def moved(leaf, rng=rng, size=size):
            if leaf.dtype.kind not in "fc":
                return leaf
            return np.asarray(leaf * (1 + size * np.finfo(leaf.dtype).eps * rng.normal(size=leaf.shape)), leaf.dtype)

        yield jax.tree.map(moved, data)


def differences(actual, expected, tolerance):
    """How each leaf differs, if by more than `tolerance` of its size. Integers and booleans must be equal."""
    found = {}
    for part, tree in expected.items():
        sizes = [np.abs(leaf).max(initial=0) if leaf.dtype.kind in "fc" else 0 for leaf in jax.tree.leaves(tree)]
        leaves = zip(jax.tree.leaves_with_path(tree), jax.tree.structure(tree).flatten_up_to(actual[part]), strict=True)
        for ((path, want), got), size in zip(leaves, sizes, strict=True):
            name = part + jax.tree_util.keystr(path)
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                found[name] = f"{got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
                continue
            bound = tolerance * max(size, SMALLEST_SHARE * max(sizes))
            wrong = ~(np.abs(got - want) <= bound) if want.dtype.kind in "fc" else got != want
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                found[name] = f"{wrong.sum()} of {wrong.size} differ; at {at}, {got[at]}, not {want[at]}"
    return found
