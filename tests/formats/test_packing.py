"""Packing loses nothing, for any code, shape and grouping, and refuses what cannot be computed."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from matrices import BF16, FP16, FP32, Scheme, build
from moe_quant_plugin import ops
from moe_quant_plugin.formats.layout import ScaleType
from moe_quant_plugin.formats.packed import MatrixSpec

KINDS, GROUPS = [kind.value for kind in ops.WeightType], {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}


def weights_of(packed):
    return ops.unpack(packed).dequantize(torch.float64)


@st.composite
def schemes(draw):
    kind = draw(st.sampled_from(KINDS))
    group = GROUPS.get(kind) or draw(st.sampled_from([None, 16, 24, 32, 64, 128, 256]))
    shuffled = group is not None and draw(st.booleans())
    return Scheme(
        kind,
        draw(st.sampled_from([FP16, BF16])),
        group,
        zeros=kind.startswith("int") and draw(st.booleans()),
        scale_dtype=draw(st.sampled_from([None, FP32])),
        block_rows=draw(st.sampled_from([1, 8, 128])),
        offset=0 if shuffled or not group else draw(st.sampled_from([0, 4, 8, 16, 32, 96])) % group,
        shuffled=shuffled,
    )


sizes = st.one_of(st.integers(1, 200), st.integers(1, 40).map(lambda n: 8 * n))


@given(schemes(), st.integers(1, 3), sizes, sizes, st.booleans())
def test_unpacking_returns_the_stored_weights(scheme, experts, rows, columns, gated):
    matrix, weights = scheme.random(experts, rows * (1 + gated), columns)
    packed = ops.pack(matrix, scheme.dtype, gated=gated)
    assert torch.equal(matrix.dequantize(torch.float64), weights)
    assert torch.equal(weights_of(packed), weights)
    assert MatrixSpec.from_key(packed.layout.key) == packed.layout


@given(schemes(), sizes, sizes, st.booleans())
def test_packing_in_place_gives_the_same_bytes(scheme, rows, columns, gated):
    matrix, _ = scheme.random(3, rows * (1 + gated), columns)
    expected = ops.pack(matrix, scheme.dtype, gated=gated)
    grouping = dict(group_size=scheme.group, group_offset=scheme.offset)
    size = 3 * ops.code_bytes(matrix.weight_type, matrix.rows, columns, **grouping)
    codes = torch.empty(size, dtype=torch.uint8)[: matrix.codes.numel()].view(matrix.codes.shape).copy_(matrix.codes)
    scales = matrix.scales.contiguous()
    matrix = replace(matrix, codes=codes, scales=scales)
    packed = ops.pack_experts(matrix.select, 3, scheme.dtype, gated=gated, reuse_codes=codes, reuse_scales=scales)
    torch.testing.assert_close(packed.tensors(), expected.tensors(), rtol=0, atol=0)
    assert scheme.shuffled or packed.codes.data_ptr() == codes.data_ptr()


@pytest.mark.parametrize("kind", KINDS)
def test_every_code_in_every_position_of_a_tile(kind):
    count = 256 if kind.endswith("8") else 16
    codes = (torch.arange(count).view(-1, 1, 1) + torch.arange(16 * 64).view(16, 64)) % count
    if kind.endswith("fp8"):
        codes[codes % 128 == 127] = 0
    group = GROUPS.get(kind)
    scales = group and torch.full((count, 16, 64 // group), 120, dtype=torch.uint8)
    matrix, weights = build(kind, codes, scales, group=group)
    packed = ops.pack(matrix, BF16)
    assert torch.equal(ops.unpack(packed).codes, matrix.codes)
    assert torch.equal(weights_of(packed), weights)


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("int4", BF16, 128, scale_dtype=FP16),
        Scheme("int4", BF16, 128, zeros=True, scale_dtype=FP16),
        Scheme("int4", BF16, zeros=True),
        Scheme("fp8", BF16, 128, scale_dtype=FP32, block_rows=128),
        Scheme("nvfp4", BF16, 16),
        Scheme("mxfp4", BF16, 32),
        Scheme("mxfp8", BF16, 32),
    ],
    ids=str,
)
def test_packed_weights_are_within_three_percent_of_the_checkpoint(scheme):
    matrix, _ = scheme.random(1, 256, 768)
    stored = matrix.codes.nbytes + matrix.scales.nbytes // scheme.block_rows + scheme.zeros * matrix.scales.numel() // 2
    packed = ops.pack(matrix, scheme.dtype)
    assert sum(tensor.nbytes for tensor in packed.tensors().values()) <= 1.03 * stored
    assert not packed.layout.notes


@pytest.mark.parametrize(("group", "width", "ranks"), [(128, 768, 8), (128, 1408, 8), (32, 2880, 8), (16, 1856, 8)])
def test_slices_that_cut_a_group_need_no_gather(group, width, ranks):
    kind = {128: "int4", 32: "mxfp4", 16: "nvfp4"}[group]
    for rank in range(ranks):
        matrix, _ = Scheme(kind, BF16, group, offset=rank * width // ranks % group).random(1, 16, width // ranks)
        layout = ops.pack(matrix, BF16).layout
        assert not layout.notes
        assert layout.padded_k < width // ranks + 96


def test_a_sorted_group_index_and_symmetric_zeros_cost_nothing():
    matrix, _ = Scheme("int4", FP16, 128).random(2, 16, 256)
    index = (torch.arange(256, dtype=torch.int32) // 128).expand(2, -1)
    spelled_out = replace(matrix, group_index=index, zeros=torch.full_like(matrix.scales, 8, dtype=torch.uint8))
    assert ops.pack(spelled_out, FP16).layout == ops.pack(matrix, FP16).layout


@pytest.mark.parametrize(
    ("kind", "code", "exponent", "scale_type"),
    [
        ("mxfp4", 8, 0, ScaleType.EXPONENT),
        ("mxfp4", 1, 0, ScaleType.FLOAT),
        ("mxfp8", 0x80, 0, ScaleType.EXPONENT),
        ("mxfp8", 8, 0, ScaleType.FLOAT),
        ("mxfp8", 1, 127 - 22, ScaleType.EXPONENT),
        ("mxfp8", 1, 127 - 23, ScaleType.FLOAT),
    ],
)
def test_a_far_exponent_matters_only_for_weights_that_are_not_zero(kind, code, exponent, scale_type):
    codes = torch.tensor([7, code]).repeat_interleave(32).view(1, 1, 64)
    matrix, weights = build(kind, codes, torch.tensor([[[127, exponent]]], dtype=torch.uint8), group=32)
    packed = ops.pack(matrix, FP16)
    assert packed.layout.format.scale_type is scale_type
    assert bool(packed.layout.notes) == (scale_type is ScaleType.FLOAT)
    assert torch.equal(weights_of(packed), weights)


@pytest.mark.parametrize("scale", [1e-9, 1e4])
def test_bf16_scales_outside_fp16_are_kept_as_they_are(scale):
    matrix, weights = build("int4", torch.zeros(1, 1, 64), torch.tensor([[[1, scale]]], dtype=BF16), group=32)
    packed = ops.pack(matrix, FP16)
    assert "do not fit float16" in packed.layout.notes[0]
    assert torch.equal(weights_of(packed), weights)


@pytest.mark.parametrize(
    ("scheme", "field", "value", "message"),
    [
        (Scheme("int4", FP16, 32), "scales", float("nan"), "group scale is not finite"),
        (Scheme("int8", FP16), "scales", float("-inf"), "group scale is not finite"),
        (Scheme("nvfp4", FP16, 16), "scales", float("nan"), "group scale is not finite"),
        (Scheme("mxfp4", FP16, 32), "scales", 255, "group scale is not finite"),
        (Scheme("nvfp4", FP16, 16), "row_scales", float("inf"), "global scale is not finite"),
        (Scheme("fp8", FP16), "codes", 0x7F, "FP8 weight is NaN"),
        (Scheme("fp8", FP16), "codes", 0xFF, "FP8 weight is NaN"),
        (Scheme("mxfp8", FP16, 32), "codes", 0x7F, "FP8 weight is NaN"),
        (Scheme("mxfp8", FP16, 32), "scales", 255, "group scale is not finite"),
        (Scheme("int4", FP16, 32, zeros=True), "zeros", 17, "zero point"),
        (Scheme("int4", FP16, 32, shuffled=True), "group_index", 4, "g_idx"),
        (Scheme("int4", FP16, 32, shuffled=True), "group_index", -1, "g_idx"),
    ],
    ids=str,
)
def test_damaged_numbers_are_refused(scheme, field, value, message):
    matrix, _ = scheme.random(3, 8, 64)
    tensor = getattr(matrix, field)
    tensor[(1, *[-1] * (tensor.dim() - 1))] = value
    with pytest.raises(ValueError, match=message):
        ops.pack(matrix, FP16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(columns=96), "codes must be"),
        (dict(group_size=16), "scales must be"),
        (dict(group_size=0), "group_size must be positive"),
        (dict(group_offset=32), "group_offset"),
        (dict(scales=None), "need scales"),
        (dict(row_scales=torch.ones(1, 7, dtype=FP16)), "row_scales must be torch.float32"),
    ],
)
def test_misshapen_matrices_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(Scheme("int4", FP16, 32).random(1, 7, 64)[0], **change)


def test_unusable_arguments_are_refused():
    matrix, _ = Scheme("int4", FP16, 32).random(2, 7, 64)
    with pytest.raises(ValueError, match="use float16 or bfloat16"):
        ops.pack(matrix, FP32)
    with pytest.raises(ValueError, match="7 is odd"):
        ops.pack(matrix, FP16, gated=True)
    with pytest.raises(ValueError, match="must return those experts"):
        ops.pack_experts(lambda _: matrix, 2, FP16)
