"""Makes a device's memory show reads before writes, and writes out of bounds."""

import math
import weakref
from collections.abc import Iterable

import torch

from host.sanitizer import UNDER_SANITIZER
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.runtime.device import Device

# AddressSanitizer watches the bytes around an allocation itself, for reads too. Guards would only hide them.
GUARD_BYTES = 0 if UNDER_SANITIZER else 4096
# Every other byte of a guard. With 0xFF between, that is NaN in FP16, BF16 and FP32, and a stray -1 still shows.
GUARD_MARK = 0xA5


class Guarded:
    """Wraps a `Device`, host or GPU. Its tensors start as 0xFF bytes and lie between guard bytes."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.card, self.tensor_map = device.card, device.tensor_map
        self._allocations: list[tuple[torch.Tensor, str, weakref.ref[torch.Tensor]]] = []

    def load(self, kernels: Iterable[Kernel]) -> None:
        self.device.load(kernels)

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], params: bytes) -> None:
        self.device.launch(kernel, grid, params)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return self.device.empty(shape, dtype)
        memory = self.device.empty((size + 2 * GUARD_BYTES,), torch.uint8).fill_(0xFF)
        for guard in _guards(memory):
            guard[::2].fill_(GUARD_MARK)
        tensor = memory[GUARD_BYTES : GUARD_BYTES + size].view(dtype).view(shape)
        self._allocations.append((memory, f"{dtype} tensor of shape {tuple(shape)}", weakref.ref(tensor)))
        return tensor

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous copy on this device, for an input: a read just outside it gives NaN."""
        return self.empty(tuple(tensor.shape), tensor.dtype).copy_(tensor)

    def check_guards(self) -> None:
        """Fails if anything wrote next to a tensor. Call it outside graph capture, and after a graph's first replay.

        Tensors that are no longer in use, and damaged ones, are checked this last time and then let go.
        """
        allocations, self._allocations, damage = self._allocations, [], []
        expected = torch.tensor([GUARD_MARK, 0xFF], dtype=torch.uint8, device="cpu").repeat(GUARD_BYTES // 2)
        for memory, description, tensor in allocations:
            before, after = (guard.cpu() != expected for guard in _guards(memory))
            if before.any():
                damage.append(f"{int(before.sum())} bytes were written before the start of a {description}")
            elif after.any():
                damage.append(f"{int(after.sum())} bytes were written past the end of a {description}")
            elif tensor() is not None:
                self._allocations.append((memory, description, tensor))
        if damage:
            raise AssertionError("; ".join(damage))


def _guards(memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return memory[:GUARD_BYTES], memory[len(memory) - GUARD_BYTES :]
