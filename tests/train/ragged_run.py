"""One small run on ragged batches. As a script, it is one of two processes that share the run."""

import json
import os
import signal
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import funcrnn as fr

CELL = fr.gru(3)


def loss(params, batch, state):
    ys, state = fr.unroll(CELL, params, batch.data, state, lengths=batch.lengths)
    return {"loss": jnp.mean((ys[..., 0] - 1) ** 2, where=batch.mask), "weight": batch.mask.sum()}, state


def run(mesh, **options):
    rng = np.random.default_rng(0)
    # Of 13 examples in fours, the last leaves one device nothing but padding.
    batches = fr.bucket_batches([np.float32(rng.normal(size=(n, 2))) for n in rng.integers(1, 7, 13)], 4, buckets=1)
    shapes = jax.eval_shape(CELL.init, jax.random.key(0), batches[0].data)
    params = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), shapes)
    options |= {"state": np.zeros((4, 3), np.float32), "validation": batches, "mesh": mesh, "progress": False}
    return fr.fit(loss, params, fr.rmsprop(0.05), batches, epochs=3, clip=1.0, report_every=3, **options)[1]


def preempt(*_):
    """JAX takes the signal, and tells the other process from a thread of its own, which polls."""
    signal.raise_signal(signal.SIGTERM)
    time.sleep(3)


def one_process(port, index, path):
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(index), coordinator_bind_address=f"127.0.0.1:{port}")
    writes, replace = [], os.replace
    os.replace = lambda *paths: writes.append(paths) or replace(*paths)
    mesh = jax.make_mesh((2,), ("data",))
    ctrl_c = (lambda *_: signal.raise_signal(signal.SIGINT)) if index == "1" else None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    broken = run(mesh, path=path, callback=ctrl_c)
    status = None
    try:
        run(mesh, path=path, resume=True, callback=preempt if index == "1" else None)
    except SystemExit as stop:
        status = stop.code
    preempted = [status, fr.load(path).position["step"]]
    history = run(mesh, path=path, resume=True)
    print(json.dumps([broken.stopped, broken.step, len(writes), preempted, history.training, history.validation]))


if __name__ == "__main__":
    one_process(*sys.argv[1:])
