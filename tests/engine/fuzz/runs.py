"""A case's data, and the two ways to run it: on funcrnn, and on plain `jax.lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import funcrnn as fr
from funcrnn.values import partition
from tests.engine.fuzz.cases import ARGUMENTS, LOGIT
from tests.engine.fuzz.nesting import NESTINGS
from tests.engine.fuzz.twists import twisted


def draw_data(case, number):
    """The arguments of a run, in NumPy: params, state, xs (time first) and timing."""
    rng, options = np.random.default_rng([case.seed, number]), case.options
    members = {name: (2 + case.seed % 2,) * (name in options.mapped) for name in (*ARGUMENTS, "timing")}

    def array(shape, dtype, scale=0.8):
        real, imaginary = scale * rng.normal(size=(2, *shape)).clip(-3, 3)
        kinds = {"f": real, "c": real + 1j * imaginary, "b": real > 0}
        return np.asarray(kinds.get(np.dtype(dtype).kind, rng.integers(-4, 12, shape))).astype(dtype)

    params = {name: array((*members["params"], *s), case.real, scale) for name, (s, scale) in case.params.items()}
    params["unused"] = array(members["params"], case.real)
    state = [array((*members["state"], *case.batch, *v.shape), v.dtype) for v in case.state]
    xs = [array((*members["xs"], options.steps, *case.batch, *v.shape), v.dtype) for v in case.xs]
    if any(line.expression == LOGIT for line in case.lines):
        xs[0] = 1 / (1 + np.exp(-xs[0]))
    each_step = (*members["timing"], options.steps, *case.batch)
    longest = rng.integers(options.steps + 1, size=(*members["timing"], 1)) if number % 2 else options.steps
    lengths = np.minimum(rng.integers(options.steps + 2, size=(*members["timing"], *case.batch)), longest)
    timing = {
        "lengths": lengths.astype(options.lengths) if options.lengths else None,
        "mask": rng.random(each_step) < rng.choice([0.3, 0.7]) if options.mask else None,
        "resets": rng.random(each_step) < 0.3 if options.resets else None,
    }
    return {"params": params, "state": state, "xs": xs, "timing": timing}


def _where(chosen, these, others):
    return [
        jnp.where(jnp.expand_dims(chosen, range(chosen.ndim, a.ndim)), a, b) for a, b in zip(these, others, strict=True)
    ]


def _counted(options, timing):
    """Which steps count, (T, B), or None if all do."""
    if timing["lengths"] is None:
        return timing["mask"]
    within = np.arange(options.steps)[:, None] < timing["lengths"].astype("int32")
    return within if timing["mask"] is None else within & timing["mask"]


def on_lax_scan(case, step, params, state, xs, timing):
    """The oracle. Its padding holds ordinary numbers, on which every step is defined."""
    reverse = case.options.reverse

    def body(state, now):
        x, counts, reset = now
        if reset is not None and not reverse:
            state = _where(~reset, state, map(jnp.zeros_like, state))
        if counts is None:
            state, y = step(params, state, x)
        else:
            new, y = step(params, _where(counts, state, jax.lax.stop_gradient(state)), x)
            state, y = _where(counts, new, state), _where(counts, y, map(jnp.zeros_like, y))
        if reset is not None and reverse:
            state = _where(~reset, state, map(jnp.zeros_like, state))
        return state, y

    along_time = xs, _counted(case.options, timing), timing["resets"]
    return jax.lax.scan(body, state, along_time, case.options.steps, reverse)


def on_scan(case, step, params, state, xs, timing):
    options = case.options
    arguments = functools.partial(step, params), state, xs or None, options.steps, options.reverse
    return fr.scan(*arguments, backend=options.backend, checkpoint=options.checkpoint)


def on_unroll(case, step, params, state, xs, timing):
    options, first = case.options, state
    counted, used = _counted(options, timing), None

    def filled(arrays, number):
        return [np.asarray(number if a.dtype.kind in "fc" else 127).astype(a.dtype) for a in arrays]

    def laid_out(tree):
        return tree if options.time_major else jax.tree.map(lambda a: a.swapaxes(0, 1), tree)

    if counted is not None:
        xs = _where(counted, xs, filled(xs, options.padding))
        if options.unused_state is not None and not options.resets:
            used = counted.any(0)
            state = _where(used, state, filled(state, options.unused_state))
    ys, state = fr.unroll(
        lambda params, x, state: step(params, state, x)[::-1],
        params,
        laid_out(xs) or None,
        state,
        lengths=timing["lengths"] if timing["mask"] is None else None,
        mask=None if timing["mask"] is None else laid_out(counted),
        resets=laid_out(timing["resets"]),
        steps=None if xs else options.steps,
        batched=True,
        **{name: getattr(options, name) for name in ("reverse", "time_major", "checkpoint", "backend")},
    )
    return state if used is None else _where(used, state, first), laid_out(ys)


def on_while_loop(case, step, params, state, xs, timing):
    options = case.options

    def body(carry):
        count, state, ys = carry
        t = options.steps - 1 - count if options.reverse else count
        state, now = step(params, state, [x[t] for x in xs])
        return count + 1, state, [stacked.at[t].set(y) for stacked, y in zip(ys, now, strict=True)]

    like = jax.eval_shape(step, params, state, [x[0] for x in xs])[1]
    first = 0, state, [jnp.zeros((options.steps, *y.shape), y.dtype) for y in like]
    return fr.while_loop(lambda carry: carry[0] < options.steps, body, first, max_steps=10**6)[1:]


def program(case, run):
    """From the data to the values and the derivatives, under the case's transformations."""
    options, is_oracle = case.options, run is on_lax_scan
    if not is_oracle and (options.nesting or options.as_while):
        run = on_lax_scan if options.nesting else on_while_loop
    step = case.step(scan=jax.lax.scan) if run is on_lax_scan else case.step()
    run = twisted(case, run)

    def values(data):
        return dict(zip(("state", "ys"), run(case, step, *map(data.get, (*ARGUMENTS, "timing"))), strict=True))

    def accelerated(function, is_its_turn):
        return fr.accelerate(function) if options.nesting and not is_oracle and is_its_turn else function

    for name in () if is_oracle else options.nesting:
        values = functools.partial(NESTINGS[name], values)
    values = accelerated(values, options.accelerated_first)
    differentiated = _with_tangents if options.forward_mode else _with_gradients
    if options.gradient_of_each:
        whole = _mapped(case, functools.partial(differentiated, options, values))
    else:
        whole = functools.partial(differentiated, options, _mapped(case, values))
    return accelerated(whole, not options.accelerated_first)


