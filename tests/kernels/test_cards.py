"""What each compute capability is taken to have, and what the dispatcher makes of that."""

from dataclasses import replace

import pytest
import torch

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format, ScaleType
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import cards, costs, dispatch, specs
from moe_quant_plugin.kernels.mainloops.marlin import MarlinTile

FP8 = Format(WeightType.FP8, torch.bfloat16, ScaleType.FLOAT_BLOCK, 128, False, "direct")
INT4 = Format(WeightType.INT4, torch.bfloat16, ScaleType.HALF, 128, False)


def matrix(form, activations, gated=False):
    policy = KernelPolicy(activations=activations)
    return MatrixSpec(form, 4096, 4096, gated, chunks=64, records=32, lead=0, gathered=False, policy=policy)


def test_only_datacenter_blackwell_has_tcgen05():
    known = sorted({*cards.ARCHITECTURES, *cards.SAME_AS})
    assert [arch for arch in known if cards.architecture(arch).has_tcgen05] == [100, 103, 110]
    assert [arch for arch in known if cards.multiplies_fp8(arch, WeightType.FP8)] == [89, 90, 120, 121]
    assert [arch for arch in known if cards.multiplies_fp8(arch, WeightType.MXFP4)] == [90]


@pytest.mark.parametrize(("arch", "quantizes"), [(100, False), (103, False), (110, False), (120, True), (121, True)])
def test_activations_keep_16_bits_where_fp8_mmas_are_emulated(arch, quantizes):
    card = cards.architecture(arch).card
    w13, w2 = matrix(FP8, ActivationFormat.FP8, gated=True), matrix(FP8, ActivationFormat.FP8)
    assert dispatch.linear_plan(w2.key, card, 4096).spec.activations.is_fp8 == quantizes
    assert dispatch.moe_plan(w13.key, w2.key, "silu", card, 4096, 8, 64, 64).first.spec.activations.is_fp8 == quantizes
    for loaded in (dispatch.linear_kernels(w2, card), dispatch.moe_kernels(w13, w2, "silu", card)):
        assert any("Fp8AsFp8" in kernel.body for kernel in loaded) == quantizes


@pytest.mark.parametrize("arch", [100, 103, 110])
def test_tcgen05_cards_keep_int8_activations_and_the_cuda_core_gemm(arch):
    card = replace(cards.architecture(arch).card, sms=256)
    assert dispatch.linear_plan(matrix(INT4, ActivationFormat.INT8).key, card, 4096).spec is specs.LINEAR_INT8
    per_channel = matrix(replace(FP8, scale_type=ScaleType.NONE), ActivationFormat.FP8)
    assert dispatch.linear_plan(per_channel.key, card, 1).kernel.name.startswith("cuda_cores")


@pytest.mark.parametrize(("arch", "like", "unlike"), [(87, 80, 86), (88, 86, 80), (121, 120, 100)])
def test_a_card_between_the_rows_has_the_mma_rate_of_its_kind(arch, like, unlike):
    """On otherwise equal cards, a GEMM that is bound by its MMAs costs the same as on the card's kin."""
    tile = MarlinTile(block_m=64, block_n=128, block_k=64, warps_m=1, warps_n=4, warps_k=1, stages=4)

    def cycles(arch):
        card = replace(cards.ARCHITECTURES[86].card, arch=arch)
        choice = costs.GemmChoice(specs.LINEAR, tile)
        return costs.gemm_cycles(matrix(INT4, ActivationFormat.A16), choice, card, costs.dense(4096))

    assert cycles(arch) == cycles(like)
    assert cycles(arch) != pytest.approx(cycles(unlike), rel=0.3)
    assert cards.architecture(arch).card == replace(cards.ARCHITECTURES[like].card, arch=arch)


def test_pdl_begins_with_hopper_and_an_unsupported_card_has_none():
    assert [arch for arch in (70, 75, 87, 89, 90, 103, 121) if cards.has_pdl(arch)] == [90, 103, 121]
