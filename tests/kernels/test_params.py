"""The host's side of a launch: parameter structs, the type of the partials, and the MoE workspace."""

import dataclasses
import re
import struct

import pytest
import torch

from host import H100
from kernel_runs import SMALL, WGMMA
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format, Layout, ScaleType
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import auxiliary, params, plans, specs
from moe_quant_plugin.kernels.structs import F32, I32, U32, Pointer, layout_of
from moe_quant_plugin.kernels.workspace import moe_workspace
from moe_quant_plugin.runtime.headers import CSRC

MXFP4 = Format(WeightType.MXFP4, torch.bfloat16, ScaleType.EXPONENT, 32, False, "signs")


@dataclasses.dataclass
class Inner:
    address: Pointer
    count: U32


@dataclasses.dataclass
class Outer:
    first: I32
    inner: Inner
    scale: F32


def test_a_nested_struct_is_aligned_and_padded_as_in_cpp():
    packed = layout_of(Outer).pack(Outer(first=-1, inner=Inner(address=2**40, count=2**32 - 1), scale=0.5))
    assert packed == struct.pack("=i4xQI4xf4x", -1, 2**40, 2**32 - 1, 0.5)


@pytest.mark.parametrize(("first", "count"), [(2**31, 0), (0, 2**32), (0, -1)])
def test_a_value_that_does_not_fit_is_not_truncated(first, count):
    with pytest.raises(struct.error):
        layout_of(Outer).pack(Outer(first=first, inner=Inner(address=0, count=count), scale=0))


def test_each_twin_names_a_struct_that_exists():
    twins = [value for value in vars(params).values() if dataclasses.is_dataclass(value)]
    assert len(twins) > 20
    for twin in twins:
        name, header = re.match(r"(\w+)(?:::Params)? in csrc/(\S+\.cuh)", twin.__doc__).groups()
        assert re.search(rf"(struct|class) {name}\b", (CSRC / header).read_text()), twin


def moe_plan(activations, tile, sorts):
    layout = Layout(MXFP4, rows=258, columns=128, gated=False, chunks=2, records=2, lead=0, gathered=False)
    first, second = (plans.plan_gemm(layout, tile, spec, H100) for spec in specs.moe_specs("silu", False, activations))
    return plans.MoePlan(first, second, sorts)


@pytest.mark.parametrize(
    ("activations", "partial", "itemsize"), [(ActivationFormat.A16, "float", 4), (ActivationFormat.FP8, "BF16", 2)]
)
def test_the_writer_the_reader_and_the_workspace_agree_on_the_partials(activations, partial, itemsize):
    plan = moe_plan(activations, WGMMA, sorts=True)
    assert f"CombineEpilogue<{partial}>" in plan.second.kernel.body
    assert plan.second.reduce_kernel.body == f"ReducePartials<BF16, {partial}>"
    workspace = moe_workspace(plan, tokens=5, top_k=3, experts=4, n=258)
    memory = torch.empty(workspace.words, dtype=workspace.DTYPE)
    assert workspace.sorted_slots(memory).slots - memory.data_ptr() == 5 * 3 * 260 * itemsize


def test_only_fp8_activations_get_16_bit_partials():
    downs = [specs.moe_specs("silu", True, activations)[1] for activations in ActivationFormat]
    writers = [*downs, specs.adapted_specs("silu", True)[1], specs.SPLIT_K]
    assert all((spec.partials_dtype is torch.bfloat16) == spec.activations.is_fp8 for spec in writers)
    with pytest.raises(AssertionError, match="linear writes no partials"):
        auxiliary.reduce(MXFP4, specs.LINEAR)


def test_the_parts_of_the_workspace_follow_each_other_and_fill_it():
    sizes, out = {"tokens": 50, "top_k": 2, "experts": 7, "n": 258}, torch.empty(50, 258)
    partial_bytes = 100 * 260 * 4

    workspace = moe_workspace(moe_plan(ActivationFormat.A16, SMALL, sorts=True), **sizes)
    memory, m_blocks = torch.empty(workspace.words, dtype=workspace.DTYPE), workspace.max_m_blocks
    lists = workspace.sorted_slots(memory)
    assert m_blocks == 7 + 100 // SMALL.block_m
    assert lists.slots == workspace.partials(memory, out).values + partial_bytes
    assert lists.m_blocks == lists.slots + 4 * m_blocks * SMALL.block_m
    assert lists.counters == lists.m_blocks + 8 * m_blocks == memory.data_ptr() + memory.nbytes - 8
    assert workspace.zero_fill(memory, out) == params.ZeroFillParams()

    plan = moe_plan(ActivationFormat.A16, SMALL, sorts=False)
    workspace = moe_workspace(plan, **sizes)
    memory = torch.empty(workspace.words, dtype=workspace.DTYPE)
    fill = workspace.zero_fill(memory, out)
    assert (fill.counters, fill.counter_count) == (memory.data_ptr() + partial_bytes, 50 * plan.second.n_blocks)
    assert memory.nbytes == partial_bytes + 4 * fill.counter_count
    assert (fill.out, fill.out_count) == (out.data_ptr(), out.numel())
    assert workspace.sorted_slots(memory) == params.SortedSlotsParams()
