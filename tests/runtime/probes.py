"""Small kernels that each exercise one thing, and a way to run them on any device."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from host import Guarded
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.structs import Pointer, layout_of
from moe_quant_plugin.runtime.device import Device

HERE = Path(__file__).resolve().parent


@dataclass
class ProbeParams:
    """The Params of every probe."""

    input: Pointer
    out: Pointer


def pack(source: int, result: int) -> bytes:
    return layout_of(ProbeParams).pack(ProbeParams(source, result))


def probe(body: str, threads: int = 32, shared_bytes: int = 0, header: str = "primitives.cuh") -> Kernel:
    """The kernel for a struct of `header`, which is in this folder."""
    return Kernel(
        name="probe_" + re.sub(r"\W+", "_", body).strip("_"),
        header=str(HERE / header),
        body=body,
        threads=threads,
        params=layout_of(ProbeParams),
        shared_bytes=shared_bytes,
    )


def run(device: Device, kernel: Kernel, given: Tensor, like: Tensor, grid: tuple[int, int, int] = (1, 1, 1)) -> Tensor:
    """What the kernel writes into a tensor of the shape and type of `like`, whose bytes start as 0xFF."""
    guarded = Guarded(device)
    source, result = guarded.copy(given), guarded.empty(tuple(like.shape), like.dtype)
    guarded.load([kernel])
    guarded.launch(kernel, grid, pack(source.data_ptr(), result.data_ptr()))
    guarded.check_guards()
    return result.cpu()


def random_words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, generator=torch.Generator().manual_seed(0)).int()
