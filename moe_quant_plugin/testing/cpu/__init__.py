"""Run the published (CUDA) build of vLLM on a CPU, for tests and examples.

The scheduler, loaders, models and layers are vLLM's own. Only its compiled CPU library, which that build lacks, is
replaced by plain torch. vLLM finds platforms through entry points, and ours is not installed: it lies in `site/`,
where nothing sees it until `use_cpu_engine` puts that folder on the path.
"""

import os
import sys
from pathlib import Path

_SITE = str(Path(__file__).with_name("site"))


def use_cpu_engine() -> None:
    """Make vLLM run on the CPU in this process and in those it starts, and hide any GPU. Call before importing vLLM."""
    if _SITE in sys.path:
        return
    if "vllm" in sys.modules:
        raise RuntimeError("vLLM is already imported and may have chosen its platform; call use_cpu_engine() first")
    sys.path.append(_SITE)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _SITE]))
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # An empty value would leave vLLM's Triton kernels switched on.
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    os.environ["VLLM_CPU_CI_ENV"] = "1"  # Trace with Dynamo but build nothing, so that no C++ compiler is needed.
    os.environ.pop("VLLM_TARGET_DEVICE", None)  # "cpu" would select vLLM's own platform.


def platform_class() -> str:
    """The entry point in `site/`."""
    return "moe_quant_plugin.testing.cpu.platform.TorchPlatform"
