"""The launcher, off the device."""

import pathlib
import subprocess
import sys

import jax
import pytest

from funcrnn.engine.backends import installed

HERE = pathlib.Path(__file__).parent
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the launcher is built only on Linux")


def test_kernels_are_loaded_before_the_launch_and_under_no_lock(tmp_path):
    includes = ["-I", HERE.parents[3] / "funcrnn/engine/backends/cuda", "-isystem", jax.ffi.include_dir()]
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", *includes]
    subprocess.run(["c++", *flags, HERE / "launcher_check.cc", "-ldl", "-o", tmp_path / "driver.so"], check=True)
    script = "import ctypes, sys; sys.exit(bool(ctypes.CDLL(sys.argv[1]).check()))"
    subprocess.run([sys.executable, "-c", script, tmp_path / "driver.so"], check=True, timeout=60)


def test_both_stages_are_registered(monkeypatch):
    registered = {}
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda name, stages, platform: registered.update(stages))
    if isinstance(reason := installed.register.__wrapped__("cuda"), str) and "not built" in reason:
        pytest.skip(reason)
    assert registered.keys() == {"initialize", "execute"}
