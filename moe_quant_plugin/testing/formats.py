"""Round-to-nearest quantization into the on-disk formats.

Nothing here is shared with the code that reads checkpoints, so that a mistake cannot cancel itself out.
Each quantizer takes a float32 matrix [N, K] and returns its tensors by suffix, and the matrix they stand for.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

Quantized = tuple[dict[str, Tensor], Tensor]

_E4M3_MAX = 448.0
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_AWQ_COLUMN_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _groups(weight: Tensor, size: int) -> Tensor:
    """[N, K] to [N, groups, size], filling a short last group with zeros."""
    return pad(weight, (0, -weight.shape[1] % size)).unflatten(1, (-1, size))


def _pack_words(fields: Tensor, bits: int) -> Tensor:
    """Unsigned fields along the last axis to int32 words, the first field lowest."""
    shifted = fields.int().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits, dtype=torch.int32)
    return shifted.sum(-1, dtype=torch.int32)


def _round_to_integers(weight: Tensor, bits: int, group: Tensor, symmetric: bool) -> tuple[Tensor, ...]:
    """Codes [N, K], zero points and FP16 scales [N, groups], and their values. Column k is in `group[k]`."""
    top = 2**bits - 1

    def take(values: Tensor, columns: Tensor) -> Tensor:
        return values.float().gather(1, columns.expand(len(values), -1))

    members = _groups(take(weight, group.argsort()), int((group == 0).sum()))
    low, high = members.amin(2).clamp(max=0), members.amax(2).clamp(min=0)
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (span / top).clamp(min=1e-6).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    step, zero = take(scales, group), take(zeros, group)
    codes = ((weight / step).round() + zero).clamp(0, top)
    return codes, zeros, scales, (codes - zero) * step


def _round_to_e2m1(scaled: Tensor) -> tuple[Tensor, Tensor]:
    """[N, groups, size] to bytes [N, K / 2], the even column lowest, and the values of their codes."""
    magnitudes = torch.tensor(_E2M1_MAGNITUDES)
    index = torch.bucketize(scaled.abs(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    codes = (index + 8 * (scaled < 0)).flatten(1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), magnitudes[index].copysign(scaled)


def _round_to_e4m3(scaled: Tensor) -> Tensor:
    return scaled.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)


def _quantize_gptq(weight: Tensor, settings: dict[str, Any], order: Tensor | None = None) -> Quantized:
    """`order` is each column's place in the activation order."""
    bits = settings["bits"]
    group = (torch.arange(weight.shape[1]) if order is None else order) // settings["group_size"]
    codes, zeros, scales, values = _round_to_integers(weight, bits, group, settings["sym"])
    stored_zeros = zeros if settings["checkpoint_format"] == "gptq_v2" else zeros - 1
    return {
        "qweight": _pack_words(codes, bits).T,
        "qzeros": _pack_words(stored_zeros.T, bits),
        "scales": scales.T,
        "g_idx": group.int(),
    }, values


def _quantize_awq(weight: Tensor) -> Quantized:
    codes, zeros, scales, values = _round_to_integers(weight, 4, torch.arange(weight.shape[1]) // 128, False)

    def pack(fields: Tensor) -> Tensor:
        return _pack_words(fields.T.unflatten(1, (-1, 8))[..., _AWQ_COLUMN_ORDER].flatten(1), 4)

    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}, values


def _quantize_fp8_blocks(weight: Tensor) -> Quantized:
    rows, columns = weight.shape
    scales = _groups(_groups(weight.abs(), 128).amax(2).T, 128).amax(2).T / _E4M3_MAX
    spread = scales[torch.arange(rows)[:, None] // 128, torch.arange(columns) // 128]
    codes = _round_to_e4m3(weight / spread)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def _quantize_fp8_tensor(weight: Tensor) -> Quantized:
    scale = weight.abs().max() / _E4M3_MAX
    codes = _round_to_e4m3(weight / scale)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def _quantize_nvfp4(weight: Tensor, largest: float | None = None) -> Quantized:
    """`largest` sets the global scale, where several matrices share one."""
    groups = _groups(weight, 16)
    global_scale = (weight.abs().max() if largest is None else torch.tensor(largest)) / (6 * _E4M3_MAX)
    scales = _round_to_e4m3(groups.abs().amax(2) / (6 * global_scale))
    step = scales.float()[..., None] * global_scale
    codes, values = _round_to_e2m1(groups / step)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": global_scale}, (values * step).flatten(1)


def _quantize_mxfp4(weight: Tensor) -> Quantized:
    groups = _groups(weight, 32)
    exponents = (groups.abs().amax(2) / 6).log2().ceil().clamp(-127, 127)
    step = exponents.exp2()[..., None]
    codes, values = _round_to_e2m1(groups / step)
    return {"weight": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, (values * step).flatten(1)


@dataclass(frozen=True)
class Format:
    """A quantizer, and the `quantization_config` that announces it.

    Attributes:
        skip_key: The config's key for the list of unquantized modules, if it has one.
    """

    quantizer: Callable[..., Quantized]
    config: dict[str, Any]
    skip_key: str | None = None
    experts_only: bool = False

    def quantize(self, weight: Tensor, module: str) -> Quantized:
        if not self.config.get("desc_act"):
            return self.quantizer(weight)
        # Activation order belongs to a layer's input, so q, k and v share one, and so do gate and up.
        parent, _, name = module.rpartition(".")
        source = module if name in ("o_proj", "down_proj") else parent
        generator = torch.Generator().manual_seed(zlib.crc32(source.encode()))
        return self.quantizer(weight, order=torch.randperm(weight.shape[1], generator=generator))


def _gptq(**settings: Any) -> Format:
    return Format(partial(_quantize_gptq, settings=settings), {"quant_method": "gptq", **settings})


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}

FORMATS = {
    "gptq-int4": _gptq(bits=4, group_size=128, sym=True, desc_act=False, checkpoint_format="gptq"),
    "gptq-int8": _gptq(bits=8, group_size=64, sym=True, desc_act=False, checkpoint_format="gptq"),
    "gptq-int4-act-order": _gptq(bits=4, group_size=32, sym=False, desc_act=True, checkpoint_format="gptq_v2"),
    "awq-int4": Format(
        _quantize_awq,
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
        "modules_to_not_convert",
    ),
    "fp8-block": Format(_quantize_fp8_blocks, {**_FP8, "weight_block_size": [128, 128]}, "modules_to_not_convert"),
    "fp8-tensor": Format(_quantize_fp8_tensor, _FP8, "ignored_layers"),
    "nvfp4": Format(
        _quantize_nvfp4, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16}, "ignore"
    ),
    "mxfp4": Format(_quantize_mxfp4, {"quant_method": "mxfp4"}, "modules_to_not_convert", experts_only=True),
}
