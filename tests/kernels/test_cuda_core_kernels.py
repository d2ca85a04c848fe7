"""The FP8 GEMM for up to four rows: on a layer's packed weights, and as ops.fp8_gemm on plain operands."""

import pytest
import torch

from host import H100
from kernel_runs import assert_within, multiply, put, randn, run_linear
from matrices import BF16, FP16, FP32, Scheme, build, minifloat
from moe_quant_plugin import ops
from moe_quant_plugin.kernels import dispatch
from moe_quant_plugin.kernels.mainloops import cuda_cores
from moe_quant_plugin.ops import fp8, launches

E4M3 = torch.float8_e4m3fn
CHANNEL, BLOCKS = Scheme("fp8", FP16, scale_dtype=FP32), Scheme("fp8", FP16, 128, scale_dtype=FP32, block_rows=128)


def check_packed(device, matrix, weights, x):
    packed, bias = ops.pack(matrix, x.dtype, cuda_core_gemm="on"), randn(matrix.rows, dtype=x.dtype)
    actual = run_linear(device, put(device, x), packed, bias)
    assert dispatch.linear_plan(packed.layout.key, device.card, len(x)).kernel.name.startswith("cuda_cores")
    expected, bound = multiply(x, weights[0], 0, x.dtype)
    assert_within(actual, expected + bias.double(), bound)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4])
def test_packed_weights_of_any_size(device, tokens):
    scheme = (CHANNEL, BLOCKS)[tokens % 2]
    for rows, columns in ((1, 8), (70, 520), (150, 4680), (33, 37), (2200, 72)):
        check_packed(device, *scheme.random(1, rows, columns), randn(tokens, columns + 8, dtype=FP16)[:, :columns])


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("fp8", BF16, 128, scale_dtype=FP32),
        Scheme("fp8", FP16, 128, scale_dtype=FP32, block_rows=128, offset=24),
        Scheme("fp8", FP16, 32, scale_dtype=FP32, block_rows=32),
        Scheme("fp8", FP16, 16, scale_dtype=FP32),
    ],
    ids=str,
)
def test_each_kind_of_scales(device, scheme):
    check_packed(device, *scheme.random(1, 140, 1000), randn(3, 1000, dtype=scheme.dtype))


def test_every_code(device):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127]).view(1, -1, 1).expand(1, -1, 8)
    check_packed(device, *build("fp8", codes, torch.ones(1, 254, 1)), torch.eye(8, dtype=FP16)[:3])


def operands(tokens, rows, columns, per_row=(True, True), padding=0):
    """Random E4M3 rows, their scales, and their values in float64, for a and for b."""
    generator, found = torch.Generator().manual_seed(rows + columns), []
    for count, has_own in zip((tokens, rows), per_row, strict=True):
        codes = torch.randint(256, (count, columns), generator=generator, dtype=torch.uint8)
        codes[codes % 128 == 127] = 0
        scales = (0.5 + torch.rand((count,) if has_own else (), generator=generator)) / 300
        padded = torch.nn.functional.pad(codes, (padding, padding), value=0xFF).view(E4M3)
        found.append((padded[:, padding : padding + columns], scales, minifloat(codes, 4, 3) * scales.view(-1, 1)))
    return found


def run_plain(device, a, b, a_scales, b_scales, bias, dtype):
    arguments = [put(device, tensor) for tensor in (a, b, a_scales, b_scales, bias)]
    fp8.check(*arguments, dtype)
    device.load([cuda_cores.plain_kernel(cuda_cores.tile_for(len(a), len(b), device.card), dtype)])
    return launches.fp8_gemm(device, *arguments, dtype)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4])
def test_plain_operands_of_any_size_alignment_and_scales(device, tokens):
    dtype = BF16 if tokens % 2 and device.card.arch > 75 else FP16
    sizes = (1, 1, 0), (70, 4672, 0), (33, 1040, 16), (17, 333, 0), (20, 256, 3), (2200, 64, 0)
    for index, (rows, columns, padding) in enumerate(sizes, tokens):
        per_row, bias = (index % 2, index // 2 % 2), randn(rows, dtype=dtype) if index % 3 else None
        (a, a_scales, x), (b, b_scales, weights) = operands(tokens, rows, columns, per_row, padding)
        expected, bound = multiply(x, weights, 0, dtype)
        actual = run_plain(device, a, b, a_scales, b_scales, bias, dtype)
        assert_within(actual, expected if bias is None else expected + bias.double(), bound)


def test_a_nan_in_plain_operands_reaches_its_row_or_column(device):
    (a, a_scales, _), (b, b_scales, _) = operands(3, 20, 128)
    a.view(torch.uint8)[1, 77], b.view(torch.uint8)[5, 6], b.view(torch.uint8)[18, 3] = 0x7F, 0xFF, 0x7F
    expected = torch.zeros(3, 20, dtype=torch.bool)
    expected[1] = expected[:, 5] = expected[:, 18] = True
    assert run_plain(device, a, b, a_scales, b_scales, None, FP16).isnan().cpu().equal(expected)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_public_op_eager_and_compiled(place):
    (a, a_scales, x), (b, b_scales, weights) = operands(4, 100, 512)
    arguments = [tensor.to(place) for tensor in (a, b, a_scales[:, None], b_scales)]
    ops.prepare_fp8_gemm(place)
    for run in (ops.fp8_gemm, torch.compile(ops.fp8_gemm, backend="aot_eager", fullgraph=True)):
        assert_within(run(*arguments, out_dtype=FP16), *multiply(x, weights, 0, FP16))
    assert ops.fp8_gemm(arguments[0][:0], arguments[1], arguments[2][:0], arguments[3], None, FP16).shape == (0, 100)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.zeros(5, 64, dtype=E4M3), "a_scales": torch.ones(())}, "at most 4 rows"),
        ({"a": torch.zeros(2, 64)}, "a must be a row-major float8_e4m3fn"),
        ({"b": torch.zeros(64, 8, dtype=E4M3).T}, "b must be a row-major"),
        ({"b": torch.zeros(8, 32, dtype=E4M3)}, r"a must be \[M, K\]"),
        ({"b_scales": torch.ones(7)}, "b_scales"),
        ({"b_scales": torch.ones(16)[::2]}, "b_scales"),
        ({"a_scales": torch.ones(2, dtype=FP16)}, "a_scales"),
        ({"bias": torch.ones(8)}, "bias must be contiguous torch.bfloat16"),
        ({"out_dtype": FP32}, "out_dtype must be"),
    ],
)
def test_wrong_operands_are_refused(change, message):
    (a, a_scales, _), (b, b_scales, _) = operands(2, 8, 64)
    with pytest.raises(ValueError, match=message):
        ops.fp8_gemm(**{"a": a, "b": b, "a_scales": a_scales, "b_scales": b_scales} | change)


def test_the_setting_forces_the_choice_up_to_four_rows():
    def chosen(setting, tokens):
        layout = ops.pack(CHANNEL.random(1, 512, 1024)[0], FP16, cuda_core_gemm=setting).layout
        kernel = dispatch.linear_plan(layout.key, H100, tokens).kernel
        assert kernel in dispatch.linear_kernels(layout, H100)
        return kernel.name.startswith("cuda_cores")

    assert [chosen("on", tokens) for tokens in range(1, 6)] == [True] * 4 + [False]
    assert not any(chosen("off", tokens) for tokens in range(1, 6))
    assert [chosen("auto", tokens) for tokens in range(1, 5)] == [True, False, False, False]
