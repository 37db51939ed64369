import os
import shutil

import pytest

from funcrnn.engine.runtime import kernels
from funcrnn.engine.targets import c

# Each with the macro that says that this processor runs its code.
COMPILERS = {
    "native": ("{own}", None),
    "avx2": ("{own} -march=haswell", "__AVX2__"),
    "sse2": ("{own} -march=x86-64", "__SSE2__"),
    "clang": ("clang", None),
}


@pytest.fixture(autouse=True)
def _compiler():
    if reason := c.unavailable():
        pytest.skip(reason)


@pytest.fixture(params=COMPILERS)
def each_compiler(request, monkeypatch):
    """The machine's compiler for each width of vector, and Clang."""
    command, macro = COMPILERS[request.param]
    command = command.format(own=os.environ.get("CC", "cc"))
    if not shutil.which(command.split()[0]) or (macro and not c.compiler.find().defines(macro)):
        pytest.skip(f"{command} does not run here")
    monkeypatch.setenv("CC", command)


@pytest.fixture(params=["none"] if c.unavailable() else [found.name for found in kernels.instruction_sets()])
def instruction_set(request, monkeypatch):
    """Each build of the product kernels that this processor runs."""
    monkeypatch.setenv("FUNCRNN_CPU_VECTORS", request.param)
