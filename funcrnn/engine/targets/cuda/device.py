"""What the plan needs to know about the GPU."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

import jax

from funcrnn.engine.program.unfit import Unfit

# Values of the driver's CUdevice_attribute.
_PROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97


class Device(NamedTuple):
    architecture: int
    """80 for an A100, 90 for an H100."""
    processors: int
    shared_bytes: int
    """The most that one block may have."""

    @property
    def largest_cluster(self) -> int:
        """Eight blocks are promised wherever there are clusters; a whole H100 takes sixteen."""
        if self.architecture < 90:
            return 1
        return 16 if self.architecture == 90 and self.processors >= 128 else 8 if self.processors >= 64 else 2


A100 = Device(80, 108, 163 << 10)
H100 = Device(90, 132, 227 << 10)


@functools.cache
def local_device() -> Device:
    """The kind of GPU that this process has.

    Raises:
        Unfit: if there is none, or they differ, or it is too old.
    """
    try:
        ordinals = [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
        driver = ctypes.CDLL("libcuda.so.1")
    except (RuntimeError, OSError) as error:
        raise Unfit("this process has no NVIDIA GPU to compile the kernel for") from error
    kinds = {_describe(driver, ordinal) for ordinal in ordinals}
    if len(kinds) > 1:
        raise Unfit("this process has GPUs of several kinds")
    (device,) = kinds
    if device.architecture < 80:
        raise Unfit(f"the kernel needs compute capability 8.0 or more, and this GPU has {device.architecture / 10}")
    return device


def _describe(driver: ctypes.CDLL, ordinal: int) -> Device:
    def attribute(which: int) -> int:
        handle, value = ctypes.c_int(), ctypes.c_int()
        error = driver.cuDeviceGet(ctypes.byref(handle), ordinal)
        if error := error or driver.cuDeviceGetAttribute(ctypes.byref(value), which, handle):
            raise Unfit(f"the CUDA driver does not describe GPU {ordinal} (error {error})")
        return value.value

    return Device(10 * attribute(_MAJOR) + attribute(_MINOR), attribute(_PROCESSORS), attribute(_SHARED_BYTES))
