"""When the general kernel is picked, and what is said about it."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import funcrnn as fr
from funcrnn.engine.targets import cuda
from funcrnn.engine.targets.cuda import tensors
from funcrnn.engine.targets.cuda.device import H100

pytestmark = pytest.mark.usefixtures("compiler")
H, XS = jnp.ones((4, 6)), jnp.ones((200, 4, 6))


@pytest.fixture(autouse=True)
def _an_h100(monkeypatch):
    for module in (cuda, tensors):
        monkeypatch.setattr(module, "local_device", lambda: H100)
    monkeypatch.setattr("funcrnn.sequence.scan.placement", lambda _: ("cuda", 1))


def drawing(h, x):
    h = jnp.tanh(h + x[h.argmax(-1) % 4])
    return h, h


def smoothing(h, x):
    return jnp.tanh(h + x), h


def lowered(step, backend, init=H):
    def loss(xs):
        return (fr.scan(step, init, xs, backend=backend)[1] ** 2).sum()

    return jax.jit(jax.grad(loss)).trace(XS).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("backend", ["fused", "compiled"])
def test_each_pass_is_one_launch(backend):
    text = lowered(drawing, backend)
    assert (text.count(f"custom_call @{cuda.launch.TARGET}"), text.count("stablehlo.while")) == (2, 0)


def test_a_large_ensemble_is_one_launch_too():
    def member(weights):
        return fr.scan(lambda h, x: smoothing(h @ weights, x), H, XS, backend="fused")[1]

    text = jax.jit(jax.vmap(member)).trace(jnp.ones((200, 6, 6))).lower(lowering_platforms=("cuda",)).as_text()
    assert (text.count(f"custom_call @{cuda.launch.TARGET}"), text.count("stablehlo.while")) == (1, 0)


def test_auto_never_picks_it_and_says_why():
    report = fr.explain_scan(drawing, H, XS)
    assert report.forward == "hoisted"
    assert 'never run on a GPU, so only backend="fused"' in report.reasons[0]
    assert cuda.launch.TARGET not in lowered(drawing, "auto")


@pytest.mark.parametrize(
    ("step", "backend", "general"),
    [(smoothing, "fused", False), (smoothing, "compiled", True), (drawing, "fused", True)],
)
def test_fused_prefers_the_kernel_that_has_run(step, backend, general):
    report = fr.explain_scan(step, H, XS, backend=backend)
    assert (report.forward, report.loops[0].compiled[0]) == ("fused", general)
    assert ("in the general kernel" in str(report), "never run on a GPU" in str(report)) == (general, general)


def test_a_branch_for_gpus_is_not_replaced_by_that_for_cpus():
    def step(h, x):
        return lax.platform_dependent(drawing(h, x)[0], cuda=jnp.sin, default=jnp.cos), h

    assert "a branch of its own for GPUs" in fr.explain_scan(step, H, XS, backend="compiled").reasons[0]


def test_what_it_cannot_run_is_refused_with_the_reason(monkeypatch):
    with pytest.raises(ValueError, match="needs the routine"):
        lowered(lambda h, x: (jnp.linalg.eigh(h.T @ x)[1][: len(h)], h), "fused")
    monkeypatch.setattr(tensors, "_MOST_ARRAYS", 2)
    with pytest.raises(ValueError, match="a kernel takes at most 2 arrays"):
        lowered(drawing, "compiled")
