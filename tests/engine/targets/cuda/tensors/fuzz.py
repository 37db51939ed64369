"""Compares random steps in the general kernel with `lax.scan`, in each of its arrangements by turns."""

import argparse
import collections
import sys

from tests.engine.fuzz.cases import FAMILIES
from tests.engine.fuzz.workers import check_seed
from tests.engine.targets.cuda.tensors.harness import general_kernels

ARRANGEMENTS = ({}, {"blocks_only": True}, {"blocks_only": True, "shared_bytes": 256})


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.engine.targets.cuda.tensors.fuzz", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=60, help="the number of seeds")
    arguments, verdicts, failed = parser.parse_args(), collections.Counter(), False
    for seed in range(arguments.start, arguments.start + arguments.count):
        with general_kernels(**ARRANGEMENTS[seed % 3]) as kernels:
            outcome = check_seed(FAMILIES[seed % 2], seed, "compiled")
        verdict = outcome.verdict if kernels or outcome.failed else "had no kernel"
        verdicts[verdict] += 1
        failed |= outcome.failed or "NVRTC" in (outcome.declined or "")
        print(f"seed {seed}: {verdict}", *filter(None, [outcome.declined, outcome.detail]), sep="\n", flush=True)
    print(dict(verdicts))
    return failed


if __name__ == "__main__":
    sys.exit(main())
