"""Finds an array's memory, by whichever protocol it speaks."""

from contextlib import suppress
from typing import Any

from ._errors import ArgumentError
from ._native import Memory, read_dlpack

Buffer = Any
"""An object with the buffer protocol, DLPack, or NumPy's or CUDA's array interface."""

KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
DLPACK_CUDA, DLPACK_CUDA_MANAGED = 2, 13
# The number of the stream on which our calls run, in DLPack and in CUDA's array interface.
LEGACY_DEFAULT_STREAM = 1


def memory_of(array: Buffer) -> Memory:
    try:
        return Memory(array)
    except ArgumentError:
        raise
    except (TypeError, ValueError, BufferError):
        # It has no buffer, or a type for which that has no format, such as bfloat16 or a date.
        if hasattr(array, "__array_interface__"):
            return described(array, array.__array_interface__, is_on_gpu=False)
        if hasattr(array, "__dlpack__"):
            return exported(array)
        if hasattr(array, "__cuda_array_interface__"):
            return described(array, array.__cuda_array_interface__, is_on_gpu=True)
        raise


def described(array: Buffer, interface: dict[str, Any], is_on_gpu: bool) -> Memory:
    code, dtype = interface["typestr"], getattr(array, "dtype", None)
    if code[1] == "O" or getattr(dtype, "hasobject", False):
        raise ArgumentError("a buffer holds Python objects, which mean nothing to another rank")
    if interface.get("mask") is not None or not isinstance(interface.get("data"), tuple):
        raise ArgumentError(f"a {type(array).__name__} has a mask, or tells no address")
    size = int(getattr(dtype, "itemsize", None) or code[2:].partition("[")[0])
    if dtype is not None:
        name = str(dtype)
    elif code[0] != ">" and code[1] in KINDS:
        name = f"{KINDS[code[1]]}{8 * size}"
    else:
        name = "bool" if code[1] == "b" else code
    address, is_read_only = interface["data"]
    stream = interface.get("stream")
    other_stream = None if stream == LEGACY_DEFAULT_STREAM else stream
    gpu = Memory.find_gpu(address, other_stream) if is_on_gpu else None
    shape, strides = interface["shape"], interface.get("strides")
    # That of a NumPy scalar describes a copy, which only it keeps.
    is_read_only |= "__ref" in interface
    return Memory.at((array, interface), address, shape, strides, (size, name), is_read_only, gpu)


def exported(array: Buffer) -> Memory:
    is_on_gpu = array.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_CUDA_MANAGED)
    stream = {"stream": LEGACY_DEFAULT_STREAM} if is_on_gpu else {}
    try:
        capsule = array.__dlpack__(**stream, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(**stream)
    is_writable = None
    if is_on_gpu:
        with suppress(AttributeError, KeyError, RuntimeError, TypeError):
            is_writable = not array.__cuda_array_interface__["data"][1]
    return read_dlpack(capsule, is_writable)
