"""The entry point that vLLM calls in each of its processes, with or without `--quantization moe_quant`."""

from moe_quant_plugin.settings import NAME


def register() -> None:
    """Make the name known. This loads no kernels and is safe to repeat."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from moe_quant_plugin.layers.config import MoeQuantConfig

    register_quantization_config(NAME)(MoeQuantConfig)
