"""Time torch FP16, W4A16 and W4A8-INT8 on per-channel GPTQ weights, in one process and without vLLM.

    python -m benchmarks.activations
    python -m benchmarks.activations --shapes 4096x4096 --rows 1 2048 --output try.json

It runs on any supported card. One that is newer than Turing also runs the Turing code, built for compute_75.
Each output is checked against an FP32 product, and a wrong one ends the run with exit status 1.
"""

import argparse
import dataclasses
import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import records, reference
from benchmarks.meter import Meter
from benchmarks.report.activations import NO_PDL, TORCH, TURING, W4A8, W4A8_MMA, W4A16, W4A16_MMA
from benchmarks.report.page import render
from benchmarks.weights import nibbles
from moe_quant_plugin import ops
from moe_quant_plugin.cli.compare.shapes import Linear, count_copies
from moe_quant_plugin.cli.compare.workers import Results
from moe_quant_plugin.kernels import cards, dispatch, specs
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.plans import GemmPlan
from moe_quant_plugin.ops import PackedMatrix, launches
from moe_quant_plugin.runtime.device import Device

SHAPES = ("1024x2048", "2048x1024", "2048x2048", "2048x4096", "4096x2048", "4096x4096", "2048x8192", "8192x2048")
M_VALUES = tuple(2**power for power in range(13))
DTYPE = torch.float16
ERROR_LIMITS = {"16bit": 0.005, "int8": 0.025}  # Quantizing normal activations to INT8 alone gives about 0.01.


class Weights(NamedTuple):
    """One random matrix: dequantized to FP32, and packed for each type of activations."""

    exact: Tensor
    packed: dict[str, PackedMatrix]


class Launch(NamedTuple):
    """The kernel behind one of the table's columns."""

    device: Device
    activations: str  # what its weights were packed for
    gemm: GemmPlan

    @property
    def kernels(self) -> list[Kernel]:
        return list(self.gemm.kernels)


