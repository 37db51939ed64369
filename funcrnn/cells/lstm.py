"""Long short-term memory."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params
from funcrnn.cells.recurrent import FullyRecurrent, Layout
from funcrnn.layers.activation import Activation, ActivationLike, as_activation
from funcrnn.layers.base import settings
from funcrnn.layers.checks import check_bounds, check_choice, check_sizes, is_number
from funcrnn.layers.initializers import ones, zeros
from funcrnn.layers.normalize import normalized
from funcrnn.layers.products import along_rows, bias_gradient, dot, dot_backward, join, plus_bias, split, sum_rows


class LSTMState(NamedTuple):
    """An LSTM's last output `h` and its memory `c`, each (B, H). With a projection, `h` is (B, P).

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> h, c = fr.LSTMState(h=jnp.zeros((2, 8)), c=jnp.ones((2, 8)))
    """

    h: Array
    c: Array


@settings
class LSTM(FullyRecurrent):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997; Gers, Schmidhuber and Cummins, 2000).

        i  = σ(xW_i + hU_i + b_i + cP_i)
        f  = σ(xW_f + hU_f + b_f + cP_f)
        g  = φ(xW_g + hU_g + b_g)
        c' = f ⊙ c + i ⊙ g
        o  = σ(xW_o + hU_o + b_o + c'P_o)
        h' = o ⊙ ψ(c')

    x is (B, D), the output is h', (B, H), and the state is `LSTMState(h', c')`. The parameters are `w` (D, 4H),
    `u` (H, 4H) and `b` (4H), in the order i, f, g, o. The terms in P are there only with a `peephole`.

    Args:
        size: H.
        peephole: "diagonal" adds `p` (3H) and "full" adds `p` (H, 3H), in the order i, f, o. It starts at zero.
        projection: A width P. h' is multiplied by `w_proj` (H, P), and `u` is (P, 4H) (Sak et al., arXiv:1402.1128).
        coupled: f = 1 − i. No parameter then has a block for f.
        cell_clip: Bounds c'.
        layer_norm: Normalises xW, hU and the argument of ψ (Ba et al., arXiv:1607.06450), with the gains `gain_w`,
            `gain_u` and `gain_c` and the bias `b_c`.
        activation, gate_activation, output_activation: φ, σ and ψ, each a name, a function or an `fr.activation`.
            By default ψ is φ.
        clip: Bounds the arguments of σ and φ.
        bias: Whether there is a `b`.
        forget_bias: Added to b_f at init, not at run time.
        chrono: The longest dependency expected, T. Starts b_f at log U(1, T − 1) and b_i at −b_f, in place of
            `forget_bias` (Tallec and Ollivier, arXiv:1804.11188).
        w_init, u_init, b_init: Initialisers of one gate's block, by default Glorot uniform, orthogonal and zeros.
        dtype: The parameters' type.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, x = fr.lstm(8, projection=4), jnp.ones((2, 3))
    >>> y, state = cell.step(cell.init(jax.random.key(0), x), x)
    >>> y.shape, state.c.shape
    ((2, 4), (2, 8))
    """

    _: dataclasses.KW_ONLY
    peephole: Literal["diagonal", "full"] | None = None
    projection: int | None = None
    coupled: bool = False
    cell_clip: float | None = None
    layer_norm: bool = False
    activation: ActivationLike = "tanh"
    gate_activation: ActivationLike = "sigmoid"
    output_activation: ActivationLike | None = None
    clip: float | None = None
    forget_bias: float = 1.0
    chrono: float | None = None

    def forward(self, params: Params, x: Array, state: LSTMState) -> tuple[tuple[Array, LSTMState], Any]:
        h, c = self.checked_state(params, x, state)
        sigma, phi, psi = self.activations

        xw, hu = dot(x, params["w"]), dot(h, params["u"])
        if self.layer_norm:
            xw, hu = normalized(xw, params["gain_w"]), normalized(hu, params["gain_u"])
        a = dict(zip(self._order, split(plus_bias(xw + hu, params), self.gates), strict=True))
        a |= self._peep(params, c, a, self._order[:-2])
        i = sigma(a["i"])
        f = 1 - i if self.coupled else sigma(a["f"])
        g = phi(a["g"])
        c_sum = f * c + i * g
        c_new = self._bound(c_sum)
        a |= self._peep(params, c_new, a, "o")
        o = sigma(a["o"])
        s = psi(plus_bias(normalized(c_new, params["gain_c"]), params, "b_c") if self.layer_norm else c_new)
        h_new = dot(o * s, params["w_proj"]) if self.projection else o * s
        return (self.output(params, x, h_new), LSTMState(h_new, c_new)), (x, h, c, a, (i, f, g, o), c_sum, c_new, s)

    def backward(self, params: Params, residuals: Any, cotangents: Any) -> tuple[Params, Array, LSTMState]:
        if self.layer_norm:
            raise NotImplementedError("An LSTM with layer norm has no hand-written backward pass: use `jax.vjp`.")
        x, h, c, a, (i, f, g, o), c_sum, c_new, s = residuals
        dy, (dh_new, dc_new) = cotangents
        sigma, phi, psi = self.activations
        dparams, da = {}, {}

        dh_new = dh_new + dy.astype(h.dtype)
        if self.projection:
            dh_new, dparams["w_proj"] = dot_backward(o * s, params["w_proj"], dh_new)
        da["o"] = sigma.pullback(a["o"], o, dh_new * s)
        dc_new = dc_new + psi.pullback(c_new, s, dh_new * o)
        dc_new, dp_o = self._peep_backward(params, c_new, dc_new, da, "o")
        dc_sum = self._bound.pullback(c_sum, c_new, dc_new)
        da["g"] = phi.pullback(a["g"], g, dc_sum * i)
        if not self.coupled:
            da["f"] = sigma.pullback(a["f"], f, dc_sum * c)
        da["i"] = sigma.pullback(a["i"], i, dc_sum * (g - c if self.coupled else g))
        dc, dp_if = self._peep_backward(params, c, dc_sum * f, da, self._order[:-2])
        if self.peephole:
            dparams["p"] = join([dp_if, dp_o])
        da = join([da[gate] for gate in self._order])
        dh, dparams["u"] = dot_backward(h, params["u"], da)
        dx, dparams["w"] = dot_backward(x, params["w"], da)
        return dparams | bias_gradient(da, params), dx, LSTMState(dh, dc)

    def _peep(self, params: Params, c: Array, a: dict[str, Array], gates: str) -> dict[str, Array]:
        """a + cP, for the named gates."""
        if not self.peephole:
            return {}
        p = self._peepholes(params, gates)
        if self.peephole == "full":
            terms = split(dot(c, p), len(gates))
        else:
            terms = [c * along_rows(p_gate, c) for p_gate in split(p, len(gates))]
        return {gate: a[gate] + term for gate, term in zip(gates, terms, strict=True)}

    def _peep_backward(
        self, params: Params, c: Array, dc: Array, da: dict[str, Array], gates: str
    ) -> tuple[Array, Any]:
        """dc with the named gates' share added, and their block of dP."""
        if not self.peephole:
            return dc, None
        p = self._peepholes(params, gates)
        if self.peephole == "full":
            share, dp = dot_backward(c, p, join([da[gate] for gate in gates]))
            return dc + share, dp
        for gate, p_gate in zip(gates, split(p, len(gates)), strict=True):
            dc = dc + da[gate] * along_rows(p_gate, c)
        return dc, join([sum_rows(da[gate] * c) for gate in gates])

    def _peepholes(self, params: Params, gates: str) -> Array:
        return params["p"][..., -self.size :] if gates == "o" else params["p"][..., : -self.size]

    @property
    def _order(self) -> str:
        return "igo" if self.coupled else "ifgo"

    @property
    def _bound(self) -> Activation:
        return as_activation("identity", self.cell_clip)

    @property
    def activations(self) -> tuple[Activation, Activation, Activation]:
        """σ, φ and ψ."""
        sigma, phi = as_activation(self.gate_activation, self.clip), as_activation(self.activation, self.clip)
        return sigma, phi, as_activation(self.output_activation or self.activation)

    @property
    def has_backward(self) -> bool:
        return not self.layer_norm and super().has_backward

    @property
    def gates(self) -> int:
        return len(self._order)

    @property
    def recurrent_rows(self) -> int:
        return self.projection or self.size

    def zero_state(self, zeros: Any) -> LSTMState:
        return LSTMState(zeros(self.recurrent_rows), zeros(self.size))

    def extras(self, width: int) -> Layout:
        extras, size, columns = {}, self.size, self.gates * self.size
        if self.peephole:
            extras["p"] = zeros, (size, columns - size) if self.peephole == "full" else (columns - size,)
        if self.projection:
            extras["w_proj"] = self.w_init, (size, self.projection)
        if self.layer_norm:
            extras |= {"gain_w": (ones, (columns,)), "gain_u": (ones, (columns,)), "gain_c": (ones, (size,))}
            extras |= {"b_c": (zeros, (size,))} if self.bias else {}
        return extras

    def gate_offsets(self, key: Array) -> list[Any]:
        b_f = self.forget_bias
        if self.chrono is not None:
            b_f = jnp.log(jax.random.uniform(key, (self.size,), minval=1, maxval=self.chrono - 1))
        offsets = {"f": b_f, "i": -b_f if self.coupled or self.chrono else 0}
        return [offsets.get(gate, 0) for gate in self._order]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "peephole", self.peephole, (None, "diagonal", "full"))
        check_bounds(self, clip=self.clip, cell_clip=self.cell_clip)
        if self.projection is not None:
            check_sizes(self, projection=self.projection)
        if self.chrono is not None and not (is_number(self.chrono) and self.chrono >= 2 and self.bias):
            raise ValueError(f"lstm: `chrono` is 2 steps or more, and needs `bias=True`; received {self.chrono!r}.")
        _ = self.activations
