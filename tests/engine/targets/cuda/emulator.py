"""Runs a generated kernel on the CPU: the same source and headers, with shim/hardware.cuh in place of the GPU."""

import ctypes
import functools
import pathlib
import re
import subprocess
import tempfile
import threading

import jax
import numpy as np

from funcrnn.engine.choose import Case
from funcrnn.engine.targets.cuda.arguments import as_results, operand_arrays, result_shapes
from funcrnn.engine.targets.cuda.launch import grid_of
from funcrnn.engine.targets.cuda.nvrtc import HEADERS
from funcrnn.engine.targets.cuda.source import source_of

SHIM = pathlib.Path(__file__).with_name("shim")
COMPILER = ["c++", "-std=c++17", "-fPIC", "-fvisibility=hidden"]
ENTRY = """extern "C" __attribute__((visibility("default")))
int launch(int blocks, int cluster, int shared_bytes, void** values) {
  shim::cluster_blocks = cluster;
  return shim::launch(loop, blocks, shared_bytes, values);
}"""
OUTCOMES = ("finished", "stuck", "bad address")
GUARD = 64
ONE_AT_A_TIME = threading.Lock()


def emulate(layout, operands, edit=lambda source: source):
    """Stands in for `launch`, and is traceable like it. `edit` may change the source first."""
    shapes, grid = result_shapes(layout, operands.rows, operands.steps), grid_of(layout, operands)
    arrays = emulate_call(edit(source_of(layout)), layout.device, grid, operand_arrays(layout, operands), shapes)
    return as_results(layout.lanes.program, arrays)


def emulate_call(source, _device, grid, operands, shapes):
    """Stands in for `launch.call`."""
    library, rows, steps = _build(source + ENTRY), grid.rows, grid.steps

    def run(*arrays):
        buffers = [_guarded(like) for like in (*arrays, *shapes)]
        for (_, copy), array in zip(buffers, arrays, strict=False):
            copy[...] = array
        values = [*(ctypes.c_void_p(a.ctypes.data) for _, a in buffers), ctypes.c_int(rows), ctypes.c_int(steps)]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        with ONE_AT_A_TIME:
            outcome = library.launch(grid.blocks, grid.cluster, grid.shared_bytes, pointers)
        assert OUTCOMES[outcome] == "finished", OUTCOMES[outcome]
        assert all((whole[:GUARD] == 255).all() and (whole[-GUARD:] == 255).all() for whole, _ in buffers)
        return [array for _, array in buffers[len(arrays) :]]

    # The callback may run on a thread that lacks `jax.enable_x64`, so 64-bit numbers pass as pairs of words.
    types, shapes = [like.dtype for like in shapes], jax.eval_shape(_in_words, list(shapes))
    arrays = jax.pure_callback(run, shapes, *_in_words(operands), vmap_method="sequential")
    return [a if a.dtype == own else jax.lax.bitcast_convert_type(a, own) for a, own in zip(arrays, types, strict=True)]


def _in_words(arrays):
    return [jax.lax.bitcast_convert_type(a, np.uint32) if a.dtype.itemsize == 8 else a for a in arrays]


def _guarded(like):
    """An array of all ones, which is NaN in every floating type, and the larger buffer that it lies in."""
    whole = np.full(like.size * like.dtype.itemsize + 2 * GUARD, 255, np.uint8)
    return whole, whole[GUARD:-GUARD].view(like.dtype).reshape(like.shape)


@functools.cache
def _standard_headers():
    """A folder with those that the shim includes, precompiled: parsing them is most of a build."""
    folder = tempfile.TemporaryDirectory()
    header = pathlib.Path(folder.name, "standard.h")
    header.write_text("".join(re.findall(r"#include <.*\n", (SHIM / "hardware.cuh").read_text())))
    subprocess.run([*COMPILER, "-xc++-header", header], check=True)
    return folder


def _build(source):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/loop.so"
        flags = ["-shared", "-include", f"{_standard_headers().name}/standard.h", f"-I{SHIM}", f"-I{HEADERS}"]
        subprocess.run([*COMPILER, *flags, "-xc++", "-", "-o", path], input=source.encode(), cwd=folder, check=True)
        return ctypes.CDLL(path)


def as_if_on_cuda(loop, _, obstacle=None):
    """In place of `choose.Case`, so that every loop is chosen for as on a GPU."""
    return Case(loop, "cuda", obstacle)
