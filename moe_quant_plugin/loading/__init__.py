"""From a checkpoint's stored tensors to a QuantizedMatrix. Nothing here imports vLLM."""
