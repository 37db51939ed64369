import collections
import contextlib
import json
import os
import pathlib
import zlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import funcrnn as fr
from funcrnn.storage import checkpoint
from tests.support import normal

PARAMS = {"lstm_0": {"w": normal(0, 2, 3), "b": normal(1, 3)}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def rewrite_header(path, **changes):
    with safetensors.safe_open(path, "np") as file:
        header = json.loads(file.metadata()["funcrnn"])
    arrays = {name: array.copy() for name, array in safetensors.numpy.load_file(path).items()}
    safetensors.numpy.save_file(arrays, path, {"funcrnn": json.dumps(header | changes)})


def test_every_part_comes_back_as_it_was(path):
    parts = {
        "opt_state": optax.chain(optax.clip(1.0), optax.adam(0.1), fr.rmsprop(0.1, momentum=0.5)).init(PARAMS),
        "state": [fr.LSTMState(normal(2, 1, 3), normal(3, 1, 3)), None, (), {3: normal(4, 0), 10: np.ones((3, 2)).T}],
        "position": {"epoch": 2, "offset": 2**40},
        "metadata": {"alphabet": "é\n"},
    }
    key = jax.random.split(jax.random.key(5, impl="rbg"))
    fr.save(path, PARAMS, key=key, **parts)
    saved = fr.load(path)
    assert (saved.key == key).all()
    for name, part in {"params": PARAMS, **parts}.items():
        assert jax.tree.structure(getattr(saved, name)) == jax.tree.structure(part)
        chex.assert_trees_all_equal(getattr(saved, name), part)


@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.int64, jnp.float8_e4m3fn, jnp.bfloat16, np.float16, np.float64, np.complex128]
)
def test_dtypes_keep_their_bits(path, dtype):
    params = [np.asarray(np.pi).astype(dtype), (np.arange(6).reshape(2, 3) / 3).astype(dtype).T]
    fr.save(path, params)
    for got, want in zip(fr.load(path).params, params, strict=True):
        assert (got.dtype, got.shape, np.asarray(got).tobytes()) == (want.dtype, want.shape, want.tobytes())


def test_names_with_slashes_do_not_collide(path):
    params = {"a/b": 1.0, "a": {"b": 2.0}, "a%2Fb": 3.0}
    fr.save(path, params)
    assert fr.load(path).params == params


def test_five_steps_saved_and_five_more_are_ten(path):
    config = fr.RMSPropConfig(optax.linear_schedule(0.1, 0.01, 10), momentum=0.9, centered=True)

    @jax.jit
    def five(params, state):
        return jax.lax.fori_loop(0, 5, lambda _, c: fr.rmsprop_step(config, c[0], c[0], c[1]), (params, state))

    params, state = five(PARAMS, fr.rmsprop_init(config, PARAMS))
    fr.save(path, params, opt_state=state)
    chex.assert_trees_all_equal(five(*fr.load(path)[:2]), five(params, state))


def test_other_containers_come_back_given_a_template(path):
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    with pytest.raises(TypeError, match=r"params/activation is a .*eqx.filter"):
        fr.save(path, model)
    arrays = eqx.filter(model, eqx.is_array)
    fr.save(path, arrays)
    assert eqx.tree_equal(fr.load(path, jax.eval_shape(lambda: arrays)).params, arrays)
    np.testing.assert_array_equal(fr.load(path).params["layers"][1]["bias"], model.layers[1].bias)


def test_a_named_tuple_that_cannot_be_found_keeps_its_fields(path):
    fr.save(path, collections.namedtuple("Local", "z a")(1, 2))
    assert fr.load(path).params._asdict() == {"z": 1, "a": 2}


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"lstm_0": {"w": jnp.ones((3, 2)), "b": jnp.ones(3)}}, r"lstm_0/w is float32\[2, 3\], where float32\[3, 2\]"),
        (jax.tree.map(lambda p: p.astype(jnp.bfloat16), PARAMS), "params/lstm_0/b is float32.* where bfloat16"),
        ({"gru_0": PARAMS["lstm_0"]}, "no params/gru_0/b, but has params/lstm_0/b"),
        ({"lstm_0": {"b": jnp.ones(3)}}, "has params/lstm_0/w, which is not expected"),
    ],
)
def test_a_mismatch_names_the_path(path, like, message):
    fr.save(path, PARAMS)
    with pytest.raises(ValueError, match=message):
        fr.load(path, like)


