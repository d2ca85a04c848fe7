"""The job that measures the card's limits: how fast it reads, and how fast it multiplies."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.meter import Meter
from moe_quant_plugin.cli.compare.workers import Results
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.structs import Pointer, layout_of
from moe_quant_plugin.runtime.device import Device


@dataclass
class ReadParams:
    """Read::Params in read.cuh."""

    data: Pointer


HEADER = Path(__file__).resolve().with_name("read.cuh")
READ = Kernel(
    name="floor_read", header=str(HEADER), body="Read", threads=256, params=layout_of(ReadParams), shared_bytes=16 << 10
)


def read(device: Device, data: Tensor) -> None:
    device.launch(READ, (data.nbytes // READ.shared_bytes, 1, 1), READ.params.pack(ReadParams(data.data_ptr())))


def measure_floor(meter: Meter | None = None, data_bytes: int = 512 << 20, side: int = 8192) -> Iterator[Results]:
    """Fits a line through short and long reads that miss L2, and times cuBLAS on random square matrices."""
    meter = meter or Meter()
    data = torch.randint(256, (data_bytes,), dtype=torch.uint8, device=meter.device)
    a, b = torch.randn(2, side, side, dtype=meter.dtype(), device=meter.device)
    device = meter.runtime()
    device.load([READ])
    read(device, data)
    meter.synchronize()
    yield {"card": meter.card()}

    short, long = data_bytes // 64, data_bytes // 4
    short_us, long_us = (
        meter.graph_microseconds([functools.partial(read, device, part) for part in data.split(size)])
        for size in (short, long)
    )
    bytes_per_us = (long - short) / (long_us - short_us)
    results = {"launch_us": round(short_us - short / bytes_per_us, 2), "read_tb_per_s": round(bytes_per_us / 1e6, 3)}

    products = {"bf16" if a.dtype is torch.bfloat16 else "fp16": functools.partial(torch.mm, a, b.T)}
    if meter.has_fp8():
        a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        one = torch.ones((), dtype=torch.float32, device=meter.device)
        products["fp8"] = functools.partial(torch._scaled_mm, a8, b8.T, one, one, out_dtype=torch.bfloat16)
    for name, product in products.items():
        product()
        results[f"{name}_tflops"] = round(2 * side**3 / meter.graph_microseconds([product]) / 1e6, 1)
    yield results
