"""`pytest -p tests.other_systems.plugin --system arm TESTS` runs the native code of those tests in an emulator.

Python and JAX stay on this machine, so `lax.scan` is the same oracle as ever. The native library and every generated
program are built for the other system, and run there. Callbacks and `compile_step`, which share memory with Python,
cannot be tested so.
"""

import jax
import pytest

from funcrnn.engine.runtime import compiler, installed
from tests.other_systems.remote import RemoteLibrary
from tests.other_systems.systems import SYSTEMS

_LIBRARY = pytest.StashKey[RemoteLibrary]()


def pytest_addoption(parser):
    parser.addoption("--system", required=True, choices=[name for name, system in SYSTEMS.items() if system.emulator])


def pytest_configure(config):
    system, patch = SYSTEMS[config.getoption("--system")], pytest.MonkeyPatch()
    config.stash[_LIBRARY] = library = RemoteLibrary(system)
    config.add_cleanup(library.close)
    targets = installed._SYMBOLS["cpu"]
    patch.setenv("CC", system.cc)
    patch.setattr(compiler, "_NATIVE", [()])
    patch.setattr(installed, "register", lambda room: library if room == "cpu" else "the emulator has no GPU")
    patch.setattr(
        jax.ffi, "ffi_call", lambda name, *rest, **more: library.ffi_call(targets[name]["execute"], *rest, **more)
    )


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(f"{config.stash[_LIBRARY].calls} native calls ran in the emulator.")


def pytest_sessionfinish(session):
    if not session.config.stash[_LIBRARY].calls:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
