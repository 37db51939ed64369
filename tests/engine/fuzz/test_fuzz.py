import gc
import operator
import os
import random
import re

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest

from funcrnn.engine.lower import coverage
from funcrnn.engine.targets.cuda.rows import analysis
from tests.engine.fuzz import runs, templates
from tests.engine.fuzz.blanks import fill
from tests.engine.fuzz.builder import Builder
from tests.engine.fuzz.cases import generate
from tests.engine.fuzz.check import check, differences, with_options
from tests.engine.fuzz.shrink import shrink
from tests.engine.fuzz.workers import in_workers

WITH_A_RULE = analysis.OPERATIONS | coverage.OPERATIONS
IN_THIS_JAX = {thing.name for thing in gc.get_objects() if type(thing) is jex.Primitive}  # before `gc.freeze`
NEED_A_MESH = {"pvary", "reshard"}
INTERNAL = {"empty2"} if jax.__version_info__ < (0, 10, 2) else set()  # Made there only while a scan is lowered.
SAMPLE = {"unroll": [*range(24), 1130], "scan": range(1, 25)}


@pytest.mark.long
@pytest.mark.parametrize("family, seed", [(f, seed) for f, seeds in SAMPLE.items() for seed in seeds])
def test_a_random_step_agrees_with_lax_scan(family, seed):
    case = generate(family, seed)
    outcome = check(case)
    assert outcome.verdict == "agreed", f"python -m tests.engine.fuzz\n{case}\n{outcome.detail}"


def spellings(template):
    """Enough of a template's spellings to hold each of its choices once."""
    parts = [part.split(";") if i % 2 else [part] for i, part in enumerate(re.split(r"<<(.*?)>>", template))]
    return ["".join(part[i % len(part)] for part in parts) for i in range(max(map(len, parts)))]


def primitives_in(jaxpr):
    return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*map(primitives_in, jex.subjaxprs(jaxpr)))


def test_every_primitive_with_a_rule_is_generated():
    def every_template(x):
        for group in (*templates.COMMON, *templates.GENERAL):
            for spelling in (spelling for template in group.templates for spelling in spellings(template)):
                builder = Builder(random.Random(0), (), "float32", (3,))
                builder.line(fill(builder, spelling, builder.input("h0", (3, 3), "float32"), group.per_row))
        # For the primitives that only derivatives use.
        return jax.grad(lambda x: x * jax.lax.cond(x > 0, jnp.tanh, lambda x: jnp.sin(x * jnp.ones(2)).sum(), x))(x)

    generated = primitives_in(jax.make_jaxpr(every_template)(1.0).jaxpr)
    assert {"tanh", "gather", "dot_general"} <= WITH_A_RULE & IN_THIS_JAX
    assert (WITH_A_RULE & IN_THIS_JAX) - NEED_A_MESH - INTERNAL - generated == set()


def test_a_small_fault_in_a_gradient_is_found(monkeypatch):
    def faulty(case, step, params, state, xs, timing):
        state = [h + 1e-3 * (h - jax.lax.stop_gradient(h)) if h.dtype.kind == "f" else h for h in state]
        return runs.on_lax_scan(case, step, params, state, xs, timing)

    monkeypatch.setattr(runs, "on_unroll", faulty)
    outcome = check(with_options(generate("unroll", 0), gradients=("state",), resets=False))
    assert outcome.verdict == "differed" and "gradients['state']" in outcome.detail and "values" not in outcome.detail


@pytest.mark.parametrize("wrong", [np.float32([1e-9, 2.01e-9]), np.float32([1e-9, np.nan]), np.float64([1e-9, 2e-9])])
def test_small_leaves_nans_and_types_are_compared(wrong):
    right = {"values": np.float32([1e-9, 2e-9])}
    assert differences({"values": wrong}, right, 1e-4) and not differences(right, right, 1e-4)


def test_shrinking_keeps_what_fails_and_drops_the_rest():
    case = generate("unroll", 0)
    culprit = case.live_lines()[2]
    small = shrink(case, lambda case: culprit in case.live_lines())
    assert culprit in small.live_lines() and len(small.live_lines()) < len(case.live_lines())
    jax.eval_shape(runs.program(small, runs.on_lax_scan), runs.draw_data(small, 0))


def test_a_crash_costs_one_task():
    crashed, after = in_workers(operator.call, [(os._exit, 1), (abs, -2)], jobs=1)
    assert (crashed.verdict, after) == ("crashed", 2)
