"""The Marlin layout, bit by bit: weights in the order in which a warp feeds them to the tensor cores.

A *tile* is 16 rows, a *panel* four tiles, and a *chunk* 64 columns, or four MMA *steps* of 16. One expert is

    codes    [panel][chunk][tile][512 bytes; twice that for 8-bit codes]
    scales   [panel][record][tile][one record]

In a gated matrix, each gate row is first followed by its up row. Every 32 rows are then interleaved over two tiles i:
row 4 g + 2 i + r becomes the MMA's row g + 8 r of tile i. A thread's accumulators are thus for four neighbouring rows,
which it can store as one vector.

Lane 4 g + t of a warp holds both rows r. For each step s and half h it has a pair of them: columns 16 s + 8 h + 2 t
and the next, called a and b. The two lie 16 bits apart, so one mask extracts a pair. A word holds one row's pairs:

    4-bit codes: [lane][s / 2][r] words         bit 31 | 3b 2b 1b 0b 3a 2a 1a 0a | bit 0    pair 2 (s % 2) + h
    8-bit codes: [s / 2][lane][s % 2][r] words  bit 31 |  1b    0b    1a    0a   | bit 0    pair h

Either way a lane reads 16 bytes at a time, and a warp 512 in a row.

Three kinds of weights have an order of their own within that. FP4 codes that become BF16 are *spread*: rotating a word
right by 3 i puts the sign s, exponent e and mantissa m of its pair i where BF16 has them. Pair 3 gets what is left.

    bit 15 | 0s 2e 2e 2m 1e 1e 1m 0e 0e 0m 2s 3m 3s 1s 3e 3e | bit 0    twice; 1s and 2s are those of the other half

FP4 codes for FP8 activations have their *signs* where those of four dequantized bytes will be, or four bits lower:
bit 8 i + 7 for code i from the right, and bit 8 i + 3 for code 4 + i. Their magnitudes stay.

FP8 codes for FP8 activations are *direct*: they have wgmma's 64-byte swizzle, so it reads them from shared memory as
they are. A tile is [r][8 rows][4 vectors] of 16 bytes. Row 2 (g % 4) + g / 4 is that of lanes g, and its vector
s ^ g % 4 has their four words for step s.

A *record* holds a tile's scales and zero points for a chunk, or for two if the group is 128. Each of its parts is
padded to 16 bytes:

    scales   [g][group][r]     block scales: [group][r]
    zeros    [g][group][r]     one byte each, if the layout has zero points
"""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_quant_plugin.formats.layout import PANEL_ROWS, Layout, ScaleType, round_up
from moe_quant_plugin.formats.quantized import join_codes, split_codes

