"""Random quantized matrices as a checkpoint stores them, each with the FP32 matrix that it stands for.

This shares no code with the plugin or with vLLM, so a mistake of theirs cannot cancel itself out. Codes take every
value, and scales are such that a layer's output stays far from overflow and from zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_quant_plugin.cli.compare.shapes import Linear

GROUP = 128  # columns of K that share a scale in INT4, and the side of a block of FP8
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight rows of N lies


class Matrix(NamedTuple):
    tensors: dict[str, Tensor]  # by their suffixes in a checkpoint
    dequantize: Callable[[], Tensor]  # [N, K]


def nibbles(packed: Tensor) -> Tensor:
    """The 4-bit fields along the last axis, the lowest first."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def e2m1_values(packed: Tensor) -> Tensor:
    table = torch.tensor([*_E2M1, *(-size for size in _E2M1)], dtype=torch.float32, device=packed.device)
    return table[nibbles(packed).int()]


def expand(scales: Tensor, shape: Linear, group_k: int, group_n: int = 1) -> Tensor:
    """A value for each weight, from one for each block of `group_n` by `group_k`. Edge blocks may be partial."""
    return scales.float().repeat_interleave(group_n, 0).repeat_interleave(group_k, 1)[: shape.n, : shape.k]


class RandomWeights:
    """The same seed gives the same matrices, so the reference draws them again and no copy has to be kept."""

    def __init__(self, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        self._generator, self._dtype, self._device = torch.Generator(device).manual_seed(seed), dtype, device

    def matrix(self, format_name: str, shape: Linear, *, has_bias: bool = False) -> Matrix:
        formats = {
            "gptq": self._gptq,
            "awq": self._awq,
            "nvfp4": self._nvfp4,
            "mxfp4": self._mxfp4,
            "fp8-block": self._fp8_block,
            "fp8-channel": self._fp8_channel,
            "mxfp8": self._mxfp8,
            "w8a8": self._int8,
            "w4a8": self._packed_int4,
            "w4afp8": self._packed_int4,
        }
        matrix = formats[format_name](shape)
        if has_bias:
            matrix.tensors["bias"] = self._uniform(shape.n, low=-0.5, high=0.5).to(self._dtype)
        return matrix

    def _bytes(self, *size: int, low: int = 0, high: int = 256) -> Tensor:
        return torch.randint(low, high, size, generator=self._generator, dtype=torch.uint8, device=self._device)

    def _uniform(self, *size: int, low: float = 1e-3, high: float = 2e-3) -> Tensor:
        values = torch.empty(size, dtype=torch.float32, device=self._device)
        return values.uniform_(low, high, generator=self._generator)

    def _fp8(self, shape: Linear) -> Tensor:
        """One exponent bit is cleared, so that none is NaN."""
        return self._bytes(shape.n, shape.k).bitwise_and_(0xDF).view(torch.float8_e4m3fn)

    def _gptq(self, shape: Linear) -> Matrix:
        codes = self._bytes(shape.k // 8, 4 * shape.n).view(torch.int32)
        scales = self._uniform(-(-shape.k // GROUP), shape.n).to(self._dtype)
        # Symmetric GPTQ stores its zero point of 8 as 7.
        zeros = torch.full((len(scales), shape.n // 8), 0x77777777, dtype=torch.int32, device=self._device)
        tensors = {"qweight": codes, "qzeros": zeros, "scales": scales}
        return Matrix(tensors, lambda: (nibbles(codes.T).float() - 8) * expand(scales.T, shape, GROUP))

    def _awq(self, shape: Linear) -> Matrix:
        scales = self._uniform(-(-shape.k // GROUP), shape.n).to(self._dtype)
        codes, zeros = (self._bytes(size, shape.n // 2).view(torch.int32) for size in (shape.k, len(scales)))

        def unpack(words: Tensor) -> Tensor:
            return nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T.float()

        tensors = {"qweight": codes, "qzeros": zeros, "scales": scales}
        return Matrix(
            tensors, lambda: (unpack(codes) - expand(unpack(zeros), shape, GROUP)) * expand(scales.T, shape, GROUP)
        )

    def _nvfp4(self, shape: Linear) -> Matrix:
        codes = self._bytes(shape.n, shape.k // 2)
        scales = self._bytes(shape.n, shape.k // 16, low=96, high=120).view(torch.float8_e4m3fn)
        # One value for all matrices, since vLLM applies gate's global scale to up as well.
        overall = torch.full((), 1e-4, dtype=torch.float32, device=self._device)
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": overall, "input_scale": 100 * overall}
        return Matrix(tensors, lambda: e2m1_values(codes) * expand(scales, shape, 16) * overall)

    def _mxfp4(self, shape: Linear) -> Matrix:
        codes, exponents = self._bytes(shape.n, shape.k // 2), self._bytes(shape.n, shape.k // 32, low=118, high=122)
        tensors = {"weight": codes, "weight_scale": exponents}
        return Matrix(tensors, lambda: e2m1_values(codes) * expand(torch.exp2(exponents.float() - 127), shape, 32))

    def _fp8_block(self, shape: Linear) -> Matrix:
        codes, scales = self._fp8(shape), self._uniform(-(-shape.n // GROUP), -(-shape.k // GROUP))
        tensors = {"weight": codes, "weight_scale_inv": scales}
        return Matrix(tensors, lambda: codes.float() * expand(scales, shape, GROUP, GROUP))

    def _fp8_channel(self, shape: Linear) -> Matrix:
        codes, scales = self._fp8(shape), self._uniform(shape.n, 1)
        return Matrix({"weight": codes, "weight_scale": scales}, lambda: codes.float() * scales)

    def _mxfp8(self, shape: Linear) -> Matrix:
        codes, exponents = self._fp8(shape), self._bytes(shape.n, shape.k // 32, low=116, high=120)
        tensors = {"weight": codes, "weight_scale": exponents}
        return Matrix(tensors, lambda: codes.float() * expand(torch.exp2(exponents.float() - 127), shape, 32))

    def _int8(self, shape: Linear) -> Matrix:
        codes, scales = self._bytes(shape.n, shape.k).view(torch.int8), self._uniform(shape.n, 1) / 16
        return Matrix({"weight": codes, "weight_scale": scales}, lambda: codes.float() * scales)

    def _packed_int4(self, shape: Linear) -> Matrix:
        codes = self._bytes(shape.n, shape.k // 2).view(torch.int32)
        scales = self._uniform(shape.n, -(-shape.k // GROUP)).to(self._dtype)
        tensors = {"weight_packed": codes, "weight_scale": scales}
        return Matrix(tensors, lambda: (nibbles(codes).float() - 8) * expand(scales, shape, GROUP))