def random_weights(shape: Linear, device: torch.device) -> Weights:
    codes = torch.randint(256, (1, shape.n, shape.k // 2), dtype=torch.uint8, device=device)
    scales = torch.empty(1, shape.n, 1, dtype=DTYPE, device=device).uniform_(2e-3, 4e-3)
    matrix = ops.QuantizedMatrix(weight_type=ops.WeightType.INT4, columns=shape.k, codes=codes, scales=scales)
    packed = {kind: ops.pack(matrix, DTYPE, activations=kind) for kind in ("16bit", "int8")}
    return Weights((nibbles(codes[0]).float() - 8) * scales[0].float(), packed)


def plan_build(device: Device, weights: Weights, m: int) -> dict[str, Launch]:
    card, plain, int8 = device.card, weights.packed["16bit"].layout, weights.packed["int8"].layout
    # Ada's tiles are those of a card without wgmma, and Hopper runs them as they are.
    mma_card = dataclasses.replace(card, arch=89) if cards.architecture(card.arch).has_wgmma else card
    return {
        W4A16: Launch(device, "16bit", dispatch.linear_plan(plain.key, card, m)),
        W4A8: Launch(device, "int8", dispatch.linear_plan(int8.key, card, m)),
        W4A16_MMA: Launch(device, "16bit", dispatch.best_gemm(plain, specs.LINEAR, mma_card, m)),
        W4A8_MMA: Launch(device, "int8", dispatch.best_gemm(int8, specs.LINEAR_INT8, mma_card, m)),
    }


def plan_cell(meter: Meter, weights: Weights, m: int) -> dict[str, Launch]:
    """A launch for each column of the table that this card can run, but for torch's."""
    native = meter.runtime()
    plan = plan_build(native, weights, m)
    if native.card.arch >= 90:
        plan[NO_PDL] = plan[W4A16]._replace(device=meter.runtime_without_pdl)
    if native.card.arch > 75:
        plan |= {TURING + name: launch for name, launch in plan_build(meter.runtime(75), weights, m).items()}
    return plan


def load_kernels(plans: Sequence[dict[str, Launch]]) -> None:
    """One parallel compilation for each build."""
    wanted: dict[Device, dict[str, Kernel]] = {}
    for plan in plans:
        for launch in plan.values():
            wanted.setdefault(launch.device, {}).update({kernel.name: kernel for kernel in launch.kernels})
    for device, found in wanted.items():
        device.load(found.values())


def rotation(tensor: Tensor, size: int) -> tuple[Tensor, ...]:
    """So many copies of a tensor that, with `size` bytes read for each, none is still in L2 at its next turn."""
    return tensor.expand(count_copies(size), *tensor.shape).contiguous().unbind()


def rotate_packed(packed: PackedMatrix) -> list[PackedMatrix]:
    copies = {name: rotation(tensor, packed.codes.nbytes) for name, tensor in packed.tensors().items()}
    return [
        PackedMatrix(packed.layout, **dict(zip(copies, tensors, strict=True)))
        for tensors in zip(*copies.values(), strict=True)
    ]


def measure_shape(meter: Meter, weights: Weights, plans: dict[int, dict[str, Launch]]) -> Iterator[Results]:
    dense = rotation(weights.exact.to(DTYPE), weights.exact.numel() * DTYPE.itemsize)
    packed = {kind: rotate_packed(matrix) for kind, matrix in weights.packed.items()}
    n, k = weights.exact.shape
    for m, plan in plans.items():
        x = torch.randn(m, k, dtype=DTYPE, device=meter.device)
        expected = x.float() @ weights.exact.T
        graphs: dict[object, Sequence[Callable[[], Tensor]]] = {
            TORCH: [functools.partial(torch.nn.functional.linear, x, w) for w in dense]
        }
        keys: dict[str, object] = {TORCH: TORCH}
        for column, (device, activations, gemm) in plan.items():
            keys[column] = device, gemm  # Columns that launch the same kernel in the same way share a graph.
            calls = [functools.partial(launches.linear, device, x, w, None, gemm) for w in packed[activations]]
            graphs.setdefault(keys[column], calls)
        errors = {}
        for column, key in keys.items():
            limit = ERROR_LIMITS["16bit" if column == TORCH else plan[column].activations]
            errors[column] = reference.check(graphs[key][-1](), expected, limit, f"{column} on {n}x{k} at M = {m}")
        times = dict(zip(graphs, meter.interleaved_microseconds(list(graphs.values())), strict=True))
        us = {column: round(times[key], 2) for column, key in keys.items()}
        yield {"shape": f"{n}x{k}", "rows": m, "us": us, "relative_errors": errors}


def parse_shape(text: str) -> Linear:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)) or int(match[2]) % 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape. Write NxK with an even K, such as 4096x2048.")
    return Linear(int(match[1]), int(match[2]))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.activations",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, shapes = parser.add_argument, list(map(parse_shape, SHAPES))
    add("--shapes", type=parse_shape, nargs="+", default=shapes, metavar="NxK", help=f"default: {' '.join(SHAPES)}")
    add("--rows", type=int, nargs="+", default=M_VALUES, help="values of M (default: 1 to 4096 in powers of two)")
    add("--output", type=Path, help="the JSON file to write (default: a new one in benchmarks/results/)")
    options = parser.parse_args(argv)
    if min(options.rows) <= 0:
        parser.error("--rows must be positive")
    return options


def main(argv: Sequence[str] | None = None, meter: Meter | None = None) -> None:
    options, began, meter = parse(argv), time.monotonic(), meter or Meter()
    run, output = records.new_run(options.output)
    run |= {"card": meter.card(), "activations": []}
    torch.manual_seed(0)
    matrices = [random_weights(shape, meter.device) for shape in dict.fromkeys(options.shapes)]
    plans = [{m: plan_cell(meter, weights, m) for m in options.rows} for weights in matrices]
    load_kernels([plan for by_m in plans for plan in by_m.values()])
    print(f"{time.monotonic() - began:4.0f} s  kernels ready; results in {output}", flush=True)
    for weights, by_m in zip(matrices, plans, strict=True):
        run["activations"] += measure_shape(meter, weights, by_m)
        run["seconds"] = round(time.monotonic() - began)
        records.save(run, output)
        print(f"{run['seconds']:4} s  {run['activations'][-1]['shape']} finished", flush=True)
    print(render([run]))


if __name__ == "__main__":
    main()
