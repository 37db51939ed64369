"""What the kernel refuses, and what holds for every layout that it accepts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from funcrnn.engine.targets import cuda
from funcrnn.engine.targets.cuda.device import A100, H100, Device
from funcrnn.engine.targets.cuda.plan import plan
from tests.engine.targets.cuda import programs
from tests.engine.targets.cuda.programs import BFLOAT16, Builder, columns, matrices_of


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(cuda, "local_device", lambda: H100)


def case_of(built, rows=16, steps=100):
    program, operands = built
    return program, rows, steps, matrices_of(operands)


@given(
    build=st.sampled_from([programs.lstm, programs.layer_norm_lstm, programs.lstm_backward, programs.gru_before]),
    rows=st.integers(1, 600),
    width=st.integers(1, 384),
    types=st.sampled_from([{}, {"precise": False}, {"stored": BFLOAT16}]),
    device=st.sampled_from([A100, H100, Device(86, 84, 99 << 10)]),
)
def test_a_layout_keeps_within_the_device(build, rows, width, types, device):
    program, operands = build(Builder(1, 1, **types), width)
    layout = plan(program, rows, matrices_of(operands), device)
    team = layout.team
    assert layout.lane_threads <= layout.threads <= 1024
    assert layout.shared_bytes <= device.shared_bytes
    assert layout.units * team.blocks >= width
    assert team.scope != "cluster" or team.blocks <= device.largest_cluster
    assert team.scope != "grid" or 0 < layout.teams(rows) * team.blocks <= device.processors
    assert types or {product.tiling.element for product in layout.products} == {"float32"}


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_refuses_without_a_gpu():
    assert "no NVIDIA GPU" in cuda.refusal(*case_of(programs.lstm(Builder(1, 1), 8)))


@pytest.mark.usefixtures("h100")
class TestRefusals:
    def test_weights_too_large_for_the_chip(self):
        assert "64.0 MiB of weights" in cuda.refusal(*case_of(programs.lstm(Builder(1, 1), 2048)))

    def test_a_shift_along_the_row(self):
        b = Builder(1, 1)
        h = b.state(500)
        shifted = b.concat(columns(h, 1, 499), columns(h, 0, 1))
        assert "more than 32 pieces" in cuda.refusal(*case_of(b.finish([shifted], [shifted])))

    def test_an_unknown_type(self):
        assert "float8_e5m2" in cuda.refusal(*case_of(programs.lstm(Builder(1, 1, stored=jnp.float8_e5m2), 8)))

    def test_more_steps_than_an_index_holds(self):
        assert "2**31" in cuda.refusal(*case_of(programs.lstm(Builder(1, 1), 8), 2**16, 2**15))


@pytest.mark.parametrize(
    ("built", "rows", "steps", "device", "reason"),
    [
        (programs.lstm(Builder(1, 1), 64), 16, 100, H100, None),
        (programs.layer_norm_lstm(Builder(1, 1, stored=BFLOAT16), 256), 16, 100, H100, None),
        (programs.lstm(Builder(1, 1), 64), 16, 100, A100, "only on an H100"),
        (programs.lstm(Builder(1, 1), 64), 16, cuda.FEWEST_STEPS - 1, H100, "pays off"),
        (programs.lstm(Builder(1, 1), 256), 4096, 100, H100, "this large"),
        (programs.lstm(Builder(1, 1, np.float64), 64), 16, 100, H100, "float64"),
        (programs.elementwise(Builder(1, 1), 64), 16, 100, H100, "recurrent product"),
    ],
)
def test_auto_takes_the_kernel_only_where_it_was_timed(monkeypatch, built, rows, steps, device, reason):
    monkeypatch.setattr(cuda, "local_device", lambda: device)
    actual = cuda.slower_than_scan(*case_of(built, rows, steps))
    assert actual is None if reason is None else reason in actual and 'backend="fused"' in actual
