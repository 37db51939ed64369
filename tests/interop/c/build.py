"""Builds exported files as a user would, with every warning an error, and calls them."""

import ctypes
import itertools
import platform
import shutil
import subprocess

import jax
import numpy as np
import pytest

import funcrnn as fr
from tests.support import ORACLE, assert_close, jit

STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow")
C99, CPP = ("-std=c99",), ("-x", "c++", "-std=c++11")
PLAIN, NATIVE = (
    ("-DMODEL_VECTOR_BYTES=0",),
    ("-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native",),
)
SELF_TEST = '#include "model.h"\nint main(void) { return model_self_test() > 0; }\n'
_numbers = itertools.count()


def run(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"there is no {command[0]}")
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300, check=False
    )
    assert (done.returncode, done.stderr) == (0, ""), f"{' '.join(map(str, command))}\n{done.stderr[:3000]}"
    return done.stdout


def in_memory(leaf):
    leaf = np.asarray(leaf)
    return np.ascontiguousarray(leaf, np.float32 if leaf.dtype.name in ("bfloat16", "float16") else leaf.dtype)


class Built:
    def __init__(self, folder, *flags, compiler="cc"):
        library = folder / f"model_{next(_numbers)}.so"
        sizes = folder / "sizes.c"
        sizes.write_text(
            '#include "model.h"\nextern const size_t state_size;\nconst size_t state_size = sizeof(model_state);\n'
        )
        language = () if "c++" in flags or "-std=gnu99" in flags else C99
        options = *language, *STRICT, "-O1", *flags, "-DMODEL_SELF_TEST", "-shared", "-fPIC"
        run(compiler, *options, folder / "model.c", sizes, "-o", library, "-lm")
        self.library = ctypes.CDLL(str(library))
        self.state_size = ctypes.c_size_t.in_dll(self.library, "state_size").value

    def new_state(self):
        state = ctypes.create_string_buffer(b"\xff" * self.state_size)
        self.library.model_reset(state)
        return state

    def __call__(self, xs, like, state=None):
        """The outputs for sequences of (T, ...), in a tree of arrays `like` these."""
        inputs = list(map(in_memory, jax.tree.leaves(xs)))
        outputs = [np.full_like(in_memory(leaf), 1) for leaf in jax.tree.leaves(like)]
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (*inputs, *outputs)]
        self.library.model_run(state or self.new_state(), *pointers, ctypes.c_size_t(len(outputs[0])))
        return jax.tree.structure(like).unflatten(outputs)


def expected(layer, params, xs, state=None):
    """The first row of what `unroll` gives."""
    ys = jit(lambda *arguments: fr.unroll(layer, *arguments, **ORACLE)[0], ORACLE)(params, xs, state)
    return jax.tree.map(lambda y: np.asarray(y)[0], ys)


def check(folder, layer, params, xs, state=None, builds=(PLAIN, NATIVE), tolerance=2e-5):
    """Exports with the first steps as the example, and compares each build with `unroll` on all of them."""
    fr.interop.to_c(layer, params, jax.tree.map(lambda x: x[:, :4], xs), folder, state=state)
    ys = expected(layer, params, xs, state)
    for flags in builds:
        built = Built(folder, *flags[flags[0].isalpha() :], compiler=flags[0] if flags[0].isalpha() else "cc")
        assert_close(built(jax.tree.map(lambda x: x[0], xs), ys), ys, tolerance)
        assert built.library.model_self_test() == 0
    return built
