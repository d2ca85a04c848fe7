"""Number formats and memory layouts: the canonical QuantizedMatrix, and how it is packed for the kernels."""
