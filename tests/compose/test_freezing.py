import dataclasses

import jax
import pytest

import funcrnn as fr
from funcrnn.compose.paths import by_path
from funcrnn.layers.base import settings
from tests.support import ORACLE, assert_close, normal, random_params

XS = normal(0, 2, 5, 3)


def frozen_paths(model):
    return {path for path, trains in by_path(fr.trainable(model, random_params(model, XS))).items() if not trains}


@dataclasses.dataclass(frozen=True)
class Own(fr.Cell):
    """Keeps its member's parameters under `name`."""

    inner: fr.Cell
    name: str = "inner"

    def init(self, key, xs):
        return {self.name: self.inner.init(key, xs)}

    def step(self, params, x, state=None, *, key=None):
        return self.inner.step(params[self.name], x)


def test_rules_reach_through_every_composite():
    inner = fr.graph({"out": fr.freeze(fr.affine(3), "w")}, ["x -> out"], outputs="out")
    model = fr.stack(
        fr.bidirectional(fr.elman(2), fr.zoneout(fr.freeze(fr.elman(2), "u"), 0.1)),
        fr.learned_state(fr.freeze(fr.elman(3, bias=False))),
        head=fr.residual(inner),
    )
    assert frozen_paths(model) == {"bidirectional_0/backward/u", "elman_0/u", "elman_0/w", "head/out/w"}


def test_the_later_and_the_outer_rule_holds():
    model = fr.stack(fr.freeze(fr.affine(2)), head=fr.stack(fr.affine(2)))
    assert frozen_paths(fr.freeze(model, "b", frozen=False)) == {"affine_0/w"}
    assert frozen_paths(fr.freeze(fr.freeze(model), "/affine_0", frozen=False)) == {
        "head/affine_0/b",
        "head/affine_0/w",
    }
    assert fr.freeze(model, frozen=False) == fr.stack(fr.affine(2), head=fr.stack(fr.affine(2)))


def test_statistics_cannot_be_unfrozen():
    @settings
    class Scaled(fr.affine):
        never_trained = ("b",)

    assert frozen_paths(fr.freeze(fr.stack(s=Scaled(2)), "b", frozen=False)) == {"s/b"}


def test_a_layer_of_ones_own_is_frozen_and_runs_as_before():
    plain, frozen = (fr.stack(layer, fr.last()) for layer in (Own(fr.affine(2)), fr.freeze(Own(fr.affine(2)), "w")))
    params = random_params(plain, XS)
    assert frozen_paths(frozen) == {"own_0/inner/w"}
    assert_close(fr.unroll(frozen, params, XS, **ORACLE), fr.unroll(plain, params, XS, **ORACLE))
    assert fr.freeze(frozen, frozen=False) == plain


def test_a_frozen_member_of_ones_own_composite_is_found_or_refused():
    assert frozen_paths(Own(fr.freeze(fr.affine(2), "b"))) == {"inner/b"}
    assert frozen_paths(fr.freeze(Own(fr.freeze(fr.affine(2))), frozen=False)) == set()
    with pytest.raises(ValueError, match="holds a frozen layer"):
        frozen_paths(Own(fr.freeze(fr.affine(2)), "other"))


def test_a_file_keeps_what_is_frozen(tmp_path):
    model = fr.freeze(fr.stack(fr.freeze(fr.gru(2), "u"), fr.freeze(Own(fr.affine(2))), fr.affine(1)), "affine_0/b")
    params = random_params(model, XS)
    fr.save_model(tmp_path / "model", model, params)
    loaded, _ = fr.load_model(tmp_path / "model", custom={"Own": Own})
    assert loaded == model
    assert jax.tree.leaves(fr.trainable(loaded, params)).count(False) == 4


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="No parameter has the path 'lstm_0'"):
        frozen_paths(fr.freeze(fr.stack(fr.gru(2)), "lstm_0"))
    with pytest.raises(TypeError, match="frozen=False"):
        fr.freeze(fr.gru(2), False)
