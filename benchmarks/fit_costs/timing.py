"""Timing each case's candidates on a card."""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from benchmarks.fit_costs.cases import FORMATS, SWIGLU, Case, Shape, Suite, Timed, Weights
from benchmarks.meter import replay_in_turn
from moe_quant_plugin import ops
from moe_quant_plugin.cli.compare.meter import Call
from moe_quant_plugin.kernels import auxiliary
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.plans import GemmPlan, MoePlan
from moe_quant_plugin.kernels.routers import RoutingRule
from moe_quant_plugin.ops import launches
from moe_quant_plugin.ops.operands import Experts, Routing
from moe_quant_plugin.ops.routing import top_k
from moe_quant_plugin.runtime.device import Device
from moe_quant_plugin.runtime.gpu import gpu

ROTATED_BYTES = 150e6  # of weights that a linear case goes through, so that no call finds its own in L2
MAX_CALLS, MIN_CALLS, GRAPH_CYCLES = 48, 2, 2e6  # a graph has as many calls as take about so many cycles
SAMPLES = 3  # replays of each graph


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
            times = replay_in_turn(graphs, SAMPLES)
        return [us / len(calls) for us, calls in zip(times, sequences, strict=True)]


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


def routing_rule(shape: Shape) -> RoutingRule:
    return RoutingRule(experts=shape.experts, top_k=shape.top_k, renormalizes=True)


def needed_kernels(case: Case, card: Card) -> Iterator[Kernel]:
    for choice in case.candidates(card):
        plan = case.plan(choice, card)
        if isinstance(plan, MoePlan):
            yield from (routing_rule(case.shape).kernel, auxiliary.SORT, *plan.first.kernels, *plan.second.kernels)
        else:
            yield from plan.kernels


def time_layer(layer: Layer, tokens: Sequence[int], bench: Bench) -> Iterator[Timed]:
    shape, device, first = layer.shape, bench.device, layer.matrices[0]
    copies = shape.experts or min(MAX_CALLS, math.ceil(ROTATED_BYTES / first.codes.nbytes))
    matrices = [repeated(matrix, copies) for matrix in layer.matrices]

    def route_and_multiply(plan: MoePlan, x: Tensor, logits: Tensor) -> Tensor:
        """With no router between two calls, PDL would crowd the next one's blocks on the SMs that are free first."""
        weights, ids = top_k(device, logits, routing_rule(shape))
        experts = Experts(matrices[0], matrices[1], None, None, SWIGLU)
        return launches.moe(device, x, experts, Routing(weights, ids, None, False), plan)

    def calls_of(plan: GemmPlan | MoePlan, x: Tensor, logits: Tensor, count: int) -> list[Call]:
        if isinstance(plan, MoePlan):
            return [functools.partial(route_and_multiply, plan, x, own) for own in logits]
        turns = (matrices[0].select(slice(i % copies, i % copies + 1)) for i in range(count))
        return [functools.partial(launches.linear, device, x, weights, None, plan) for weights in turns]

    for m in tokens:
        case = layer.case(m)
        candidates = case.candidates(device.card)
        count = max(MIN_CALLS, min(MAX_CALLS, round(GRAPH_CYCLES / min(candidates.values()))))
        x = torch.randn(m, shape.k, dtype=first.layout.dtype, device=bench.place)
        # Routing is even, as the model assumes, and differs from call to call, so that its experts are not in L2.
        logits = torch.randn(count, m, shape.experts, dtype=x.dtype, device=bench.place)
        sequences = [calls_of(case.plan(choice, device.card), x, logits, count) for choice in candidates]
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
