"""The few parts of the CUDA driver API that we call, through ctypes.

A launch then passes one packed struct, where cuda-bindings would build and convert an object for each argument.
No function has `argtypes`, which would cost as much again: pass every pointer as bytes or as a ctypes object,
never as an int. The tests hold these layouts and constants to the toolkit's cuda.h.
"""

import ctypes
import struct

from moe_quant_plugin.kernels.structs import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES

LIBRARY = "libcuda.so.1"

# CUdevice_attribute
MULTIPROCESSOR_COUNT = 16
COMPUTE_CAPABILITY_MAJOR = 75
COMPUTE_CAPABILITY_MINOR = 76
MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81
MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97

# CUfunction_attribute
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
PREFERRED_SHARED_MEMORY_CARVEOUT = 9

# CUlaunchConfig: grid, block, shared bytes, stream, address of the attributes, their number.
LAUNCH_CONFIG = struct.Struct("3I3IIPPI0P")

# The CUlaunchAttribute for programmatic dependent launch (PDL): the id PROGRAMMATIC_STREAM_SERIALIZATION (6), and a
# union of 64 bytes that turns it on.
PDL_ATTRIBUTE = (ctypes.c_uint64 * 9).from_buffer_copy(struct.pack("i4xi60x", 6, 1))

_UINT16, _SWIZZLE_128B, _L2_128B = 1, 3, 2  # CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion


class DriverError(RuntimeError):
    """The CUDA driver is missing, or a call to it failed."""


class Driver:
    """The driver's library, initialized."""

    def __init__(self, path: str = LIBRARY) -> None:
        try:
            self.library = ctypes.CDLL(path)
        except OSError as error:
            raise DriverError(
                f"Cannot load the NVIDIA driver ({error}). Install it or, in a container, pass the GPU through."
            ) from error
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, function)(*arguments):
            raise self.error(function, status)

    def get_int(self, function: str, *arguments: object) -> int:
        """Calls a function that returns an int through its first argument."""
        result = ctypes.c_int()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value

    def get_handle(self, function: str, *arguments: object) -> ctypes.c_void_p:
        """Calls a function that returns a handle through its first argument."""
        result = ctypes.c_void_p()
        self.call(function, ctypes.byref(result), *arguments)
        return result

    def tensor_map(self, address: int, rows: int, columns: int, row_bytes: int, box_rows: int) -> bytes:
        """A CUtensorMap of 16-bit values: boxes of `box_rows` by 64, the 128-byte swizzle, and zeros out of bounds."""
        room = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
        start = -ctypes.addressof(room) % TENSOR_MAP_ALIGNMENT
        matrix = _UINT16, 2, ctypes.c_void_p(address), struct.pack("2Q", columns, rows), struct.pack("Q", row_bytes)
        box = struct.pack("2I", 64, box_rows), struct.pack("2I", 1, 1), 0, _SWIZZLE_128B, _L2_128B, 0
        self.call("cuTensorMapEncodeTiled", ctypes.byref(room, start), *matrix, *box)
        return room.raw[start : start + TENSOR_MAP_BYTES]

    def error(self, action: str, status: int) -> DriverError:
        name, meaning = ctypes.c_char_p(), ctypes.c_char_p()
        # For a status that the driver does not know, these fail and leave the pointers null.
        self.library.cuGetErrorName(status, ctypes.byref(name))
        self.library.cuGetErrorString(status, ctypes.byref(meaning))
        if name.value is None or meaning.value is None:
            return DriverError(f"{action} failed with CUDA error {status}")
        return DriverError(f"{action} failed with {name.value.decode()}: {meaning.value.decode()}")
