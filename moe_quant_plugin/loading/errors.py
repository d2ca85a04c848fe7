"""The ways in which a checkpoint can fail to load, and the remedy for each."""

from moe_quant_plugin.plain_text import abridged

# Only for bytes that no tool would write. An intact file that we cannot read gets one of the other two.
DAMAGED = "the checkpoint is damaged, so download or quantize it again"
NOT_UNDERSTOOD = (
    "config.json does not describe these tensors, or moe_quant does not know their layout. "
    "Correct the config, or serve without --quantization moe_quant"
)
NOT_LOADED = (
    "the checkpoint lacks it, or stores it under a name that the model does not load. "
    "Check that the checkpoint is complete, and is meant for this architecture"
)


class Unsupported(ValueError):
    """A sound way to store weights that our kernels lack. Unless `fallback` is `never`, vLLM serves such layers."""

    def __init__(self, what: str) -> None:
        super().__init__(abridged(what))

    @property
    def reason(self) -> str:
        """For the summary."""
        return f"moe_quant does not support {self.args[0]}"

    def __str__(self) -> str:
        return (
            f'{self.reason}; serve this checkpoint with "fallback": "auto" or without --quantization moe_quant, '
            "or use one with INT4, INT8, FP8, MXFP8, NVFP4 or MXFP4 weights"
        )


class NotQuantized(Unsupported):
    """The argument says how we know."""

    @property
    def reason(self) -> str:
        return "the checkpoint is not quantized"

    def __str__(self) -> str:
        return (
            f'this checkpoint is not quantized: {self.args[0]}. Serve it with "fallback": "auto" '
            "or without --quantization moe_quant, or use a quantized release of the model"
        )
