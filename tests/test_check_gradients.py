import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import normal, random_params


@dataclasses.dataclass(frozen=True)
class Planted(fr.Cell):
    """An Elman cell whose backward pass is wrong, by one part in 100,000, in the leaf `fault`."""

    fault: str | None

    def initial_state(self, params, x):
        return jnp.zeros((len(x), len(params["u"])), x.dtype)

    def forward(self, params, x, state):
        h = jnp.tanh(x @ params["w"] + state @ params["u"]) * (1 + params["b"])
        return (h, h), (x, state, h)

    def backward(self, params, residuals, cotangents):
        x, state, h = residuals
        dh, t = sum(cotangents), h / (1 + params["b"])
        da = dh * (1 - t * t) * (1 if self.fault == "forgets b" else 1 + params["b"])
        d = {"w": x.T @ da, "u": state.T @ da, "b": (dh * t).sum(0), "x": da @ params["w"].T, "h": da @ params["u"].T}
        d = {name: leaf * 1.00001 if name == self.fault else leaf for name, leaf in d.items()}
        d["b"] = dh * t if self.fault == "unsummed" else d["b"]
        return {name: d[name] for name in "wub"}, d["x"], d["h"]


def check(fault, **options):
    params = {"w": normal(0, 3, 4), "u": normal(1, 4, 4), "b": jnp.zeros(4)}
    fr.testing.check_gradients(Planted(fault), params, normal(2, 2, 1 if fault == "h" else 3, 3), **options)


def test_a_right_pass_is_accepted(backend):
    check(None, backend=backend, lengths=[3, 1])


@pytest.mark.parametrize(("fault", "leaf"), [("u", "params['u']"), ("b", "params['b']"), ("x", "xs"), ("h", "state")])
def test_it_names_the_wrong_leaf_and_no_other(fault, leaf):
    with pytest.raises(AssertionError) as caught:
        check(fault)
    assert [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]] == [f"the gradient of {leaf}"]


def test_a_zero_parameter_hides_no_fault():
    with pytest.raises(AssertionError, match=r"params\['w'\]"):
        check("forgets b")


def test_a_gradient_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"dparams\['b'\] has shape \(2, 4\), not \(4,\)"):
        check("unsummed")


def test_float64_data_that_a_jitted_function_has_closed_over():
    cell, xs = fr.elman(2), np.random.default_rng(0).normal(size=(2, 3, 2))
    params = random_params(cell, xs)
    loss = jax.jit(lambda p: ((fr.unroll(cell, p, xs)[0] - xs) ** 2).mean())
    assert loss(params) > 0
    fr.testing.check_gradients(cell, params, xs)
