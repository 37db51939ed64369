"""NVRTC needs no GPU: the kernels that the plan picks must compile for an A100 and for an H100."""

import re

import numpy as np
import pytest

from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.targets.cuda import nvrtc
from funcrnn.engine.targets.cuda.device import A100, H100
from funcrnn.engine.targets.cuda.plan import plan
from funcrnn.engine.targets.cuda.source import source_of
from tests.engine.targets.cuda import programs
from tests.engine.targets.cuda.programs import BFLOAT16, Builder, matrices_of

pytestmark = pytest.mark.usefixtures("compiler")
TINY = 'extern "C" __global__ void loop(float* x) { *x = %s; }'


@pytest.mark.long
@pytest.mark.parametrize("device", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("build", "width", "types"),
    [
        (programs.lstm, 64, {}),
        (programs.layer_norm_lstm, 250, {"precise": False}),
        (programs.lstm_backward, 768, {"stored": BFLOAT16}),
        (programs.gru_before, 300, {"stored": np.float16}),
        (programs.awkward, 33, {"dtype": np.float64}),
    ],
)
def test_planned_kernels_compile_and_keep_their_weights_in_registers(device, build, width, types):
    program, operands = build(Builder(16, 1, **types), width)
    layout = plan(program, 16, matrices_of(operands), device)
    cubin, report = nvrtc.compile_source(source_of(layout), device.architecture)
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in report
    assert sum(map(int, re.findall(r"(\d+) bytes spill stores", report))) <= 64


def test_a_compiler_error_is_reported():
    with pytest.raises(Unfit, match=r"(?s)sm_80.*undeclared"):
        nvrtc.cubin_of(TINY % "undeclared", 80)


def test_the_cache_outlives_the_process_and_survives_damage(cache_folder, monkeypatch):
    calls, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda *case: calls.append(case) or compile_source(*case))
    from_disk = nvrtc.cubin_of.__wrapped__
    cubin = from_disk(TINY % 1, 80)
    assert (from_disk(TINY % 1, 80), len(calls)) == (cubin, 1)
    (path,) = (cache_folder / "cuda").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert (from_disk(TINY % 1, 80), len(calls)) == (cubin, 2)
    assert len({cubin, from_disk(TINY % 1, 90), from_disk(TINY % 2, 80)}) == 3


def test_an_unwritable_cache_is_no_error(cache_folder):
    cache_folder.write_text("a file stands where the folder should be")
    assert nvrtc.cubin_of.__wrapped__(TINY % 3, 80).startswith(b"\x7fELF")
