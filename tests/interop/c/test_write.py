import ctypes
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.cells.catalog import FAMILY
from tests.cells.mixers.catalog import MIXERS
from tests.interop.c import build
from tests.interop.c.build import CPP, NATIVE, PLAIN, Built, check
from tests.support import ORACLE, assert_close, normal, random_params

QUICK = [(*PLAIN, "-O0"), (*NATIVE, "-O0")]


@pytest.fixture(scope="module")
def pedal(tmp_path_factory):
    folder, layer, xs = tmp_path_factory.mktemp("pedal"), fr.stack(fr.lstm(20), fr.affine(1)), normal(0, 1, 100_000, 1)
    params = jax.tree.map(lambda leaf: leaf / 2, random_params(layer, xs))
    fr.interop.to_c(layer, params, xs, folder)
    return folder, np.asarray(xs[0]), build.expected(layer, params, xs)


@pytest.fixture(scope="module")
def built(pedal):
    return Built(pedal[0], *NATIVE, "-O2")


@pytest.mark.parametrize(
    "flags",
    [
        ("gcc", *PLAIN, "-O2", "-Wdouble-promotion"),
        ("gcc", *CPP, "-O2"),
        ("gcc", *NATIVE, "-O2", "-ffast-math"),
        ("clang", *CPP, *PLAIN),
        ("clang", *NATIVE, "-O2", "-ffast-math"),
    ],
    ids=" ".join,
)
def test_100_000_steps_stay_with_unroll(pedal, flags, tmp_path):
    """In a program of its own: a library that is built with -ffast-math changes the process that loads it."""
    folder, xs, ys = pedal
    xs.tofile(tmp_path / "xs")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "model.h"\nstatic float samples[100000];\nint main(int count, char **paths) {\n'
        '  model_state state;\n  FILE *in = fopen(paths[1], "rb"), *out = fopen(paths[count - 1], "wb");\n'
        "  size_t steps = fread(samples, 4, 100000, in);\n  model_reset(&state);\n"
        "  model_run(&state, samples, samples, steps);\n  fwrite(samples, 4, steps, out);\n"
        "  return fclose(in) + fclose(out) + model_self_test();\n}\n"
    )
    sources = folder / "model.c", tmp_path / "main.c", f"-I{folder}", "-DMODEL_SELF_TEST"
    build.run(*flags, *build.C99 * ("c++" not in flags), *build.STRICT, *sources, "-o", tmp_path / "main", "-lm")
    build.run(tmp_path / "main", tmp_path / "xs", tmp_path / "ys")
    assert_close(np.fromfile(tmp_path / "ys", np.float32)[:, None], ys, 1e-5)


def test_a_stream_goes_on_from_a_copy_of_its_state_and_by_single_steps(pedal, built):
    _, xs, ys = pedal
    state = built.new_state()
    built(xs[:7], ys[:7], state)
    fork, y = ctypes.create_string_buffer(state.raw), ctypes.c_float()
    built(xs[:0], ys[:0], state)
    rest = built(xs[7:20], ys[7:20], state)
    assert_close(rest, ys[7:20])
    for x, wanted in zip(xs[7:20], rest, strict=True):
        built.library.model_step(fork, x.tobytes(), ctypes.byref(y))
        assert y.value == wanted[0]


def test_the_header_states_shapes_memory_and_operations(pedal, built):
    header = (pedal[0] / "model.h").read_text()
    assert "void model_step(model_state *state, const float *x, float *y);" in header
    assert "void model_run(model_state *state, const float *xs, float *ys, size_t steps);" in header
    assert f"Constants  {4 * (22 * 80 + 20):,} bytes" in header
    assert f"State      {built.state_size} bytes" in header
    assert f"{21 * 80 + 2 * 20:,} multiply-adds, 60 logistic, 40 tanh" in header


def test_the_object_has_no_writable_data_and_needs_only_maths(pedal, tmp_path):
    build.run("cc", "-c", "-O2", "-fno-stack-protector", *PLAIN, pedal[0] / "model.c", "-o", tmp_path / "model.o")
    symbols = [line.split()[-2:] for line in build.run("nm", tmp_path / "model.o").splitlines()]
    assert not [name for kind, name in symbols if kind in "bBdDC"]
    assert {name.strip("_") for kind, name in symbols if kind == "U"} <= {
        "expf",
        "fabsf",
        "copysignf",
        "memset",
        "bzero",
    }
    assert {name.strip("_") for kind, name in symbols if kind == "T"} == {"model_reset", "model_step", "model_run"}


