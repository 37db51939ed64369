"""The operations that random steps are made of, one a line; `blanks.py` explains the braces.

Each takes values of about unit size to values of about unit size, and stays inside its functions' domains.
"""

from typing import NamedTuple


class Group(NamedTuple):
    weight: float
    templates: list[str]
    needs_axis: bool
    per_row: bool


def group(weight, text, *, needs_axis=True, per_row=False):
    return Group(weight, text.strip().splitlines(), needs_axis, per_row)


ARITHMETIC = """
{a} <<+;-;*>> <<{b};{w};{scalar};0.7>>
<<{w};{b};1.5>> / {positive}
jnp.<<tanh;sin;cos;negative;square;copy>>({a})
jax.nn.<<sigmoid;softplus;silu;gelu;elu;log_sigmoid;soft_sign>>({a})
jax.nn.<<relu;leaky_relu;hard_tanh;relu6>>({a} + 0.13)
lax.<<exp;exp2;expm1;log1p;tan;erf;erfc>>({unit})
<<lax.log;jnp.log2;lax.sqrt;lax.rsqrt>>({positive})
jnp.<<abs;sign;floor;ceil;round>>(2 * {a} + 0.37)
{positive} ** <<-2;-1;0;1;2;3;0.5;-1.5;{unit};{scalar}>> / 2
jnp.<<maximum;minimum>>({a}, <<{b} + 0.13;{w};0.13;{a}>>)
lax.clamp(<<-0.43;0.61>>, {a}, <<0.53;{b} + 0.13>>)
jnp.where(<<{flag};{a} < {w};{b} >= 0.13>>, {a}, <<{b};{w};0.0>>)
lax.<<lt;le;gt;ge;eq;ne>>({exact}, <<0.25;0.0;jnp.floor(2 * {b} + 0.37) / 2>>)
<<{m} & {flag};{m} | {flag};{m} ^ {flag};~{m};{m} == {flag};{m} < {flag};{exact}.astype(bool)>>
jnp.<<isfinite;isnan;isinf>>(<<1 / {exact};jnp.log({exact});jnp.maximum(jnp.sqrt({exact}), 0.5)>>)
{a} * lax.stop_gradient({b}) + checkpoint_name({a}, "kept")
<<spike;clip_gradient>>({a})
jax.<<checkpoint;jit>>(lambda s, t: jnp.sin(s) * t)({a}, <<{b};{w}>>)
fmuladd({a}, {b}, 0.5 * {a})
jnp.polyval(np.array([0.3, -0.5, 0.2], {real}), {unit})
"""

HALF = """
{a} + ({exact} * 1.2345).astype(<<"bfloat16";"float16">>).astype({real})
{a} + (lambda s: s <<*;+>> (s + 0.0078125))({exact}.astype(<<"bfloat16";"float16">>)).astype({real})
jnp.where(jnp.isfinite((600 * {exact}).astype("float16") * 300), {a}, 0.5)
{a}[{to}:1] + {a}[{to}:1].astype("bfloat16").astype({real})
{a} + jnp.matmul({exact}.astype("float16"), jnp.sign({square}).astype("float16"), preferred_element_type={real}) / {n}
"""

REARRANGING = """
{v}[{to}<<{place};{place}:;:{k};::2;{place}::3;::-1;{place}::-2;None>>]
lax.slice_in_dim({v}, {place}, {n}, <<1;2;3>>, {axis})
lax.pad(<<{a}, 0.0;{a}, 0.5;{a} + 0.3 * {scalar}, {scalar}>>, {padding})
lax.reshape({v}, {new_shape}, <<None;{order}>>)
{v}.transpose({order})
jnp.swapaxes(jnp.tanh(jnp.swapaxes({a}, 0, {axis})), 0, {axis})
jnp.flip({v}, {some_axes})
jnp.concatenate([{v}, <<{u};{part};{part}, {v}>>], {axis})
jnp.stack([{v}, {u}], <<{axis};-1>>)
jnp.unstack({v}, axis={axis})[{place}]
jnp.split({v}, [{k}], {axis})[0]
jnp.squeeze({v}[{to}{place}:{place} + 1], {axis})
jnp.tile({v}, <<2;3>>)
jnp.repeat({v}, 2, {axis})
jnp.roll({v}, <<1;-2;{place}>>, {axis})
{a}[{to}:1] * {b}
"""

