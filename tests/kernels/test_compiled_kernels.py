"""The kernels assemble for each target without spills, and without ptxas serializing their wgmmas."""

import re
import struct
import subprocess
from collections import Counter
from dataclasses import replace

import pytest
import torch
import triton

from host import H100
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format, ScaleType
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import auxiliary, cards, plain_gemm, routers, specs
from moe_quant_plugin.kernels.mainloops import cuda_cores, tiles_for
from moe_quant_plugin.kernels.mainloops.wgmma import RsTile
from moe_quant_plugin.kernels.plans import moe_specs_for_tile
from moe_quant_plugin.runtime import compiler
from moe_quant_plugin.runtime.compiler import compile_all
from moe_quant_plugin.runtime.headers import included_headers

CARDS = [row.card for row in cards.ARCHITECTURES.values()]
BF16, FP16 = torch.bfloat16, torch.float16
MXFP4 = Format(WeightType.MXFP4, BF16, ScaleType.EXPONENT, 32, False)
SIGNS = replace(MXFP4, order="signs")
MXFP8 = Format(WeightType.MXFP8, BF16, ScaleType.EXPONENT, 32, False)
FORMATS = [
    Format(WeightType.INT4, BF16, ScaleType.HALF, 128, False),
    Format(WeightType.INT4, FP16, ScaleType.HALF, 32, True),
    Format(WeightType.INT8, BF16, ScaleType.HALF, 64, True),
    Format(WeightType.FP8, BF16, ScaleType.FLOAT_BLOCK, 128, False),
    Format(WeightType.FP8, FP16, ScaleType.NONE, 128, False),
    Format(WeightType.NVFP4, BF16, ScaleType.E4M3, 16, False),
    MXFP4,
    Format(WeightType.INT4, BF16, ScaleType.BOUNDED, 128, False),
    replace(MXFP4, order="spread"),
    SIGNS,
    MXFP8,
]
BF16_ONLY = (ScaleType.EXPONENT, ScaleType.BOUNDED)
INT8_FORMATS = [
    Format(WeightType.INT4, FP16, ScaleType.NONE, 128, False),
    *FORMATS[:2],
    Format(WeightType.INT8, FP16, ScaleType.NONE, 128, False),
]
FP8_FORMATS = [replace(form, order="direct") for form in FORMATS[3:5]]
SPECS = (specs.LINEAR, *specs.moe_specs("silu", True))


def fp8_experts(form):
    return specs.moe_specs("silu", True, specs.experts_fp8(form))


def kernel_of(tile, form, spec, card):
    """With the form of an experts' GEMM that the dispatcher gives this tile."""
    if spec.is_indexed:
        w2 = MatrixSpec(form, 128, 128, False, chunks=2, records=2, lead=0, gathered=False)
        spec = moe_specs_for_tile(spec, spec, tile, w2)[spec.epilogue is specs.Epilogue.COMBINE]
    return tile.kernel(form, spec, card)


def assert_clean(found, card):
    assert 0 < max(kernel.shared_bytes for kernel in found) <= card.shared_per_block
    for name, compiled in compile_all(found, card.arch).items():
        assert (compiled.resources.spill_bytes, compiled.resources.stack_bytes) == (0, 0), name
        assert "serialized" not in compiled.log, name


def with_formats_in_turn(card, spec, formats, turn):
    """A kernel for each tile that any of the formats has."""
    if card.arch == 75:
        formats = [replace(form, dtype=FP16) for form in formats if form.scale_type not in BF16_ONLY]
    users = {}
    for form in formats:
        for tile in tiles_for(form, spec, card):
            users.setdefault(tile, []).append(form)
    return [kernel_of(tile, forms[n % len(forms)], spec, card) for n, (tile, forms) in enumerate(users.items(), turn)]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm{card.arch}")
def test_each_tile_on_each_target(card, spec):
    assert_clean(with_formats_in_turn(card, spec, FORMATS, CARDS.index(card) + 2 * SPECS.index(spec)), card)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm{card.arch}")
