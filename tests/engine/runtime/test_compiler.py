"""Whatever is wrong with the compiler or the cache, the result is right, with one warning at most."""

import errno
import os
import pathlib
import select
import shutil
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import funcrnn as fr
from funcrnn.engine import choose
from funcrnn.engine.runtime import cache, compiler
from tests.support import assert_close

XS = np.linspace(0, 1, 100, dtype="float32")


def loss(scan, w):
    return scan(lambda h, x: (jnp.arctan(h * w + x), h), 0.0, XS)[1].sum()


def result_on(scan):
    return jax.jit(jax.value_and_grad(lambda w: loss(scan, w)))(0.7)


@pytest.fixture(scope="module")
def expected():
    return result_on(lax.scan)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUNCRNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def warnings_of_a_right_run(expected, monkeypatch):
    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_close(result_on(fr.scan), expected)
        return [str(warning.message) for warning in caught]

    monkeypatch.setattr(choose, "_warned", set())
    return run


def compiler_that(does, tmp_path):
    """It answers questions as the real one does, and runs this shell command when it is asked to build `$out`."""
    script = tmp_path / "compiler"
    script.write_text(
        f'#!/bin/sh\ncase "$*" in *-dM*) exec {os.environ.get("CC", "cc")} "$@";; esac\n'
        f'for word; do [ "$last" = -o ] && out=$word; last=$word; done\n{does}\n'
    )
    script.chmod(0o700)
    return str(script)


@pytest.mark.parametrize(
    "command, message",
    [
        ("no-such-compiler", "does not start"),
        ("'", "is not a command"),
        ("false", "failed with status 1"),
        ("true", "neither GCC nor Clang"),
        ("cc -ffast-math", "-ffast-math"),
    ],
)
def test_a_compiler_that_is_of_no_use(command, message, only_cc, monkeypatch, warnings_of_a_right_run):
    monkeypatch.setenv("CC", command)
    (warning,) = warnings_of_a_right_run()
    assert message in warning
    assert message in fr.explain_scan(lambda h, x: (h + x, h), 0.0, XS).reasons[0]
    with pytest.raises(ValueError, match=message):
        fr.scan(lambda h, x: (h + x, h), 0.0, XS, backend="compiled")


