"""What the ops hand to the runtime, and what they ask of a device."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import torch


@dataclass(frozen=True)
class Kernel:
    """One instantiation of a kernel template in csrc/kernels/.

    `body` names a C++ type with a `Params` struct, `kThreads`, `kSharedBytes` and `run(params)`. The sizes
    that the host assumes are asserted in the generated source, so the two sides cannot drift apart.
    """

    name: str
    header: str
    body: str
    threads: int
    params_bytes: int
    shared_bytes: int = 0
    min_blocks: int = 1  # resident blocks an SM; caps the registers
    spare_bytes: int = field(default=0, compare=False)  # of shared memory, which a launch asks for and leaves unused

    def source(self) -> str:
        return (
            f'#include "{self.header}"\n'
            f"namespace {self.name}_ {{\n"
            f"using namespace mq;\n"
            f"using Body = {self.body};\n"
            f'static_assert(Body::kThreads == {self.threads}, "threads");\n'
            f'static_assert(Body::kSharedBytes == {self.shared_bytes}, "shared memory");\n'
            f'static_assert(sizeof(Body::Params) == {self.params_bytes}, "parameters");\n'
            f"}}\n"
            f"MQ_KERNEL({self.name}, {self.name}_::Body, {self.min_blocks})\n"
        )


@dataclass(frozen=True)
class Card:
    """The facts about a GPU that kernel choice depends on."""

    arch: int  # 90 for compute capability 9.0
    sms: int
    shared_per_block: int  # bytes, with the opt-in
    shared_per_sm: int


class Device(Protocol):
    """Somewhere kernels run: a GPU or, in the tests, the host build of the kernels."""

    card: Card

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Make these kernels launchable, compiling in parallel those that no cache holds."""

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], params: bytes) -> None:
        """Queue a loaded kernel on torch's current stream.

        From sm90 it may start before the previous kernel ends, so every kernel calls `wait_for_previous_kernel`.
        """

    def map_rows(self, address: int, rows: int, columns: int, row_bytes: int, tile_rows: int) -> bytes:
        """A RowMap of csrc/ptx/barriers.cuh, for a matrix of 16-bit values."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Uninitialized memory for outputs and scratch."""
