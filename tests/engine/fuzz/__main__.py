"""Compares random steps with plain `jax.lax.scan`, in values and gradients."""

import argparse
import collections
import os
import sys
import tempfile
import time

from tests.engine.fuzz.cases import FAMILIES
from tests.engine.fuzz.check import check
from tests.engine.fuzz.shrink import shrink
from tests.engine.fuzz.workers import case_of, check_seed, in_workers


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.engine.fuzz", description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, help="by default even seeds are unroll's, and odd ones scan's")
    parser.add_argument("--seed", type=int, help="print this one case, and run it in this process")
    parser.add_argument("--shrink", action="store_true", help="with --seed: make a failing case smaller")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="the number of seeds")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the number of worker processes")
    parser.add_argument("--backend", help="in place of each case's own")
    parser.add_argument("--optimise", action="store_true", help="let XLA optimise funcrnn's side, as it does for users")
    parser.add_argument("--values-only", action="store_true", help="leave the gradients out, for twice the speed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="funcrnn-fuzz-") as folder:
        os.environ["FUNCRNN_CACHE_DIR"] = folder
        return run_many(arguments) if arguments.seed is None else run_one(arguments)


def family_of(arguments, seed):
    return arguments.family or FAMILIES[seed % 2]


def run_one(arguments):
    def outcome_of(case):
        return check(case, optimise=arguments.optimise)

    case = case_of(family_of(arguments, arguments.seed), arguments.seed, arguments.backend, arguments.values_only)
    print(case, flush=True)
    outcome = outcome_of(case)
    print(*filter(None, outcome), sep="\n", flush=True)
    if outcome.failed and arguments.shrink:
        case = shrink(case, lambda smaller: outcome_of(smaller).verdict == outcome.verdict)
        print("\nShrunk:", case, outcome_of(case).detail, sep="\n")
    return outcome.failed


def run_many(arguments):
    seeds, began = range(arguments.start, arguments.start + arguments.count), time.monotonic()
    settings = arguments.backend, arguments.optimise, arguments.values_only
    tasks = [(family_of(arguments, seed), seed, *settings) for seed in seeds]
    verdicts, declined, failed = collections.defaultdict(list), collections.defaultdict(list), False
    for (family, seed, *_), outcome in zip(tasks, in_workers(check_seed, tasks, arguments.jobs), strict=True):
        verdicts[f"{family}: {outcome.verdict}"].append(seed)
        if outcome.declined:
            declined[outcome.declined].append(seed)
        if outcome.failed:
            failed = True
            print(f"\n{outcome.verdict.upper()}: --family {family} --seed {seed}\n{outcome.detail}", flush=True)
        if (done := seed + 1 - arguments.start) % 100 == 0:
            print(f"{done} steps in {time.monotonic() - began:.0f} s", flush=True)
    print_counts('Declined, and then run on "auto"', declined)
    print_counts(f"{len(seeds)} steps in {time.monotonic() - began:.0f} s", verdicts)
    return failed


def print_counts(title, groups):
    print(f"\n{title}")
    for name, seeds in sorted(groups.items(), key=lambda group: -len(group[1])):
        print(f"{len(seeds):6}  {name}  (seeds {', '.join(map(str, seeds[:8]))}{', ...' * (len(seeds) > 8)})")


if __name__ == "__main__":
    sys.exit(main())
