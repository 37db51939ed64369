"""A padded batch gives what its sequences give when each is run alone, with no padding."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.support import ORACLE, assert_close, normal, value_and_gradients

PATHS = [{"backend": "fused"}, {"backend": "hoisted"}, {"backend": "scan", "checkpoint": 2}, ORACLE]
W, LENGTHS = 0.2 + jnp.abs(normal(0, 2, 2)), np.array([4, 0, 2])
XS, H = 2.7 + 0.2 * jnp.tanh(normal(1, 3, 6, 2)), jnp.array([[1.0, 2.0], [-9.0, np.nan], [2.0, 1.0]])
PADDED = jnp.where((np.arange(6) < LENGTHS[:, None])[..., None], XS, jnp.nan)


@jax.custom_vjp
def penalised(a):
    return a


penalised.defvjp(lambda a: (a, a), lambda a, d: (d + 0.3 * a,))


@jax.custom_vjp
def hebbian_product(h, w):
    return h @ w


hebbian_product.defvjp(lambda h, w: (h @ w, (h, w)), lambda r, d: (d @ r[1].T + 1, r[0].T @ (d + r[0])))


def fussy(w, x, h):
    """Not defined for an input of 0 or 1, nor for the state that the empty row holds."""
    h = jnp.sqrt(h @ w + jnp.log(x - 2) + 1)
    return h, h


def with_penalties(w, x, h):
    h = jnp.tanh(penalised(penalised(x) @ w) + hebbian_product(penalised(h), w) - 3)
    return h, h


def with_an_inner_loop(w, x, h):
    h = jax.lax.fori_loop(0, 2, lambda _, h: fussy(w, x, h)[1], penalised(h))
    return h, h


def with_penalties_in_a_branch(w, x, h):
    return jax.lax.cond(w[0, 0] > 0, with_penalties, lambda w, x, h: (h, h), w, x, h)


def with_penalties_in_loops(w, x, h):
    def twice(h, _):
        return jax.lax.fori_loop(0, 2, lambda _, h: with_penalties_in_a_branch(w, x, h)[1], h), None

    h, _ = fr.scan(twice, h, length=2, backend="compiled")
    return h, h


def with_penalties_around_a_factorisation(w, x, h):
    h = jnp.tanh(penalised(h) @ w + x - 3)
    factor = jnp.linalg.cholesky(h[:, :, None] * h[:, None] + jnp.eye(2))
    h = jnp.tanh(penalised(jnp.fft.rfft(factor[:, 1]).real))
    return h, h


def with_a_penalty_before_a_solve(w, x, h):
    h = jnp.tanh(penalised(h) @ w + x - 3)
    h = solved(h, x)
    return h, h


def plain_solve(h, x):
    return jnp.linalg.solve(h[:, :, None] * h[:, None] + jnp.eye(2), x[..., None])[..., 0]


def solved(h, x):
    """funcrnn cannot follow the rows through the reshape."""
    return plain_solve(h, x).ravel().reshape(h.shape)


def with_a_penalty_that_holds_a_solve(w, x, h):
    def backward(operands, d):
        dh, dx = jax.vjp(plain_solve, *operands)[1](d)
        return dh + operands[0], dx

    solve = jax.custom_vjp(plain_solve)
    solve.defvjp(lambda *operands: (plain_solve(*operands), operands), backward)
    return (solve(h @ w, x),) * 2


def with_penalties_after_a_solve(w, x, h):
    h = jnp.tanh(hebbian_product(penalised(solved(h, x) @ w), w))
    return h, h


def with_a_penalty_on_a_square_between_solves(w, x, h):
    """With three rows, only what follows tells which axis of the square holds them."""
    square = jnp.concatenate([solved(h, x), solved(x, h)[:, :1]], 1).T
    h = solved(penalised(square * w[0, 0]).T[:, 1:], x)
    return h + penalised(square * w[1, 1]).T[:, :2], h


def with_a_solve_and_penalties_in_a_loop(w, x, h):
    def body(_, h):
        return jax.lax.cond(w[0, 0] > 0, lambda: penalised(solved(penalised(h @ w), x)), lambda: h)

    return (jax.lax.fori_loop(0, 2, body, h),) * 2


def with_a_penalty_in_a_while_loop(w, x, h):
    def body(state):
        return state[0] + 1, jnp.tanh(penalised(state[1] @ w) + x - 3)

    return (fr.while_loop(lambda state: state[0] < 2, body, (0, h), max_steps=3)[1],) * 2


def with_a_penalty_on_each_row(w, x, h):
    return (jax.lax.map(lambda row: jnp.tanh(penalised(row @ w)), h + x - 3),) * 2


def total(step, w, xs, h, **options):
    return (fr.unroll(step, w, xs, h, **options)[0] ** 2).sum()


def row_by_row(step, reverse=False):
    """The loss, from plain Python."""

    def loss(w, xs, h):
        ys = []
        for b, length in enumerate(LENGTHS):
            state = h[b : b + 1]
            for t in range(length)[:: -1 if reverse else 1]:
                y, state = step(w, xs[b : b + 1, t], state)
                ys.append(y)
        return (jnp.array(ys) ** 2).sum()

    return loss


def differentiated(loss, xs=PADDED):
    return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(W, xs, H)


@pytest.mark.long
@pytest.mark.parametrize(("step", "reverse"), [(fussy, True), (with_penalties, False), (with_an_inner_loop, False)])
def test_padded_steps_add_nothing(step, reverse):
    expected = differentiated(row_by_row(step, reverse))
    for path in PATHS[step is with_an_inner_loop :]:
        options = {"lengths": LENGTHS, "reverse": reverse, **path}
        assert_close(differentiated(lambda *a, options=options: total(step, *a, **options)), expected)


@pytest.mark.parametrize("step", [with_penalties_in_a_branch, with_penalties_in_loops])
def test_a_rule_inside_a_branch_or_a_loop_sees_no_padding(step):
    actual = differentiated(lambda *a: total(step, *a, lengths=LENGTHS))
    assert_close(actual, differentiated(row_by_row(step)))


@pytest.mark.long
@pytest.mark.parametrize(
    "step",
    [
        with_penalties_around_a_factorisation,
        with_a_penalty_before_a_solve,
        with_penalties_after_a_solve,
        with_a_penalty_on_a_square_between_solves,
        with_a_penalty_that_holds_a_solve,
        with_a_solve_and_penalties_in_a_loop,
        with_a_penalty_in_a_while_loop,
        with_a_penalty_on_each_row,
    ],
)
def test_a_rule_beside_an_operation_that_hides_the_rows_sees_no_padding(step):
    actual = differentiated(lambda *a: total(step, *a, lengths=LENGTHS))
    assert_close(actual, differentiated(row_by_row(step)))


NOT_LINEAR = {
    "a constant": lambda a, d: jnp.ones_like(d),
    "a write": lambda a, d: d.at[:, 0].set(a[:, 0]),
    "a branch": lambda a, d: jax.lax.cond(W[0, 0] > 0, lambda: d + a, lambda: d),
    "a function with a rule": lambda a, d: jax.nn.softplus(d),
}


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_term_of_its_own_is_found_wherever_a_rule_adds_it(name):
    bent = jax.custom_vjp(lambda a: a)
    bent.defvjp(lambda a: (a, a), lambda a, d: (NOT_LINEAR[name](a, d),))

    def step(w, x, h):
        return (jnp.tanh(bent(h @ w) + x - 3),) * 2

    actual = differentiated(lambda *a: total(step, *a, lengths=LENGTHS, backend="scan"))
    assert_close(actual, differentiated(row_by_row(step)))


@pytest.mark.long
@pytest.mark.parametrize(("step", "path"), [(fussy, PATHS[1]), (fussy, ORACLE), (with_penalties, PATHS[2])])
def test_an_empty_member_of_a_vmap_adds_nothing(step, path):
    def loss(w, xs, h):
        return jax.vmap(lambda xs, h, n: total(step, w, xs, h, lengths=n, **path))(xs, h, LENGTHS).sum()

    assert_close(differentiated(loss), differentiated(row_by_row(step)))


@jax.custom_vjp
def with_unit_gradient(a):
    return a


with_unit_gradient.defvjp(lambda a: (a, None), lambda _, d: (d / jnp.linalg.norm(d),))


@pytest.mark.parametrize("rule", [penalised, with_unit_gradient])
def test_a_rule_for_the_weights_does_not_run_at_a_step_that_is_all_padding(rule):
    def step(w, x, h):
        return fussy(rule(w), x, h)

    expected = differentiated(lambda w, xs, h: total(step, w, xs[:, :4], h, lengths=LENGTHS, **ORACLE))
    assert_close(differentiated(lambda *a: total(step, *a, lengths=LENGTHS)), expected)


def test_weights_rounded_straight_through_stay_fused_under_a_mask():
    rounded = jax.custom_vjp(lambda w: jnp.round(w))
    rounded.defvjp(lambda w: (jnp.round(w), w), lambda w, d: (jnp.where(abs(w) < 1, d, 0),))
    report = fr.explain(lambda w, x, h: fussy(rounded(w), x, h), W, XS, H, lengths=LENGTHS, backend="fused")
    assert (report.forward, report.backward) == ("fused", "fused")


def test_a_gradient_penalty_ignores_padding():
    def penalty(loss):
        return lambda *arguments: (jax.grad(loss)(*arguments) ** 2).sum()

    actual = differentiated(penalty(lambda *a: total(fussy, *a, lengths=LENGTHS)))
    assert_close(actual, differentiated(penalty(row_by_row(fussy))), 1e-4)


@pytest.mark.parametrize("path", PATHS[1::2], ids=str)
def test_with_no_valid_step_only_the_held_state_has_a_gradient(path):
    def loss(w, closed_over, h):
        model = fr.stack(lambda x: closed_over * jnp.log(x - 2), cell=fussy)
        ys, last = fr.unroll(model, {"cell": w}, PADDED, {"cell": h}, lengths=[0, 0, 0], **path)
        return ys.sum() + last["cell"].sum()

    assert_close(jax.jit(jax.grad(loss, (0, 1, 2)))(W, 1.0, XS[:, 0]), (0 * W, 0.0, jnp.ones((3, 2))))


@dataclasses.dataclass(frozen=True)
class Fussy(fr.Cell):
    def initial_state(self, params, x):
        return jnp.ones_like(x)

    def step(self, params, x, state):
        return fussy(params, x, state)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_state_that_is_reset_before_its_first_use_may_be_anything(reverse):
    mask = np.array([[0, 1, 1, 0]] * 2, bool)
    resets = np.array([[0, 0, 0, 1]] * 2 if reverse else [[1, 0, 0, 0], [0, 1, 0, 0]], bool)
    options = {"mask": mask, "resets": resets, "reverse": reverse, "backend": "scan"}
    (ys, _), (dw, _, dh) = value_and_gradients(Fussy(), W, XS[:2, :4], -9 * jnp.ones((2, 2)), **options)
    assert_close(ys[:, 1:3], fr.unroll(Fussy(), W, XS[:2, 1:3], reverse=reverse)[0])
    assert np.isfinite(dw).all()
    assert not dh.any()


def centred(a):
    return a - 0.5 * a.mean(0)


MIXING = {
    "input": lambda w, x, h: (jnp.tanh(centred(x) + h @ w),) * 2,
    "recurrence": lambda w, x, h: (jnp.tanh(centred(x + h @ w)),) * 2,
    "output": lambda w, x, h: (centred(h), jnp.tanh(x + h @ w)),
}


@pytest.mark.long
@pytest.mark.parametrize("where", MIXING)
def test_where_rows_meet_the_result_depends_on_no_setting(where):
    model = fr.stack(lambda x: x - 2.5, cell=MIXING[where])

    def run(w, xs=PADDED, **options):
        swap = (lambda a: a.swapaxes(0, 1)) if options.get("time_major") else (lambda a: a)
        ys, _ = fr.unroll(
            model, {"cell": w}, swap(xs), {"cell": XS[:, 0] - 2}, lengths=[2, 5, 3], reverse=True, **options
        )
        return (swap(ys) ** 2).sum()

    xs = jnp.where((np.arange(6) < np.array([[2], [5], [3]]))[..., None], XS, jnp.nan)
    expected = jax.jit(jax.value_and_grad(lambda w: run(w, XS, **ORACLE)))(W)
    for options in ({"backend": "auto" if where == "recurrence" else "fused"}, {"checkpoint": 2, "time_major": True}):
        assert_close(jax.jit(jax.value_and_grad(lambda w, options=options: run(w, xs, **options)))(W), expected)
    loss = jax.jit(lambda w: run(w, xs, **ORACLE))
    np.testing.assert_allclose(expected[1].sum(), (loss(W + 0.01) - loss(W - 0.01)) / 0.02, rtol=1e-2)


def test_a_step_that_is_given_the_mask_can_leave_padded_rows_out_of_a_mean():
    def centred(_, inputs, h):
        x, counts = inputs
        return x - x.mean(0, where=counts[:, None]), h

    mask = np.arange(6) < LENGTHS[:, None]
    ys, _ = fr.unroll(centred, None, (PADDED, mask), jnp.zeros((3, 1)), mask=mask)
    assert_close(ys[0, :2], XS[0, :2] - XS[::2, :2].mean(0), scale=1)