# One letter an axis: Expert, Panel, tIle, r, g, Chunk, Half of a chunk, Step in that, h, t, element; Record and grOup.
_CODE_AXES = {4: ("EPIrgCHShte", "EPCIgtHreSh"), 8: ("EPIrgCHShte", "EPCIHgtSreh")}
# For each bit of a word in the Marlin order, its place in the spread order, and then in the signs order.
_SPREAD = [
    (bit + 16 * half) % 32 for half in (0, 1) for bit in (6, 7, 8, 15, 9, 10, 11, 18, 12, 13, 14, 21, 4, 0, 1, 3)
]
_SIGNS = [bit if bit % 4 < 3 else bit // 4 % 4 * 8 + (7 if bit < 16 else 3) for bit in range(32)]
# For each word of a tile in the Marlin order, its place in the direct order.
_DIRECT = [
    128 * r + 16 * (g % 4 * 2 + g // 4) + 4 * ((2 * half + step) ^ g % 4) + t
    for half, g, t, step, r in itertools.product(range(2), range(8), range(4), range(2), range(2))
]
_RECORD_AXES = ("EPIrgRO", "EPRIgOr")


def _reorder(tensor: Tensor, old: str, new: str, sizes: dict[str, int]) -> Tensor:
    return tensor.reshape([sizes[axis] for axis in old]).permute([old.index(axis) for axis in new])


def _sizes(layout: Layout) -> dict[str, int]:
    fixed = {"E": -1, "I": 4, "r": 2, "g": 8, "H": 2, "h": 2, "t": 4, "e": 2, "S": 2}
    return fixed | {"P": layout.panels, "C": layout.chunks, "R": layout.records, "O": layout.format.groups_per_record}


def source_rows(rows: int, gated: bool, device: torch.device) -> Tensor:
    """The checkpoint's row for each packed row. Padding repeats the last one; its results are dropped."""
    interleaved = torch.arange(round_up(rows, PANEL_ROWS), device=device).view(-1, 8, 4).mT.flatten()
    interleaved = torch.where(interleaved < rows, interleaved, rows - 2 + interleaved % 2 if gated else rows - 1)
    return interleaved // 2 + interleaved % 2 * (rows // 2) if gated else interleaved


def packed_rows(layout: Layout, device: torch.device) -> Tensor:
    """The packed row for each of the checkpoint's rows."""
    row = torch.arange(layout.rows, device=device)
    if layout.gated:
        row = row.view(-1, 2).T.flatten()
    return row // 32 * 32 + row % 4 * 8 + row % 32 // 4


def change_order(codes: Tensor, order: str, *, back: bool = False) -> Tensor:
    """From the Marlin order to another, or back."""
    if order == "marlin":
        return codes
    places = {"spread": _SPREAD, "signs": _SIGNS, "direct": _DIRECT}[order]
    sources = places if back else sorted(range(len(places)), key=places.__getitem__)
    words = codes.contiguous().view(torch.int32)
    if order == "direct":
        return words.unflatten(1, (-1, len(places)))[..., sources].flatten(1).view(torch.uint8)
    moved = torch.zeros_like(words)
    for bit, source in enumerate(sources):
        moved |= (words >> source & 1) << bit
    return moved.view(torch.uint8)


def pack_codes(codes: Tensor, layout: Layout) -> Tensor:
    """Bytes [E, rows, padded_k * bits / 8] to [E, code_bytes]. csrc/kernels/repack.cuh does the same on a GPU."""
    bits = layout.format.weight_type.bits
    padded = split_codes(codes[:, source_rows(layout.rows, layout.gated, codes.device)], bits)
    plain, packed = _CODE_AXES[bits]
    ordered = join_codes(_reorder(padded, plain, packed, _sizes(layout)).flatten(1), bits)
    return change_order(ordered, layout.format.order)


def unpack_codes(codes: Tensor, layout: Layout) -> Tensor:
    """[E, code_bytes] to [E, rows, padded_k], one code a byte."""
    bits = layout.format.weight_type.bits
    plain, packed = _CODE_AXES[bits]
    codes = change_order(codes, layout.format.order, back=True)
    padded = _reorder(split_codes(codes, bits), packed, plain, _sizes(layout)).reshape(len(codes), -1, layout.padded_k)
    return padded[:, packed_rows(layout, codes.device)]


def pack_records(scales: Tensor, zeros: Tensor | None, layout: Layout) -> Tensor:
    """Scales and zero points [E, packed rows, groups] to [E, scale_bytes]."""
    plain, packed = _RECORD_AXES

    def part(values: Tensor, rows: int) -> Tensor:
        ordered = _reorder(values, plain, packed, _sizes(layout))[..., :rows, :, :]
        return ordered.flatten(4).contiguous().view(torch.uint8)

    records = part(scales, 1 if layout.format.scale_type is ScaleType.FLOAT_BLOCK else 8)
    if records.shape[-1] < layout.format.scale_bytes:
        records = pad(records, (0, layout.format.scale_bytes - records.shape[-1]))
    return (records if zeros is None else torch.cat([records, part(zeros, 8)], -1)).flatten(1)


def unpack_records(records: Tensor, layout: Layout, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """[E, scale_bytes] to scales of `dtype` and zero points, both [E, rows, groups]."""
    plain, packed = _RECORD_AXES
    form, experts = layout.format, len(records)
    records = records.view(experts, -1, form.record_bytes)

    def part(values: Tensor) -> Tensor:
        padded = _reorder(values, packed, plain, _sizes(layout)).reshape(experts, layout.panels * PANEL_ROWS, -1)
        return padded[:, packed_rows(layout, records.device)]

    scales = records[..., : form.scale_bytes].contiguous().view(dtype)
    if form.scale_type is ScaleType.FLOAT_BLOCK:
        scales = scales[..., : 2 * form.groups_per_record].repeat(1, 1, 8)
    return part(scales), part(records[..., form.scale_bytes :]) if form.has_zeros else None
