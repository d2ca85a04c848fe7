"""The dense GEMM: each format, each tile, and the edges of the pipeline."""

from dataclasses import replace

import pytest
import torch

from host import H100
from kernel_runs import (
    A100,
    LINEAR_TILES,
    SKINNY_LINEAR,
    SMALL,
    SPLIT_TILES,
    TURING_LINEAR_TILES,
    WGMMA,
    assert_within,
    check_random_linear,
    multiply,
    randn,
    run_linear,
)
from matrices import BF16, FP16, FP32, Scheme, build
from moe_quant_plugin import ops
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.kernels import specs
from moe_quant_plugin.kernels.mainloops import tiles_for
from moe_quant_plugin.kernels.mainloops.wgmma import WgmmaTile

GPTQ = Scheme("int4", FP16, 128)
SCHEMES = [
    Scheme("int4", BF16, 128),
    Scheme("int4", FP16, 128, zeros=True),
    Scheme("int4", BF16, 32, zeros=True, scale_dtype=FP16),
    Scheme("int4", FP16, 16),
    Scheme("int4", BF16),
    Scheme("int4", FP16, zeros=True),
    Scheme("int4", BF16, 64, zeros=True, scale_dtype=FP32),
    Scheme("int4", BF16, 128, offset=24),
    Scheme("int4", FP16, 128, zeros=True, shuffled=True),
    Scheme("int8", BF16, 64),
    Scheme("int8", BF16, 16, zeros=True),
    Scheme("int8", FP16, 128, zeros=True),
    Scheme("int8", FP16),
    Scheme("fp8", BF16, scale_dtype=FP32),
    Scheme("fp8", FP16, scale_dtype=FP32),
    Scheme("fp8", BF16, 128, scale_dtype=FP32, block_rows=128),
    Scheme("fp8", FP16, 128, scale_dtype=FP32, block_rows=128, offset=96),
    Scheme("fp8", BF16, 16, scale_dtype=FP32),
    Scheme("nvfp4", BF16, 16),
    Scheme("nvfp4", FP16, 16, offset=8),
    Scheme("mxfp4", BF16, 32),
    Scheme("mxfp4", FP16, 32),
    Scheme("mxfp8", BF16, 32),
    Scheme("mxfp8", FP16, 32, offset=16),
]


each_loop = pytest.mark.parametrize("tile", [SMALL, WGMMA, SKINNY_LINEAR], ids=["marlin", "wgmma", "skinny"])


def stage_columns(tile):
    if tile.is_skinny:
        return 128 * tile.warps
    return 128 if isinstance(tile, WgmmaTile) else 64 * tile.stage_chunks


def is_offered(scheme, tile):
    form = ops.pack(scheme.random(1, 128, 256)[0], scheme.dtype).layout.format
    runs_on_turing = scheme.dtype is FP16 and not form.weight_type.has_e8m0_scales
    offered = [other for card in (A100, H100) for other in tiles_for(form, specs.LINEAR, card)]
    return tile in offered or (runs_on_turing and tile in TURING_LINEAR_TILES)


@each_loop
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_each_format(device, scheme, tile):
    check_random_linear(device, scheme, 5, 200, 392, tile=tile, has_bias=True)


@pytest.mark.parametrize("tile", LINEAR_TILES, ids=str)
def test_each_tile_with_ragged_edges_and_any_number_of_stages(device, tile):
    pipeline = stage_columns(tile) * (12 if isinstance(tile, WgmmaTile) else tile.stages)
    for columns in (8, pipeline - 64, pipeline + stage_columns(tile) + 72):
        check_random_linear(device, GPTQ, tile.block_m + 3, tile.block_n + 20, columns, tile=tile, has_bias=True)


@pytest.mark.parametrize("turn", range(len(LINEAR_TILES)))
def test_each_tile_with_another_format(device, turn):
    tile, first = LINEAR_TILES[turn], (2 + 7 * turn) % len(SCHEMES)
    scheme = next(scheme for scheme in SCHEMES[first:] + SCHEMES[:first] if is_offered(scheme, tile))
    check_random_linear(device, scheme, tile.block_m - 1, tile.block_n + 4, stage_columns(tile) + 328, tile=tile)


@pytest.mark.parametrize(("rows", "columns"), [(1, 8), (7, 64), (66, 192), (576, 136), (33, 13), (64, 1)])
@each_loop
def test_sizes_that_fit_no_tile(device, rows, columns, tile):
    check_random_linear(device, GPTQ, 3, rows, columns, tile=tile, has_bias=True)


