import io
import struct
import zlib

import h5py
import numpy as np
import pytest

import funcrnn as fr
from tests.interop.helpers import assert_refused, written

WEIGHTS = dict(zip(("kernel:0", "recurrent_kernel:0"), np.random.default_rng(0).normal(size=(2, 3, 3)), strict=True))
HUGE = 0x4F000000


def keras_file(libver="earliest", track_order=False, **storage):
    with h5py.File(content := io.BytesIO(), "w", libver=libver, track_order=track_order) as file:
        file.attrs.update(
            {"layer_names": ["rnn"], "keras_version": "2.15.0", "nothing": h5py.Empty(h5py.string_dtype())}
        )
        layer = file.create_group("rnn")
        layer.attrs["weight_names"] = list(WEIGHTS)
        for name, array in WEIGHTS.items():
            layer.create_dataset(name, data=array, **storage)
    return content.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": (2, 2), "maxshape": (3, None), "compression": "gzip"},
    ],
)
@pytest.mark.parametrize("layout", [{}, {"libver": "v108", "track_order": True}, {"libver": "latest"}])
def test_every_way_to_store_an_array_gives_the_array(layout, storage, path):
    found = fr.interop.tensors(written(path, keras_file(**layout, **storage)))
    np.testing.assert_array_equal(list(found.values()), list(WEIGHTS.values()))


def first_text(content):
    """Where the length of the first text is kept: just before the address of its heap."""
    return content.index(struct.pack("<Q", content.index(b"GCOL"))) - 4


def first_chunk(content):
    with h5py.File(io.BytesIO(content)) as file:
        return content.index(struct.pack("<Q", file["rnn/kernel:0"].id.get_chunk_info(0).byte_offset)) - 32


SIZES = {
    "a text attribute": first_text,
    "a text attribute declares 3,976": lambda content: content.index(b"\x19\x01", content.index(b"layer_names")) + 12,
    "a heap of texts": lambda content: content.index(b"GCOL") + 8,
    "a list of names": lambda content: content.index(b"HEAP") + 8,
    "a header": lambda content: struct.unpack_from("<Q", content, 64)[0] + 8,
    "a header declares": lambda content: content.index(b"\x10\x00\x10\x00\x00\x00\x00\x00") + 16,
    "a chunk of 'rnn/kernel:0'": first_chunk,
}


@pytest.mark.parametrize("what", SIZES)
def test_a_size_is_refused_before_the_library_allocates_it(what, path):
    content = bytearray(keras_file(compression="gzip"))
    struct.pack_into("<I", content, SIZES[what](content), HUGE)
    assert_refused(written(path, bytes(content)), f"{what}.* in a file of {len(content):,}")


def test_a_chunk_may_not_inflate_past_its_shape(path):
    with h5py.File(written(path, keras_file(compression="gzip")), "r+") as file:
        file["rnn/kernel:0"].id.write_direct_chunk((0, 0), zlib.compress(bytes(1 << 20)))
    assert_refused(path, "unpacks past its 72 bytes")


def test_damage_that_would_hang_or_crash_the_library(path):
    content = bytearray(keras_file())
    struct.pack_into("<H6xQ", content, content.index(b"GCOL") + 16, 0, 0)
    assert_refused(written(path, bytes(content)), "heap that holds its names is damaged")

    content = bytearray(keras_file())
    content[content.index(b"\x19\x01", content.index(b"layer_names")) + 1] = 0x0F  # neither a string nor a sequence
    assert_refused(written(path, bytes(content)), "damaged")

    content = bytearray(keras_file())
    link = content.index(b"\x10\x00\x10\x00\x00\x00\x00\x00")
    struct.pack_into("<QQ", content, link + 8, link, 24)
    assert_refused(written(path, bytes(content)), "a chain of headers")

    content = bytearray(keras_file())
    gap, names = struct.unpack_from("<QQ", content, content.index(b"HEAP") + 16)
    struct.pack_into("<Q", content, names + gap, gap)
    assert_refused(written(path, bytes(content)), "a list of names is damaged")


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_fuzzed_file_loads_or_gets_one_line(libver, path):
    rng, sound, refusals = np.random.default_rng(0), np.frombuffer(keras_file(libver), np.uint8), []
    for _ in range(150):
        content = sound.copy()
        content[rng.choice(np.flatnonzero(sound), 2) + rng.integers(-1, 1, 2)] = rng.integers(256, size=2)
        try:
            fr.interop.load(written(path, content.tobytes()))
        except ValueError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < 150
    assert all(message.startswith(str(path)) and message.isprintable() for message in refusals)


@pytest.mark.parametrize("route", ["link", "storage", "virtual", "huge", "cycle"])
def test_hdf5_that_points_elsewhere_or_declares_too_much(route, path, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["data"] = np.ones((2, 2))
    with h5py.File(path, "w") as file:
        cell = file.create_group("layers/simple_rnn/cell/vars")
        cell["1"] = np.ones((2, 2))
        if route == "link":
            cell["0"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "data")
        elif route == "storage":
            cell.create_dataset("0", (2, 2), "f8", external=str(tmp_path / "other.h5"))
        elif route == "virtual":
            layout = h5py.VirtualLayout((2, 2), "f8")
            layout[...] = h5py.VirtualSource(str(tmp_path / "other.h5"), "data", (2, 2))
            cell.create_virtual_dataset("0", layout)
        elif route == "huge":
            cell.create_dataset("0", (10**12, 2), "f8", chunks=(2, 2))
        else:
            cell["0"] = cell
    messages = {"link": "a link to somewhere else", "huge": "passes the limit", "cycle": "deeper than the limit"}
    assert_refused(path, messages.get(route, "in another file"))
