"""From a checkpoint's stored tensors to a QuantizedMatrix. Nothing here imports vLLM. Only `read_layer` is public."""

from moe_quant_plugin.loading.reader import read_layer

__all__ = ["read_layer"]