def test_the_self_test_notices_a_changed_weight(pedal, tmp_path):
    source, count = re.subn(
        r"(param_affine_0_w\[.*\{\s*)", r"\g<1>0.01f + ", (pedal[0] / "model.c").read_text(), count=1
    )
    assert count
    (tmp_path / "model.c").write_text(source)
    (tmp_path / "model.h").write_text((pedal[0] / "model.h").read_text())
    assert Built(tmp_path, *QUICK[0]).library.model_self_test() > 0


@pytest.mark.parametrize("flags", [("gcc", *PLAIN), ("gcc", *NATIVE), ("clang", *NATIVE)], ids=" ".join)
def test_saturated_gates_survive_fast_maths(flags, tmp_path):
    xs = np.float32([[-1e30, -200, -88.5, -3, 0, 7, 200, 1e30] * 4])
    fr.interop.to_c(fr.stack(lambda x: (jax.nn.sigmoid(x), jnp.tanh(x))), {}, xs, tmp_path, record_example=True)
    (tmp_path / "main.c").write_text(build.SELF_TEST)
    build.run(*flags, "-Ofast", "-DMODEL_SELF_TEST", *tmp_path.glob("*.c"), "-o", tmp_path / "main", "-lm")
    build.run(tmp_path / "main")


def test_the_self_test_of_a_chaotic_model_stops_in_time(tmp_path):
    def chaos(params, x, h):
        return h, jnp.sin(params * h + x)

    fr.interop.to_c(chaos, np.float32([[9]]), normal(0, 40, 1), tmp_path, state=jnp.ones(1))
    assert 1 < int(re.search(r"t < (\d+);", (tmp_path / "model.c").read_text())[1]) < 8
    assert Built(tmp_path, *QUICK[1]).library.model_self_test() == 0


@pytest.mark.long
@pytest.mark.parametrize("cells", [FAMILY[:-1], MIXERS], ids=["cells", "mixers"])
def test_every_cell(cells, tmp_path):
    """Side by side, in one graph. `make export-check` takes them one at a time, with their options."""
    names = [cell.kind for cell in cells]
    layer, xs = (
        fr.graph(dict(zip(names, cells, strict=True)), [f"x -> {n}" for n in names], outputs=names),
        normal(0, 1, 9, 3),
    )
    check(tmp_path, layer, random_params(layer, xs), xs, builds=QUICK)


def test_a_language_model_in_eight_bits(tmp_path):
    layer = fr.stack(fr.embedding(100, 48), fr.conv1d(8, 3, dilation=2), fr.gru(48, reset="before"), fr.affine(100))
    tokens = jnp.array([[0, 99, 5, 5, 41, 7, 63, 2]])
    params = fr.quantize(jax.tree.map(lambda leaf: leaf / 2, random_params(layer, tokens)))
    built = check(tmp_path, layer, params, tokens, builds=QUICK)
    stated = int(re.search(r"Constants +([\d,]+)", (tmp_path / "model.h").read_text())[1].replace(",", ""))
    assert stated <= sum(leaf.nbytes for leaf in jax.tree.leaves(params)) < 4 * 3 * 100 * 48
    assert "const int32_t *x" in (tmp_path / "model.h").read_text()
    for wrong in (-1, 100, 2**31 - 1):
        assert np.isnan(built(np.int32([wrong]), np.zeros((1, 100), np.float32))).all()


