import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize

import funcrnn as fr
from funcrnn.engine.graph.jaxprs import fingerprint, opened, trace
from tests.support import normal, random_params


def repeated(function, times):
    def step(w, x, h):
        for _ in range(times):
            h, x = function(w, x, h)
        return h + x, h + x

    return step


DEEP = {
    "products of one weight": lambda w, x, h: (h * w[0], x),
    "one long sum": lambda w, x, h: (h + w, x),
    "work on the input": lambda w, x, h: (h, jax.lax.sin(x)),
    "rearranging": lambda w, x, h: (jax.lax.transpose(h, (1, 0)), x),
}


@pytest.mark.long
@pytest.mark.parametrize("name", DEEP)
def test_a_step_deeper_than_pythons_stack_has_a_gradient(name):
    step = repeated(DEEP[name], 1000)
    gradient = jax.value_and_grad(
        lambda w, xs: fr.unroll(step, w, xs, jnp.ones((2, 4)), backend="fused")[0].sum(), (0, 1)
    )
    assert jax.jit(gradient).lower(jnp.ones((2, 4)), jnp.ones((2, 3, 4))).as_text().count("funcrnn_generated_loop") == 2


def test_nodes_keep_their_lines_and_fingerprints_ignore_them():
    def here(x):
        return [jax.nn.softplus(x)]

    def there(x):
        return [jax.nn.softplus(x)]

    graphs = [trace(function, [jnp.ones(3)]) for function in (here, there)]
    assert fingerprint(graphs[0]) == fingerprint(graphs[1])
    for node in opened(graphs[1]).nodes:
        assert there.__code__.co_firstlineno + 1 in [frame.line_num for frame in node.source_info.traceback.frames]


def prints(h):
    jax.debug.print("{}", h)
    return h


@jax.custom_vjp
def refuses(h):
    return jnp.sort(h)


def refuse(*_):
    raise RuntimeError("not today")


refuses.defvjp(lambda h: (refuses(h), None), refuse)

OBSTACLES = {
    "no gradient: not today": refuses,
    "side effects": prints,
    "no gradient: Reverse-mode": lambda h: jax.lax.while_loop(lambda h: h.sum() < 9, lambda h: h + 1, h),
    "no gradient: Pure callbacks": lambda h: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(h.shape, h.dtype), h),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_explain_reports_what_unroll_or_grad_would_raise(reason, no_compiler):
    arguments = lambda _, x, h: (h, OBSTACLES[reason](h + x)), None, jnp.ones((2, 3, 4)), jnp.ones((2, 4))
    assert reason in " ".join(fr.explain(*arguments, backend="fused").reasons)
    with pytest.raises(ValueError, match="cannot run this step"):
        fr.unroll(*arguments, backend="fused")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the new process would need the accelerator too")
def test_a_compiled_loop_runs_in_a_process_that_has_only_imported_funcrnn():
    cell, xs = fr.gru(5), normal(0, 2, 4, 3)
    arguments = jax.device_get((random_params(cell, xs), xs))
    compiled = jax.jit(lambda p, xs: fr.unroll(cell, p, xs, backend="fused")[1]).lower(*arguments).compile()
    script = """
import pickle, sys, funcrnn, jax
from jax.experimental.serialize_executable import deserialize_and_load
program, arguments = pickle.load(sys.stdin.buffer)
print(deserialize_and_load(*program, execution_devices=jax.devices()[:1])(*arguments).tolist())
"""
    sent = pickle.dumps((serialize(compiled), arguments))
    printed = subprocess.run([sys.executable, "-c", script], input=sent, stdout=subprocess.PIPE, check=True).stdout
    assert printed.decode().strip() == str(compiled(*arguments).tolist())


def test_lapack_is_found_before_jax_has_started_a_backend():
    script = """
import funcrnn as fr, jax.numpy as jnp, numpy as np
from funcrnn.engine.stages import stages_of
def step(params, x, h):
    h = jnp.linalg.eigh(h + x)[1]
    return h, h
arguments = np.ones((1, 5, 24, 24), np.float32), np.ones((1, 24, 24), np.float32)
print(stages_of(lambda xs, h: fr.unroll(step, {}, xs, h, backend="fused"), *arguments)[0]["program"])
"""
    assert b"call " in subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout
