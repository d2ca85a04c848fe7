"""What the ops ask of a device."""

from collections.abc import Iterable
from typing import Protocol

import torch

from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.kernel import Kernel


class Device(Protocol):
    """Somewhere kernels run: a GPU or, in the tests, the host build of the kernels."""

    card: Card

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Make these kernels launchable, compiling in parallel those that no cache holds."""

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], params: bytes) -> None:
        """Queue a loaded kernel on torch's current stream. `params` comes from `kernel.params.pack`.

        From sm90 the launch uses PDL, so every kernel must follow the rules in csrc/ptx/pdl.cuh.
        """

    def tensor_map(self, address: int, rows: int, columns: int, row_bytes: int, box_rows: int) -> bytes:
        """The TensorMap of csrc/ptx/tma.cuh, for TMA loads of `box_rows` rows from a matrix of 16-bit values."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Uninitialized memory for outputs and workspaces."""