def test_a_bare_function_on_trees_of_every_type_under_awkward_names(tmp_path):
    def step(params, x, state):
        z = state["z"] * params["*/ pole"] + x["class"]
        count = state["int"] + x["gate"].astype(jnp.int32)
        memory = jax.lax.cond(count[0] % 2 == 0, lambda m: jnp.roll(m, 1, 2), lambda m: m * 0.5, state["Int"])
        memory += jnp.exp(params["rate"])[None] * z.real[..., None] * params["gain"]
        y = {"z": z, "odd\n#error": count % 2 == 1, "y": memory.sum(2), "nothing": memory[:, :0]}
        return y, {"z": z, "int": count, "Int": memory, "é": ~state["é"], "": state[""]}

    params = {"*/ pole": 0.9 * np.exp(1j * np.arange(3, dtype=np.float32))[None], "rate": normal(1, 3, 50), "gain": 0.1}
    xs = {"class": normal(2, 2, 9, 3), "gate": normal(3, 2, 9) > 0}
    state = {"z": normal(4, 2, 3) * 1j, "int": jnp.array([3, 4]), "Int": normal(5, 2, 3, 50), "é": jnp.ones(2, bool)}
    state[""] = jnp.zeros((2, 0))
    fr.interop.to_c(step, params, xs, tmp_path, state=state)
    ys = build.expected(step, params, xs, state)
    for flags in (QUICK[0], (*QUICK[1], *CPP)):
        got = Built(tmp_path, *flags)(jax.tree.map(lambda x: x[0], xs), ys)
        parts = [{**y, "z": y["z"].real, "imaginary": y["z"].imag} for y in (got, ys)]
        assert_close(*parts)
    assert "expf" not in (tmp_path / "model.c").read_text()


def test_a_generator_with_no_input_and_a_model_with_no_state_link_into_one_program(tmp_path):
    state = jnp.array([1.0, 0.0])
    fr.interop.to_c(
        lambda p, x, s: (s[:, 0], s @ p), jnp.array([[0.0, 1.0], [-1.0, 0.0]]), None, tmp_path, state=state, name="tone"
    )
    params = {"w": jnp.array([[2.0]]), "b": jnp.array([1.0])}
    fr.interop.to_c(fr.affine(1), params, jax.ShapeDtypeStruct((5, 1), jnp.float32), tmp_path, name="Gain")
    (tmp_path / "main.cc").write_text(
        '#include <cstdio>\n#include "tone.h"\n#include "Gain.h"\n'
        "int main() {\n  tone_state a; Gain_state b; float y[4];\n"
        "  tone_reset(&a); Gain_reset(&b); tone_run(&a, y, 4); Gain_run(&b, y, y, 4);\n"
        '  std::printf("%g %g %g %g", y[0], y[1], y[2], y[3]);\n  return tone_self_test() + Gain_self_test();\n}\n'
    )
    sources = [tmp_path / name for name in ("main.cc", "tone.c", "Gain.c")]
    build.run("cc", *build.STRICT, "-DTONE_SELF_TEST", "-DGAIN_SELF_TEST", *sources, "-o", tmp_path / "main", "-lm")
    assert build.run(tmp_path / "main") == "3 1 -1 1"


def test_a_read_is_never_put_off_until_its_memory_has_another_use(tmp_path):
    def rearranged(x):
        pairs = jnp.tile(jnp.tanh((a := jnp.tanh(x[0])) + a[::-1]), 2).reshape(3, 2, 2)
        return jax.vmap(lambda pair: jnp.diag(pair[0], 1))(pairs)[None]

    check(tmp_path, fr.stack(rearranged), {}, normal(0, 1, 2, 3, 2), builds=QUICK[:1])

    def swap(params, x, state):
        return jnp.stack([x[:, 1], x[:, 0]], 1), state

    fr.interop.to_c(swap, None, jnp.ones((1, 2)), tmp_path, state=jnp.zeros(1))
    built, pair = Built(tmp_path, *QUICK[0]), (ctypes.c_float * 2)(3, 4)
    built.library.model_step(built.new_state(), pair, pair)
    assert list(pair) == [4, 3]


def test_a_graph_may_end_on_its_last_step_but_not_feed_it_back_into_time(tmp_path):
    nodes, xs = {"a": fr.elman(3), "end": fr.last(), "head": fr.affine(2)}, normal(0, 1, 5, 3)
    layer = fr.graph(nodes, ["x -> a -> end -> head"], outputs="head")
    fr.interop.to_c(layer, params := random_params(layer, xs), xs, tmp_path)
    ys = Built(tmp_path, *QUICK[0])(xs[0], np.zeros((5, 2), np.float32))
    assert_close(ys[-1], build.expected(layer, params, xs))
    layer = fr.graph(nodes, ["x -> a -> end", "end, x -> head"], outputs="head")
    with pytest.raises(ValueError, match="'end', last"):
        fr.interop.to_c(layer, random_params(layer, xs), xs, tmp_path)


