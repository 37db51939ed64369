"""Exports every cell and many random steps, and builds each with GCC and Clang, as C and C++, at every vector width.

python -m tests.interop.c.thorough [--start 0] [--count 100] [--no-cells]
"""

import argparse
import pathlib
import sys
import tempfile
import traceback
import warnings

import jax
import numpy as np

import funcrnn as fr
from tests.cells import catalog
from tests.cells.mixers.catalog import MIXERS
from tests.engine.fuzz import runs
from tests.engine.fuzz.cases import FAMILIES, generate
from tests.engine.fuzz.check import QUICK, TOLERANCE, differences
from tests.interop.c import build
from tests.support import normal, random_params

PROCESSOR = pathlib.Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
WIDTHS = [build.PLAIN, ("-fno-common",), build.NATIVE, *[("-mavx2", "-mfma")] * ("avx512vl" in PROCESSOR)]
COMPILERS = [("gcc", "-O2"), ("clang", "-O2", *build.CPP), ("gcc", "-O3", *build.CPP), ("clang", "-Os")]


def builds(number):
    """Each width once. Which compiler takes which changes from one model to the next."""
    return [(*COMPILERS[(number + i) % len(COMPILERS)], *width) for i, width in enumerate(WIDTHS)]


def under_sanitizers(folder, number):
    (folder / "main.c").write_text(build.SELF_TEST)
    flags = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DMODEL_SELF_TEST"
    width = WIDTHS[number % len(WIDTHS)]
    build.run("gcc", *flags, *width, folder / "model.c", folder / "main.c", "-o", folder / "main", "-lm")
    build.run(folder / "main")


def check_cell(folder, number, cell, quantized):
    space = (5, 4)[: len(cell.kernel)] if isinstance(cell, fr.conv_lstm) else ()
    xs = normal(0, 1, 12, *space, getattr(cell, "size", 8) if quantized else 3)
    params = jax.tree.map(lambda leaf: leaf * (0.2 if quantized else 1), random_params(cell, xs))
    build.check(folder, cell, fr.quantize(params) if quantized else params, xs, builds=builds(number), tolerance=1e-4)
    under_sanitizers(folder, number)


def check_random_step(folder, seed, commands):
    """The step with all of its rows is one stream. Its outputs include its state."""
    case = generate(FAMILIES[seed % 2], seed)
    case = type(case)(**{**vars(case), "options": type(case.options)(steps=4)})
    data, step = runs.draw_data(case, 0), case.step()

    def cell(params, x, state):
        state, y = step(params, *jax.tree.map(lambda leaf: leaf[0], (state, x)))
        return jax.tree.map(lambda leaf: leaf[None], ([y, state], state))

    def oracle(params, state, xs):
        return jax.lax.scan(lambda state, x: ((new := step(params, state, x))[0], [new[1], new[0]]), state, xs, 4)[1]

    def differ(actual, expected, tolerance=TOLERANCE[case.real]):
        actual, expected = jax.tree.map(build.in_memory, (actual, expected))
        return differences({"ys": actual}, {"ys": expected}, tolerance)

    with jax.enable_x64(case.real == "float64"):
        arguments = params, state, xs = data["params"], data["state"], data["xs"]
        compiled = jax.jit(oracle).lower(*arguments).compile(QUICK)
        ys = jax.tree.map(np.asarray, compiled(*arguments))
        if not all(np.isfinite(build.in_memory(leaf)).all() for leaf in jax.tree.leaves(ys)):
            return "not finite"
        batched_xs, batched_state = jax.tree.map(lambda leaf: leaf[None], (xs, state))
        if not any(leaf.ndim > (2 if xs else 1) or leaf.dtype.kind not in "fc" for leaf in batched_xs or batched_state):
            batched_xs, batched_state = xs, state  # it would be taken for one sequence
        try:
            fr.interop.to_c(cell, params, batched_xs, folder, state=batched_state)
        except ValueError as error:
            if "cannot be written as C" not in str(error):
                raise
            return f"declined: {error}"
        wrong = {}
        for compiler, *flags in commands:
            found = differ(build.Built(folder, *flags, compiler=compiler)(xs, ys), ys)
            wrong |= {(leaf, compiler, *flags): how for leaf, how in found.items()}
        for nudge in (1 + sign * 2**power * np.finfo(case.real).eps for power in range(1, 5) for sign in (1, -1)):
            moved = jax.tree.map(
                lambda a, by=nudge: np.asarray(a * by, a.dtype) if a.dtype.kind in "fc" else a, arguments
            )
            sensitive = differ(compiled(*moved), ys, TOLERANCE[case.real] / 2) if wrong else {}
            wrong = {key: how for key, how in wrong.items() if key[0] not in sensitive}
        assert not wrong, f"{wrong}\n{case}"
    return "agreed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="the number of random steps")
    parser.add_argument("--no-cells", action="store_true", help="leave out the built-in cells")
    options = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_disable_most_optimizations", True)
    warnings.filterwarnings("error", module="funcrnn")
    large = [type(cell)(72 if cell in catalog.FAMILY else 64) for cell in (*catalog.FAMILY[:-1], *MIXERS)]
    cells = [
        *((c, False) for c in (*catalog.FAMILY, *catalog.VARIANTS, *MIXERS)),
        *((c, True) for c in dict.fromkeys(large)),
    ]
    checks = [
        (f"{c!r}{', quantised' * q}", check_cell, (i, c, q)) for i, (c, q) in enumerate(cells) if not options.no_cells
    ]
    checks += [
        (f"seed {n}", check_random_step, (n, builds(n))) for n in range(options.start, options.start + options.count)
    ]
    failed = 0
    for name, function, arguments in checks:
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(name, function(pathlib.Path(folder), *arguments) or "agreed", flush=True)
            except Exception:
                failed += 1
                print(name, "FAILED", traceback.format_exc(-3)[-4000:], flush=True)
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
