"""A device that runs kernels on the CPU."""

import ctypes
import functools
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from host.build import build_kernel, build_machine
from host.sanitizer import UNDER_SANITIZER
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.runtime.gpu import not_loaded, require_fit, wrong_params

H100 = Card(arch=90, sms=132, shared_per_block=232448, shared_per_sm=233472)
GRID_LIMITS = (2**31 - 1, 65535, 65535)


class KernelFault(RuntimeError):
    """A kernel did something that is an error, or a matter of luck, on a GPU."""


class HostDevice:
    """A `Device` over CPU tensors. A launch returns when the kernel has finished.

    `seed` decides the order of blocks, warps and lanes. It advances with each launch, so a repeat takes another order.
    """

    def __init__(
        self, card: Card = H100, sanitize: bool = UNDER_SANITIZER, seed: int = 0, portable_fibers: bool = False
    ) -> None:
        if sanitize and not UNDER_SANITIZER:
            raise RuntimeError("AddressSanitizer must be loaded as Python starts. Run this through host.run_sanitized.")
        self.card = card
        self.sanitize = sanitize
        self.seed = seed
        self._portable_fibers = portable_fibers
        self._loaded: dict[str, Kernel] = {}

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Compiles nothing: a test launches few of the kernels that a layer loads."""
        for kernel in kernels:
            require_fit(kernel, self.card)
            if not 1 <= kernel.threads <= 1024:
                raise ValueError(f"{kernel.name} has {kernel.threads} threads, and a block has 1 to 1024.")
            if self._loaded.setdefault(kernel.name, kernel) != kernel:
                raise ValueError(f"Two different kernels are named {kernel.name}. A GPU would run the first for both.")

    def build(self, kernels: Iterable[Kernel]) -> None:
        """Compiles now, two at a time, what their first launches would compile one by one."""
        machine = self._machine()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda kernel: _entry(kernel, self.card.arch, machine, self.sanitize), kernels))

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], params: bytes) -> None:
        if kernel.name not in self._loaded:
            raise not_loaded(kernel)
        if len(params) != kernel.params.size:
            raise wrong_params(kernel, params)
        if not all(1 <= size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
            raise KernelFault(f"{kernel.name}: grid {grid} is outside (1, 1, 1) to {GRID_LIMITS}")
        machine = self._machine()
        entry = _entry(kernel, self.card.arch, machine, self.sanitize)
        seed, self.seed = self.seed, self.seed + 1
        if fault := _open_machine(machine).mq_launch(entry, params, *grid, kernel.threads, kernel.shared_bytes, seed):
            raise KernelFault(f"{kernel.name}, seed {seed}: {fault.decode()}")

    def tensor_map(self, address: int, rows: int, columns: int, row_bytes: int, box_rows: int) -> bytes:
        """Refuses what the driver would."""
        if address % 16 or row_bytes % 16 or not (0 < 2 * columns <= row_bytes and rows > 0 and 0 < box_rows <= 256):
            raise KernelFault(f"no map has {rows} x {columns} values at {address:#x}, in rows of {row_bytes} bytes")
        return struct.pack("P4q88x", address, rows, columns, row_bytes, box_rows)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Filled with 0xFF bytes, which are NaN or -1."""
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    def _machine(self) -> Path:
        return build_machine(self.sanitize, self._portable_fibers)


class OverlappingDevice(HostDevice):
    """A host device on which, until a block's `pdl_wait`, memory is as it was before the previous kernel ran.

    For the first launch, and for a tensor that is new, that is the 0xFF bytes of `empty`: the previous kernel may have
    written any input. The first thread that waits restores memory for its whole block. What a block wrote before its
    `pdl_publish` is never hidden.
    """

    def __init__(self, card: Card = H100) -> None:
        super().__init__(card)
        self.sees_published = True
        self._memory: list[tuple[torch.Tensor, torch.Tensor]] = []  # each allocation, and its bytes one launch ago

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = super().empty(shape, dtype)
        memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._memory.append((memory, memory.clone()))
        return tensor

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], params: bytes) -> None:
        addresses = torch.cat([now.data_ptr() + (now != old).nonzero().flatten() for now, old in self._memory])
        stale = torch.cat([old[now != old] for now, old in self._memory])
        self._memory = [(now, now.clone()) for now, _ in self._memory]
        watched = torch.tensor([(now.data_ptr(), old.data_ptr(), len(now)) for now, old in self._memory])
        machine = _open_machine(self._machine())
        machine.mq_set_stale_bytes(addresses.data_ptr(), stale.data_ptr(), len(stale))
        machine.mq_watch(watched.data_ptr(), len(watched) * self.sees_published)
        try:
            super().launch(kernel, grid, params)
        finally:
            machine.mq_set_stale_bytes(None, None, 0)
            machine.mq_watch(None, 0)


@functools.cache
def _open_machine(path: Path) -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(path))  # holds the GIL, since the machine's state is global
    library.mq_launch.argtypes = [ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_uint] * 6]
    library.mq_launch.restype = ctypes.c_char_p
    library.mq_set_stale_bytes.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    library.mq_watch.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


@functools.cache
def _entry(kernel: Kernel, arch: int, machine: Path, sanitize: bool) -> ctypes.c_void_p:
    library = ctypes.CDLL(str(build_kernel(kernel, arch, machine, sanitize)))
    return ctypes.cast(library[kernel.name], ctypes.c_void_p)
