"""Real cells through `unroll`, forward and backward, on the kernel that the plan picks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine import choose
from funcrnn.engine.targets import cuda
from tests.engine.targets.cuda.emulator import as_if_on_cuda
from tests.support import ORACLE, assert_close, normal, random_params, value_and_gradients

B, T, D = 3, 5, 4
MASK = np.array([[1, 1, 0, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 1, 1]], bool)
RESETS = np.array([[0, 0, 1, 0, 0], [0, 1, 0, 0, 0], [0, 0, 0, 0, 1]], bool)


@pytest.fixture(autouse=True)
def launches(machine, monkeypatch):
    """Sends `backend="fused"` to the kernel, even on the CPU, and lists what was launched."""
    (device, launch), launched = machine, []
    monkeypatch.setattr(choose, "Case", as_if_on_cuda)
    monkeypatch.setattr(cuda, "local_device", lambda: device)
    monkeypatch.setattr(cuda, "refusal", lambda *case: None)
    monkeypatch.setattr(cuda.launch, "launch", lambda *case: launched.append(case[0]) or launch(*case))
    yield launched
    jax.clear_caches()


@pytest.mark.long
@pytest.mark.parametrize(
    ("cell", "dtype", "options"),
    [
        (fr.lstm(11), jnp.float32, {"mask": MASK, "resets": RESETS}),
        (fr.lstm(10, dtype=jnp.bfloat16), jnp.bfloat16, {"reverse": True}),
        (fr.gru(9, reset="before"), jnp.float32, {"mask": MASK, "reverse": True}),
        (fr.lstm(7, layer_norm=True, projection=5), jnp.float32, {}),
    ],
    ids=["lstm", "bfloat16", "gru", "layer norm"],
)
def test_values_and_gradients_match_the_scan(launches, cell, dtype, options):
    xs = normal(0, B, T, D, dtype=dtype)
    params = random_params(cell, xs)
    if "mask" in options:
        xs = np.where(MASK[..., None], xs, np.nan)

    actual = value_and_gradients(cell, params, xs, backend="fused", **options)
    assert len(launches) == 2
    expected = value_and_gradients(cell, params, xs, **ORACLE, **options)
    assert_close(actual, expected, 3e-2 if dtype == jnp.bfloat16 else 5e-5)
