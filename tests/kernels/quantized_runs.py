"""Runs ops that may quantize their activations to 8 bits. Each step is held to float64, given the step before it."""

from functools import partial

import torch

from kernel_runs import (
    Recording,
    assert_within,
    multiply,
    multiply_fp8,
    put,
    rounding,
    run_linear,
    sum_error,
)
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import specs
from moe_quant_plugin.kernels.workspace import moe_workspace


def _errors_of_16_bits(card):
    """Turing's subnormal runs lose 2^-14 of a token's largest, and the sweep has rows of up to 4 times its scale."""
    return sum_error(card), 4 * 2.0**-14 if card.arch == 75 else 0.0


def _drift(x, weights):
    """Each MMA of 16 columns truncates the running sum, which for random products is about as large as their norm."""
    return x.shape[1] / 16 * 2.0**-23 * (x.double().square() @ weights.square().T).sqrt()


def _for_8_bit_codes(values):
    return values.unflatten(1, (-1, 8, 2)).transpose(2, 3).flatten(1)


def int8_rows(recording, kind):
    """Each buffer rounded for this kind of weights, as float64 in packed column order, with its scales."""
    found = []
    for codes, scales in recording.with_next(torch.int8):
        plain = codes.unflatten(1, (-1, 2, 8, 2)).permute(0, 1, 4, 2, 3).flatten(1)
        plain = _for_8_bit_codes(codes) if kind.bits == 8 else plain
        found.append((plain.double() * scales.double(), scales.double()))
    return found


