"""Compiles the simulated GPU and the kernels into shared libraries, which are kept by the hash of their source."""

import fcntl
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.runtime.cache import make_key
from moe_quant_plugin.runtime.headers import CSRC, included_headers

HERE = Path(__file__).resolve().parent
LIBRARIES = HERE.parents[1] / "build" / "host"

COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-ffp-contract=off")
# A shadow stack would refuse the switch between fibers.
MACHINE_FLAGS = ("-O2", "-Wall", "-Werror", "-fcf-protection=none", "-fno-semantic-interposition")
KERNEL_FLAGS = (
    "-Og",
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-fvisibility-inlines-hidden",
    "-Wno-unknown-pragmas",
    "-Wno-invalid-offsetof",  # WithTensorMap has a base class, so it is not a standard-layout type
    "-Werror=return-type",
    "-fsanitize=alignment",
    "-fno-sanitize-recover=alignment",
)
SANITIZER_FLAGS = ("-fsanitize=address", "-g1", "-fno-omit-frame-pointer")


class BuildError(RuntimeError):
    """g++ is missing, or refused the source."""


@functools.cache
def run_compiler(*arguments: str) -> str:
    """What g++ prints for a question such as --version."""
    if not shutil.which("g++"):
        raise BuildError("The host build of the kernels needs g++. Install it, for example with: apt install g++")
    return subprocess.run(["g++", *arguments], capture_output=True, text=True, check=True).stdout.strip()


@functools.cache
def build_machine(sanitize: bool, portable_fibers: bool = False) -> Path:
    files = {path.name: path.read_text() for path in sorted((HERE / "machine").iterdir())}
    # One translation unit parses the standard headers once, and inlines across the parts.
    source = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cpp"))
    flags = [*MACHINE_FLAGS, *(SANITIZER_FLAGS if sanitize else ())]
    if portable_fibers:
        flags.append("-DMQ_PORTABLE_FIBERS")
    return _build("machine", source, files, flags)


def build_kernel(kernel: Kernel, arch: int, machine: Path, sanitize: bool) -> Path:
    headers = included_headers(kernel.source(), (HERE, HERE / "machine", CSRC))
    for name in headers:
        if name.startswith("ptx/") and not (HERE / name).exists():
            raise BuildError(f"csrc/{name} has no host twin. Write one with the same functions at {HERE / name}.")
    flags = [*KERNEL_FLAGS, *(SANITIZER_FLAGS if sanitize else ())]
    if any("__CUDA_ARCH__" in text for text in headers.values()):  # otherwise all cards share one library
        flags.append(f"-D__CUDA_ARCH__={arch}0")
    return _build(kernel.name, kernel.source(), headers, flags, [str(machine)])


def _build(name: str, source: str, headers: dict[str, str], flags: Sequence[str], links: Sequence[str] = ()) -> Path:
    key = make_key(source, headers, COMMON_FLAGS, flags, links, run_compiler("--version"))
    library = LIBRARIES / f"{name[:100]}-{key}.so"
    if library.exists():
        return library
    LIBRARIES.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock, tempfile.TemporaryDirectory(dir=LIBRARIES) as folder:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test workers that want the same library compile it once
        if not library.exists():
            # The compiler sees only the text that was hashed, so it cannot reach a real ptx/ header.
            for header, text in {**headers, "main.cpp": source}.items():
                if not Path(header).is_absolute():
                    Path(folder, header).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, header).write_text(text)
            command = ["g++", *COMMON_FLAGS, *flags, "-I.", "main.cpp", *links, "-o", "main.so"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if result.returncode:
                raise BuildError(f"g++ failed on {name}:\n{result.stderr}")
            Path(folder, "main.so").replace(library)
        Path(lock.name).unlink(missing_ok=True)
    return library
