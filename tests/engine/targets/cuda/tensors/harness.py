"""Sends native loops to the GPU's kernels: on the GPU if there is one, and otherwise to the emulator."""

import contextlib
from unittest import mock

import jax

from funcrnn.engine import choose
from funcrnn.engine.targets import cuda
from funcrnn.engine.targets.cuda import launch, tensors
from funcrnn.engine.targets.cuda.device import H100, local_device
from tests.engine.targets.cuda.emulator import as_if_on_cuda, emulate_call


@contextlib.contextmanager
def general_kernels(*, blocks_only=False, shared_bytes=None):
    """Yields a list that gains each general kernel that is built. NVRTC compiles them all, even for the emulator."""
    emulated, kernels, build = jax.default_backend() != "gpu", [], tensors.built
    device = H100 if emulated else local_device()
    device = device._replace(shared_bytes=shared_bytes or device.shared_bytes)
    with contextlib.ExitStack() as patches:

        def patch(*arguments):
            patches.enter_context(mock.patch.object(*arguments))

        patch(tensors, "built", lambda program: kernels.append(build(program)) or kernels[-1])
        patch(tensors, "local_device", lambda: device)
        if blocks_only:
            patch(tensors.tasks, "_fits_a_thread", lambda _: False)
        if emulated:
            patch(choose, "Case", as_if_on_cuda)
            patch(cuda, "local_device", lambda: device)
            patch(launch, "call", emulate_call)
        patches.callback(jax.clear_caches)
        yield kernels
