"""Kernels that are compiled before any load, with no GPU: by `moe-quant build` for a model, or into a wheel."""