def test_the_end_is_not_fed_back_into_time_from_one_member_to_the_next(tmp_path):
    nodes, xs = {"a": fr.elman(3), "end": fr.last()}, normal(0, 1, 5, 3)
    both = fr.graph(nodes, ["x -> a -> end"], outputs=["a", "end"])
    reader = fr.stack(fr.affine(3), fr.elman(2))
    in_a_graph = fr.graph({"both": fr.stack(both), "reader": reader}, ["x -> both -> reader"], outputs="reader")
    for layer in fr.stack(both, reader), in_a_graph:
        with pytest.raises(ValueError, match="end', last"):
            fr.interop.to_c(layer, random_params(layer, xs), xs, tmp_path)
    two_ends = fr.graph(nodes | {"other": fr.last()}, ["x -> a -> end", "x -> other"], outputs=["end", "other"])
    layer = fr.stack(two_ends, fr.affine(2))
    fr.interop.to_c(layer, params := random_params(layer, xs), xs, tmp_path)
    ys = Built(tmp_path, *QUICK[0])(xs[0], np.zeros((5, 2), np.float32))
    assert_close(ys[-1], build.expected(layer, params, xs))


def test_large_scratch_is_in_the_state(tmp_path):
    cell, xs = fr.conv_lstm(2, (3,)), normal(0, 1, 5, 3000, 1)
    check(tmp_path, cell, random_params(cell, xs), xs, builds=QUICK[1:])
    assert "the scratch is in the state" in (tmp_path / "model.h").read_text()


def test_after_last_each_output_is_that_for_the_sequence_so_far(tmp_path):
    layer, xs = fr.stack(fr.learned_state(fr.elman(3)), fr.last(), fr.dropout(0.5), fr.affine(2)), normal(0, 1, 5, 2)
    params = random_params(layer, xs)
    fr.interop.to_c(layer, params, xs, tmp_path)
    ys = np.asarray(fr.unroll(layer, params, xs.repeat(5, 0), lengths=np.arange(1, 6), backend="scan")[0])
    assert_close(Built(tmp_path, *QUICK[0])(xs[0], ys), ys)


@pytest.mark.parametrize("name", ["rtneural_conv_gru.json", "amp_lstm.nam", "guitarml_ts9_gru.json"])
def test_an_imported_model(name, shared_data, tmp_path):
    check(tmp_path, *fr.interop.load_model(shared_data / "models" / name), normal(0, 1, 50, 1) / 2, builds=QUICK[1:])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            fr.stack(fr.gru(2), inner=fr.stack(fr.bidirectional(fr.gru(2)), fr.last())),
            "'inner/bidirectional_0'.*later inputs",
        ),
        (fr.residual(fr.reverse(fr.gru(3))), r"reverse\(gru\(3\)\) has no step: each output depends on later"),
        (fr.stack(fr.conv1d(2, 3, padding="same"), fr.gru(2)), "'conv1d_0'.*same.*whole sequence"),
        (fr.stack(fr.gru(2), fr.pool()), "'pool_0'.*whole sequence"),
        (
            fr.stack(lambda x: jnp.linalg.eigvalsh(x[:, None] * x[..., None])),
            r"`eigh` has no form in C \(.*test_write.py",
        ),
    ],
    ids=range(5),
)
def test_what_cannot_be_exported_is_named_and_nothing_is_written(layer, message, tmp_path):
    xs = normal(0, 1, 4, 3)
    with pytest.raises(ValueError, match=message):
        fr.interop.to_c(layer, random_params(layer, xs), xs, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "1st", "my-model", "../up", "a\n", "é", "math", None])
def test_a_name_must_suit_c(name, tmp_path):
    with pytest.raises(ValueError, match="`name` starts the names"):
        fr.interop.to_c(fr.tanh(), {}, jnp.ones((2, 1)), tmp_path, name=name)


def test_the_example_is_in_the_source_only_on_request(tmp_path):
    layer, xs = fr.gru(2), normal(0, 1, 6, 3)
    params = random_params(layer, xs)

    def source(xs, **options):
        return fr.interop.to_c(layer, params, xs, tmp_path, **options)[1].read_text()

    assert source(xs) == source(1000 * xs[:, :2])
    assert "4321" in source(xs.at[0, 1, 1].set(4321), record_example=True)
    assert Built(tmp_path, *QUICK[0]).library.model_self_test() == 0


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_a_convolution_one_step_wide(padding, tmp_path):
    layer, xs = fr.stack(fr.conv1d(4, 1, padding=padding, dilation=3), fr.elman(2)), normal(0, 1, 6, 3)
    check(tmp_path, layer, random_params(layer, xs), xs, builds=QUICK[:1])


