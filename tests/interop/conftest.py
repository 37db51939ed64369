import pathlib

import pytest


@pytest.fixture(autouse=True)
def no_file_named_after_a_buffer():
    """TorchScript's `save` method takes `str` of whatever it is given, so a buffer becomes a file in this folder."""
    yield
    assert not list(pathlib.Path().glob("<_io.*"))


def pytest_collection_modifyitems(items):
    """Many of these tests load weights alone. `test_load.py` checks the warning."""
    for item in items:
        if item.path.is_relative_to(pathlib.Path(__file__).parent):
            item.add_marker(pytest.mark.filterwarnings("ignore:the weights do not record every setting"))
