"""The launcher, off the device."""

import pathlib
import subprocess
import sys

import jax
import pytest

from funcrnn.engine.runtime import installed

HERE = pathlib.Path(__file__).parent
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the launcher is built only on Linux")
LAUNCHES = """
import ctypes, sys
import jax
from funcrnn.engine.targets.cuda import device, launch

jax.config.update("jax_platforms", "cpu")
jax.ffi.register_ffi_target(launch.TARGET, jax.ffi.pycapsule(ctypes.CDLL(sys.argv[1]).loop_on_cpu))
launch.nvrtc.cubin_of = lambda *_: b"kernel"
for grid in launch.Grid(6, 32, 48, 5, 7, cluster=3), launch.Grid(4, 64, 16, 9, 2, cooperative=True):
    jax.block_until_ready(launch.call("", device.H100, grid, [], [jax.ShapeDtypeStruct((16,), "uint8")]))
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    includes = ["-I", HERE.parents[3] / "funcrnn/engine/targets/cuda", "-isystem", jax.ffi.include_dir()]
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", *includes]
    subprocess.run(["c++", *flags, HERE / "launcher_check.cc", "-ldl", "-o", path], check=True)
    return path


def test_kernels_are_loaded_before_the_launch_and_under_no_lock(driver):
    script = "import ctypes, sys; sys.exit(bool(ctypes.CDLL(sys.argv[1]).check()))"
    subprocess.run([sys.executable, "-c", script, driver], check=True, timeout=60)


def test_every_size_of_the_grid_reaches_the_driver(driver):
    printed = subprocess.check_output([sys.executable, "-c", LAUNCHES, driver], text=True, timeout=120)
    assert printed.splitlines() == [
        "blocks=6 threads=32 shared_bytes=48 rows=5 steps=7 cluster=3",
        "blocks=4 threads=64 shared_bytes=16 rows=9 steps=2 cooperative=1",
    ]


def test_both_stages_are_registered(monkeypatch):
    registered = {}
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda name, stages, platform: registered.update(stages))
    if isinstance(reason := installed.register.__wrapped__("cuda"), str) and "not built" in reason:
        pytest.skip(reason)
    assert registered.keys() == {"initialize", "execute"}
