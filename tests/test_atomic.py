import os

import pytest

from funcrnn import atomic


@pytest.fixture
def file_that_is_open(tmp_path, monkeypatch):
    """As on Windows, it cannot be replaced at the first so many tries."""

    def make(tries):
        refusals, replace = iter(range(tries)), os.replace

        def refuse_at_first(*paths):
            if next(refusals, None) is not None:
                raise PermissionError(13, "Access is denied")
            replace(*paths)

        monkeypatch.setattr(os, "replace", refuse_at_first)
        monkeypatch.setattr(atomic, "_WAITS", (0, 0, 0))
        (tmp_path / "model").write_bytes(b"old")
        return tmp_path / "model"

    return make


def test_a_file_that_a_scanner_has_open_for_a_moment_is_replaced(file_that_is_open):
    atomic.write_atomically(path := file_that_is_open(tries=3), b"new")
    assert path.read_bytes() == b"new"


def test_a_file_that_stays_open_is_left_as_it_was(file_that_is_open):
    path = file_that_is_open(tries=4)
    with pytest.raises(PermissionError, match="model"):
        atomic.write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]