INDEXING = """
jnp.take({a}, {places}, {axis}, mode=<<"clip";"wrap";"fill", fill_value=0.5>>)
{v}[{to}{places}]
lax.gather({a}, {window_gather}, mode=<<"clip";"fill", fill_value=-0.5>>)
lax.<<scatter;scatter_add;scatter_max;scatter_min>>({a}, {window_scatter}, mode=<<"clip";"drop">>)
{v}.at[{to}{distinct}].set({part}, mode=<<"clip";"drop";None>>)
{a}.at[{to}<<{places};{distinct}>>].<<add;add;subtract;max;min>>(<<{real_part};0.13>>, mode=<<"clip";"drop">>)
{a}.at[{to}{distinct}].multiply({real_part}, unique_indices=True)
{a}.at[{to}<<{place};::2;:{k}>>].<<set;add;max;min>>(<<{scalar};0.13;-2.0>>)
{a} + lax.stop_gradient({a}).at[{to}<<{place};{distinct}>>].apply(jnp.<<cos;negative>>)
lax.dynamic_slice({v}, {corner}, {window})
lax.dynamic_update_slice({v}, lax.slice({u}, (0,) * {rank}, {window}), {corner})
"""

REDUCING = """
{a}.<<mean;max;min>>({some_axes}, keepdims=<<True;False>>)
{a}.sum({some_axes}) / {count} ** 0.5
{m}.<<any;all>>({some_axes})
jax.nn.<<softmax;log_softmax;logsumexp>>({a}, {axis})
{a} * lax.rsqrt(0.1 + jnp.<<var({a};mean({a} ** 2>>, {axis}, keepdims=True))
"""

PRODUCTS = """
{shared_product}
{shared_product}
jnp.tanh({a} @ {square}<<;.T>> + {w})
jnp.matmul({a}, {square}, precision=<<"highest";"default">>, preferred_element_type={real})
"""

SPECIAL = """
lax.<<asin;acos;atanh;sinh;cosh;erf_inv>>({unit})
lax.<<atan;asinh;bessel_i0e;bessel_i1e>>({a})
<<lax.lgamma;lax.digamma;lax.cbrt;jnp.log10;jnp.reciprocal>>({positive})
<<lax.polygamma(1.0, {positive});lax.zeta(2.5, 1 + {exact})>> / 4
lax.<<igamma;igammac;igamma_grad_a>>(1.5, lax.stop_gradient({positive}))
lax.betainc(1.5, 2.5, (1 + {exact}) / 2)
<<sinpi;cospi;atanpi;jax.scipy.special.ndtr>>({a})
{a} + (lambda s: s.view("uint8").view(s.dtype))({exact}.astype(<<"float16";"bfloat16">>)[None])[0].astype({real})
lax.acosh(1 + {positive})
jnp.<<arctan2;hypot;logaddexp>>({b} + 0.13, <<{positive};-{positive}>>)
<<lax.rem;jnp.mod;jnp.floor_divide>>(3 * {b} + 0.37, <<{positive};0.83;-0.83>>)
lax.round(4 * {exact}, lax.RoundingMethod.<<AWAY_FROM_ZERO;TO_NEAREST_EVEN>>) / 4
<<jnp.trunc(2 * {a} + 0.37);jnp.signbit(-{exact});jnp.copysign({a}, {b} + 0.13)>>
lax.nextafter({exact} + 2, 0.0) < {exact} + 2
{a} + lax.reduce_precision({exact} * 1.2345, 5, <<3;10>>)
lax.select_n(jnp.abs({j}.astype("int32") % 3), {a}, {b}, -{a})
lax.<<eq_to_p;lt_to_p;le_to_p>>.bind({exact}, <<-{exact};jnp.floor(2 * {b} + 0.37) / 2>>)
{a} + (lambda s: s[0] * s[1].imag)(lax.optimization_barrier(({a}, <<{y};{b}>>)))
lax.empty({shape}, {real}).at[...].set({a})
"""

