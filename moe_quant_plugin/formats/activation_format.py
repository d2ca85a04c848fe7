"""The number format in which a GEMM reads its activations."""

import enum


class ActivationFormat(enum.StrEnum):
    """A member equals its string, which is how `ops.pack` and the settings spell it."""

    A16 = "16bit"  # FP16 or BF16, as they arrive
    FP8 = "fp8"  # E4M3, with an FP32 scale for each token and 128 columns
    INT8 = "int8"  # with an FP32 scale for each token
    FP8_PER_TOKEN = "fp8_per_token"  # what FP8 means for linear layers, and for experts with 4-bit weights

    def __init__(self, value: str) -> None:
        # Attributes and not properties, since every call reads them.
        self.is_quantized = value != "16bit"
        self.is_fp8 = value in ("fp8", "fp8_per_token")
        self.has_block_scales = value == "fp8"  # they change along K, so the main loop applies them, not the epilogue
        self.itemsize = 1 if self.is_quantized else 2

    @staticmethod
    def parse(name: str) -> "ActivationFormat":
        """The format that a user names. Only the kernels choose FP8_PER_TOKEN."""
        if name not in (ActivationFormat.A16, ActivationFormat.FP8, ActivationFormat.INT8):
            raise ValueError(f'activations must be "16bit", "fp8" or "int8"; got {name!r}')
        return ActivationFormat(name)
