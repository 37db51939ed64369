import pathlib

import pytest


@pytest.fixture(autouse=True)
def no_file_named_after_a_buffer():
    """TorchScript's `save` method takes `str` of whatever it is given, so a buffer becomes a file in this folder."""
    yield
    assert not list(pathlib.Path().glob("<_io.*"))
