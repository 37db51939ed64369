"""The LSTM with any of its options: peepholes, a projection, coupled gates, bounds, layer norm, other activations."""

from __future__ import annotations

from typing import Any

from jax import Array

from funcrnn.cell import Params
from funcrnn.cells.recurrent import Parameter
from funcrnn.layers.activation import as_activation
from funcrnn.layers.initializers import ones, zeros
from funcrnn.layers.normalize import normalized, normalized_memory
from funcrnn.layers.products import along_rows, bias_gradient, dot, dot_backward, join, plus_bias, split, sum_rows


def forward(cell: Any, params: Params, x: Array, h: Array, c: Array) -> tuple[Array, Array, Any]:
    """h', c' and the residuals."""
    sigma, phi, psi = cell.activations
    xw, hu = dot(x, params["w"]), dot(h, params["u"])
    if cell.layer_norm:
        xw, hu = normalized(xw, params["gain_w"]), normalized(hu, params["gain_u"])
    a = dict(zip(cell.gate_names, split(plus_bias(xw + hu, params), cell.gates), strict=True))
    a |= _peep(cell, params, c, a, cell.gate_names[:-2])
    i = sigma(a["i"])
    f = 1 - i if cell.coupled else sigma(a["f"])
    g = phi(a["g"])
    c_sum = f * c + i * g
    c_new = as_activation("identity", cell.cell_clip)(c_sum)
    a |= _peep(cell, params, c_new, a, "o")
    o = sigma(a["o"])
    s = psi(plus_bias(normalized_memory(c_new, params["gain_c"]), params, "b_c") if cell.layer_norm else c_new)
    h_new = dot(o * s, params["w_proj"]) if cell.projection else o * s
    return h_new, c_new, (x, h, c, a, (i, f, g, o), c_sum, c_new, s)


def backward(cell: Any, params: Params, residuals: Any, dh_new: Array, dc_new: Array) -> tuple[Any, ...]:
    """dparams, dx, dh and dc."""
    if cell.layer_norm:
        raise NotImplementedError("An LSTM with layer norm has no hand-written backward pass: use `jax.vjp`.")
    x, h, c, a, (i, f, g, o), c_sum, c_new, s = residuals
    sigma, phi, psi = cell.activations
    dparams, da = {}, {}
    if cell.projection:
        dh_new, dparams["w_proj"] = dot_backward(o * s, params["w_proj"], dh_new)
    da["o"] = sigma.pullback(a["o"], o, dh_new * s)
    dc_new = dc_new + psi.pullback(c_new, s, dh_new * o)
    dc_new, dp_o = _peep_backward(cell, params, c_new, dc_new, da, "o")
    dc_sum = as_activation("identity", cell.cell_clip).pullback(c_sum, c_new, dc_new)
    da["g"] = phi.pullback(a["g"], g, dc_sum * i)
    if not cell.coupled:
        da["f"] = sigma.pullback(a["f"], f, dc_sum * c)
    da["i"] = sigma.pullback(a["i"], i, dc_sum * (g - c if cell.coupled else g))
    dc, dp_if = _peep_backward(cell, params, c, dc_sum * f, da, cell.gate_names[:-2])
    if cell.peephole:
        dparams["p"] = join([dp_if, dp_o])
    da = join([da[gate] for gate in cell.gate_names])
    dh, dparams["u"] = dot_backward(h, params["u"], da)
    dx, dparams["w"] = dot_backward(x, params["w"], da)
    return dparams | bias_gradient(da, params), dx, dh, dc


def layout(cell: Any) -> dict[str, Parameter]:
    """The parameters that the options add."""
    added, size, columns = {}, cell.size, cell.gates * cell.size
    if cell.peephole:
        added["p"] = Parameter(zeros, (size, columns - size) if cell.peephole == "full" else (columns - size,))
    if cell.projection:
        added["w_proj"] = Parameter(cell.w_init, (size, cell.projection))
    if cell.layer_norm:
        added |= dict.fromkeys(("gain_w", "gain_u"), Parameter(ones, (columns,))) | {"gain_c": Parameter(ones, (size,))}
        added |= {"b_c": Parameter(zeros, (size,))} if cell.bias else {}
    return added


def _peep(cell: Any, params: Params, c: Array, a: dict[str, Array], gates: str) -> dict[str, Array]:
    """a + cP, for the named gates."""
    if not cell.peephole:
        return {}
    p, count, full = _peepholes(cell, params, gates), len(gates), cell.peephole == "full"
    terms = split(dot(c, p), count) if full else [c * along_rows(p_gate, c) for p_gate in split(p, count)]
    return {gate: a[gate] + term for gate, term in zip(gates, terms, strict=True)}


def _peep_backward(cell: Any, params: Params, c: Array, dc: Array, da: Any, gates: str) -> tuple[Array, Any]:
    """dc with the named gates' share added, and their block of dP."""
    if not cell.peephole:
        return dc, None
    p = _peepholes(cell, params, gates)
    if cell.peephole == "full":
        share, dp = dot_backward(c, p, join([da[gate] for gate in gates]))
        return dc + share, dp
    for gate, p_gate in zip(gates, split(p, len(gates)), strict=True):
        dc = dc + da[gate] * along_rows(p_gate, c)
    return dc, join([sum_rows(da[gate] * c) for gate in gates])


def _peepholes(cell: Any, params: Params, gates: str) -> Array:
    return params["p"][..., -cell.size :] if gates == "o" else params["p"][..., : -cell.size]
