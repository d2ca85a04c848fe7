"""Time the candidate tiles on this card, fit the cost model's constants, and say what the model's choices lose.

    python -m benchmarks.fit_costs --quick                 three formats and a few shapes
    python -m benchmarks.fit_costs --save timings.json     every format; keeps the timings
    python -m benchmarks.fit_costs --load timings.json     fits those again, with no GPU

A case is one layer at one number of tokens. Its loss is how much longer the candidate that the model ranks first takes
than the fastest one. A quarter of the cases are held out of the fit, so that their loss shows whether the fitted
constants carry over. To adopt the constants, copy them into moe_quant_plugin/kernels/cost_constants.py.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moe_quant_plugin import ops
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.kernels import auxiliary, costs, dispatch
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.cost_constants import FITTED, CostConstants
from moe_quant_plugin.kernels.costs import GemmChoice
from moe_quant_plugin.kernels.dispatch import MoeChoice
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.plans import GemmPlan, MoePlan
from moe_quant_plugin.ops import launches
from moe_quant_plugin.ops.operands import Experts, Routing
from moe_quant_plugin.runtime.device import Device
from moe_quant_plugin.runtime.gpu import gpu

Choice = GemmChoice | MoeChoice
Call = Callable[[], object]

SWIGLU = ops.Activation()
HOPELESS = 3.0  # a candidate that the present model puts at more than this times its best is not timed
ROTATED_BYTES = 150e6  # of weights that a linear case goes through, so that no call finds its own in L2
MAX_CALLS, MIN_CALLS, GRAPH_CYCLES = 48, 2, 2e6  # a graph has as many calls as take about so many cycles
SAMPLES = 3  # replays of each graph
HELD_OUT_EVERY = 4
CASE_WEIGHT = 0.3  # of an error that all of a case's candidates share, which cannot change their ranking
PRIOR_WEIGHT = 0.1  # of a constant's distance from its present value; one that no timing depends on stays there
FIT_STEPS = 8


# --- What to time


class Weights(NamedTuple):
    """A weight format, and the format that its activations may be quantized to."""

    weight_type: ops.WeightType
    group: int | None
    activations: str = "16bit"
    has_zeros: bool = False


class Shape(NamedTuple):
    """A linear layer of n by k, or `experts` experts with a hidden size of k and a width of n."""

    n: int
    k: int
    experts: int = 0
    top_k: int = 0

    def __str__(self) -> str:
        return f"{self.n}x{self.k}" + (f" top-{self.top_k} of {self.experts}" if self.experts else "")


class Suite(NamedTuple):
    formats: Sequence[str]
    shapes: Sequence[Shape]
    tokens: Sequence[int]  # with at most five significant bits, as the dispatcher plans for


FORMATS = {
    "int4": Weights(ops.WeightType.INT4, 128),
    "fp8-block": Weights(ops.WeightType.FP8, 128, "fp8"),
    "mxfp4+fp8": Weights(ops.WeightType.MXFP4, 32, "fp8"),
    "mxfp4": Weights(ops.WeightType.MXFP4, 32),
    "nvfp4": Weights(ops.WeightType.NVFP4, 16),
    "fp8-channel": Weights(ops.WeightType.FP8, None, "fp8"),
    "int4-zeros+int8": Weights(ops.WeightType.INT4, 128, "int8", has_zeros=True),
    "int4-channel+int8": Weights(ops.WeightType.INT4, None, "int8"),
    "w8a8": Weights(ops.WeightType.INT8, None, "int8"),
    "int4+fp8": Weights(ops.WeightType.INT4, 128, "fp8"),
    "mxfp8+fp8": Weights(ops.WeightType.MXFP8, 32, "fp8"),
}
QUICK = Suite(
    formats=("int4", "fp8-block", "mxfp4+fp8"),
    shapes=(Shape(4096, 4096), Shape(2048, 8192), Shape(768, 2048, 128, 8), Shape(2048, 4096, 32, 4)),
    tokens=(1, 8, 32, 96, 256, 1024, 4096),
)
FULL = Suite(
    formats=tuple(FORMATS),
    shapes=(*QUICK.shapes, Shape(2048, 2048), Shape(15360, 5120), Shape(256, 7168, 256, 8), Shape(14336, 4096, 8, 2)),
    tokens=(1, 4, 8, 16, 32, 64, 128, 256, 512, 2048, 8192),
)


class Case(NamedTuple):
    """One layer at one number of tokens."""

    name: str
    matrices: tuple[MatrixSpec, ...]  # a linear layer's, or w13 and w2
    shape: Shape
    tokens: int

    def choices(self, card: Card) -> list[Choice]:
        if not self.shape.experts:
            return list(dispatch.linear_choices(self.matrices[0], card, self.tokens))
        w13, w2 = self.matrices
        return list(dispatch.moe_choices(w13, w2, SWIGLU.function, card, self.tokens * self.shape.top_k))

    def predict(self, choices: Sequence[Choice], card: Card, constants: CostConstants) -> list[float]:
        """The model's cycles for each choice."""
        experts = self.shape.experts
        load = costs.routed(self.tokens, self.shape.top_k, experts, experts) if experts else costs.dense(self.tokens)

        @functools.cache
        def gemm(index: int, choice: GemmChoice) -> float:
            return costs.gemm_cycles(self.matrices[index], choice, card, load, constants)

        def whole(choice: Choice) -> float:
            if isinstance(choice, GemmChoice):
                return gemm(0, choice)
            is_fp8 = choice.first.spec.activations.is_fp8
            return costs.moe_cycles(gemm(0, choice.first), gemm(1, choice.second), choice.sorts, is_fp8, constants)

        return [whole(choice) for choice in choices]

    def candidates(self, card: Card) -> dict[Choice, float]:
        """The choices that are worth timing, with the present model's cycles."""
        choices = self.choices(card)
        cycles = self.predict(choices, card, FITTED)
        return {choice: own for choice, own in zip(choices, cycles, strict=True) if own <= HOPELESS * min(cycles)}

    def plan(self, choice: Choice, card: Card) -> GemmPlan | MoePlan:
        if isinstance(choice, GemmChoice):
            return dispatch.plan_linear(self.matrices[0], choice, card, self.tokens)
        w13, w2 = self.matrices
        return dispatch.plan_moe(w13, w2, choice, card, min(self.shape.experts, self.tokens * self.shape.top_k))