def test_each_tile_with_int8_activations(card):
    turn = CARDS.index(card)
    spec = (specs.LINEAR_INT8, *specs.moe_specs("silu", True, ActivationFormat.INT8))[turn % 3]
    assert_clean(with_formats_in_turn(card, spec, INT8_FORMATS, turn // 3), card)


def test_each_tile_that_splits_the_columns():
    assert_clean(
        [kernel for turn in (0, 3) for kernel in with_formats_in_turn(H100, specs.SPLIT_K, FORMATS, turn)], H100
    )


@pytest.mark.parametrize(
    ("form", "spec"),
    [
        (MXFP4, specs.CONTIGUOUS),
        *((form, spec) for form in (MXFP4, SIGNS) for spec in fp8_experts(form)),
        (Format(WeightType.MXFP4, BF16, ScaleType.FLOAT, 128, False), specs.MASKED),
        *((form, specs.LINEAR_FP8) for form in (FORMATS[0], MXFP8)),
        (FORMATS[0], fp8_experts(FORMATS[0])[0]),
        (MXFP8, fp8_experts(MXFP8)[1]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_tile_with_fp8_activations(form, spec):
    assert_clean([kernel_of(tile, form, spec, H100) for tile in tiles_for(form, spec, H100)], H100)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm{card.arch}")
def test_the_small_kernels(card):
    dtypes = cards.architecture(card.arch).dtypes
    rounded = [(INT8_FORMATS[0], specs.LINEAR_INT8)]
    summed = [(INT8_FORMATS[0], SPECS[2]._replace(has_bf16_partials=dtype is BF16)) for dtype in dtypes]
    if card.architecture.has_fp8:
        rounded += [(form, specs.LINEAR_FP8) for form in FP8_FORMATS]
        rounded += [(form, fp8_experts(form)[0]) for form in (FP8_FORMATS[0], MXFP4)]
    found = [auxiliary.quant(replace(form, dtype=dtype), spec) for form, spec in rounded for dtype in dtypes]
    found += [auxiliary.reduce(replace(form, dtype=dtype), spec) for form, spec in summed for dtype in dtypes]
    found += plain_gemm.kernels(card, *dtypes, torch.float32)
    assert_clean([auxiliary.SORT, auxiliary.GATHER, *routers.KERNELS, *auxiliary.REPACK.values(), *found], card)


@pytest.mark.parametrize(
    "card",
    [card for card in CARDS if cards.multiplies_fp8(card.arch, WeightType.FP8)],
    ids=lambda card: f"sm{card.arch}",
)
def test_each_tile_with_fp8_weights_and_activations(card):
    for form in FP8_FORMATS:
        assert_clean(with_formats_in_turn(card, specs.LINEAR_FP8, [form], 0), card)
    for turn, spec in enumerate(specs.moe_specs("silu", True, ActivationFormat.FP8)):
        assert_clean(with_formats_in_turn(card, spec, FP8_FORMATS, turn), card)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm{card.arch}")
def test_the_cuda_core_kernels(card):
    dtype = cards.architecture(card.arch).dtypes[-1]
    forms = [replace(form, dtype=dtype) for form in FP8_FORMATS]
    tiles = list(cuda_cores.TILES.values())[CARDS.index(card) % 3 :: 3]
    packed = [tile.kernel(forms[tile.block_m % 2], specs.LINEAR, card) for tile in tiles]
    assert_clean([*packed, *(cuda_cores.plain_kernel(tile, dtype) for tile in tiles)], card)


@pytest.mark.parametrize("card", [card for card in CARDS if card.arch >= 90], ids=lambda card: f"sm{card.arch}")
def test_no_copy_with_an_l2_policy_is_miscompiled(card, tmp_path):
    """See `copy_destination`. The mistake shows as a descriptor in an odd register, where it takes an aligned pair."""
    turn, cubin = CARDS.index(card), tmp_path / "kernel.cubin"
    found = [one for i, spec in enumerate(SPECS) for one in with_formats_in_turn(card, spec, FORMATS, turn + 2 * i)]
    found = [one for one in (*found, *plain_gemm.kernels(card, BF16)) if re.match("marlin|skinny|plain_mma", one.name)]
    for name, compiled in compile_all(found, card.arch).items():
        cubin.write_bytes(compiled.cubin)
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin], text=True)
        assert {int(number) % 2 for number in re.findall(r"LDGSTS.*desc\[UR(\d+)\]", sass)} == {0}, name


BELOW, AT_MOST = (f"current {relation} opaque_bound<Tile::kStages>(left)" for relation in ("<", "<="))
BY_PASS, BY_BATCH = (BELOW.replace("(left)", f"(left + {name})") for name in ("kPass", "kIndex"))


def opcodes(kernel, headers):
    """How often each opcode occurs in the kernel, for sm90. The order and the registers can vary from run to run."""
    elf = compiler._compile(kernel, headers, 90, None).cubin
    (table,), (entry_bytes, count, names) = struct.unpack_from("Q", elf, 0x28), struct.unpack_from("3H", elf, 0x3A)
    sections = [struct.unpack_from("I20xQQ", elf, table + i * entry_bytes) for i in range(count)]
    first_name = sections[names][1]
    (text,) = (elf[at : at + size] for name, at, size in sections if elf.startswith(b".text.", first_name + name))
    return Counter(low_bits & 0xFFF for (low_bits,) in struct.iter_unpack("H14x", text))


@pytest.mark.parametrize(
    ("form", "spec", "m", "condition", "replacements"),
    [
        (FORMATS[0], specs.LINEAR, 64, BELOW, ["true"]),
        (SIGNS, specs.MASKED, 64, BELOW, ["true"]),
        (SIGNS, specs.MASKED, 64, AT_MOST, ["true", BELOW]),
        (SIGNS, specs.MASKED, 128, BY_PASS, ["true"]),
        (SIGNS, fp8_experts(SIGNS)[1], 128, BY_BATCH, ["true"]),
    ],
    ids=["the usual loop", "overlapping promotion, first", "overlapping promotion, second", "by chunks", "in spans"],
)
def test_the_compiler_does_not_see_through_the_conditions_that_are_always_true(form, spec, m, condition, replacements):
    """See `opaque_bound`. If this fails, this NVRTC is free to move dequantization across a wgmma wait, which is slow.

    A condition that the compiler had proved true, or equal to the other, could be replaced without any effect.
    """
    kernel = RsTile(block_m=m, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=m).kernel(form, spec, H100)
    headers = included_headers(kernel.source())
    name = f"mainloop/sm90/{'rs_8_bit_loops' if spec.activations.is_quantized else 'rs_mainloop'}.cuh"

    def compiled_with(replacement):
        assert condition in headers[name]
        return opcodes(kernel, headers | {name: headers[name].replace(condition, replacement)})

    real = opcodes(kernel, headers)
    assert real == compiled_with(f"({condition})"), "a change that means nothing must leave the same instructions"
    assert all(compiled_with(replacement) != real for replacement in replacements)
