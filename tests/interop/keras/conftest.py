import keras
import numpy as np
import pytest


@pytest.fixture(scope="module", autouse=True)
def no_random_initialisers():
    """Each would be compiled for each shape, and then overwritten."""
    with pytest.MonkeyPatch.context() as patch:
        for initializer in (keras.initializers.Orthogonal, keras.initializers.GlorotUniform):
            patch.setattr(initializer, "__call__", lambda self, shape, dtype=None: np.zeros(shape, "float32"))
        yield
