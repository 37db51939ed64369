import shutil

import jax
import pytest

from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda import launch, nvrtc
from funcrnn.engine.targets.cuda.device import H100, local_device
from tests.engine.targets.cuda.emulator import emulate


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUNCRNN_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def machine():
    """A device and the function that launches a kernel on it: the GPU if there is one, or else the emulator."""
    if jax.default_backend() == "gpu":
        return local_device(), launch.launch
    if not shutil.which("c++"):
        pytest.skip("there is neither a GPU nor a C++ compiler")
    return H100, emulate


@pytest.fixture
def compiler():
    try:
        nvrtc.library()
    except Unfit as reason:
        pytest.skip(str(reason))
