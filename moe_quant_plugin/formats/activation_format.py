"""The number format in which a GEMM reads its activations."""

import enum


class ActivationFormat(enum.StrEnum):
    """A member equals its string, which is how `ops.pack` and the settings spell it."""

    A16 = "16bit"  # FP16 or BF16, as they arrive
    FP8 = "fp8"  # E4M3, with an FP32 scale for each token and 128 columns
    INT8 = "int8"  # with an FP32 scale for each token
    FP8_PER_TOKEN = "fp8_per_token"  # what FP8 means for a linear layer whose weights have one scale a row

    @staticmethod
    def parse(name: str) -> "ActivationFormat":
        """The format that a user names. Only the kernels choose FP8_PER_TOKEN."""
        if name not in (ActivationFormat.A16, ActivationFormat.FP8, ActivationFormat.INT8):
            raise ValueError(f'activations must be "16bit", "fp8" or "int8"; got {name!r}')
        return ActivationFormat(name)

    @property
    def is_quantized(self) -> bool:
        return self != "16bit"

    @property
    def is_fp8(self) -> bool:
        return self in ("fp8", "fp8_per_token")

    @property
    def has_block_scales(self) -> bool:
        """Whether the scale changes along K, so that the main loop must apply it, and not the epilogue."""
        return self == "fp8"

    @property
    def itemsize(self) -> int:
        return 1 if self.is_quantized else 2