def test_a_write_that_fails_halfway_leaves_the_earlier_file_whole(path):
    resource = pytest.importorskip("resource")
    fr.save(path, PARAMS)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"too large.*model\.safetensors"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
        try:
            fr.save(path, np.ones(1_000_000, np.float32))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    chex.assert_trees_all_equal(fr.load(path).params, PARAMS)
    assert os.listdir(path.parent) == [path.name]


def test_saving_goes_through_a_link_and_keeps_the_mode(path):
    fr.save(path, 1.0)
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    fr.save(link, 2.0)
    assert link.is_symlink() and fr.load(path).params == 2 and path.stat().st_mode & 0o777 == 0o600


def test_every_truncation_and_a_changed_value_are_refused(path):
    fr.save(path, PARAMS)
    whole = path.read_bytes()
    for content in [whole[:size] for size in range(1, len(whole))] + [whole[:-1] + bytes([whole[-1] ^ 1])]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            fr.load(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(b"PK\x03\x04 and the rest of a zip"), "not a safetensors file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: safetensors.numpy.save_file({"w": np.ones(2)}, path), "not written by funcrnn"),
        (lambda path: rewrite_header(path, format=4), "format 4, and this funcrnn reads up to 3"),
        (lambda path: rewrite_header(path, format=None), "no format version"),
        (lambda path: rewrite_header(path, trees={"params": {"kind": "array"}}), "damaged"),
    ],
)
def test_a_file_that_is_not_ours_is_named_for_what_it_is(path, spoil, message):
    fr.save(path, PARAMS)
    spoil(path)
    with pytest.raises(ValueError, match=message):
        fr.load(path)


def test_bad_arguments_write_nothing(path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        fr.save(path / "below", PARAMS)
    with pytest.raises(TypeError, match="plain JSON values; got a set"):
        fr.save(path, PARAMS, metadata={1})
    assert not os.listdir(path.parent)


def test_no_changed_bit_of_the_header_changes_what_is_loaded(path):
    fr.save(path, {"w": np.ones((2, 3), np.float32), "n": np.uint8([1])}, position=17, metadata={"rate": 0.5})
    whole, saved = path.read_bytes(), repr(tuple(fr.load(path)))
    swaps = [(b'"F32"', b'"I32"'), (b"[2,3]", b"[3,2]"), (b'format\\": 3', b'format\\": 1')]
    flips = [whole[:i] + bytes([whole[i] ^ 1 << i % 7]) + whole[i + 1 :] for i in range(len(whole))]
    for content in [whole.replace(*swap) for swap in swaps]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="header does not match its checksum"):
            fr.load(path)
    for content in flips:
        path.write_bytes(content)
        with contextlib.suppress(ValueError):
            assert repr(tuple(fr.load(path))) == saved


def test_a_further_field_is_ignored_but_covered_by_the_checksum_as_documented(path):
    fr.save(path, np.ones(2, np.float32))
    with safetensors.safe_open(path, "np") as file:
        fields = json.loads(file.metadata()["funcrnn"]) | {"model": {"size": 2}}
    del fields["header_crc32"]
    crc = zlib.crc32(json.dumps([fields, [["params", "float32", [2]]]]).encode())
    rewrite_header(path, model={"size": 2}, header_crc32=crc)
    assert fr.load(path).params.tolist() == [1, 1]
    rewrite_header(path, model={"size": 3})
    with pytest.raises(ValueError, match="checksum"):
        fr.load(path)


@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT + 1))
def test_each_format_opens_whole(version):
    file = pathlib.Path(__file__).with_name(f"format_{version}.safetensors")
    with safetensors.safe_open(file, "np") as raw:
        assert json.loads(raw.metadata()["funcrnn"])["format"] == version
    (saved, history, _), tensors = checkpoint.read(file), safetensors.numpy.load_file(file)
    assert type(saved.opt_state) is fr.RMSPropState and type(saved.state["lstm_0"]) is fr.LSTMState
    assert saved.position["step"] == 300 and saved.metadata["recipe"]["hidden"] == 8
    assert len(jax.tree.leaves((saved._replace(position=None, metadata=None), history))) == len(tensors)
    np.testing.assert_array_equal(saved.params["lstm_0"]["u"], tensors["params/lstm_0/u"])


def test_our_named_tuples_come_back_though_their_modules_have_moved():
    saved = fr.load(pathlib.Path(__file__).with_name("format_2_named_tuples.safetensors")).params
    assert (type(saved["batch"]), type(saved["checkpoint"])) == (fr.Batch, fr.Checkpoint)
    assert saved["batch"].data.tolist() == [[5, 6], [7, 0]] and saved["checkpoint"].result.tolist() == [2]
