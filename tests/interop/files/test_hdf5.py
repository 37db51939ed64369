import io

import h5py
import numpy as np
import pytest

import funcrnn as fr
from tests.interop.helpers import assert_refused, written

WEIGHTS = dict(zip(("kernel:0", "recurrent_kernel:0"), np.random.default_rng(0).normal(size=(2, 3, 3)), strict=True))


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


def test_a_text_attribute_of_a_damaged_type_is_not_read(path):
    content = bytearray(keras_file())
    content[content.index(b"\x19\x01", content.index(b"layer_names")) + 1] = 0x0F  # neither a string nor a sequence
    assert_refused(written(path, bytes(content)), "damaged")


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
