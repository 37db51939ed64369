"""Long short-term memory."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid
from jax.numpy import tanh

from funcrnn.cell import Params
from funcrnn.cells import lstm_variants
from funcrnn.cells.recurrent import Parameter, Recurrent, one_of
from funcrnn.layers.activation import Activation, ActivationLike, as_activation
from funcrnn.layers.base import settings
from funcrnn.layers.checks import check_sizes, is_number
from funcrnn.layers.initializers import Initializer, orthogonal
from funcrnn.layers.products import bias_gradient, dot, dot_backward, join, plus_bias, split


class LSTMState(NamedTuple):
    """An LSTM's last output `h` and its memory `c`, each (B, H). With a projection, `h` is (B, P).

    >>> import funcrnn as fr, jax.numpy as jnp
    >>> h, c = fr.LSTMState(h=jnp.zeros((2, 8)), c=jnp.ones((2, 8)))
    """

    h: Array
    c: Array


jax.export.register_namedtuple_serialization(LSTMState, serialized_name="funcrnn.LSTMState")


@settings
class LSTM(Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997; Gers, Schmidhuber and Cummins, 2000).

        i  = σ(xW_i + hU_i + b_i)
        f  = σ(xW_f + hU_f + b_f)
        g  = φ(xW_g + hU_g + b_g)
        c' = f ⊙ c + i ⊙ g
        o  = σ(xW_o + hU_o + b_o)
        h' = o ⊙ ψ(c')

    x is (B, D), the output is h', (B, H), and the state is `LSTMState(h', c')`. The parameters are `w` (D, 4H),
    `u` (H, 4H) and `b` (4H), in the order i, f, g, o. φ and ψ are tanh by default.

    Args:
        size: H.
        peephole: Adds cP_i, cP_f and c'P_o to the gates. `p` is (3H) if "diagonal" and (H, 3H) if "full", in the
            order i, f, o. It starts at zero.
        projection: A width P. h' is multiplied by `w_proj` (H, P), and `u` is (P, 4H) (Sak et al., arXiv:1402.1128).
        coupled: f = 1 − i. No parameter then has a block for f.
        cell_clip: Bounds c'.
        layer_norm: Normalises xW, hU and the argument of ψ (Ba et al., arXiv:1607.06450), with the gains `gain_w`,
            `gain_u` and `gain_c` and the bias `b_c`. Where c' is the same in every unit, as in leading silence, no
            gradient passes through its norm.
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
    u_init: Initializer = orthogonal
    peephole: Literal["diagonal", "full"] | None = one_of(None, "diagonal", "full")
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
        if not self._is_plain:
            h_new, c_new, residuals = lstm_variants.forward(self, params, x, h, c)
            return (self.output(params, x, h_new), LSTMState(h_new, c_new)), residuals

        a_i, a_f, a_g, a_o = split(plus_bias(dot(x, params["w"]) + dot(h, params["u"]), params), 4)
        i = sigmoid(a_i)
        f = sigmoid(a_f)
        g = tanh(a_g)
        c_new = f * c + i * g
        o = sigmoid(a_o)
        h_new = o * (s := tanh(c_new))
        return (self.output(params, x, h_new), LSTMState(h_new, c_new)), (x, h, c, i, f, g, o, s)

    def backward(self, params: Params, residuals: Any, cotangents: Any) -> tuple[Params, Array, LSTMState]:
        dy, (dh_new, dc_new) = cotangents
        dh_new = dh_new + dy.astype(dh_new.dtype)
        if not self._is_plain:
            dparams, dx, dh, dc = lstm_variants.backward(self, params, residuals, dh_new, dc_new)
            return dparams, dx, LSTMState(dh, dc)

        x, h, c, i, f, g, o, s = residuals
        da_o = dh_new * s * o * (1 - o)
        dc_new = dc_new + dh_new * o * (1 - s * s)
        da_g = dc_new * i * (1 - g * g)
        da_f = dc_new * c * f * (1 - f)
        da_i = dc_new * g * i * (1 - i)
        dc = dc_new * f
        da = join([da_i, da_f, da_g, da_o])
        dh, du = dot_backward(h, params["u"], da)
        dx, dw = dot_backward(x, params["w"], da)
        return {"w": dw, "u": du} | bias_gradient(da, params), dx, LSTMState(dh, dc)

    @property
    def _is_plain(self) -> bool:
        options = self.peephole, self.projection, self.coupled, self.cell_clip, self.layer_norm
        return not any(options) and self.activations == tuple(map(Activation, ("sigmoid", "tanh", "tanh")))

    @property
    def gate_names(self) -> str:
        return "igo" if self.coupled else "ifgo"

    @property
    def activations(self) -> tuple[Activation, Activation, Activation]:
        """σ, φ and ψ."""
        sigma, phi = as_activation(self.gate_activation, self.clip), as_activation(self.activation, self.clip)
        return sigma, phi, as_activation(self.output_activation or self.activation)

    @property
    def has_backward(self) -> bool:
        return not self.layer_norm and super().has_backward

    @property
    def gates(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return len(self.gate_names)

    def zero_state(self, zeros: Any) -> LSTMState:
        return LSTMState(zeros(self.projection or self.size), zeros(self.size))

    def layout(self, width: int) -> dict[str, Parameter]:
        u = self.recurrent_matrix(self.u_init, self.projection)
        return super().layout(width) | u | lstm_variants.layout(self)

    def gate_offsets(self, key: Array) -> list[Any]:
        b_f = self.forget_bias
        if self.chrono is not None:
            b_f = jnp.log(jax.random.uniform(key, (self.size,), minval=1, maxval=self.chrono - 1))
        offsets = {"f": b_f, "i": -b_f if self.coupled or self.chrono else 0}
        return [offsets.get(gate, 0) for gate in self.gate_names]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.projection is not None:
            check_sizes(self, projection=self.projection)
        if self.chrono is not None and not (is_number(self.chrono) and self.chrono >= 2 and self.bias):
            raise ValueError(f"lstm: `chrono` is 2 steps or more, and needs `bias=True`; received {self.chrono!r}.")
