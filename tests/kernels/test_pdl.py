"""No kernel reads, before its PDL wait, what the kernel before it may still be writing. See csrc/ptx/pdl.cuh."""

import pytest
import torch

from host import Guarded, KernelFault, OverlappingDevice
from kernel_runs import SMALL, WGMMA, Layer, plan_gemm, randn, route
from matrices import FP16, Scheme
from moe_quant_plugin.kernels import specs
from moe_quant_plugin.ops import launches
from test_kernel_sanitizers import SMALL_CASES

GPTQ = Scheme("int4", FP16, 128)


@pytest.fixture
def overlapping():
    return Guarded(OverlappingDevice())


def check_batched(device, tile):
    layer, counts = Layer.random(GPTQ, 3, 200, 136), torch.tensor([3, 0, 9], dtype=torch.int32)
    experts, x, out = layer.on(device), randn(3, 9, 200, dtype=FP16), device.empty((3, 9, 200), FP16)
    pairs = zip((experts.w13, experts.w2), specs.batched_specs("silu", True), strict=True)
    plans = [plan_gemm(device, packed.layout, tile, spec) for packed, spec in pairs]
    device.load([plan.kernel for plan in plans])
    launches.batched_moe(device, device.copy(x), experts, device.copy(counts), 9, out, plans)
    used = torch.arange(9) < counts[:, None]
    ids = used.nonzero()[:, :1]
    layer.assert_right(out[used], x[used], torch.ones(ids.shape), ids)


def check_routed(device, tile):
    Layer.random(GPTQ, 3, 200, 136).check(device, *route(9, 3, 2), tile=tile)


@pytest.mark.parametrize("case", SMALL_CASES)
def test_each_kind_of_call(overlapping, case):
    SMALL_CASES[case](overlapping)


@pytest.mark.parametrize("tile", [SMALL, WGMMA], ids=["marlin", "wgmma"])
def test_batched_experts(overlapping, tile):
    """The second Marlin GEMM reads the counts before its wait."""
    check_batched(overlapping, tile)


@pytest.mark.parametrize(("check", "maker"), [(check_batched, "batched_specs"), (check_routed, "moe_specs")])
def test_a_first_gemm_that_took_the_routing_as_settled_would_be_caught(overlapping, monkeypatch, check, maker):
    """Its threads find no work. Or only those before the first wait do, and they then miss a barrier."""
    make_specs = getattr(specs, maker)

    def too_early(*arguments):
        up, down = make_specs(*arguments)
        return up._replace(routing_is_settled=True), down

    monkeypatch.setattr(specs, maker, too_early)
    with pytest.raises((AssertionError, KernelFault), match=r"elements are wrong|deadlock"):
        check(overlapping, SMALL)


@pytest.mark.parametrize("case", ["sorted moe", "overlapping mma_sync moe", "overlapping wgmma moe"])
def test_a_second_gemm_reads_early_only_what_the_first_has_published(overlapping, monkeypatch, case):
    """So these cases do read before their wait, and the host would catch a missing `pdl_publish`."""
    monkeypatch.setattr(overlapping.device, "sees_published", False)
    with pytest.raises((AssertionError, KernelFault), match=r"elements are wrong|deadlock"):
        SMALL_CASES[case](overlapping)
