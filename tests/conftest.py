import os
import pathlib

os.environ.setdefault("KERAS_BACKEND", "jax")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 2)
# Compiling takes most of the suite's time. JAX 0.10's older emitters are quicker; JAX 0.12 refuses the flag.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")

SHARED_DATA = pathlib.Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["scan", "fused", "hoisted"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the outside data is not at ../shared/data")
    return SHARED_DATA