@pytest.mark.parametrize(
    "does, message",
    [
        ('echo "error: cannot write $out" >&2; exit 1', "cannot write"),
        ("kill -9 $$", "failed with status"),
        ('echo "$out" > "$out"', "does not load"),
        ("true", "wrote no library"),
    ],
)
def test_a_compiler_that_fails(does, message, only_cc, tmp_path, folder, monkeypatch, warnings_of_a_right_run):
    monkeypatch.setenv("CC", compiler_that(does, tmp_path))
    (warning,) = warnings_of_a_right_run()
    assert message in warning


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe and a shell")
def test_a_compiler_that_takes_too_long_is_stopped_with_all_that_it_started(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    slow = "sh", "-c", f'sleep 600 >"{pipe}" & wait'
    with open(reader, "rb", buffering=0) as end:
        with pytest.raises(compiler.CompilerError, match="took over 1 s"):
            compiler._run(slow, str(tmp_path), 1)
        select.select([end], [], [], 10)
        assert end.read() == b""  # It would be None while `sleep` holds the other end.


@pytest.fixture
def machine_with_cc(tmp_path, monkeypatch):
    """Puts a `cc` that runs this shell command ahead of the real one, which it knows as `$real`."""

    def install(does):
        (tmp_path / "cc").write_text(f"#!/bin/sh\nreal={shutil.which('cc')}\n{does}\n")
        (tmp_path / "cc").chmod(0o700)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.delenv("CC", raising=False)

    return install


@pytest.mark.parametrize(
    "does",
    [
        "exit 1",
        'case "$*" in *-shared*) exit 1;; esac; exec $real "$@"',
        'exec $real "$@" -nostdinc',
        'exec $real "$@" -Dcbrtf=a_function_that_no_library_has',
        'exec $real "$@" -U__clang__ -U__GNUC__ -D__GNUC__=8',
    ],
    ids=["a stub", "no linker", "no headers", "its libraries do not load", "GCC 8"],
)
def test_ziglang_stands_in_for_a_cc_that_does_not_work(does, machine_with_cc):
    machine_with_cc(does)
    assert "ziglang" in compiler.find().command[0]


def test_ziglang_s_code_is_right_and_fills_no_cache_of_its_own(machine_with_cc, folder, warnings_of_a_right_run):
    machine_with_cc("exit 1")
    compiler.find()
    before = set(folder.glob("zig/o/*"))
    assert not warnings_of_a_right_run()
    assert len(list(folder.glob("c/*"))) == 2
    assert set(folder.glob("zig/o/*")) == before


def test_a_named_compiler_that_does_not_work_is_replaced_with_a_warning(monkeypatch, warnings_of_a_right_run):
    monkeypatch.setenv("CC", "a-compiler-that-was-removed")
    (warning,) = warnings_of_a_right_run()
    assert "in place of CC" in warning and "a-compiler-that-was-removed" in warning
    fr.scan(lambda h, x: (h + x, h), 0.0, XS, backend="compiled")


def test_a_damaged_entry_is_built_again(folder, warnings_of_a_right_run):
    assert not warnings_of_a_right_run()
    forward, backward = whole = {path: path.read_bytes() for path in folder.glob("c/*")}
    forward.write_bytes(whole[forward][:-100])
    backward.write_bytes(whole[forward])
    assert not warnings_of_a_right_run()
    assert {path: len(path.read_bytes()) for path in folder.glob("c/*")} == {p: len(b) for p, b in whole.items()}


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_cache_that_is_full_or_read_only(number, folder, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    assert cache.cached("c", "old", lambda: b"kept") == b"kept"
    monkeypatch.setattr(os, "fsync" if number == errno.ENOSPC else "mkdir", refuse)
    monkeypatch.setattr(os, "access", lambda *_: number == errno.ENOSPC)
    assert [cache.cached("c", key, lambda: b"built") for key in ("old", "new")] == [b"kept", b"built"]
    assert len(list(folder.glob("c/*"))) == 1


def test_a_cache_that_cannot_be_made(folder, warnings_of_a_right_run):
    folder.write_text("a file stands where the folder should be")
    assert not warnings_of_a_right_run()


def test_another_user_s_entry_is_not_run(folder, monkeypatch):
    cache.cached("c", "key", lambda: b"theirs")
    monkeypatch.setattr(os, "getuid", lambda: -1)
    assert cache.cached("c", "key", lambda: b"ours") == b"ours"


def test_a_system_without_user_ids_has_a_cache(folder, monkeypatch):
    monkeypatch.delattr(os, "getuid", raising=False)
    cache.cached("c", "key", lambda: b"kept")
    assert cache.cached("c", "key", lambda: b"built again") == b"kept"


PROGRAM = """
import os, pickle, sys
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import serialize_executable
import funcrnn as fr

xs = np.linspace(0, 1, 100, dtype="float32")
function = jax.jit(lambda w: fr.scan(lambda h, x: (jnp.arctan(h * w + x), h), 0.0, xs)[1].sum())
"""


def numbers_printed_by(program, *arguments):
    command = sys.executable, "-W", "error", "-c", PROGRAM + program, *map(str, arguments)
    done = subprocess.run(command, capture_output=True, text=True, cwd=pathlib.Path(__file__).parents[3], timeout=600)
    assert done.returncode == 0, done.stderr
    return [float(word) for word in done.stdout.split()]


def test_eight_processes_fill_the_cache_at_once(folder, expected):
    program = """
import multiprocessing

def run():
    jax.devices()
    start.wait()
    os.write(1, f"{function(0.7)} ".encode())

context = multiprocessing.get_context("fork")  # before JAX has threads
start, processes = context.Barrier(8), [context.Process(target=run) for _ in range(8)]
[process.start() for process in processes], [process.join() for process in processes]
"""
    assert_close(numbers_printed_by(program), [expected[0]] * 8)
    assert len(list(folder.glob("c/*"))) == 1


@pytest.mark.long
def test_a_new_process_runs_a_saved_program(folder, tmp_path, expected):
    """The serialised one needs neither a compiler nor funcrnn's cache."""
    persistent = """
jax.config.update("jax_compilation_cache_dir", sys.argv[1] + "/jax")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events, saved = [], sys.argv[1] + "/executable"
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
"""
    save = """
compiled = function.lower(0.7).compile()
assert "funcrnn_generated_loop" in compiled.as_text()
with open(saved, "wb") as file:
    pickle.dump(serialize_executable.serialize(compiled), file)
"""
    load = """
with open(saved, "rb") as file:
    print(serialize_executable.deserialize_and_load(*pickle.load(file))(0.7))
assert not os.path.exists(os.environ["FUNCRNN_CACHE_DIR"])
print(function.lower(0.7).compile()(0.7))
assert "/jax/compilation_cache/cache_hits" in events
"""
    numbers_printed_by(persistent + save, tmp_path)
    folder.rename(tmp_path / "gone")
    assert_close(numbers_printed_by(persistent + load, tmp_path), [expected[0]] * 2)
