"""`pytest -p tests.other_systems.plugin --system arm TESTS` runs the native code of those tests in an emulator.

Python and JAX stay on this machine, so `lax.scan` is the same oracle as ever. The native library and every generated
program are built for the other system, and run there. Callbacks and `compile_step`, which share memory with Python,
cannot be tested so.
"""

import jax
import pytest

from funcrnn.engine.runtime import compiler, installed
from funcrnn.engine.targets.export.frame import CompiledFrame
from tests.other_systems.remote import RemoteLibrary
from tests.other_systems.systems import SYSTEMS

_LIBRARY = pytest.StashKey[RemoteLibrary]()


def pytest_addoption(parser):
    parser.addoption("--system", required=True, choices=[name for name, system in SYSTEMS.items() if system.emulator])


def pytest_load_initial_conftests(early_config):
    """So early, because a conftest.py asks the library which instruction sets there are."""
    system, patch = SYSTEMS[early_config.known_args_namespace.system], pytest.MonkeyPatch()
    early_config.stash[_LIBRARY] = library = RemoteLibrary(system)
    early_config.add_cleanup(library.close)
    targets = installed._SYMBOLS["cpu"]
    patch.setattr(CompiledFrame, "__call__", lambda *_: pytest.skip("`compile_step` runs in Python's own process"))
    patch.setenv("CC", system.cc)
    patch.setattr(compiler, "_NATIVE", [()])
    patch.setattr(installed, "register", lambda room: library if room == "cpu" else "the emulator has no GPU")
    patch.setattr(
        jax.ffi, "ffi_call", lambda name, *rest, **more: library.ffi_call(targets[name]["execute"], *rest, **more)
    )


def pytest_collection_modifyitems(items):
    """The machine's other compilers do not build for that system."""
    parameters = (getattr(getattr(item, "callspec", None), "params", {}) for item in items)
    items[:] = [
        item for item, own in zip(items, parameters, strict=True) if own.get("each_compiler") in (None, "native")
    ]


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(f"{config.stash[_LIBRARY].calls} native calls ran in the emulator.")


def pytest_sessionfinish(session):
    if not session.config.stash[_LIBRARY].calls:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
