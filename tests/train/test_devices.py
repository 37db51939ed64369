"""Many devices, and many processes, give the loss curve of one."""

import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcrnn as fr
from tests.support import assert_close
from tests.train import ragged_run

ROWS = np.random.default_rng(0).normal(size=(11, 2)).astype(np.float32)


@pytest.fixture
def mesh():
    return jax.make_mesh((2,), ("data",))


@pytest.fixture(scope="module")
def alone():
    return ragged_run.run(None)


def test_two_devices_on_ragged_batches(mesh, alone):
    shared = ragged_run.run(mesh)
    assert_close(
        (shared.training, shared.validation, shared.checkpoint.params, shared.checkpoint.state),
        (alone.training, alone.validation, alone.checkpoint.params, alone.checkpoint.state),
    )
    assert alone.validation["loss"][1] < alone.validation["loss"][0]


@pytest.mark.long
def test_two_processes_stop_together_resume_and_write_one_file(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    settings["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | settings
    commands = [[sys.executable, ragged_run.__file__, str(port), index, tmp_path / "run"] for index in "01"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for output, writes in zip(outputs, (3, 0), strict=True):
        report = json.loads(next(line for line in output.splitlines() if line.startswith(b'["')))
        assert report[:3] == ["interrupted", 3, writes]
        assert report[3][0] == 143 and 6 < report[3][1] < 12
        assert_close(report[4:], [alone.training, alone.validation])
    assert_close(fr.load(tmp_path / "run").params, alone.checkpoint.params)


def test_each_device_runs_the_native_loop_on_its_own_rows(mesh):
    batch = fr.pad_sequences(np.ones((14, 5, 2), np.float32))
    params, state = ragged_run.CELL.init(jax.random.key(0), batch.data), jnp.zeros((14, 3))

    def native_calls(mesh):
        step = fr.train_step(ragged_run.loss, optax.identity(), mesh=mesh)
        text = jax.jit(step).lower(params, optax.EmptyState(), batch, state).compile().as_text()
        assert "all-gather" not in text
        return [line for line in text.splitlines() if 'custom_call_target="funcrnn' in line]

    assert len(calls := native_calls(mesh)) == len(native_calls(None)) > 0
    assert all("f32[7,3]" in call and "f32[14" not in call for call in calls)


@pytest.mark.long
@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.lbfgs()], ids=["sgd", "line search"])
def test_batches_that_do_not_divide(mesh, optimizer):
    def curve(mesh):
        def loss(w, x):
            return jnp.cosh(w - x).mean()

        batches = [ROWS[:4], ROWS[4:7], ROWS[7:]]
        w, history = fr.fit(loss, np.ones(2, np.float32), optimizer, batches, mesh=mesh, progress=False)
        assert len(w.devices()) == 1
        return w, history.training

    assert_close(curve(mesh), curve(None))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_a_loss_with_no_weight_sees_the_whole_batch(axis_type):
    cell, batch = fr.elman(2), fr.pad_sequences([ROWS[:1], ROWS[1:2], ROWS[2:6], ROWS[6:]])
    params = cell.init(jax.random.key(0), ROWS)

    def loss(params, batch, h, key):
        ys, h = fr.unroll(cell, params, batch.data, h, lengths=batch.lengths)
        noisy = ys.sum(-1) + jax.random.normal(key, ys.shape[:2])
        return (noisy**2).mean(where=batch.mask) + h[np.array([0, 3])].var(), h

    def run(mesh):
        options = {"state": np.zeros((4, 2), "f"), "epochs": 2, "mesh": mesh, "progress": False}
        history = fr.fit(loss, params, optax.sgd(0.1), [batch], **options)[1]
        return history.training, history.checkpoint.params, history.checkpoint.state

    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    assert_close(run(mesh), run(None))

    step = jax.jit(fr.train_step(lambda w, x: jnp.sin(w * x).var(), optax.identity(), mesh=mesh))
    program = step.lower(1.0, optax.EmptyState(), np.ones((14, 3), "f")).compile().as_text()
    assert "f32[7,3]" in program and "all-reduce" in program  # the devices still share the work


@pytest.mark.parametrize(
    "mean",
    [
        lambda x: jax.lax.pmean(x.mean(), "data"),
        lambda x: fr.scan(lambda h, x: (h + x, None), jnp.zeros(len(x)), x.T / 2, backend="fused")[0].mean(),
    ],
)
def test_a_loss_that_can_run_only_on_each_device_is_asked_for_a_weight(mesh, mean):
    step = fr.train_step(lambda w, x: w * mean(x), optax.identity(), mesh=mesh)
    with pytest.warns(RuntimeWarning, match="each device calls it on its own rows"):
        assert_close(step(1.0, optax.EmptyState(), ROWS[:4])[3]["loss"], ROWS[:4].mean())


def test_devices_draw_different_noise(mesh):
    def loss(w, x, _, key):
        return {"loss": w, "weight": len(x)}, jax.random.normal(key, x.shape)

    step = fr.train_step(loss, optax.identity(), mesh=mesh)
    noise = step(0.0, optax.EmptyState(), np.zeros(4), np.zeros(4), jax.random.key(0))[2]
    assert len(set(noise.tolist())) == 4


def test_a_batch_must_start_with_its_rows(mesh):
    with pytest.raises(ValueError, match="must start with B"):
        fr.train_step(lambda w, x: w, optax.identity(), mesh=mesh)(0.0, (), (ROWS, ROWS.T))


def test_a_scalar_state_is_the_mean_over_the_devices():
    def loss(w, x, state):
        return {"loss": ((w - x) ** 2).mean(), "weight": len(x)}, {"mean": x.mean(), "count": state["count"] + 1}

    state, mesh = {"mean": np.float32(0), "count": np.int32(0)}, jax.make_mesh((2,), ("data",))
    history = fr.fit(loss, 0.0, fr.rmsprop(0.1), [np.arange(4.0)], state=state, mesh=mesh, progress=False)[1]
    assert history.checkpoint.state == {"mean": 1.5, "count": 1}
