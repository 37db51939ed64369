import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine import choose
from funcrnn.engine.targets import c
from tests.support import ORACLE, assert_close, random_params

KEY = jax.random.key(0)
CELL, XS, H = fr.gru(4), np.ones((2, 5, 3), np.float32), np.zeros((2, 4), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"xs": np.ones((2, 5, 7), np.float32)}, "3.*7|7.*3"),
        ({"xs": np.float32(1)}, r"must be \(T, \.\.\.\)"),
        ({"xs": (XS, XS[:, :2])}, "with the same sizes"),
        ({"xs": [[1.0, 2.0]]}, "must hold arrays"),
        ({"xs": None}, "needs steps="),
        ({"steps": 3}, "steps is for xs=None"),
        ({"xs": None, "state": H, "steps": -1}, "0 or more"),
        ({"state": (H, H)}, r"state of gru is float32\[2, 4\]; received \("),
        ({"state": H[0]}, "starts with the batch axis|must have shape"),
        ({"state": H[:, :3]}, r"must have shape \(2, 4\).*received \(2, 3\)"),
        ({"state": H.astype("float16")}, "went in as float16 and came out as float32"),
        ({"mask": np.ones((5, 2), bool)}, r"\(2, 5\); received \(5, 2\)\. Transpose"),
        ({"resets": np.ones((2, 5, 1), bool)}, "resets must have the leading shape"),
        ({"mask": np.full((2, 5), 0.5)}, "must hold booleans"),
        ({"lengths": [1, -1]}, "between 0 and T = 5; received -1"),
        ({"lengths": [6, 1]}, "between 0 and T = 5; received 6"),
        ({"lengths": [1.0, 2.0]}, "must be integers"),
        ({"lengths": 3}, r"must have shape \(2,\)"),
        ({"xs": XS[..., 0], "lengths": [1, 2]}, r"x\[\.\.\., None\] or batched=True"),
        ({"xs": XS[:, :3, 0], "state": H}, r"x\[\.\.\., None\] or batched=True"),
        ({"key": 0}, "jax.random.key"),
        ({"checkpoint": 0}, "1 or more"),
        ({"backend": "cudnn"}, "must be one of 'auto'"),
        ({"backward": "manual"}, "must be one of 'auto', 'autodiff'"),
        ({"layer": {"w": XS}}, r"received \{w: float32\[2, 5, 3\]\}. The order is"),
        ({"params": XS, "xs": {"w": H, "b": H[0]}}, "look swapped"),
        ({"params": fr.Checkpoint({})}, r"pass its `\.result`"),
        ({"xs": fr.pad_sequences(XS)}, "xs is a whole Batch"),
        ({"xs": list(XS)}, "fr.pad_sequences"),
        ({"xs": None, "state": H, "steps": 2}, "To run with no input"),
        ({"layer": fr.lstm(4), "params": random_params(fr.lstm(4), XS), "state": (H, H, H)}, r"Pass LSTMState\(h, c\)"),
        ({"layer": lambda p, x, s: (s, x), "state": (H, H)}, r"must return \(output, new state\).*Swap"),
        ({"layer": fr.gru}, "calling its constructor"),
        ({"layer": lambda p, x, h: (h, h + 1)}, "needs its first state passed"),
        ({"layer": lambda p, x, h: h, "state": H}, r"must return the pair"),
        ({"layer": lambda p, x, h: (h, x), "state": H}, r"went in as \(2, 4\) and came out as \(2, 3\)"),
        ({"layer": lambda p, x, h: (h, [h]), "state": (H,)}, "starts with|structure"),
        ({"layer": lambda p, x, h: (h.sum(), h), "state": H}, "output starts with the batch axis"),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        fr.unroll(**{"layer": CELL, "params": random_params(CELL, XS), "xs": XS, **arguments})
    assert str(caught.value).count("x[..., None]") <= 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fr.lstm(3, 4), "takes size by position.*reads the input's width"),
        (lambda: fr.softmax_ce(H, H), "Make the layer and then call it"),
        (lambda: CELL.init(KEY, (2, 5, 3)), "Pass an example input"),
        (lambda: CELL.init(XS, KEY), "`init` takes it first"),
        (lambda: fr.affine(2).init(0, XS), "jax.random.key"),
        (lambda: fr.embedding(2, 2).init(0, XS), "jax.random.key"),
        (lambda: fr.stack(CELL).init(0, XS), "jax.random.key"),
        (lambda: CELL.initial_state(random_params(CELL, XS), XS), r"xs\[:, 0\]"),
        (lambda: random_params(fr.stack(CELL, lambda y: y[:, -1], fr.affine(1)), XS), "sees one step"),
        (lambda: fr.unroll(CELL, random_params(CELL, XS), pytest.importorskip("torch").ones(2, 5, 3)), "np.asarray"),
    ],
)
def test_a_newcomers_mistake_gets_its_likely_fix(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_a_cell_with_no_initial_state_is_told_to_define_one():
    class Forgetful(fr.Cell):
        def step(self, params, x, state):
            return x + state, x + state

    with pytest.raises(TypeError, match="define its `initial_state`"):
        fr.unroll(Forgetful(), {}, XS)


def test_parameters_that_a_stack_does_not_use_are_named():
    with pytest.warns(UserWarning, match=r"have \['gru_1'\], which this stack does not use"):
        fr.explain(fr.stack(CELL), random_params(fr.stack(CELL, CELL), XS), XS)


def test_explain_says_when_it_guessed_that_there_is_no_batch():
    params = random_params(CELL, XS)
    assert "one sequence of 5 steps" in str(fr.explain(CELL, params, XS[0]))
    assert "one sequence" not in str(fr.explain(CELL, params, XS)) + str(fr.explain(CELL, params, XS[0], batched=False))


def test_explain_needs_no_values_and_refuses_no_backend():
    def step(_, x, h):
        jax.debug.print("{}", h)
        return h, h + x

    xs, h = jax.ShapeDtypeStruct(XS.shape, XS.dtype), jax.ShapeDtypeStruct((2, 3), XS.dtype)
    report = fr.explain(step, None, xs, h, lengths=[5, 2], backend="fused", checkpoint=2)
    assert isinstance(report, fr.Explanation)
    (reason,) = report.reasons
    assert report.forward == "scan"
    assert reason.startswith(f"step: the step has side effects ({__file__}:{step.__code__.co_firstlineno + 1})")
    assert fr.explain(fr.embedding(2, 3), {"w": h}, np.array([[9]])).forward == "batched"


def test_traced_lengths_act_as_if_clipped():
    params = random_params(CELL, XS)
    actual = jax.jit(lambda lengths: fr.unroll(CELL, params, XS, lengths=lengths))(jnp.array([-3, 99]))
    assert_close(actual, fr.unroll(CELL, params, XS, lengths=[0, 5]))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="concerns the CPU's library")
def test_without_the_native_library_it_runs_on_scan_and_says_so_once(monkeypatch):
    monkeypatch.setattr(c, "unavailable", lambda: "no compiler was found")
    monkeypatch.setattr(choose, "_warned", set())
    cells = [fr.gru(11), fr.lstm(11)]
    with pytest.warns(UserWarning, match="runs on lax.scan.*no compiler was found") as caught:
        results = [fr.unroll(cell, random_params(cell, XS), XS) for cell in cells]
    assert len(caught) == 1
    assert_close(results, [fr.unroll(cell, random_params(cell, XS), XS, **ORACLE) for cell in cells])
    with pytest.raises(ValueError, match="no compiler was found"):
        fr.unroll(cells[0], random_params(cells[0], XS), XS, backend="fused")


def test_explain_lists_every_loop_and_escapes_names():
    model = fr.stack(fr.affine(2), **{"<b>\x1b": fr.bidirectional(fr.gru(2))})
    report = fr.explain(model, random_params(model, XS), XS, backend="fused")
    assert (report.forward, report.backward, report.reasons) == ("fused", "fused", ())
    assert [loop.name for loop in report.loops] == ["affine_0", "<b>\x1b/forward", "<b>\x1b/backward"]
    assert "native code, hand-written" in str(report)
    assert "\x1b" not in str(report)
    assert "<b>" not in report._repr_html_()
