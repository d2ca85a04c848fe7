"""The kernels assemble for each target without spills, and without the assembler serializing their wgmmas."""

import pytest
import torch

from host import H100
from kernel_runs import A100, RTX_4090
from moe_quant_plugin import dispatch, kernels
from moe_quant_plugin.layouts.layout import Format, ScaleType
from moe_quant_plugin.quantized import WeightType
from moe_quant_plugin.runtime.compiler import compile_all
from moe_quant_plugin.runtime.kernel import Card

CARDS = [
    A100,
    Card(86, 84, 101376, 102400),
    RTX_4090,
    H100,
    Card(100, 148, 232448, 233472),
    Card(120, 170, 101376, 102400),
]
BF16, FP16 = torch.bfloat16, torch.float16
MXFP4 = Format(WeightType.MXFP4, BF16, ScaleType.EXPONENT, 32, False)
FORMATS = [
    Format(WeightType.INT4, BF16, ScaleType.HALF, 128, False),
    Format(WeightType.INT4, FP16, ScaleType.HALF, 32, True),
    Format(WeightType.INT8, BF16, ScaleType.HALF, 64, True),
    Format(WeightType.FP8, BF16, ScaleType.FLOAT_BLOCK, 128, False),
    Format(WeightType.FP8, FP16, ScaleType.NONE, 128, False),
    Format(WeightType.NVFP4, BF16, ScaleType.E4M3, 16, False),
    MXFP4,
]
ROLES = (kernels.LINEAR, *kernels.moe_roles("silu", True, False))


def assert_clean(found, card):
    assert found
    for name, compiled in compile_all(found, card.arch).items():
        assert (compiled.resources.spill_bytes, compiled.resources.stack_bytes) == (0, 0), name
        assert "serialized" not in compiled.log, name


@pytest.mark.parametrize("role", ROLES, ids=lambda role: role.name)
@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm{card.arch}")
def test_each_tile_on_each_target(card, role):
    """The formats take turns, each target and role starting with another."""
    turn, found = CARDS.index(card) + 2 * ROLES.index(role), []
    for tile in dispatch.tiles_for(FORMATS[0], role, card):
        turn += 1
        form = next(form for form in (FORMATS * 9)[turn:] if tile in dispatch.tiles_for(form, role, card))
        found.append(kernels.gemm(form, tile, role, card))
    assert_clean(found, card)


@pytest.mark.parametrize(
    ("form", "role"),
    [
        *((MXFP4, role) for role in (kernels.CONTIGUOUS, *kernels.moe_roles("silu", True, True))),
        (Format(WeightType.MXFP4, BF16, ScaleType.FLOAT, 128, False), kernels.MASKED),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_tile_with_fp8_activations(form, role):
    assert_clean([kernels.gemm(form, tile, role, H100) for tile in dispatch.tiles_for(form, role, H100)], H100)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm{card.arch}")
def test_the_small_kernels(card):
    found = [kernels.SORT, kernels.GATHER, *kernels.SUM.values(), *kernels.REPACK.values()]
    assert_clean(found + list(kernels.SORT_AND_ROUND.values()) * (card is H100), card)
