"""Whatever the card, the sizes and the routing, a plan can run, and on kernels that loading has made ready."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from host import H100
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format, ScaleType, ceil_div
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import cards, dispatch, specs
from moe_quant_plugin.kernels.cards import Card

INT4 = Format(WeightType.INT4, torch.bfloat16, ScaleType.HALF, 128, False)
MXFP4 = Format(WeightType.MXFP4, torch.bfloat16, ScaleType.EXPONENT, 32, False)
BULKIEST = Format(WeightType.INT8, torch.float16, ScaleType.FLOAT, 16, True)
AWQ = Format(WeightType.INT4, torch.float16, ScaleType.FLOAT, 32, True)
W8A8 = Format(WeightType.INT8, torch.float16, ScaleType.NONE, 128, False)
W4AFP8 = Format(WeightType.INT4, torch.bfloat16, ScaleType.BOUNDED, 128, False)
MXFP8 = Format(WeightType.MXFP8, torch.bfloat16, ScaleType.EXPONENT, 32, False)
any_card = st.sampled_from([row.card for row in cards.ARCHITECTURES.values()])
formats = st.sampled_from([INT4, MXFP4, AWQ, BULKIEST, W8A8, W4AFP8, MXFP8])
sizes = st.integers(0, 15).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


def layout(form, rows, columns, gated=False):
    chunks = ceil_div(columns, 64)
    activations = "fp8" if form in (MXFP4, MXFP8, W4AFP8) else "int8" if form in (AWQ, W8A8) else "16bit"
    policy = KernelPolicy(activations=ActivationFormat(activations))
    return MatrixSpec(form, rows, columns, gated, chunks, records=chunks, lead=0, gathered=False, policy=policy)


@settings(max_examples=100)
@given(any_card, formats, sizes, sizes, sizes)
def test_linear_plans(card, form, rows, columns, tokens):
    assume(card.arch > 75 or form.dtype is torch.float16)
    weights = layout(form, rows, columns)
    plan = dispatch.linear_plan(weights.key, card, tokens)
    assert set(plan.kernels) <= set(dispatch.linear_kernels(weights, card))
    assert plan.kernel.shared_bytes <= card.shared_per_block
    assert plan.part_chunks in (range(2, weights.chunks, 2) if plan.spec.splits_k else [0])


def test_long_rows_are_split_unless_accumulation_must_keep_its_order():
    weights = layout(INT4, 768, 16384)
    assert dispatch.linear_plan(weights.key, H100, 96).spec.splits_k
    assert not dispatch.linear_plan(weights.with_policy(batch_invariant=True).key, H100, 96).spec.splits_k


@settings(max_examples=100)
@given(any_card, formats, sizes, sizes, sizes, st.integers(1, 64), st.integers(1, 512), st.integers(1, 8))
def test_moe_plans(card, form, hidden, width, tokens, top_k, experts, ranks):
    assume(card.arch > 75 or form.dtype is torch.float16)
    w13, w2 = layout(form, 2 * width, hidden, gated=True), layout(form, hidden, width)
    plan = dispatch.moe_plan(w13.key, w2.key, "silu", card, tokens, top_k, experts, experts * ranks)
    first, second = plan.first, plan.second
    assert {first.kernel, second.kernel} <= set(dispatch.moe_kernels(w13, w2, "silu", card))
    assert max(first.kernel.shared_bytes, second.kernel.shared_bytes) <= card.shared_per_block
    if plan.sorts:
        assert first.tile.block_m == second.tile.block_m
        assert type(first.tile).__module__ == type(second.tile).__module__
        assert not second.tile.is_skinny
    else:
        assert tokens * top_k <= specs.MAX_UNSORTED_SLOTS
        assert not second.tile.is_skinny or top_k <= second.tile.warps
        assert not (first.tile.is_persistent or second.tile.is_persistent)
    assert plan.late_m_blocks >= 1
    if second.quant_kernel or not (plan.sorts and card.architecture.has_pdl):
        assert plan.late_m_blocks > tokens * top_k


def test_a_gather_between_the_gemms_rules_out_their_overlap():
    w13, w2 = layout(INT4, 2048, 2048, gated=True), layout(INT4, 2048, 1024)
    plain, gathered = (
        dispatch.moe_plan(w13.key, one.key, "silu", H100, 64, 8, 128, 128) for one in (w2, replace(w2, gathered=True))
    )
    assert plain.late_m_blocks < 128 < gathered.late_m_blocks


@pytest.mark.parametrize("arch", cards.ARCHITECTURES)
def test_one_token_gets_skinny_tiles_on_every_card(arch):
    form, card = replace(INT4, dtype=torch.float16), cards.ARCHITECTURES[arch].card
    w13, w2 = layout(form, 1024, 2048, gated=True), layout(form, 2048, 512)
    plan = dispatch.moe_plan(w13.key, w2.key, "silu", card, 1, 8, 64, 64)
    assert plan.second.tile.is_skinny
    assert dispatch.linear_plan(layout(form, 2048, 2048).key, card, 1).tile.is_skinny


@pytest.mark.parametrize("arch", [75, 80, 89, 90])
def test_int8_activations_serve_many_rows_and_16_bits_serve_few(arch):
    weights = replace(layout(Format(WeightType.INT4, torch.float16, ScaleType.NONE, 128, False), 6144, 6144), records=0)
    key, card = weights.with_policy(activations=ActivationFormat.INT8).key, cards.ARCHITECTURES[arch].card
    assert dispatch.linear_plan(key, card, 2).spec.activations == "16bit"
    assert dispatch.linear_plan(key, card, 3000).spec.activations == "int8"
    assert dispatch.linear_plan(weights.key, card, 3000).spec.activations == "16bit"


@pytest.mark.parametrize(
    ("form", "arch", "many"),
    [(W8A8, 75, "int8"), (W8A8, 80, "int8"), (W8A8, 90, "int8"), (W4AFP8, 90, "fp8"), (W4AFP8, 89, "16bit")],
)
def test_decode_keeps_16_bits_in_linear_layers_and_experts(form, arch, many):
    card, w13, w2 = cards.ARCHITECTURES[arch].card, layout(form, 4096, 4096, gated=True), layout(form, 4096, 2048)
    for tokens, wanted in ((1, "16bit"), (16, "16bit"), (8192, many)):
        assert dispatch.linear_plan(w2.key, card, tokens).spec.activations.startswith(wanted)
        assert dispatch.moe_plan(w13.key, w2.key, "silu", card, tokens, 4, 32, 32).first.spec.activations.startswith(
            wanted
        )


def test_mxfp8_experts_quantize_neither_for_decode_nor_for_the_largest_calls():
    keys = layout(MXFP8, 4096, 4096, gated=True).key, layout(MXFP8, 4096, 2048).key
    plans = [dispatch.moe_plan(*keys, "silu", H100, tokens, 4, 128, 128) for tokens in (16, 600, 16384)]
    assert [plan.first.spec.activations for plan in plans] == ["16bit", "fp8", "16bit"]


def test_only_turing_has_fp16_accumulators_and_only_if_allowed():
    weights = layout(AWQ, 4096, 4096)
    for arch, row in cards.ARCHITECTURES.items():
        for fp32 in (False, True):
            found = dispatch.linear_kernels(weights.with_policy(fp32_accumulation=fp32), row.card)
            assert any("fp16acc" in kernel.name for kernel in found) == (arch == 75 and not fp32)


@pytest.mark.parametrize("form", [AWQ, W8A8, BULKIEST])
def test_no_kernel_for_turing_has_bf16(form):
    w13, w2, card = layout(form, 512, 256, gated=True), layout(form, 256, 256), cards.ARCHITECTURES[75].card
    found = dispatch.linear_kernels(w2, card) + dispatch.moe_kernels(w13, w2, "silu", card)
    assert not [kernel.name for kernel in found if "BF16" in kernel.body]


def test_hopper_decodes_in_two_launches_and_prefills_on_wgmma_with_fp8():
    keys = layout(MXFP4, 3072, 3072, gated=True).key, layout(MXFP4, 3072, 1536).key
    assert not dispatch.moe_plan(*keys, "silu", H100, 2, 8, 64, 64).sorts
    prefill = dispatch.moe_plan(*keys, "silu", H100, 4096, 8, 64, 64)
    assert prefill.first.spec.activations.is_fp8
    assert "wgmma" in prefill.first.kernel.name


@pytest.mark.parametrize(
    ("arch", "form", "message"),
    [
        (70, INT4, r"needs a GPU of sm75.*this one is sm70"),
        (75, INT4, r"bfloat16 activations do not run on sm75.*--dtype float16"),
        (75, MXFP4, r"MXFP4 weights do not run on sm75.*Use a GPTQ"),
    ],
)
def test_what_a_card_cannot_run_is_refused(arch, form, message):
    with pytest.raises(ValueError, match=message):
        dispatch.linear_kernels(layout(form, 64, 64), Card(arch, 40, 65536, 65536))
