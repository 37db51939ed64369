import pytest

from funcrnn.engine.targets import cpu
from funcrnn.engine.targets.cpu import library


@pytest.fixture(autouse=True)
def _native_library():
    if reason := cpu.unavailable():
        pytest.skip(reason)


@pytest.fixture(params=["none"] if cpu.unavailable() else library.loaded().instruction_sets)
def instruction_set(request, monkeypatch):
    """Each set of vector instructions that this processor runs."""
    monkeypatch.setenv("FUNCRNN_CPU_VECTORS", request.param)
    return request.param
