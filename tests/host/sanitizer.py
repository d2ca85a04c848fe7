"""Runs tests under AddressSanitizer, which has to be in a process from its start."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from host.build import HERE, BuildError, run_compiler

UNDER_SANITIZER = hasattr(ctypes.CDLL(None), "__asan_init")


def run_sanitized(*pytest_arguments: str) -> subprocess.CompletedProcess[str]:
    """Runs pytest in a new process that sees no GPU, and whose `HostDevice`s check every access of their kernels.

    The first bad access ends that process with a non-zero `returncode`, and a report in `stdout`.
    """
    # The sanitizer finds the C++ runtime's exception functions only if that is loaded from the start too.
    libraries = [run_compiler(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    if not Path(libraries[0]).is_file():
        raise BuildError("g++ has no AddressSanitizer. Install its libasan package.")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
        "LD_PRELOAD": " ".join(libraries),
        # Python leaks by design. Fibers are abandoned with live frames, which must stay on their own stacks.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0:"
        "malloc_context_size=0:redzone=128",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    # Captured by file descriptor, the report would vanish with the process.
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", "-p", "no:cacheprovider", *pytest_arguments]
    return subprocess.run(
        command, cwd=HERE.parents[1], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