class Timed(NamedTuple):
    case: Case
    microseconds: dict[Choice, float]


def describe(choice: Choice) -> str:
    if isinstance(choice, MoeChoice):
        return f"{describe(choice.first)} + {choice.second.tile}"
    return f"{choice.tile} {choice.spec.activations}" + f" split by {choice.part_chunks}" * bool(choice.part_chunks)


# --- Timing


class Bench(Protocol):
    """A card, and a way to time calls on it."""

    device: Device
    place: torch.device

    def microseconds(self, sequences: Sequence[Sequence[Call]]) -> list[float]:
        """The time of one call, for each sequence of calls."""


class GpuBench:
    """Times CUDA graphs. Their replays take turns, so that all candidates of a case meet the same clock rate."""

    def __init__(self) -> None:
        self.place = torch.device("cuda", torch.cuda.current_device())
        self.device: Device = gpu(self.place.index)
        self._stream = torch.cuda.Stream()

    def microseconds(self, sequences: Sequence[Sequence[Call]]) -> list[float]:
        torch.cuda.synchronize()  # the operands were made on another stream
        torch.cuda.empty_cache()  # frees the previous case's graph memory
        pool, graphs = torch.cuda.graph_pool_handle(), []
        with torch.cuda.stream(self._stream):
            for calls in sequences:
                # Not torch.cuda.graph, which waits for the GPU and empties the cache for every graph. These may share a
                # pool, since they never run at once and nobody reads their results.
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool=pool)
                for call in calls:
                    call()
                graph.capture_end()
                graphs.append(graph)
            events = [torch.cuda.Event(enable_timing=True) for _ in range(SAMPLES * len(graphs) + 1)]
            for graph in graphs:  # uploads them, and puts the host ahead of the GPU
                graph.replay()
            events[0].record()
            for graph, end in zip(SAMPLES * graphs, events[1:], strict=True):
                graph.replay()
                end.record()
        events[-1].synchronize()
        samples = [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        return [statistics.median(samples[i :: len(graphs)]) / len(calls) for i, calls in enumerate(sequences)]


def random_matrix(weights: Weights, n: int, k: int, gated: bool, bench: Bench) -> ops.PackedMatrix:
    """One matrix, with random codes, since a GPU's power draw and so its clock rate depend on the bits."""
    kind, dtype = weights.weight_type, bench.device.card.architecture.dtypes[-1]
    codes = torch.randint(256, (1, n, k * kind.bits // 8), dtype=torch.uint8, device=bench.place)
    shape = 1, n, math.ceil(k / (weights.group or k))
    if kind.has_e8m0_scales:
        scales = torch.full(shape, 120, dtype=torch.uint8, device=bench.place)
    elif kind is ops.WeightType.NVFP4:
        scales = torch.full(shape, 2.0**-6, device=bench.place).to(torch.float8_e4m3fn)
    else:
        scales = torch.full(shape, 2.0**-7, dtype=dtype if kind.is_integer else torch.float32, device=bench.place)
    matrix = ops.QuantizedMatrix(
        weight_type=kind,
        columns=k,
        codes=codes & 0xBF if kind.is_e4m3 else codes,  # without the codes for NaN
        scales=scales,
        group_size=weights.group,
        zeros=torch.randint(16, shape, dtype=torch.uint8, device=bench.place) if weights.has_zeros else None,
    )
    return ops.pack(matrix, dtype, gated=gated, activations=weights.activations)


def repeated(packed: ops.PackedMatrix, copies: int) -> ops.PackedMatrix:
    """The one matrix as so many experts, each in memory of its own."""
    return ops.PackedMatrix(packed.layout, **{name: one.repeat(copies, 1) for name, one in packed.tensors().items()})


class Layer(NamedTuple):
    """One matrix of each kind, which is repeated only while the layer is timed."""

    name: str
    shape: Shape
    matrices: tuple[ops.PackedMatrix, ...]

    def case(self, tokens: int) -> Case:
        return Case(self.name, tuple(matrix.layout for matrix in self.matrices), self.shape, tokens)


def make_layers(suite: Suite, bench: Bench) -> Iterator[Layer]:
    for name, shape in itertools.product(suite.formats, suite.shapes):
        weights = FORMATS[name]
        if weights.weight_type not in bench.device.card.architecture.weights:
            continue
        if shape.experts:
            w13 = random_matrix(weights, 2 * shape.n, shape.k, True, bench)
            yield Layer(name, shape, (w13, random_matrix(weights, shape.k, shape.n, False, bench)))
        elif weights.weight_type is not ops.WeightType.MXFP4:  # which models use only for experts
            yield Layer(name, shape, (random_matrix(weights, shape.n, shape.k, False, bench),))


def needed_kernels(case: Case, card: Card) -> Iterator[Kernel]:
    for choice in case.candidates(card):
        plan = case.plan(choice, card)
        if isinstance(plan, MoePlan):
            yield from (auxiliary.SORT, *plan.first.kernels, *plan.second.kernels)
        else:
            yield from plan.kernels


def time_layer(layer: Layer, tokens: Sequence[int], bench: Bench) -> Iterator[Timed]:
    shape, device, first = layer.shape, bench.device, layer.matrices[0]
    copies = shape.experts or min(MAX_CALLS, math.ceil(ROTATED_BYTES / first.codes.nbytes))
    matrices = [repeated(matrix, copies) for matrix in layer.matrices]

    def calls_of(plan: GemmPlan | MoePlan, x: Tensor, routings: Sequence[Routing], count: int) -> list[Call]:
        if isinstance(plan, MoePlan):
            experts = Experts(matrices[0], matrices[1], None, None, SWIGLU)
            return [functools.partial(launches.moe, device, x, experts, routing, plan) for routing in routings]
        turns = (matrices[0].select(slice(i % copies, i % copies + 1)) for i in range(count))
        return [functools.partial(launches.linear, device, x, weights, None, plan) for weights in turns]

    for m in tokens:
        case = layer.case(m)
        candidates = case.candidates(device.card)
        count = max(MIN_CALLS, min(MAX_CALLS, round(GRAPH_CYCLES / min(candidates.values()))))
        x = torch.randn(m, shape.k, dtype=first.layout.dtype, device=bench.place)
        routings = []
        if shape.experts:  # even, as the model assumes, and another for each call, so that its experts are not in L2
            weights, ids = torch.rand(count, m, shape.experts, device=bench.place).topk(shape.top_k)
            routings = [
                Routing(w.contiguous(), i.int().contiguous(), None, False) for w, i in zip(weights, ids, strict=True)
            ]
        sequences = [calls_of(case.plan(choice, device.card), x, routings, count) for choice in candidates]
        yield Timed(case, dict(zip(candidates, bench.microseconds(sequences), strict=True)))


def measure(suite: Suite, bench: Bench) -> list[Timed]:
    began, card = time.monotonic(), bench.device.card
    torch.manual_seed(0)
    layers = list(make_layers(suite, bench))
    cases = [layer.case(m) for layer in layers for m in suite.tokens]
    kernels = {kernel.name: kernel for case in cases for kernel in needed_kernels(case, card)}
    bench.device.load(kernels.values())
    print(f"{time.monotonic() - began:4.0f} s  {len(kernels)} kernels are loaded", flush=True)
    timings: list[Timed] = []
    for layer in layers:
        timings += time_layer(layer, suite.tokens, bench)
        print(f"{time.monotonic() - began:4.0f} s  {layer.name} {layer.shape}", flush=True)
    return timings


def save(path: Path, card: Card, timings: Sequence[Timed]) -> None:
    cases = [
        {
            "name": case.name,
            "keys": [matrix.key for matrix in case.matrices],
            "shape": case.shape,
            "tokens": case.tokens,
            "us": {describe(choice): round(us, 3) for choice, us in microseconds.items()},
        }
        for case, microseconds in timings
    ]
    path.write_text(json.dumps({"card": dataclasses.asdict(card), "cases": cases}, indent=1) + "\n")


def load(path: Path) -> tuple[Card, list[Timed]]:
    """Leaves out the timings of tiles that the dispatcher no longer has."""
    saved = json.loads(path.read_text())
    card, timings = Card(**saved["card"]), []
    for one in saved["cases"]:
        case = Case(one["name"], tuple(map(MatrixSpec.from_key, one["keys"])), Shape(*one["shape"]), one["tokens"])
        if found := {
            choice: one["us"][name] for choice in case.choices(card) if (name := describe(choice)) in one["us"]
        }:
            timings.append(Timed(case, found))
    return card, timings


# --- Fitting


def log_errors(timed: Timed, card: Card, constants: CostConstants) -> Tensor:
    """log(predicted cycles / measured microseconds), for each candidate."""
    cycles = torch.tensor(timed.case.predict(list(timed.microseconds), card, constants), dtype=torch.float64)
    return (cycles / torch.tensor(list(timed.microseconds.values()), dtype=torch.float64)).log()


def fit(timings: Sequence[Timed], card: Card) -> CostConstants:
    """Levenberg-Marquardt, on the logarithms of the constants and of the times, from the present constants.

    Only the ranking within a case matters, and most at its top. So each error counts from its case's mean, and a
    candidate weighs less the slower it is.
    """
    present = dataclasses.asdict(FITTED)
    log_megahertz = torch.cat([log_errors(timed, card, FITTED) for timed in timings]).median()  # keeps the unit
    times = [torch.tensor(list(timed.microseconds.values()), dtype=torch.float64) for timed in timings]
    weights = [own.min() / own / math.sqrt(len(own)) for own in times]

    def constants_at(point: Tensor) -> CostConstants:
        factors = point.exp().tolist()
        return CostConstants(**{name: present[name] * factor for name, factor in zip(present, factors, strict=True)})

    def residuals(point: Tensor) -> Tensor:
        constants, found = constants_at(point), [PRIOR_WEIGHT * point]
        for timed, weight in zip(timings, weights, strict=True):
            errors = log_errors(timed, card, constants) - log_megahertz
            mean = (errors * weight.square()).sum() / weight.square().sum()
            found += [weight * (errors - mean), CASE_WEIGHT * mean[None]]
        return torch.cat(found)

    identity, delta, damping = torch.eye(len(present), dtype=torch.float64), 1e-3, 1e-2
    point = torch.zeros(len(present), dtype=torch.float64)
    current = residuals(point)
    for _ in range(FIT_STEPS):
        jacobian = torch.stack([(residuals(point + delta * axis) - current) / delta for axis in identity], 1)
        for _ in range(8):
            step = torch.linalg.solve(jacobian.T @ jacobian + damping * identity, -jacobian.T @ current).clamp(-1, 1)
            if (tried := residuals(point + step)).norm() < current.norm():
                break
            damping *= 4
        else:
            break  # no step helps
        gain = 1 - float(tried.norm() / current.norm())
        point, current, damping = point + step, tried, damping / 4
        if gain < 0.01:
            break
    rounded = {name: float(f"{value:.3g}") for name, value in dataclasses.asdict(constants_at(point)).items()}
    return CostConstants(**rounded)


# --- Reporting


def chosen(timed: Timed, card: Card, constants: CostConstants) -> Choice:
    choices = list(timed.microseconds)
    cycles = timed.case.predict(choices, card, constants)
    return choices[cycles.index(min(cycles))]


def loss(timed: Timed, card: Card, constants: CostConstants) -> float:
    return timed.microseconds[chosen(timed, card, constants)] / min(timed.microseconds.values()) - 1


def report(groups: dict[str, Sequence[Timed]], card: Card, fitted: CostConstants) -> Iterator[str]:
    yield f"\nTime lost to the best candidate, on sm{card.arch} with {card.sms} SMs\n"
    yield "| Cases | Count | Present, mean | Present, worst | Fitted, mean | Fitted, worst |"
    yield "|---|---|---|---|---|---|"
    for name, timings in groups.items():
        if timings:
            losses = [[loss(timed, card, constants) for timed in timings] for constants in (FITTED, fitted)]
            cells = [f"{summary(own):.1%}" for own in losses for summary in (statistics.mean, max)]
            yield f"| {name} | {len(timings)} | {' | '.join(cells)} |"

    yield "\nThe largest losses with the present constants\n"
    yield "| Case | Tokens | Loss | Chosen | Best | Best, us |"
    yield "|---|---|---|---|---|---|"
    for timed in sorted(groups["all"], key=lambda timed: -loss(timed, card, FITTED))[:8]:
        best, us = min(timed.microseconds.items(), key=lambda item: item[1])
        case, names = timed.case, f"{describe(chosen(timed, card, FITTED))} | {describe(best)}"
        yield f"| {case.name} {case.shape} | {case.tokens} | {loss(timed, card, FITTED):.1%} | {names} | {us:.1f} |"

    yield "\nThe constants that the fit changed\n"
    for name, value in dataclasses.asdict(fitted).items():
        if value != getattr(FITTED, name):
            yield f"    {name}: float = {value}  # is {getattr(FITTED, name)}"


def main(argv: Sequence[str] | None = None, bench: Bench | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.fit_costs", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--quick", action="store_true", help="time three formats and a few shapes")
    source.add_argument("--load", type=Path, metavar="FILE", help="fit saved timings, and time nothing")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the timings as JSON, before the fit")
    options = parser.parse_args(argv)
    if options.save and not options.save.parent.is_dir():
        parser.error(f"--save: there is no folder {options.save.parent}")
    if options.load:
        try:
            card, timings = load(options.load)
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"--load: {options.load} is not a file that --save wrote ({error!r})")
        if not timings:
            parser.error(f"--load: {options.load} has no timings of the present tiles")
    else:
        if not (bench or torch.cuda.is_available()):
            parser.error("timing needs a GPU; without one, use --load")
        bench = bench or GpuBench()
        card, timings = bench.device.card, measure(QUICK if options.quick else FULL, bench)
    if options.save:
        save(options.save, card, timings)

    held_out = timings[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    used = [timed for timed in timings if timed not in held_out]
    groups: dict[str, Sequence[Timed]] = {"all": timings, "in the fit": used, "held out": held_out}
    groups["linear"] = [timed for timed in timings if not timed.case.shape.experts]
    groups["MoE"] = [timed for timed in timings if timed.case.shape.experts]
    print("\n".join(report(groups, card, fit(used, card))))
    return 0


if __name__ == "__main__":
    sys.exit(main())