WHOLE_NUMBERS = """
{i} <<+;-;*;&;|;^;//;%>> <<{j};3>>
lax.<<div;rem;max;min;eq;ne;lt;le;gt;ge>>({i}, {j})
lax.<<shift_left;shift_right_logical;shift_right_arithmetic>>({i}, <<{j};{j} % 40>>)
<<lax.population_count;lax.clz;jnp.invert;jnp.negative;jnp.abs;jnp.sign;jnp.square>>({i})
{i} <<** 3;* 101 * 103 * 107 * 109 * 113 + 1>>
jnp.clip({i}, 1, {j})
{i}.astype(<<"int8";"uint8";"int16";"int32";"uint32";bool>>)
({exact} <<* 300.3;* 1e10;/ {exact};/ 0;* 7.7>>).astype(<<"int8";"uint8";"int32";"uint32">>)
lax.bitcast_convert_type(({exact} + 2).astype("float32"), <<"int32";"uint32">>)
jnp.where({flag}, {i}, {j})
"""

COMPLEX = """
{z} <<+;-;*>> <<{y};{w};(0.6 - 0.5j)>>
{y} / (2 + jnp.exp(1j * {a}))
jnp.<<exp;exp2;sin;cos;tan;sinh;cosh;tanh;log1p;square>>({z} / (1 + jnp.abs({z} + 0.13)))
<<jnp.log;jnp.sqrt;jnp.angle;jnp.abs;jnp.sign;lax.rsqrt>>(lax.complex({positive}, {b}))
lax.complex({positive}, {unit}) ** <<-2;0;3>> / 3
lax.complex({positive}, {unit}) ** <<0.7;(0.3 - 0.4j)>>
jnp.expm1(lax.complex({unit}, {b}))
lax.complex({exact}, -{exact}) <<==;!=>> 0
jnp.<<conj;real;imag;negative>>({z})
jnp.where({flag}, {z}, {y})
"""

ORDERING = """
jnp.<<argmax;argmin>>(<<{a};{exact};{i};{m}>>, {axis})
lax.<<cummax;cummin;cumlogsumexp>>({a}, {axis}, reverse=<<True;False>>)
lax.cumsum({a}, {axis}, reverse=<<True;False>>) / {n} ** 0.5
jnp.cumprod(1 + {unit} / {n}, {axis})
jnp.prod(1 + {unit} / {count}, {some_axes})
jnp.<<sum;prod;max;min;cumsum>>({i}, {axis})
lax.<<reduce_and;reduce_or;reduce_xor>>(<<{i};{m}>>, {some_axes})
lax.top_k(jnp.moveaxis(<<{a};{exact}>>, {axis}, -1), <<{k};min({n}, 11)>>)[<<0;1>>]
jnp.<<sort;argsort>>(<<{a};{exact};{i}>>, {axis}, descending=<<True;False>>)
jax.nn.one_hot({a}.argmax({axis}), {n}, dtype={real})
{a} * jnp.linspace(-1, 1, {a}.shape[-1])
jnp.<<prod;cumprod>>(1 + {z} / (1 + abs({z} + 0.13)) / {n}, {axis})
<<{z}.mean({some_axes});{z} @ ({square} * (0.6 + 0.5j))>>
"""

COMPUTED_INDICES = """
{v}[{to}<<{index};{indices}>>]
jnp.take({a}, {indices}, {axis}, mode=<<"clip";"wrap";"fill", fill_value=0.5>>)
jnp.take_along_axis({v}, {index_each}, {axis}, mode="clip")
{square}[<<{index};{indices}>>]
{v}.at[{to}{index}].set({u}[{to}0], mode=<<"clip";"drop">>)
{a}.at[{to}{indices}].<<add;max;min>>({real_part}, mode=<<"clip";"drop">>)
jnp.zeros({n}, "int32").at[{indices}].add(1)
lax.dynamic_slice_in_dim({v}, {index}, {k}, {axis})
lax.dynamic_update_slice_in_dim({v}, {part}, {index}, {axis})
jnp.roll({v}, {index}, {axis})
jnp.<<sort;argsort>>(jnp.resize(<<{a};{i}>>, 300))[::19]
jax.nn.one_hot({indices}, {n}, dtype={real})
"""

