"""Fast, exact kernels for quantized mixture-of-experts models in vLLM. The public API is `moe_quant_plugin.ops`."""

__version__ = "0.1.0"
