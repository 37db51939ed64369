"""`make cross-build`: the native library and generated programs are built and linked for each other system."""

import struct

import jax
import jax.numpy as jnp
import pytest

import funcrnn as fr
from funcrnn.engine.runtime import compiler, installed
from tests.other_systems.systems import SYSTEMS

# How a shared library starts on each: Mach-O for arm64, PE, and ELF.
STARTS = {"macos": struct.pack("<IIII", 0xFEEDFACF, 0x0100000C, 0, 6), "windows": b"MZ", "arm": b"\x7fELF"}
MACH_O_SIGNATURE = struct.pack(">I", 0xFADE0CC0)


def check(library, name, symbols):
    assert library.startswith(STARTS[name])
    assert not [symbol for symbol in symbols if symbol.encode() not in library]
    assert name != "macos" or MACH_O_SIGNATURE in library, "Apple silicon runs only signed code"


@pytest.mark.parametrize("name", STARTS)
def test_the_native_library(name):
    handlers = [symbol for stages in installed._SYMBOLS["cpu"].values() for symbol in stages.values()]
    check(SYSTEMS[name].built_library().read_bytes(), name, [*handlers, "funcrnn_hold_library"])


def cell_loss(cell):
    xs = jnp.ones((8, 60, 16))
    params = jax.eval_shape(cell.init, jax.random.key(0), xs)
    return lambda params: fr.unroll(cell, params, xs, backend="compiled")[0].sum(), params


def library_functions_loss():
    def step(h, x):
        return jnp.sin(h) + jnp.cbrt(x) + h**x % 3 + jax.lax.lgamma(x), h

    return lambda xs: fr.scan(step, jnp.ones(5), xs, backend="compiled")[1].sum(), jnp.ones((60, 5))


LOSSES = {
    "small LSTM": lambda: cell_loss(fr.lstm(8)),
    "large GRU": lambda: cell_loss(fr.gru(256)),
    "the maths library": library_functions_loss,
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", STARTS)
def test_generated_programs(name, loss, monkeypatch):
    built, stand_in = [], compiler.find().library("void funcrnn_task(void) {}")
    monkeypatch.setattr(compiler, "_NATIVE", [()])
    other = compiler._named(SYSTEMS[name].cc)
    build = compiler.Compiler.library
    monkeypatch.setattr(compiler, "find", lambda: other)
    monkeypatch.setattr(compiler.Compiler, "library", lambda *given: built.append(build(*given)) or stand_in)

    function, argument = LOSSES[loss]()
    jax.clear_caches()
    jax.jit(jax.grad(function)).lower(argument)
    assert len(built) >= 2
    for library in built:
        check(library, name, ["funcrnn_task"])
