"""Describes a call of one of XLA's own FFI handlers, for `native/handlers.cc` to make from inside a loop.

JAX reaches LAPACK and Python through such handlers. Calling the very same ones gives its signs of eigenvectors,
whichever LAPACK it was built with, and lets a callback use JAX just as it may in `lax.scan`.
"""

from __future__ import annotations

import ctypes
import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxlib import xla_client

from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.runtime import installed

# XLA_FFI_DataType, which is part of XLA's stable interface.
_TYPES = {"bool": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint8": 6, "uint16": 7, "uint32": 8, "uint64": 9}
_TYPES |= {"float32": 11, "float64": 12, "complex64": 15, "complex128": 18}
_LONGEST_NAME = 16


def settings_of(
    handler: str, arguments: Sequence[Any], results: Sequence[Any], attributes: Mapping[str, Any], count: int = 1
) -> tuple[int, ...]:
    """The settings of a `Call` that runs a handler on each of `count` sets of arrays, which lie one after another.

    `arguments` and `results` have the shapes and types of one set. `attributes` are NumPy's integers and booleans.
    """
    words = [_number_of(handler), count, len(arguments), len(results), len(attributes)]
    for array in (*arguments, *results):
        words += [_TYPES[array.dtype.name], math.prod(array.shape) * array.dtype.itemsize, len(array.shape)]
        words += array.shape
    for name, value in sorted(attributes.items()):  # XLA's handlers expect this order
        letters = np.frombuffer(name.encode().ljust(_LONGEST_NAME), np.int64)
        words += [_TYPES[value.dtype.name], int(value), len(name), *letters.tolist()]
    return tuple(words)


@functools.cache
def _number_of(handler: str) -> int:
    """Tells the native library where the handler is. The number is the same in any process, so code can be cached."""
    jax.devices()  # JAX registers its handlers only when it starts its backends.
    stages = xla_client.custom_call_targets("cpu").get(handler)
    if not isinstance(stages, dict):
        raise Unfit(f"this version of JAX does not offer its routine {handler}")
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = address_in(("PyCapsule_GetPointer", ctypes.pythonapi))(stages["execute"], None)
    number = zlib.crc32(handler.encode())
    _library().funcrnn_set_handler(ctypes.c_int64(number), ctypes.c_void_p(address))
    return number


@functools.cache
def fence() -> str:
    """The name of a handler that sets its first result to 0. XLA does not know that it ignores its operands."""
    jax.ffi.register_ffi_target("funcrnn_fence", jax.ffi.pycapsule(_library().funcrnn_fence), platform="cpu")
    return "funcrnn_fence"


def _library() -> ctypes.CDLL:
    library = installed.register("cpu")
    if isinstance(library, str):
        raise Unfit(library)
    return library
