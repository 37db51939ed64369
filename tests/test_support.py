"""The comparison that the other tests rely on can fail."""

import numpy as np
import pytest

from tests.support import assert_close


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1e-9], [2e-9]), ([1e-12], [0.0]), ([np.nan], [np.nan]), ([np.inf, 1], [np.inf, 2]), ([[1]], [1])],
)
def test_assert_close_tells_these_apart(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(np.array(actual), np.array(expected))


def test_each_leaf_has_its_own_scale():
    assert_close([1e3 + 1e-3, 1e-9 + 1e-15], [1e3, 1e-9])
    with pytest.raises(AssertionError):
        assert_close([1e3, 2e-9], [1e3, 1e-9])
