"""The package is described in pyproject.toml. This adds compiled kernels for the cards in TORCH_CUDA_ARCH_LIST."""

import shutil
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).resolve().parent))

from moe_quant_plugin.cli.build import targets


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # its kernels' source is there to be changed
            return
        try:
            bundle_kernels(Path(self.build_lib, "moe_quant_plugin", "cubins"))
        except ValueError as error:
            raise SystemExit(f"error: {error}") from None
        except (ImportError, RuntimeError) as error:
            raise SystemExit(
                f"error: {targets.VARIABLE} is set, so this build compiles kernels, and that failed: {error}\n"
                "Without build isolation, install vLLM first, which brings torch, cuda-bindings and NVRTC. "
                f"Or bundle no kernels, and let them compile as a model loads: {targets.VARIABLE}= pip install ..."
            ) from None


def bundle_kernels(folder: Path) -> None:
    archs, skipped = targets.requested()
    if reason := targets.why_ignored():
        print(f"warning: {reason}", file=sys.stderr)
    if skipped:
        print(f"warning: no kernels are bundled for {', '.join(skipped)} in {targets.VARIABLE}", file=sys.stderr)
    for stale in set(folder.glob("*")) - {folder / f"sm{arch}" for arch in archs}:  # from an earlier build
        shutil.rmtree(stale)
    for arch in archs:
        from moe_quant_plugin.cli.build.bundle import write_bundle  # needs torch and NVRTC

        write_bundle(arch, folder / f"sm{arch}")


setup(cmdclass={"build_py": BuildWithKernels})
