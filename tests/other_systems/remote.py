"""The native library of another system, called from this one. host.c is the other end."""

import ctypes
import functools
import os
import subprocess
import threading

import jax
import numpy as np
import pytest

_FUNCTION, _HANDLER = range(2)
# The numbers that XLA's interface gives to kinds of attribute, and to types.
_ARRAY, _SCALAR, _STRING = 1, 3, 4
_IN_ORDER = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_TYPES = {name: i for i, name in enumerate(_IN_ORDER.split(), 1)} | {"complex64": 15, "bfloat16": 16, "complex128": 18}


class RemoteLibrary:
    """Stands in for a `ctypes.CDLL`, and with `ffi_call` for XLA's calls into it."""

    def __init__(self, system):
        self.calls, self._system = 0, system
        library = system.built_library()
        self._command = [*system.emulator, system.built_host(), system.path(library)]
        self._lock = threading.RLock()
        self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self):
        self._process.communicate(timeout=60)

    def __getattr__(self, name):
        def function(*arguments):
            return self._call(name, function.restype, arguments)

        function.restype = ctypes.c_int
        setattr(self, name, function)
        return function

    def funcrnn_set_library_folder(self, folder):
        self._call("funcrnn_set_library_folder", None, [os.fsencode(self._system.path(os.fsdecode(folder)))])

    def funcrnn_release_library(self, held):
        """The garbage collector may call this in the middle of another message, so nothing is sent."""

    def funcrnn_set_handler(self, number, address):
        pytest.skip("it calls LAPACK or Python, which are not in the emulator")

    def _call(self, name, result_type, arguments):
        message = [_FUNCTION, name.encode(), result_type is ctypes.c_char_p, len(arguments)]
        for argument in arguments:
            is_blob = isinstance(argument, bytes | ctypes.Array)
            message += [is_blob, bytes(argument) if is_blob else getattr(argument, "value", argument)]
        with self._lock:
            self._send(message)
            result = (self._blob() or None) if result_type is ctypes.c_char_p else self._number()
            for argument in arguments:
                changed = self._blob()
                if isinstance(argument, ctypes.Array):
                    ctypes.memmove(argument, changed, len(changed))
        return ctypes.c_int(result).value if result_type is ctypes.c_int else result

    def ffi_call(self, symbol, result_types, input_output_aliases=None, vmap_method=None, **_):
        types, structure = jax.tree.flatten(result_types)
        aliases = {result: argument for argument, result in (input_output_aliases or {}).items()}

        def call(*operands, **attributes):
            # As bytes, because a callback on another thread would narrow 64-bit types.
            given = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
            run = functools.partial(self._handle, symbol, attributes, given, types, aliases)
            sizes = [jax.ShapeDtypeStruct((own.size * own.dtype.itemsize,), np.uint8) for own in types]
            sent = [operand.ravel().view(np.uint8) for operand in operands]
            received = jax.pure_callback(run, sizes, *sent, vmap_method=vmap_method)
            arrays = (data.view(own.dtype).reshape(own.shape) for data, own in zip(received, types, strict=True))
            return structure.unflatten(arrays)

        return call

    def _handle(self, symbol, attributes, given, types, aliases, *operands):
        message = [_HANDLER, symbol.encode(), len(attributes)]
        for name, value in sorted(attributes.items()):
            message += [name.encode(), *_attribute(value)]
        message += [len(operands), len(types)]
        for own, operand in zip(given, operands, strict=True):
            message += [*_buffer(own), -1, np.asarray(operand).tobytes()]
        for index, result in enumerate(types):
            message += [*_buffer(result), aliases.get(index, -1)]
        with self._lock:
            self.calls += 1
            self._send(message)
            error = self._blob()
            results = [np.frombuffer(self._blob(), np.uint8) for _ in types]
        if error:
            raise RuntimeError(error.decode())
        return results

    def _send(self, message):
        for part in message:
            is_blob = isinstance(part, bytes)
            self._process.stdin.write(np.int64(len(part)).tobytes() + part if is_blob else np.int64(part).tobytes())
        self._process.stdin.flush()

    def _number(self):
        if not (word := self._process.stdout.read(8)):
            raise RuntimeError(f"The emulated program ended with status {self._process.wait()}.")
        return int.from_bytes(word, "little", signed=True)

    def _blob(self):
        return self._process.stdout.read(self._number())


def _attribute(value):
    if isinstance(value, str):
        return _STRING, 0, 0, value.encode()
    array = np.asarray(value)
    return _ARRAY if array.ndim else _SCALAR, _TYPES[array.dtype.name], array.size, array.tobytes()


def _buffer(array):
    return _TYPES[array.dtype.name], np.array(array.shape, np.int64).tobytes(), array.size * array.dtype.itemsize
