"""Loads kernels on a GPU and launches them on torch's current stream."""

import contextlib
import copy
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from ctypes import addressof, byref, c_char_p, c_void_p

import torch

from moe_quant_plugin.kernels.cards import Card, has_pdl
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.runtime import driver, emulation
from moe_quant_plugin.runtime.compiler import compile_all

logger = logging.getLogger(__name__)


class Gpu:
    """A `Device` for one GPU, in the primary context that torch uses too.

    Any thread may call any method, whichever device is current there. Get one from `gpu`.
    """

    def __init__(
        self, index: int, cuda: driver.Driver, current_stream: Callable[[int], int], emulate: int | None = None
    ) -> None:
        self.index = index
        self._cuda = cuda
        self._current_stream = current_stream
        self._torch_device = torch.device("cuda", index)
        device = cuda.get_int("cuDeviceGet", index)
        self._context = cuda.get_handle("cuDevicePrimaryCtxRetain", device)

        def attribute(which: int) -> int:
            return cuda.get_int("cuDeviceGetAttribute", which, device)

        self.real_card = Card(
            arch=10 * attribute(driver.COMPUTE_CAPABILITY_MAJOR) + attribute(driver.COMPUTE_CAPABILITY_MINOR),
            sms=attribute(driver.MULTIPROCESSOR_COUNT),
            shared_per_block=attribute(driver.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
            shared_per_sm=attribute(driver.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        )
        self.card = self.real_card if emulate is None else emulation.emulated_card(self.real_card, emulate)
        self._attributes = addressof(driver.PDL_ATTRIBUTE)
        # Code that is built for an older card has no PDL wait, so it must not get the attribute even on a newer GPU.
        self._attribute_count = 1 if has_pdl(self.card.arch) else 0
        self._functions: dict[str, c_void_p] = {}  # by name, since hashing a Kernel is slow
        self._loading = threading.Lock()
        self._launch_kernel = cuda.library.cuLaunchKernelEx
        self._get_context = cuda.library.cuCtxGetCurrent
        self._tensor_map = functools.lru_cache(1024)(self._encode_tensor_map)  # torch reuses addresses

    def load(self, kernels: Iterable[Kernel]) -> None:
        missing = [kernel for kernel in kernels if kernel.name not in self._functions]
        if not missing:
            return
        for kernel in missing:
            require_fit(kernel, self.card)
        with self._loading:
            compiled = compile_all(missing, self.card.arch, self.real_card.arch)
            with self._made_current():
                for kernel in missing:
                    if kernel.name not in self._functions:
                        self._functions[kernel.name] = self._load_function(kernel, compiled[kernel.name].cubin)

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], params: bytes) -> None:
        function = self._functions.get(kernel.name)
        if function is None:
            raise not_loaded(kernel)
        if len(params) != kernel.params.size:
            raise wrong_params(kernel, params)
        x, y, z = grid
        stream, shared_bytes = self._current_stream(self.index), kernel.shared_bytes + kernel.spare_bytes
        # Packed anew for each launch: as quick as updating a struct, and threads share nothing.
        config = driver.LAUNCH_CONFIG.pack(
            x, y, z, kernel.threads, 1, 1, shared_bytes, stream, self._attributes, self._attribute_count
        )
        arguments = byref(c_char_p(params))  # an array of one pointer, to the kernel's only argument
        if self._is_current():
            status = self._launch_kernel(config, function, arguments, None)
        else:
            with self._made_current():
                status = self._launch_kernel(config, function, arguments, None)
        if status:
            raise self._cuda.error(f"Launching {kernel.name} with grid {grid}", status)

    def tensor_map(self, address: int, rows: int, columns: int, row_bytes: int, box_rows: int) -> bytes:
        return self._tensor_map(address, rows, columns, row_bytes, box_rows)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size=shape, dtype=dtype, device=self._torch_device)  # parsed faster by keyword

    def without_pdl(self) -> "Gpu":
        """This device and its loaded kernels, with PDL off: each kernel starts only when the last has ended."""
        twin = copy.copy(self)
        twin._attribute_count = 0
        return twin

    def _encode_tensor_map(self, *matrix: int) -> bytes:
        with self._made_current():
            return self._cuda.tensor_map(*matrix)

    def _load_function(self, kernel: Kernel, cubin: bytes) -> c_void_p:
        # Modules stay loaded for the life of the process, as captured graphs refer to them.
        module = self._cuda.get_handle("cuModuleLoadData", cubin)
        # Asking for the function puts its code on the GPU now, even where the driver loads lazily.
        function = self._cuda.get_handle("cuModuleGetFunction", module, kernel.name.encode())
        self._cuda.call(
            "cuFuncSetAttribute", function, driver.MAX_DYNAMIC_SHARED_SIZE_BYTES, self.card.shared_per_block
        )
        # With one split of L1 and shared memory for all our kernels, consecutive ones can share an SM.
        self._cuda.call("cuFuncSetAttribute", function, driver.PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
        return function

    def _is_current(self) -> bool:
        current = c_void_p()
        if status := self._get_context(byref(current)):
            raise self._cuda.error("cuCtxGetCurrent", status)
        return current.value == self._context.value

    @contextlib.contextmanager
    def _made_current(self) -> Iterator[None]:
        self._cuda.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._cuda.get_handle("cuCtxPopCurrent_v2")


_gpus: dict[int | tuple[int, int], Gpu] = {}
_first_use = threading.Lock()


def gpu(index: int, emulate: int | None = None) -> Gpu:
    """The one `Device` for torch's cuda:`index`, which emulates an older card if MOE_QUANT_EMULATE names one.

    `emulate`, such as 75, gives another device on the same GPU instead, with kernels of its own.
    """
    key = index if emulate is None else (index, emulate)
    if key not in _gpus:
        with _first_use:
            if key not in _gpus:
                _gpus[key] = _open(index, emulate)
    return _gpus[key]


def _open(index: int, emulate: int | None) -> Gpu:
    if emulate is None and (emulate := emulation.requested_arch()):
        logger.warning("%s is set, so cuda:%d runs the kernels for sm%d.", emulation.VARIABLE, index, emulate)
    cuda = driver.Driver()
    return Gpu(index, cuda, _torch_streams(), emulate)


def _torch_streams() -> Callable[[int], int]:
    torch.cuda.init()
    return torch._C._cuda_getCurrentRawStream


def require_fit(kernel: Kernel, card: Card) -> None:
    if kernel.shared_bytes > card.shared_per_block:
        raise ValueError(
            f"{kernel.name} needs {kernel.shared_bytes} bytes of shared memory, and this sm{card.arch} card gives a "
            f"block {card.shared_per_block}. Choose a kernel with smaller tiles or fewer stages."
        )


def not_loaded(kernel: Kernel) -> RuntimeError:
    return RuntimeError(
        f"Kernel {kernel.name} is not loaded on this device, and nothing compiles while serving. "
        "Call moe_quant_plugin.ops.prepare_linear or prepare_moe on these weights first, or prepare_fp8_gemm."
    )


def wrong_params(kernel: Kernel, params: bytes) -> ValueError:
    return ValueError(f"{kernel.name} takes {kernel.params.size} bytes of parameters, not {len(params)}.")
