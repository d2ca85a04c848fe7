"""Compiles kernels with NVRTC, caches the cubins and launches them through the driver API."""
