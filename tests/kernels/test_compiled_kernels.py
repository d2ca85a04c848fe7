"""The kernels assemble for each target without spills, and without the assembler serializing their wgmmas."""

from dataclasses import replace

import pytest
import torch
from moe_quant_plugin.kernels.tiles import CudaCoreTile

from host import H100
from moe_quant_plugin.formats.layout import Format, ScaleType
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import cards, specs, tile_lists
from moe_quant_plugin.runtime.compiler import compile_all

CARDS = [row.card for row in cards.ARCHITECTURES.values()]
BF16, FP16 = torch.bfloat16, torch.float16
MXFP4 = Format(WeightType.MXFP4, BF16, ScaleType.EXPONENT, 32, False)
SIGNS = replace(MXFP4, order="signs")
FORMATS = [
    Format(WeightType.INT4, BF16, ScaleType.HALF, 128, False),
    Format(WeightType.INT4, FP16, ScaleType.HALF, 32, True),
    Format(WeightType.INT8, BF16, ScaleType.HALF, 64, True),
    Format(WeightType.FP8, BF16, ScaleType.FLOAT_BLOCK, 128, False),
    Format(WeightType.FP8, FP16, ScaleType.NONE, 128, False),
    Format(WeightType.NVFP4, BF16, ScaleType.E4M3, 16, False),
    MXFP4,
    Format(WeightType.INT4, BF16, ScaleType.MODEST, 128, False),
    replace(MXFP4, order="spread"),
    SIGNS,
]
BF16_ONLY = (ScaleType.EXPONENT, ScaleType.MODEST)
INT8_FORMATS = [Format(WeightType.INT4, FP16, ScaleType.NONE, 128, False), *FORMATS[:2]]
FP8_FORMATS = [replace(form, order="direct") for form in FORMATS[3:5]]
ROLES = (specs.LINEAR, *specs.moe_roles("silu", True))


def assert_clean(found, card):
    assert 0 < max(kernel.shared_bytes for kernel in found) <= card.shared_per_block
    for name, compiled in compile_all(found, card.arch).items():
        assert (compiled.resources.spill_bytes, compiled.resources.stack_bytes) == (0, 0), name
        assert "serialized" not in compiled.log, name


def with_formats_in_turn(card, role, formats, turn):
    """A kernel for each tile that any of the formats has."""
    if card.arch == 75:
        formats = [replace(form, dtype=FP16) for form in formats if form.scale_type not in BF16_ONLY]
    users = {}
    for form in formats:
        for tile in tile_lists.tiles_for(form, role, card):
            users.setdefault(tile, []).append(form)
    return [specs.gemm(forms[n % len(forms)], tile, role, card) for n, (tile, forms) in enumerate(users.items(), turn)]


@pytest.mark.parametrize("role", ROLES, ids=lambda role: role.name)
@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm{card.arch}")
def test_each_tile_on_each_target(card, role):
    assert_clean(with_formats_in_turn(card, role, FORMATS, CARDS.index(card) + 2 * ROLES.index(role)), card)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm{card.arch}")
def test_each_tile_with_int8_activations(card):
    turn = CARDS.index(card)
    role = (specs.LINEAR_INT8, *specs.moe_roles("silu", True, "int8"))[turn % 3]
    assert_clean(with_formats_in_turn(card, role, INT8_FORMATS, turn // 3), card)


def test_each_tile_that_splits_the_columns():
    assert_clean([kernel for turn in (0, 3) for kernel in with_formats_in_turn(H100, specs.SPLIT, FORMATS, turn)], H100)


@pytest.mark.parametrize(
    ("form", "role"),
    [
        (MXFP4, specs.CONTIGUOUS),
        *((form, role) for form in (MXFP4, SIGNS) for role in specs.moe_roles("silu", True, "fp8")),
        (Format(WeightType.MXFP4, BF16, ScaleType.FLOAT, 128, False), specs.MASKED),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_tile_with_fp8_activations(form, role):
    assert_clean([specs.gemm(form, tile, role, H100) for tile in tile_lists.tiles_for(form, role, H100)], H100)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm{card.arch}")
def test_the_small_kernels(card):
    dtypes = cards.architecture(card.arch).dtypes
    rounded = [(INT8_FORMATS[0], specs.LINEAR_INT8)]
    summed = [(INT8_FORMATS[0], specs.SPLIT)]
    if card.arch >= 89:
        summed += [(MXFP4, specs.moe_roles("silu", True, "fp8")[1])]
        rounded += [(form, specs.linear_fp8(form)) for form in FP8_FORMATS]
        rounded += [(form, specs.moe_roles("silu", True, "fp8")[0]) for form in (FP8_FORMATS[0], MXFP4)]
    found = [specs.rounding(replace(form, dtype=dtype), role) for form, role in rounded for dtype in dtypes]
    found += [specs.summing(replace(form, dtype=dtype), role) for form, role in summed for dtype in dtypes]
    assert_clean([specs.SORT, specs.GATHER, *specs.ROUTE, *specs.REPACK.values(), *found], card)


@pytest.mark.parametrize("card", [card for card in CARDS if card.arch >= 89], ids=lambda card: f"sm{card.arch}")
def test_each_tile_with_fp8_weights_and_activations(card):
    for form in FP8_FORMATS:
        assert_clean(with_formats_in_turn(card, specs.linear_fp8(form), [form], 0), card)
    for turn, role in enumerate(specs.moe_roles("silu", True, "fp8")):
        assert_clean(with_formats_in_turn(card, role, FP8_FORMATS, turn), card)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm{card.arch}")
def test_the_cuda_core_kernels(card):
    dtype = cards.architecture(card.arch).dtypes[-1]
    forms = [replace(form, dtype=dtype) for form in FP8_FORMATS]
    tiles = CudaCoreTile.all()[CARDS.index(card) % 3 :: 3]
    packed = [specs.gemm(forms[tile.tokens % 2], tile, specs.LINEAR, card) for tile in tiles]
    assert_clean([*packed, *(specs.plain_fp8(tile, dtype) for tile in tiles)], card)
