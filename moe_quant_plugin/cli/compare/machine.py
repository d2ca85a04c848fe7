"""The software that a measurement ran on."""

import contextlib
import importlib.metadata
import platform

PACKAGES = ("moe-quant-plugin", "vllm", "humming-kernels", "torch", "triton", "nvidia-cuda-nvrtc")


def versions() -> dict[str, str]:
    """Those of the packages that are installed."""
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
