"""The host's side of a launch: parameter structs, the type of the partials, and the MoE workspace."""

import dataclasses
import re
import struct

import pytest
import torch

from host import H100
from kernel_runs import SMALL, WGMMA
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format, ScaleType
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import auxiliary, params, plans, specs
from moe_quant_plugin.kernels.structs import F32, I32, U32, Pointer, layout_of
from moe_quant_plugin.kernels.workspace import moe_workspace
from moe_quant_plugin.runtime.headers import CSRC

INT4 = Format(WeightType.INT4, torch.bfloat16, ScaleType.HALF, 128, False)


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


def moe_plan(tile, sorts=True, *, activations="16bit", dtype=torch.bfloat16, gathered=False, **policy):
    form = dataclasses.replace(INT4, dtype=dtype)
    layout = MatrixSpec(form, 258, 128, False, chunks=2, records=2, lead=0, gathered=gathered).with_policy(**policy)
    pair = plans.moe_specs_for_tile(*specs.moe_specs("silu", False, ActivationFormat(activations)), tile, layout)
    return plans.MoePlan(*(plans.plan_gemm(layout, tile, spec, H100) for spec in pair), sorts)


@pytest.mark.parametrize(("fp32", "partial", "itemsize"), [(True, "float", 4), (False, "BF16", 2)])
def test_the_writer_the_reader_and_the_workspace_agree_on_the_partials(fp32, partial, itemsize):
    plan = moe_plan(WGMMA, fp32_accumulation=fp32)
    assert f"CombineEpilogue<{partial}>" in plan.second.kernel.body
    assert plan.second.reduce_kernel.body == f"ReducePartials<BF16, {partial}>"
    workspace = moe_workspace(plan, tokens=5, top_k=3, experts=4, n=258)
    memory = torch.empty(workspace.words, dtype=workspace.DTYPE)
    assert workspace.sorted_slots(memory).slots - memory.data_ptr() == 5 * 3 * 260 * itemsize


@pytest.mark.parametrize(
    ("tile", "options", "dtype"),
    [
        (WGMMA, {}, torch.bfloat16),
        (SMALL, {}, torch.float32),
        (WGMMA, {"dtype": torch.float16}, torch.float32),
        (WGMMA, {"dtype": torch.float16, "activations": "int8"}, torch.float32),
        (WGMMA, {"dtype": torch.float16, "activations": "fp8_per_token"}, torch.bfloat16),
        (WGMMA, {"activations": "fp8_per_token", "fp32_accumulation": True}, torch.float32),
    ],
)
def test_partials_are_bf16_only_in_large_tiles_whose_activations_are_no_finer(tile, options, dtype):
    assert moe_plan(tile, **options).second.partials_dtype is dtype


def test_a_linear_layer_has_fp32_partials_or_none():
    assert specs.SPLIT_K.partials_dtype is torch.float32
    with pytest.raises(AssertionError, match="linear writes no partials"):
        auxiliary.reduce(INT4, specs.LINEAR)


def test_the_hidden_activations_are_sorted_only_if_nothing_looks_them_up_by_slot():
    assert moe_plan(WGMMA).second.tma_box_m
    assert not moe_plan(SMALL).second.tma_box_m
    assert not moe_plan(WGMMA, gathered=True).second.tma_box_m
    w2 = MatrixSpec(INT4, 128, 128, False, chunks=2, records=2, lead=0, gathered=False)
    adapted = plans.moe_specs_for_tile(*specs.adapted_specs("silu", True), WGMMA, w2)
    assert [spec.scheduler for spec in adapted] == [specs.Scheduler.INDEXED] * 2


def test_the_parts_of_the_workspace_follow_each_other_and_fill_it():
    sizes, out = {"tokens": 50, "top_k": 2, "experts": 7, "n": 258}, torch.empty(50, 258)
    partial_bytes = 100 * 260 * 4

    workspace = moe_workspace(moe_plan(SMALL), **sizes)
    memory, m_blocks = torch.empty(workspace.words, dtype=workspace.DTYPE), workspace.max_m_blocks
    lists = workspace.sorted_slots(memory)
    assert m_blocks == 7 + 100 // SMALL.block_m
    assert lists.slots == workspace.partials(memory, out).values + partial_bytes
    assert lists.m_blocks == lists.slots + 4 * m_blocks * SMALL.block_m
    assert lists.counters == lists.m_blocks + 16 * m_blocks
    assert workspace.served_slots(memory) == lists.counters + 4 == memory.data_ptr() + memory.nbytes - 12
    assert workspace.zero_fill(memory, out) == params.ZeroFillParams()

    plan = moe_plan(SMALL, sorts=False)
    workspace = moe_workspace(plan, **sizes)
    memory = torch.empty(workspace.words, dtype=workspace.DTYPE)
    fill = workspace.zero_fill(memory, out)
    assert (fill.counters, fill.counter_count) == (memory.data_ptr() + partial_bytes, 50 * plan.second.n_blocks)
    assert memory.nbytes == partial_bytes + 4 * fill.counter_count
    assert (fill.out, fill.out_count) == (out.data_ptr(), out.numel())
    assert workspace.sorted_slots(memory) == params.SortedSlotsParams()
