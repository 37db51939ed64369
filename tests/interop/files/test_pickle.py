import collections
import copyreg
import io
import pathlib
import pickle
import sys

import pytest

from funcrnn.interop.files.pickle import unpickle
from tests.interop.helpers import Calls


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_call_becomes_a_record_of_it(protocol, tmp_path):
    value = [Calls(pathlib.Path.touch, tmp_path / "mark"), collections.OrderedDict(a=1), collections.deque([1]), {2}]
    stream = io.BytesIO(pickle.dumps(value, protocol) + b"next")
    (_, ordered, *_), _ = unpickle(stream)
    assert (ordered.name, ordered.items, stream.read()) == ("collections.OrderedDict", {"a": 1}, b"next")
    assert not (tmp_path / "mark").exists()


def test_a_module_that_a_pickle_names_is_not_imported():
    assert unpickle(io.BytesIO(b"cthis\ns\n(tR."))[0].name == "this.s"
    assert "this" not in sys.modules


def test_an_extension_code_cannot_reach_a_class_that_python_has_cached():
    copyreg.add_extension("collections", "Counter", 240)
    try:
        data = pickle.dumps(collections.Counter)
        assert pickle.loads(data) is collections.Counter
        with pytest.raises(pickle.UnpicklingError, match="EXT1"):
            unpickle(io.BytesIO(data))
    finally:
        copyreg.remove_extension("collections", "Counter", 240)


def test_a_damaged_memo_index_allocates_nothing():
    with pytest.raises(pickle.UnpicklingError, match="LONG_BINPUT"):
        unpickle(io.BytesIO(b"Nr\xff\xff\xff\x00."))