def _mapped(case, function):
    options = case.options

    def axis_of(leaf):
        return options.axis % leaf.ndim

    def mapped(data):
        moved = {name: jax.tree.map(lambda a: jnp.moveaxis(a, 0, axis_of(a)), data[name]) for name in options.mapped}
        axes = dict.fromkeys(data) | jax.tree.map(axis_of, moved)
        return jax.vmap(function, (axes,), -1 if options.axis else 0, axis_size=2 + case.seed % 2)(data | moved)

    return mapped if options.mapped else function


def _inexact(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype.kind in "fc"]


def _noise_like(leaf, rng):
    real, imaginary = np.float32(rng.normal(size=(2, *leaf.shape)))
    return np.asarray(real + 1j * imaginary if leaf.dtype.kind == "c" else real, leaf.dtype)


def _with_tangents(options, function, data):
    moving, rebuilt = partition({name: data[name] for name in options.gradients}, lambda leaf: leaf.dtype.kind in "fc")
    rng = np.random.default_rng(0)
    directions = [jnp.asarray(_noise_like(leaf, rng)) for leaf in moving]  # JAX's shard_map fails on NumPy's
    values, tangents = jax.jvp(lambda moving: function(data | rebuilt(moving)), (moving,), (directions,))
    return {"values": values, "tangents": _inexact(tangents)}


def _with_gradients(options, function, data):
    if not options.gradients:
        return {"values": function(data)}

    def differentiated(chosen):
        values = function(data | chosen)
        return _inexact(values.get(options.loss_of, values)), values

    rng = np.random.default_rng(0)
    results, pull_back, values = jax.vjp(differentiated, {name: data[name] for name in options.gradients}, has_aux=True)
    (gradients,) = pull_back([_noise_like(leaf, rng) for leaf in results])
    return {"values": values, "gradients": jax.tree.map(lambda g: g if g.dtype.kind in "fc" else None, gradients)}