def fp8_rows(recording, kind):
    """The same for FP8."""
    found = []
    for codes, scales in recording.with_next(torch.uint8):
        values = codes.view(torch.float8_e4m3fn).double()
        values = _for_8_bit_codes(values) if kind.bits == 8 else values.unflatten(1, (-1, 2, 4, 4)).transpose(2, 4)
        scales = scales.double().repeat_interleave(codes.shape[1] // scales.shape[1], 1)
        found.append((values.flatten(1) * scales, scales))
    return found


def in_plain_order(rounded, packed, expert=0):
    layout = packed.layout
    if packed.columns is None:
        return rounded[:, layout.lead : layout.lead + layout.columns]
    return rounded[:, packed.columns[expert].argsort()[-layout.columns :]]


def assert_int8(rounded, scales, exact, slack=0.0):
    """A row's largest size maps to 127, and each value is the nearest step."""
    slack = slack + 1e-6 * exact.abs()
    wanted = (exact.abs().amax(1, keepdim=True) / 127).clamp(min=2.0**-126)
    assert ((scales - wanted).abs() <= slack.amax(1, keepdim=True) / 127 + 1e-6 * scales).all()
    assert ((rounded - exact).abs() <= scales / 2 + slack).all()


def assert_fp8(rounded, scales, exact, slack=0.0, *, block=128, fixed=None):
    """Each block's largest size sets its scale unless that is `fixed`, and each value is the nearest that E4M3 has."""
    slack, padding = slack + 1e-6 * exact.abs(), (0, scales.shape[1] - exact.shape[1])
    rounded, exact, slack = (torch.nn.functional.pad(t, padding) for t in (rounded, exact, slack))
    if fixed is None:
        largest, leeway = (
            t.unflatten(1, (-1, block)).amax(2).repeat_interleave(block, 1) for t in (exact.abs(), slack)
        )
        assert ((scales - (largest / 448).clamp(min=2.0**-126)).abs() <= leeway / 448 + 1e-6 * scales).all()
    else:
        assert (scales == max(float(fixed), 2.0**-126)).all()
        exact = exact.clamp(-448 * scales, 448 * scales)
    spacing = 2.0 ** ((exact.abs() + slack) / scales).log2().floor().clamp(min=-6) / 8 * scales
    assert ((rounded - exact).abs() <= spacing / 2 + slack).all()


def _of_scales(roundings):
    """A scheme's roundings that remain with 8-bit activations: not the scaled weight's, but an FP16 scale's to BF16."""
    return max(0, roundings - 1)


def check_linear(device, x, packed, weights, bias=None, *, roundings=0, tile=None):
    recording, form = Recording(device), packed.layout.format
    actual = run_linear(recording, put(device, x), packed, bias, tile)
    if found := int8_rows(recording, form.weight_type):
        ((rounded, scales),) = found
        rounded = in_plain_order(rounded, packed)
        assert_int8(rounded, scales, x.double())
        expected, bound = multiply(rounded, weights, _of_scales(roundings), x.dtype)
    elif found := fp8_rows(recording, form.weight_type):
        ((rounded, scales),) = found
        rounded = in_plain_order(rounded, packed)
        assert_fp8(rounded, scales, x.double(), block=scales.shape[1], fixed=packed.input_scale)
        expected, bound = multiply_fp8(rounded, weights, _of_scales(roundings))
    else:
        assert tile is None, "a tile of the tests' choice always rounds"
        expected, bound = multiply(x, weights, roundings, x.dtype, *_errors_of_16_bits(device.card))
        bound += _drift(x, weights)
    assert_within(actual, expected if bias is None else expected + bias.double(), bound)


def check_moe(device, layer, x, weights, ids, tile=None):
    recording, kind = Recording(device), layer.w13[0].weight_type
    actual = layer.run(recording, x, weights, ids, tile=tile)
    if found := int8_rows(recording, kind) or fp8_rows(recording, kind):
        if layer.plan.first.spec.activations.has_block_scales:
            found.reverse()  # the hidden rows are allocated first
        assert_within(actual, *_expect_rounded(layer, x, weights, ids, *found, _hidden_rows(recording, layer, ids)))
    else:
        assert tile is None, "a tile of the tests' choice always rounds"
        layer.assert_right(actual, x, weights, ids, *_errors_of_16_bits(device.card))
    return actual


def _hidden_rows(recording, layer, ids):
    """For each slot, its row of the hidden activations. If those are in sorted order, the sort's list says which."""
    rows = torch.arange(ids.numel())
    if layer.plan.second.spec.scheduler is not specs.Scheduler.FROM_SORTED:
        return rows
    (tokens, top_k), (experts, n, _) = ids.shape, layer.w2[1].shape
    workspace = moe_workspace(layer.plan, tokens=tokens, top_k=top_k, experts=experts, n=n)
    (memory,) = (tensor for tensor in recording.tensors if tensor.shape == (workspace.words,))
    listed = memory.cpu().view(torch.int32)[(workspace.sorted_slots(memory).slots - memory.data_ptr()) // 4 :]
    served = sum(len(chosen) for _, chosen, _ in layer.choices(ids))
    rows[listed[listed >= 0][:served]] = torch.arange(served)
    return rows


def _expect_rounded(layer, x, weights, ids, inputs, hidden, hidden_rows):
    is_fp8, (w13, w2) = layer.activations == "fp8", layer.pack()
    has_block_scales = is_fp8 and w13.layout.format.weight_type.bits == 8
    assert_input, assert_hidden = (
        partial(assert_fp8, block=128 if has_block_scales else w.layout.padded_k, fixed=w.input_scale)
        if is_fp8
        else assert_int8
        for w in (w13, w2)
    )
    promotes_rarely = w13.layout.format.weight_type is WeightType.MXFP4 and layer.plan.first.tile.block_m > 64
    product = partial(multiply_fp8, span=4 if promotes_rarely else 1) if is_fp8 else partial(multiply, dtype=x.dtype)
    product = partial(product, roundings=_of_scales(layer.roundings))
    expected = torch.zeros(len(x), w2.layout.rows, dtype=torch.float64)
    bound = torch.zeros_like(expected)
    for expert, tokens, ranks in layer.choices(ids):
        slots, weight = tokens * ids.shape[1] + ranks, weights[tokens, ranks, None].double()
        before, after = (weight, torch.ones_like(weight)) if layer.weight_on_input else (1, weight)
        at = slots if w13.layout.gathered else tokens
        rows = in_plain_order(inputs[0][at], w13, expert)
        assert_input(rows, inputs[1][at], x[tokens].double())
        sums, slack = product(rows * before, layer.w13[1][expert])
        exact, drift = layer.activate(sums + (0 if layer.w13_bias is None else layer.w13_bias[expert].double()), slack)
        if not has_block_scales:  # the hidden activations are then rounded to 16 bits first
            drift += rounding(exact.abs() + drift, x.dtype)
        rows = in_plain_order(hidden[0][hidden_rows[slots]], w2, expert)
        assert_hidden(rows, hidden[1][hidden_rows[slots]], exact, drift)
        partials, slack = product(rows, layer.w2[1][expert])
        partials += 0 if layer.w2_bias is None else layer.w2_bias[expert].double()
        expected.index_add_(0, tokens, partials * after)
        bound.index_add_(0, tokens, layer.weighted_slack(partials, slack, after))
    return expected, bound