MATRICES = """
{row_product}
{row_product}
{row_product}
jnp.outer({a}.ravel()[:17], {b}.ravel()[-8:])
jnp.<<tril;triu;diag>>({matrix})
<<jnp.trace({matrix});jnp.diag({matrix}[0], 1);jnp.tril({matrix}, -1)>>
"""

FACTORISATIONS = """
jnp.linalg.solve(<<{regular};{definite}>>, {right}<<;[:, 0]>>)
jnp.linalg.inv(<<{regular};{definite}>>)
jnp.linalg.cholesky({definite})
jax.scipy.linalg.solve_triangular({definite}, {right}, <<0;1>>, <<True;False>>, unit_diagonal=<<False;False;True>>)
jax.scipy.linalg.cho_solve((jnp.linalg.cholesky({definite}), True), {right})
jnp.linalg.slogdet(<<{regular};{definite}>>)[<<0;1;1>>]
jnp.linalg.det({regular} / 1.5)
lax.linalg.lu_pivots_to_permutation(lax.linalg.lu({regular})[1], {side})
jnp.linalg.qr(<<{regular};{regular}[:, :3];{definite}[:3]>>)[<<0;1>>] ** 2
lax.linalg.householder_product(lax.stop_gradient({matrix}), jnp.linalg.qr(lax.stop_gradient({definite}), "raw")[1])
lax.linalg.ormqr(*lax.stop_gradient(({matrix}, {matrix}[0], {right})), transpose=<<True;False>>) / {side}
jnp.linalg.eigh({spread})[<<0;1>>] ** 2 / {side} ** 2
jnp.linalg.svd({spread}, full_matrices=False)[<<0;1;2>>] ** 2 / {side} ** 2
jnp.linalg.eigvals({spread}).real.max() / {side}
lax.linalg.<<schur;hessenberg;tridiagonal>>(lax.stop_gradient({spread}))[0].trace() / {side} ** 2
lax.linalg.tridiagonal_solve({matrix}[0].at[0].set(0), {matrix}[-1] + 3, {matrix}[:, 0].at[-1].set(0), {right})
jnp.linalg.solve({regular} + 0.2j * {definite} / {side}, {right} * (1 + 0.5j))
jnp.linalg.solve(jnp.resize({unit}, (70, 70)) / 70 + jnp.eye(70, dtype={real}), jnp.resize({b}, 70))
lax.linalg.lu(<<{regular};{regular}[:, :3];{regular}[:3] + 0.5 * jnp.eye({side})[:3]>>)[<<0;2>>]
"""

WINDOWS = """
lax.reduce_window({a}, <<0.0, lax.add;0.0, lax.add;-np.inf, lax.max;np.inf, lax.min>>, {sliding}) / 2
jnp.convolve({a}.ravel(), <<{b};{w}>>.ravel()[:{k}], <<"full";"same";"valid">>) / 2
{convolution}
{convolution}
jnp.fft.<<fft;ifft>>({z}, <<{k};{n} % 64 + 1>>, {axis}, "ortho")
jnp.fft.rfft({a}, {n} % 64 + 1, {axis}, "ortho")
jnp.fft.rfft2(jnp.tril(jnp.resize({a}, (<<3;6>>, <<70;131>>)), 40), norm="ortho")
jnp.fft.irfft({z}, {n} % 62 + 2, {axis}, "ortho")
"""

CONTROL = """
lax.scan(lambda s, t: (jnp.sin(t + s / 2), jnp.cumsum(s) * t), {b}.ravel()[:{k}], jnp.resize({a}, <<9;12>>))[1] / 2
lax.fori_loop(<<0;1>>, <<1;3;4>>, lambda t, s: jnp.<<tanh;sin>>(s * {w} + {b} / (1 + t)), {a})
lax.fori_loop(0, {k}, lambda t, s: s.at[{to}t].add(0.5 * jnp.sin(s[{to}t - 1])), {a})
scan(lambda s, t: (jnp.tanh(t + s * {scalar}), s * t), {b}[0], {a}, reverse=<<True;False>>)[<<0;1>>]
tables(jnp.resize({a}, 150), {index}, {flag}.ravel()[0], {b}.ravel()[0])[:12]
lax.map(lambda s: jnp.sin(s) * {scalar}, {a}, batch_size=<<None;2>>)
{a} + jax.pure_callback(np.sin, {exact}, lax.stop_gradient({exact}), vmap_method="expand_dims")
lax.cond(<<{flag}.ravel()[0];{scalar} > 0>>, lambda s: jnp.sin(s) * {w}, lambda s: s - {b}, {a})
lax.switch({index}, [jnp.cos, lambda s: s * {b}, lambda s: s + {w}], {a})
lax.while_loop(lambda s: s[0] < {index} % 4, lambda s: (s[0] + 1, s[1] * 3 + {j}), (0, {i}))[1]
"""