@pytest.mark.parametrize("tile", [tile for tile in LINEAR_TILES if isinstance(tile, WgmmaTile)], ids=str)
@pytest.mark.parametrize("columns", [64, 320, 1728])
def test_a_persistent_block_takes_many_tiles_in_turn(device, tile, columns):
    """With these numbers of stages, each work tile starts with another warpgroup along K."""
    device.card = replace(device.card, sms=2)
    check_random_linear(
        device, GPTQ, (14 if columns == 64 else 2) * tile.block_m + 1, tile.block_n + 8, columns, tile=tile
    )


@pytest.mark.parametrize("tile", SPLIT_TILES, ids=str)
def test_columns_in_parts_with_a_short_last_one_and_one_bias(device, tile):
    device.card = replace(device.card, sms=2)
    for columns, part_chunks in ((136, 2), (1416, 6), (1416, 4)):
        sizes = tile.block_m + 3, tile.block_n + 21, columns
        check_random_linear(device, GPTQ, *sizes, tile=tile, part_chunks=part_chunks, has_bias=True)


@pytest.mark.parametrize("scheme", SCHEMES[2::3] + SCHEMES[7:8] + SCHEMES[16:17], ids=str)
def test_each_part_finds_its_scales(device, scheme):
    check_random_linear(device, scheme, 5, 72, 648, tile=SPLIT_TILES[0], part_chunks=4, has_bias=True)


@pytest.mark.parametrize("tokens", [0, 1, 8, 9, 17, 65, 300])
def test_any_number_of_tokens(device, tokens):
    check_random_linear(device, GPTQ, tokens, 80, 256)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "nvfp4", "mxfp4", "mxfp4 for fp8", "mxfp8"])
@each_loop
def test_every_code_with_every_scale_is_exact(device, kind, dtype, tile):
    """One-hot activations read the decoded weights out."""
    kind, _, rounding = kind.partition(" for ")  # which has another order of bits
    count = 256 if kind.endswith("8") else 16
    columns = max(count, 64)
    rows = {"int4": 17, "int8": 256, "fp8": 16, "nvfp4": 127, "mxfp4": 24, "mxfp8": 22}[kind]
    codes = ((torch.arange(columns) + torch.arange(rows)[:, None]) % count)[None]
    by_row = torch.arange(rows, dtype=torch.uint8)[None, :, None]
    if kind == "fp8":
        matrix, weights = build(kind, codes.masked_fill(codes % 128 == 127, 0))
    elif kind == "mxfp8":  # the scaled weights span all of FP16, from 2^-24 to 448 * 2^7
        exponents = torch.cat([(133 - by_row).expand(1, -1, 7), 0 * by_row + 134], -1).roll(3, -1)
        matrix, weights = build(kind, codes.masked_fill(codes % 128 == 127, 0), exponents, group=32)
    elif kind == "nvfp4":
        matrix, weights = build(kind, codes, by_row.expand(1, -1, 4), group=16)
    elif kind == "mxfp4":
        matrix, weights = build(kind, codes, torch.cat([136 - by_row, 0 * by_row + 137], -1), group=32)
    else:
        scales = torch.tensor([1, -0.5], dtype=dtype).repeat(1, rows, columns // 64)
        matrix, weights = build(kind, codes, scales, zeros=by_row.expand(scales.shape), group=32)
    x = device.copy(torch.eye(columns, dtype=dtype))
    packed = ops.pack(matrix, dtype, activations=rounding or "16bit")
    assert (packed.layout.format.order == "signs") == bool(rounding)
    actual = run_linear(
        device, x, replace(packed, layout=packed.layout.with_policy(activations=ActivationFormat.A16)), tile=tile
    )
    assert torch.equal(actual.cpu().double(), weights[0].T)


@pytest.mark.parametrize("view", ["batched", "wider rows", "odd start", "transposed", "one row repeated"])
def test_activations_with_any_strides(device, view):
    matrix, weights = GPTQ.random(1, 48, 256)
    memory = device.copy(randn(256, 264, dtype=FP16))
    x = {
        "batched": memory.flatten()[: 6 * 256].view(2, 3, 256),
        "wider rows": memory[:6, 8:],
        "odd start": memory[:6, 3:259],
        "transposed": memory[:, :6].T,
        "one row repeated": memory[:1, :256].expand(6, -1),
    }[view]
    assert_within(run_linear(device, x, ops.pack(matrix, FP16)), *multiply(x.cpu(), weights[0], 1, FP16))
