"""From each dialect's tensors to the canonical form, whole and in slices."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from loading.stored_forms import FORMS, FP8_BLOCKS, checkpoint_of, fp8, named, words
from moe_quant_plugin import ops
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.dialects import mimo
from moe_quant_plugin.loading.slices import Span, split_evenly
from moe_quant_plugin.loading.staging import Staging

MODULE = "model.layers.0.mlp.experts.0.down_proj"


def stage(scheme, tensors, rows=None, columns=None):
    size = scheme.size(*tensors[scheme.codes].shape)
    rows, columns = (span or Span(0, total, total) for span, total in zip((rows, columns), size, strict=True))
    staging = Staging(scheme, 1, [rows.length], columns, torch.bfloat16, first_row=rows.start)
    for role, suffix in scheme.suffixes.items():
        staging.load(role, tensors[suffix], 0, 0, rows)
    return staging


def staged_weights(config, tensors, *spans):
    scheme = checkpoint_of(config, named(MODULE, tensors)).stored(MODULE)
    return stage(scheme, tensors, *spans).read(slice(None)).dequantize(torch.float64)[0]


def assert_same(got, wanted):
    """Exact, but for the reciprocal of a global scale that divides, which is rounded to FP32."""
    torch.testing.assert_close(got, wanted, rtol=2**-23, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_the_weights_are_those_stored(form):
    tensors, weights = FORMS[form].random(200, 320)
    assert_same(staged_weights(FORMS[form].config, tensors), weights)


@st.composite
def spans(draw, unit, most):
    total = unit * draw(st.integers(1, most))
    start = draw(st.integers(0, total - 1))
    return Span(start, draw(st.integers(1, total - start)), total)


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=12)
@given(rows=spans(8, 40), columns=spans(32, 12))
def test_any_slice_is_that_part_of_the_whole(form, rows, columns):
    torch.manual_seed(0)
    tensors, weights = FORMS[form].random(rows.total, columns.total)
    assert_same(staged_weights(FORMS[form].config, tensors, rows, columns), weights[rows.indices, columns.indices])


@given(form=st.sampled_from(list(FORMS)), rows=spans(8, 20), columns=spans(32, 12))
@settings(max_examples=60)
def test_any_slice_survives_packing_in_place(form, rows, columns):
    torch.manual_seed(0)
    tensors, weights = FORMS[form].random(rows.total, columns.total)
    scheme = checkpoint_of(FORMS[form].config, named(MODULE, tensors)).stored(MODULE)
    got = ops.unpack(stage(scheme, tensors, rows, columns).pack(Options())).dequantize(torch.float64)[0]
    rounding = 2**-8 if scheme.scale_dtype is torch.float16 else 2**-23  # a BF16 model may round FP16 scales
    torch.testing.assert_close(got, weights[rows.indices, columns.indices], rtol=rounding, atol=0)


@given(total=st.integers(1, 20_000), ranks=st.integers(1, 16), unit=st.sampled_from([8, 16, 32]))
def test_the_shares_of_the_ranks_cover_a_width_once(total, ranks, unit):
    shares = [split_evenly(total, rank, ranks, unit) for rank in range(ranks)]
    assert [index for share in shares for index in range(total)[share.indices]] == list(range(total))
    assert all(share.start % unit == 0 for share in shares if share.length)


def test_a_v1_zero_point_of_0_borrows_from_its_neighbour():
    zeros = torch.tensor([[0, 5, 0, 0, 15, 1, 8, 0]])
    tensors = {
        "qweight": torch.zeros(8, 8, dtype=torch.int32),
        "qzeros": (words(zeros, 4).long() - 0x11111111).int(),
        "scales": torch.ones(1, 8, dtype=torch.float16),
        "g_idx": torch.zeros(64, dtype=torch.int32),
    }
    assert staged_weights(FORMS["gptq-asym"].config, tensors)[:, 0].tolist() == (-zeros[0]).tolist()


def test_symmetric_gptq_under_the_label_of_the_other_format():
    tensors, weights = FORMS["gptq"].random(64, 128)
    assert_same(staged_weights(FORMS["gptq"].config | {"checkpoint_format": "gptq_v2"}, tensors), weights)


@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 3, 1)])
def test_modelopt_block_scales_with_or_without_axes_of_one(shape):
    tensors, weights = fp8(256, 384, None, name="weight_scale")
    tensors["weight_scale"] = tensors["weight_scale"].view(shape)
    assert_same(staged_weights(dict(quant_method="modelopt", quant_algo="FP8_PB_WO"), tensors), weights)


@pytest.mark.parametrize("own_grids", [True, False])
def test_mimo_slabs_become_q_k_and_v(own_grids):
    module, widths = "model.layers.0.self_attn.qkv_proj", [2 * 192, 2 * 48, 2 * 32]
    made = [fp8(272, 256, None) for _ in range(2)] if own_grids else [fp8(544, 256, None)]
    tensors = {suffix: torch.cat([stored[suffix] for stored, _ in made]) for suffix in made[0][0]}
    slabs = torch.cat([weights for _, weights in made]).view(2, 272, 256)
    checkpoint = checkpoint_of(FP8_BLOCKS, named(module, tensors), model_type="mimo_v2", num_key_value_heads=2)
    scheme = checkpoint.stored(module)
    parts = dict(mimo.split_qkv(module, scheme, mimo.count_slabs(checkpoint.model, module, scheme), widths, tensors))
    for name, wanted in zip("qkv", slabs.split([192, 48, 32], 1), strict=True):
        codes, scales = (parts[module.replace("qkv", name) + suffix] for suffix in (".weight", ".weight_scale_inv"))
        assert_same(codes.double() * scales.double().repeat_interleave(128, 1), wanted.flatten(0, 1))


def test_supplied_checkpoints_give_the_weights_that_their_tools_do():
    root = os.environ.get("MOE_QUANT_TEST_CHECKPOINTS") or pytest.skip("MOE_QUANT_TEST_CHECKPOINTS is not set")
    compared = 0
    for path in sorted(Path(root).glob("*/expected.tensors")):
        checkpoint = Checkpoint.from_folder(path.parent)
        stored = {name: t for file in path.parent.glob("*.safetensors") for name, t in load_file(file).items()}
        for name, wanted in load_file(path).items():
            module = name.removesuffix(".weight")
            if module in checkpoint.modules and (scheme := checkpoint.stored(module)):
                tensors = {suffix: stored[f"{module}.{suffix}"] for suffix in scheme.suffixes.values()}
                got = stage(scheme, tensors).read(slice(None)).dequantize()[0]
                torch.testing.assert_close(got, wanted, rtol=1e-6, atol=0, msg=f"{path.parent.name}: {module} differs")
                compared += 1
    assert compared or pytest.skip("no expected.tensors holds dequantized weights")
