"""How a QuantizedMatrix lies in memory for the kernels."""
