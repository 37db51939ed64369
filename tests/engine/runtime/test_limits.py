"""However many different loops there are, the cache and the loaded libraries stay within bounds."""

import ctypes
import os
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.runtime import cache, compiler, loader
from tests.support import assert_close

MARK = b"0123456789abcdef"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, and patches libraries that macOS signs")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUNCRNN_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture(scope="module")
def numbered_library():
    """Different libraries for the price of one compilation: each gives its own number."""
    source = f"""
    static const volatile char mark[] = "{MARK.decode()}";
    void tell(char *to) {{ for (int i = 0; i < 16; ++i) to[i] = mark[i]; }}
    """
    content = compiler.find().library(source)
    return lambda number: loader.Library(content.replace(MARK, b"%16d" % number))


def number_from(function):
    function(text := ctypes.create_string_buffer(17))
    return int(text.value)


def mappings_and_descriptors():
    return np.array([len(pathlib.Path("/proc/self/maps").read_text().splitlines()), len(os.listdir("/proc/self/fd"))])


@on_linux
def test_old_libraries_are_unloaded_and_a_program_that_needs_one_loads_it_again(numbered_library):
    xs = np.linspace(0, 1, 50, dtype="float32")

    def step(h, x):
        return jnp.cos(h + x), h

    program = jax.jit(lambda xs: fr.scan(step, 0.0, xs, backend="compiled"))
    program(xs)
    held = numbered_library(-1).function("tell")

    def load_and_call(numbers):
        assert all(number_from(numbered_library(number).function("tell")) == number for number in numbers)
        return mappings_and_descriptors()

    mappings, descriptors = -load_and_call(range(600)) + load_and_call(range(600, 900))
    assert mappings < 100 and descriptors <= 0
    assert number_from(held) == -1
    assert_close(program(xs), jax.lax.scan(step, 0.0, xs))


@pytest.mark.parametrize("limit, value", [("MOST_ENTRIES", 5), ("MOST_BYTES", 5 * 132)])
def test_the_cache_keeps_the_entries_that_were_used_last(limit, value, folder, monkeypatch):
    def is_kept(key):
        return cache.cached("c", key, lambda: b"") != b""

    for key in range(10):
        cache.cached("c", key, lambda: bytes(100))
    for path in folder.glob("c/*"):
        os.utime(path, (0, 0))
    assert all(map(is_kept, range(0, 10, 2)))
    monkeypatch.setattr(cache, limit, value)
    cache.prune(folder / "c")
    assert len(list(folder.glob("c/*"))) == 5
    assert all(map(is_kept, range(0, 10, 2)))


def test_new_entries_prune_the_cache_and_leave_other_files(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 5)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    (folder / "c").mkdir()
    (folder / "c/notes.txt").write_text("the user's")
    for key in range(300):
        cache.cached("c", key, lambda: b"code")
    assert len(list(folder.glob("c/*"))) < 80
    assert (folder / "c/notes.txt").exists()


def test_libraries_are_never_loaded_from_another_user_s_folder(folder, monkeypatch):
    assert cache.private_folder("loaded") == folder / "loaded"
    monkeypatch.setattr(os, "getuid", lambda: -1, raising=False)
    other = cache.private_folder("loaded")
    assert other.is_dir() and not other.is_relative_to(folder)
