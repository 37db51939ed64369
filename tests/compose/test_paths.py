import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import funcrnn as fr
from tests.support import assert_close, random_params

MODEL = fr.stack(fr.bidirectional(fr.elman(2)), head=fr.graph({"out": fr.affine(3)}, ["x -> out"], outputs="out"))


@pytest.fixture(scope="module")
def params():
    return random_params(MODEL, np.ones((1, 5), "float32"))


def test_patterns_match_whole_names(params):
    assert list(fr.find_params(params, "u")) == ["bidirectional_0/backward/u", "bidirectional_0/forward/u"]
    assert list(fr.find_params(params, "head")) == ["head/out/b", "head/out/w"]
    assert list(fr.find_params(params, "bi*/forward/b")) == ["bidirectional_0/forward/b"]
    with pytest.raises(ValueError, match=r"nearest are \['head/out/w'"):
        fr.find_params(params, "head/ou/w")


def test_replacing_changes_one_array_of_a_copy(params):
    changed = fr.replace_params(params, {"head/out/b": [1, 2, 3]})
    assert changed["head"]["out"]["b"].tolist() == [1, 2, 3] != params["head"]["out"]["b"].tolist()
    assert changed["head"]["out"]["b"].dtype == "float32"
    assert_close(changed["bidirectional_0"], params["bidirectional_0"], 0)
    with pytest.raises(ValueError, match=r"has shape \(3,\); its replacement has \(2,\)"):
        fr.replace_params(params, {"head/out/b": [1, 2]})
    with pytest.raises(ValueError, match="No parameter has the path 'b'"):
        fr.replace_params(params, {"b": [1, 2]})


def test_parameters_flatten_to_as_many_numbers_as_the_summary_counts(params):
    vector, restore = ravel_pytree(params)
    lines = [line.split() for line in fr.summary(params).splitlines()]
    assert lines[-1] == ["total", "47"] and vector.shape == (47,)
    assert lines[-2] == ["head/out/w", "(4,", "3)", "float32", "12"] and len(lines) == 2 + len(jax.tree.leaves(params))
    assert_close(restore(vector), params, 0)


def test_summary_takes_a_python_number():
    assert fr.summary({"gain": 1.0}).splitlines()[1].split() == ["gain", "()", "float32", "1"]
