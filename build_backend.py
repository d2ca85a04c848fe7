"""setuptools' build backend, which also asks for torch and NVRTC, but only for a wheel that bundles kernels."""

import tomllib
from pathlib import Path

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from moe_quant_plugin.cli.build import targets

_FOR_KERNELS = ("torch", "cuda-", "nvidia-")


def get_requires_for_build_wheel(config_settings: dict | None = None) -> list[str]:
    try:
        archs, _ = targets.requested()
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text())["project"]
    needed = [requirement for requirement in project["dependencies"] if archs and requirement.startswith(_FOR_KERNELS)]
    return build_meta.get_requires_for_build_wheel(config_settings) + needed
