"""Turns kernels into cubins with NVRTC. Needs no GPU and no driver."""

import contextlib
import functools
import logging
import os
import random
import re
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from moe_quant_plugin.kernels.cards import ARCHITECTURES
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.runtime import cache
from moe_quant_plugin.runtime.headers import included_headers

_logger = logging.getLogger("vllm.moe_quant")  # vLLM shows only the loggers under its own name


class CompileError(RuntimeError):
    """NVRTC is missing, or refused a kernel."""


@dataclass(frozen=True)
class Resources:
    """What one thread of a kernel uses, as ptxas reports it."""

    registers: int
    spill_bytes: int  # stores and loads together
    stack_bytes: int


@dataclass(frozen=True)
class Compiled:
    """A cubin, with NVRTC's warnings and the report of ptxas."""

    cubin: bytes
    log: str

    @property
    def resources(self) -> Resources:
        """Read from the report of ptxas, which has a line for each function that was not inlined."""
        registers = re.search(r"Used (\d+) registers", self.log)
        frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", self.log)
        if not registers or not frames:
            raise ValueError(f"The compiler's log has no report of registers and spills:\n{self.log}")
        return Resources(
            registers=int(registers[1]),
            spill_bytes=sum(int(stores) + int(loads) for _, stores, loads in frames),
            stack_bytes=sum(int(stack) for stack, _, _ in frames),
        )


def options(arch: int) -> list[str]:
    """NVRTC's options for an architecture, which is 90 for compute capability 9.0."""
    has_wgmma = arch in ARCHITECTURES and ARCHITECTURES[arch].has_wgmma
    return [
        f"--gpu-architecture=sm_{arch}{'a' if has_wgmma else ''}",  # wgmma exists only in sm_90a
        "--std=c++17",
        "--device-as-default-execution-space",  # for generic lambdas
        "--ftz=false",  # dequantization passes through subnormals
        "--ptxas-options=-v",
        "--no-cache",  # a hit in NVRTC's own cache would skip ptxas, and so its report
    ]


def _all_options(arch: int, runs_on: int | None) -> list[str]:
    """With `runs_on`, the PTX is still that of `arch`, and it is assembled for that newer GPU.

    ptxas warns that its target is given twice, and takes the last. nvJitLink could assemble the PTX too, but
    only as relocatable code, which differs from a native build's in more than the architecture.
    """
    return options(arch) + ([] if runs_on in (None, arch) else [f"--ptxas-options=--gpu-name=sm_{runs_on}"])


@functools.cache
def compiler_version() -> str:
    """NVRTC's version and the size of its library, which tells patch releases apart."""
    try:
        path = load_nvidia_dynamic_lib("nvrtc").abs_path
        major, minor = _checked(nvrtc.nvrtcVersion())
    except (RuntimeError, OSError) as error:
        raise CompileError(
            "Cannot load NVRTC, which compiles the kernels. Install it with: pip install 'nvidia-cuda-nvrtc>=13,<14'"
        ) from error
    return f"{major}.{minor}+{os.path.getsize(path) if path else 0}"


def compile_kernel(kernel: Kernel, arch: int, runs_on: int | None = None) -> Compiled:
    """Compiles one kernel, without the cache. `runs_on` is the GPU's architecture, if that is newer than `arch`."""
    return _compile(kernel, included_headers(kernel.source()), arch, runs_on)


def compile_all(kernels: Iterable[Kernel], arch: int, runs_on: int | None = None) -> dict[str, Compiled]:
    """Each kernel's machine code by its name: precompiled, cached, or else compiled in parallel and cached."""
    unique = {kernel.name: kernel for kernel in kernels}
    # Ranks that start together take the kernels in different orders, and so find each other's in the cache.
    order = random.Random().sample(list(unique), len(unique))
    start = time.monotonic()
    with _threads() as pool:
        results = {name: pool.submit(_find_or_compile, unique[name], arch, runs_on) for name in order}
        found = {name: results[name].result() for name in unique}
    if count := sum(is_new for _, is_new in found.values()):
        seconds = time.monotonic() - start
        _logger.info("moe_quant: compiled %d kernels for sm%d in %.1f s, into %s", count, arch, seconds, cache.folder())
    return {name: compiled for name, (compiled, _) in found.items()}


def precompile(kernels: Iterable[Kernel], arch: int, place: Path) -> Iterator[bool]:
    """Stores the kernels in this folder under their portable keys. Yields for each whether it had to be compiled."""

    def make(kernel: Kernel) -> bool:
        key = portable_key(kernel, arch)
        if cache.read(key, place) or cache.read(key, cache.BUNDLE / f"sm{arch}"):
            return False
        cached = cache.read(_own_key(key))
        cache.store(key, cached or _to_entry(compile_kernel(kernel, arch)), place)
        return not cached

    with _threads() as pool:
        yield from pool.map(make, kernels)


def portable_key(kernel: Kernel, arch: int, runs_on: int | None = None) -> str:
    """The key of a precompiled kernel. It leaves out the compiler, since the machine that serves may have another."""
    return cache.make_key(kernel.source(), included_headers(kernel.source()), _all_options(arch, runs_on))


def _own_key(portable: str) -> str:
    """The key of a kernel that is compiled on demand. It covers the compiler, so an upgrade compiles it again."""
    return cache.make_key(portable, compiler_version())


@contextlib.contextmanager
def _threads() -> Iterator[ThreadPoolExecutor]:
    """NVRTC releases the GIL and compiles separate programs side by side."""
    compiler_version()  # loads NVRTC before the threads need it
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="nvrtc")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _find_or_compile(kernel: Kernel, arch: int, runs_on: int | None) -> tuple[Compiled, bool]:
    """The machine code, and whether it was compiled now."""
    key = portable_key(kernel, arch, runs_on)
    if entry := cache.read(key, cache.BUNDLE / f"sm{arch}") or cache.read(key) or cache.read(_own_key(key)):
        log, _, cubin = entry.partition(b"\0")
        return Compiled(cubin, log.decode()), False
    compiled = compile_kernel(kernel, arch, runs_on)
    cache.write(_own_key(key), _to_entry(compiled))
    return compiled, True


def _to_entry(compiled: Compiled) -> bytes:
    return compiled.log.encode() + b"\0" + compiled.cubin


def _compile(kernel: Kernel, headers: dict[str, str], arch: int, runs_on: int | None) -> Compiled:
    version = compiler_version().partition("+")[0]
    (supported,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    if arch not in supported:
        raise CompileError(
            f"NVRTC {version} cannot compile for sm{arch}, only for {', '.join(f'sm{a}' for a in supported)}. "
            "Use one of those cards or, for a newer one, upgrade nvidia-cuda-nvrtc."
        )
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    flags = [option.encode() for option in _all_options(arch, runs_on)]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(kernel.source().encode(), f"{kernel.name}.cu".encode(), len(names), texts, names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        raw_log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.replace(b"\0", b"").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC {version} failed on {kernel.name} for sm{arch} ({status.name}):\n{log}")
        return Compiled(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def _fetch(program: Any, get_size: Any, get_content: Any) -> bytes:
    (size,) = _checked(get_size(program))
    content = bytearray(size)
    _checked(get_content(program, content))
    return bytes(content)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """The values that follow the status in the result of an NVRTC call."""
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[1:]
