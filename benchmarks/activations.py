"""Time torch FP16, W4A16 and W4A8-INT8 on per-channel GPTQ weights, in one process and without vLLM.

    python -m benchmarks.activations
    python -m benchmarks.activations --shapes 4096x4096 --rows 1 2048 --output try.json

It runs on any supported card. One that is newer than Turing also runs the Turing code, built for compute_75.
Each output is checked against torch's, and the exit status is 1 if any is wrong.
"""

import argparse
import dataclasses
import functools
import math
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.activations_report import NO_PDL, TORCH, TURING, W4A8, W4A8_MMA, W4A16, W4A16_MMA, wrong_answers
from benchmarks.catalog import ROTATED_BYTES, Linear
from benchmarks.meter import Call, Meter
from benchmarks.report import render
from benchmarks.run import new_run, save
from benchmarks.schedule import Results
from moe_quant_plugin import ops
from moe_quant_plugin.kernels import cards, dispatch, specs
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.plans import GemmPlan
from moe_quant_plugin.ops import PackedMatrix, launches
from moe_quant_plugin.runtime.device import Device

SHAPES = ("1024x2048", "2048x1024", "2048x2048", "2048x4096", "4096x2048", "4096x4096", "2048x8192", "8192x2048")
ROWS = tuple(2**power for power in range(13))
DTYPE = torch.float16
MAX_COPIES = 256  # calls in a graph; enough to fill ROTATED_BYTES from 1024x2048 up


class Weights(NamedTuple):
    """One random matrix: in FP16, and packed for each type of activations."""

    dense: Tensor
    packed: dict[str, PackedMatrix]


class Launch(NamedTuple):
    """How one of our columns computes a cell."""

    device: Device
    activations: str  # what its weights were packed for
    gemm: GemmPlan

    @property
    def kernels(self) -> list[Kernel]:
        return list(self.gemm.kernels)


def random_weights(shape: Linear, device: torch.device) -> Weights:
    codes = torch.randint(256, (1, shape.rows, shape.columns // 2), dtype=torch.uint8, device=device)
    scales = torch.empty(1, shape.rows, 1, dtype=DTYPE, device=device).uniform_(2e-3, 4e-3)
    matrix = ops.QuantizedMatrix(weight_type=ops.WeightType.INT4, columns=shape.columns, codes=codes, scales=scales)
    packed = {kind: ops.pack(matrix, DTYPE, activations=kind) for kind in ("16bit", "int8")}
    return Weights(matrix.dequantize()[0].to(DTYPE), packed)


def plan_build(device: Device, weights: Weights, rows: int) -> dict[str, Launch]:
    card, plain, rounded = device.card, weights.packed["16bit"].layout, weights.packed["int8"].layout
    # Ada's tiles are those of a card without wgmma, and Hopper runs them as they are.
    mma_card = dataclasses.replace(card, arch=89) if cards.architecture(card.arch).has_wgmma else card
    return {
        W4A16: Launch(device, "16bit", dispatch.linear_plan(plain.key, card, rows)),
        W4A8: Launch(device, "int8", dispatch.linear_plan(rounded.key, card, rows)),
        W4A16_MMA: Launch(device, "16bit", dispatch.best_gemm(plain, specs.LINEAR, mma_card, rows)),
        W4A8_MMA: Launch(device, "int8", dispatch.best_gemm(rounded, specs.LINEAR_INT8, mma_card, rows)),
    }


def plan_cell(meter: Meter, weights: Weights, rows: int) -> dict[str, Launch]:
    """Every column of ours that this card has."""
    native = meter.runtime()
    plan = plan_build(native, weights, rows)
    if native.card.arch >= 90:
        plan[NO_PDL] = plan[W4A16]._replace(device=meter.runtime_without_early_start)
    if native.card.arch > 75:
        plan |= {TURING + name: launch for name, launch in plan_build(meter.runtime(75), weights, rows).items()}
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
    copies = min(MAX_COPIES, max(2, math.ceil(ROTATED_BYTES / size)))
    return tensor.expand(copies, *tensor.shape).contiguous().unbind()


def rotate_packed(packed: PackedMatrix) -> list[PackedMatrix]:
    copies = {name: rotation(tensor, packed.codes.nbytes) for name, tensor in packed.tensors().items()}
    return [
        PackedMatrix(packed.layout, **dict(zip(copies, tensors, strict=True)))
        for tensors in zip(*copies.values(), strict=True)
    ]


def worst_error(got: Tensor, expected: Tensor) -> float | None:
    error = ((got.float() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    return float(f"{error:.3g}") if math.isfinite(error) else None


def measure_shape(meter: Meter, weights: Weights, plans: dict[int, dict[str, Launch]]) -> Iterator[Results]:
    dense = rotation(weights.dense, weights.dense.nbytes)
    packed = {kind: rotate_packed(matrix) for kind, matrix in weights.packed.items()}
    outputs, columns = weights.dense.shape
    for rows, plan in plans.items():
        x = torch.randn(rows, columns, dtype=DTYPE, device=meter.device)
        expected = torch.nn.functional.linear(x, dense[0]).float()
        graphs: list[Sequence[Call]] = [[functools.partial(torch.nn.functional.linear, x, w) for w in dense]]
        places, facts = {TORCH: 0}, {}
        # Columns that launch the same kernel in the same way share one graph.
        known: dict[tuple[Device, GemmPlan], tuple[int, float | None]] = {}
        for column, (device, activations, gemm) in plan.items():
            if (device, gemm) not in known:
                calls = [functools.partial(launches.linear, device, x, w, None, gemm) for w in packed[activations]]
                known[device, gemm] = len(graphs), worst_error(calls[-1](), expected)
                graphs.append(calls)
            places[column], error = known[device, gemm]
            facts[column] = {"kernel": gemm.kernel.name, "activations": gemm.spec.activations, "error": error}
        times = meter.interleaved_microseconds(graphs)
        us = {column: round(times[place], 2) for column, place in places.items()}
        yield {"shape": f"{outputs}x{columns}", "rows": rows, "us": us, "launches": facts}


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
    add("--rows", type=int, nargs="+", default=ROWS, help="row counts (default: 1 to 4096 in powers of two)")
    add("--output", type=Path, help="the JSON file to write (default: a new one in benchmarks/results/)")
    options = parser.parse_args(argv)
    if min(options.rows) <= 0:
        parser.error("--rows must be positive")
    return options


def main(argv: Sequence[str] | None = None, meter: Meter | None = None) -> int:
    options, began, meter = parse(argv), time.monotonic(), meter or Meter()
    run, output = new_run(options.output)
    run |= {"card": meter.card(), "activations": []}
    torch.manual_seed(0)
    matrices = [random_weights(shape, meter.device) for shape in dict.fromkeys(options.shapes)]
    plans = [{rows: plan_cell(meter, weights, rows) for rows in options.rows} for weights in matrices]
    load_kernels([plan for by_rows in plans for plan in by_rows.values()])
    print(f"{time.monotonic() - began:4.0f} s  kernels ready; results in {output}", flush=True)
    for weights, by_rows in zip(matrices, plans, strict=True):
        run["activations"] += measure_shape(meter, weights, by_rows)
        run["seconds"] = round(time.monotonic() - began)
        save(run, output)
        print(f"{run['seconds']:4} s  {run['activations'][-1]['shape']} finished", flush=True)
    print(render([run]))
    return int(bool(wrong_answers(run["activations"])))


if __name__ == "__main__":
    sys.exit(main())