def keyword_spotter():
    keras = pytest.importorskip("keras")
    layers = [
        keras.layers.Conv1D(32, 5, strides=2, activation="relu"),
        keras.layers.BatchNormalization(),
        keras.layers.MaxPooling1D(2),
        keras.layers.GRU(32),
        keras.layers.Dense(4, activation="softmax"),
    ]
    model, random = keras.Sequential([keras.Input((None, 6)), *layers]), np.random.default_rng(0)
    model.set_weights([random.uniform(-0.4, 0.4, w.shape) + ("variance" in w.name) for w in model.weights])
    return model


def test_a_step_of_a_keyword_spotter_says_whether_it_gave_an_output(tmp_path):
    original, xs = keyword_spotter(), np.asarray(normal(0, 21, 6))
    layer, params = fr.interop.load_model(original)
    header, _ = fr.interop.to_c(layer, params, xs[:1], tmp_path)
    assert "one for every 4 steps, from step number 7 on" in header.read_text()
    stack = int(re.search(r"Stack +([\d,]+)", header.read_text())[1].replace(",", ""))
    assert stack < params[layer.members[0][0]]["w"].nbytes  # no kernel is rearranged at each step
    times = [6, 10, 14, 18]
    expected = np.asarray(fr.unroll(layer, params, np.tile(xs, (4, 1, 1)), lengths=np.add(times, 1), **ORACLE)[0])
    assert_close(expected[-1], np.asarray(original(xs[None])[0]))

    for flags in (QUICK[0], (*NATIVE, *CPP, "-O2")):
        built = Built(tmp_path, *flags)
        assert built.library.model_self_test() == 0
        ys = np.full((5, 4), -1, np.float32)
        assert built.library.model_run(built.new_state(), xs.ctypes, ys.ctypes, ctypes.c_size_t(21)) == 4
        assert_close(ys[:4], expected)
        assert (ys[4] == -1).all()
        state = built.new_state()
        assert [t for t, x in enumerate(xs) if built.library.model_step(state, x.ctypes, ys.ctypes)] == times
        assert_close(ys[0], expected[-1])

    fr.interop.to_c(layer, small := fr.quantize(params), xs, tmp_path)
    stated = int(re.search(r"Constants +([\d,]+)", header.read_text())[1].replace(",", ""))
    assert stated <= sum(leaf.nbytes for leaf in jax.tree.leaves(small))
    assert Built(tmp_path, *QUICK[1]).library.model_self_test() == 0


def test_the_self_test_reaches_the_outputs_of_a_long_window(tmp_path):
    layer, xs = fr.stack(fr.conv1d(2, 100, stride=50, padding="valid"), fr.elman(2)), normal(0, 5, 1)
    params = jax.tree.map(lambda leaf: leaf / 4, random_params(layer, xs))
    _, source = fr.interop.to_c(layer, params, xs, tmp_path)
    assert Built(tmp_path, *QUICK[0]).library.model_self_test() == 0
    source.write_text(re.sub(r"(param_elman_0_u\[.*\{[\s{]*)", r"\g<1>0.1f + ", source.read_text(), count=1))
    assert Built(tmp_path, *QUICK[0]).library.model_self_test() > 0
    with pytest.raises(ValueError, match="ends before the model's first output"):
        fr.interop.to_c(layer, params, xs, tmp_path, record_example=True)


def test_other_mistakes(tmp_path):
    xs = jnp.ones((2, 1))
    with pytest.raises(TypeError, match="first state"):
        fr.interop.to_c(lambda p, x, h: (h + x, h + x), None, xs, tmp_path)
    with pytest.raises(ValueError, match="at least one row and one step"):
        fr.interop.to_c(fr.tanh(), {}, xs[:0], tmp_path)
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda xs: fr.interop.to_c(fr.tanh(), {}, xs, tmp_path))(xs)


def test_weights_keep_their_digits_whatever_numpy_prints(tmp_path):
    layer, xs = fr.affine(2), normal(0, 1, 4, 3)
    params = random_params(layer, xs)
    fr.interop.to_c(layer, params, xs, tmp_path / "usual")
    with np.printoptions(legacy="1.13"):
        fr.interop.to_c(layer, params, xs, tmp_path / "legacy")
    assert (tmp_path / "legacy/model.c").read_text() == (tmp_path / "usual/model.c").read_text()
