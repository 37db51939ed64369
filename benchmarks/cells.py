"""The cells that the CPU benchmarks time, and for those that no framework fuses, the same equations in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from peers import torch_call
from timing import Call, Shape, jax_call, normal, random_params

import funcrnn as fr


def own_cell(params: Any, x: Any, h: Any) -> Any:
    """A user's bare function: a gated cell with multiplicative integration (Wu et al., arXiv:1606.06630)."""
    from_x, from_h = x @ params["w"], h @ params["u"]
    gate, candidate = jnp.split(params["scale"] * from_x * from_h + from_x + from_h + params["b"], 2, axis=-1)
    gate = jax.nn.sigmoid(gate)
    h = gate * h + (1 - gate) * jnp.tanh(candidate)
    return h, h


BUILT_IN = {
    "lstm": fr.lstm,
    "gru": fr.gru,
    "layer-norm-lstm": lambda size: fr.lstm(size, layer_norm=True),
    "peephole-lstm": lambda size: fr.lstm(size, peephole="diagonal"),
    "slstm": fr.slstm,
}


def model(cell: str, shape: Shape, **options: Any) -> tuple[Callable[[Any, Any], Any], Any, np.ndarray]:
    """A function from parameters and inputs to outputs, with its two arguments."""
    xs, columns = normal(*shape[:3]), 2 * shape.size
    if cell in BUILT_IN:
        layer, state = BUILT_IN[cell](shape.size), None
        params = random_params(layer.init, xs)
    else:
        layer, state = own_cell, np.zeros((shape.rows, shape.size), np.float32)
        sizes = {"w": (shape.features, columns), "u": (shape.size, columns), "scale": (columns,), "b": (columns,)}
        params = random_params(lambda _: {name: jnp.zeros(size) for name, size in sizes.items()})
    return lambda params, xs: fr.unroll(layer, params, xs, state, **options)[0], params, xs


def funcrnn_call(cell: str, shape: Shape, training: bool, **options: Any) -> Call:
    return jax_call(*model(cell, shape, **options), training)


def pytorch_loop(cell: str, shape: Shape, training: bool) -> Call:
    """A Python loop over the steps, with the input product taken out of it."""
    import torch
    from torch.nn.functional import layer_norm, logsigmoid

    p = {name: torch.tensor(array, requires_grad=True) for name, array in model(cell, shape)[1].items()}

    def norm(x: Any, gain: str) -> Any:
        return layer_norm(x, x.shape[-1:], p[gain])

    def layer_norm_lstm(xw: Any, h: Any, c: Any) -> Any:
        i, f, g, o = (xw + norm(h @ p["u"], "gain_u")).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * (norm(c, "gain_c") + p["b_c"]).tanh(), c

    def peephole_lstm(xw: Any, h: Any, c: Any) -> Any:
        (i, f, g, o), (p_i, p_f, p_o) = torch.addmm(xw, h, p["u"]).chunk(4, -1), p["p"].chunk(3)
        c = (f + c * p_f).sigmoid() * c + (i + c * p_i).sigmoid() * g.tanh()
        return (o + c * p_o).sigmoid() * c.tanh(), c

    def slstm(xw: Any, h: Any, c: Any, n: Any, m: Any) -> Any:
        log_i, f, g, o = torch.addmm(xw, h, p["u"]).chunk(4, -1)
        past = torch.where(n == 0, -torch.inf, logsigmoid(f) + m)
        m = torch.maximum(past, log_i)
        i, f = (log_i - m).exp(), (past - m).exp()
        c, n = f * c + i * g.tanh(), f * n + i
        return o.sigmoid() * c / n, c, n, m

    def own(xw: Any, h: Any) -> Any:
        hu = h @ p["u"]
        gate, candidate = (p["scale"] * xw * hu + xw + hu + p["b"]).chunk(2, -1)
        return (torch.lerp(candidate.tanh(), h, gate.sigmoid()),)

    steps = {"layer-norm-lstm": (layer_norm_lstm, 2), "peephole-lstm": (peephole_lstm, 2), "slstm": (slstm, 4)}
    step, state_count = steps.get(cell, (own, 1))

    def unroll(xs: Any) -> Any:
        state, outputs, projected = [torch.zeros(shape.rows, shape.size)] * state_count, [], xs @ p["w"]
        if cell in steps:
            projected = (norm(projected, "gain_w") if "gain_w" in p else projected) + p["b"]
        for xw in projected.unbind():
            state = step(xw, *state)
            outputs.append(state[0])
        return torch.stack(outputs)

    return torch_call(unroll, list(p.values()), shape, training)