DRAWS = """
{a} + jax.random.<<normal;uniform;gumbel>>(jax.random.fold_in(jax.random.key(1), {index}), {shape}, {real}) / 2
jnp.where(jax.random.bernoulli(jax.random.fold_in(jax.random.PRNGKey(2), {index}), 0.7, {shape}), {a}, 0)
jax.random.categorical(jax.random.fold_in(jax.random.key(3), {index}), {a}, {axis})
jax.random.bits(jax.random.clone(jax.random.split(jax.random.fold_in(jax.random.key(4), {index}), 3)[{index}]), {shape})
jax.random.bits(jax.random.<<key;PRNGKey>>({index}), {shape})
jnp.tanh(jax.random.gamma(jax.random.key({index}), 2.5, (3,), {real})) + jax.random.poisson(jax.random.key({index}), 2)
jax.grad(lambda s: jnp.tanh(jax.random.gamma(jax.random.key({index}), s, dtype={real}) / 4))(2.5)
threefry.random_bits(jnp.stack([{index}, {index} * 3]).astype("uint32"), <<8;32>>, {shape})
"""

ACROSS_ROWS = group(1, "{a} - 0.5 * {a}.<<mean;max>>(0)\njnp.roll({v}, 1, 0)\n{v}[::-1]\n{a} * {b}[:1]")

# These go wrong if a value is computed twice, with different rounding.
OWN_EXTREMES = group(
    1.2,
    """
{a} <<==;>=;!=;<>> {a}.max({axis}, keepdims=True)
jnp.where({a} <= {a}.min({some_axes}, keepdims=True), {b}, {a})
jnp.where({a} >= lax.top_k({a}, 1 + ({a}.shape[-1] > 2))[0][..., -1:], {a}, 0)
{a}.at[{to}{place}].<<max(-2.0);min(2.0)>>
jnp.where({a} >= jnp.sort({a}, {axis})[{to}{place}:{place} + 1], {a}, 0)
""",
)

# The next value of a matrix `S`, from a key `k` and a value `v`. The backward pass replays most of these.
MEMORIES = """
{decay} * {S} + {outer}
{decay} * {S} + {outer}
jnp.exp(-({k} ** 2)[..., None] * {decay}) * {S} + {outer} / 2
0.9 * {S} + {k}[..., None] * ({v} - jnp.einsum('...n,...nm->...m', {k}, {S}) / {n})[..., None, :]
jnp.tanh({decay} * {S} + {outer})
jnp.maximum({decay} * {S}, {outer})
jnp.roll({S}, 1, -2).at[..., 0, :].set({v})
""".strip().splitlines()

# What cells are usually made of, and the rest.
COMMON = [
    group(7, ARITHMETIC, needs_axis=False),
    group(0.7, HALF),
    group(4, REARRANGING),
    group(3, INDEXING),
    group(2, REDUCING),
    OWN_EXTREMES,
    group(2.5, PRODUCTS),
]
GENERAL = [
    group(4, SPECIAL, needs_axis=False),
    group(3, WHOLE_NUMBERS, needs_axis=False),
    group(1.2, COMPLEX, needs_axis=False),
    group(3, ORDERING),
    group(3, COMPUTED_INDICES, per_row=True),
    group(3, MATRICES, per_row=True),
    group(1.5, FACTORISATIONS, per_row=True),
    group(1.5, WINDOWS, per_row=True),
    group(2.5, CONTROL, per_row=True),
    group(0.4, DRAWS, per_row=True),
]
