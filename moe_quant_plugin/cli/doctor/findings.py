"""What the doctor looks at. No check stops the others, and each imports what it needs, which may be what is broken."""

import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple

from moe_quant_plugin import plugin
from moe_quant_plugin.runtime import cache
from moe_quant_plugin.runtime.driver import Driver, DriverError
from moe_quant_plugin.settings import NAME

if TYPE_CHECKING:
    from moe_quant_plugin.runtime.device import Device

_CUDA = 13  # the major version of the machine code


class Finding(NamedTuple):
    topic: str
    text: str
    is_problem: bool = False


def examine() -> Iterator[Finding]:
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "plugin": _plugin,
        "vLLM": _vllm,
        "torch": _torch,
        "NVRTC": _nvrtc,
        "cache": _cache,
        "driver": _driver,
        "GPU": _gpus,
    }
    for topic, check in checks.items():
        try:
            yield from check()
        except Exception as error:
            yield Finding(topic, f"{type(error).__name__}: {error}", True)


def _plugin() -> Iterator[Finding]:
    if NAME not in metadata.entry_points(group="vllm.general_plugins").names:
        yield Finding("plugin", "it is not installed, so vLLM will not find it. Install it with pip.", True)
        return
    version = metadata.version("moe-quant-plugin")
    yield Finding("plugin", f"{version} in {cache.BUNDLE.parent}, on Python {platform.python_version()}")
    if NAME not in os.environ.get("VLLM_PLUGINS", NAME).split(","):
        yield Finding("plugin", f"VLLM_PLUGINS keeps vLLM from loading it. Add {NAME} to that list.", True)


def _vllm() -> Iterator[Finding]:
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        yield Finding("vLLM", f"it is not installed. Run pip install '{plugin.VLLM_REQUIREMENT}'.", True)
        return
    if not (refusal := plugin.why_untested(version)):
        yield Finding("vLLM", version)
    elif os.environ.get(plugin.OVERRIDE) == "1":
        yield Finding("vLLM", f"{version}, which is untested and allowed by {plugin.OVERRIDE}")
    else:
        yield Finding("vLLM", refusal, True)


def _torch() -> Iterator[Finding]:
    import torch

    if (torch.version.cuda or "").startswith(f"{_CUDA}."):
        yield Finding("torch", f"{torch.__version__}, for CUDA {torch.version.cuda}")
    else:
        yield Finding("torch", f"{torch.__version__} is not built for CUDA {_CUDA}. Install a build that is.", True)


def _nvrtc() -> Iterator[Finding]:
    from moe_quant_plugin.kernels import auxiliary
    from moe_quant_plugin.runtime.compiler import compile_kernel, compiler_version

    compile_kernel(auxiliary.GATHER, 90)
    yield Finding("NVRTC", f"{compiler_version().partition('+')[0]}, which compiled a test kernel")


def _cache() -> Iterator[Finding]:
    place = cache.folder()
    sizes = [entry.stat().st_size for entry in place.glob("[!.]*")]
    text = f"{place} has {len(sizes)} kernels in {sum(sizes) / 2**20:.1f} MiB"
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in (place, *place.parents) if folder.exists())).close()
    except OSError as error:  # no problem for an image whose kernels are all precompiled
        text += f", and cannot be written ({error.strerror}).\nAny other kernel compiles at each start; "
        text += "to keep it, set MOE_QUANT_CACHE_DIR to a writable folder."
    yield Finding("cache", text)
    archs = sorted((folder.name for folder in cache.BUNDLE.glob("sm*")), key=lambda name: (len(name), name))
    yield Finding("bundle", f"the package has kernels for {', '.join(archs)}" if archs else "none in this package")


def _driver() -> Iterator[Finding]:
    import torch

    try:
        major, minor = divmod(Driver().get_int("cuDriverGetVersion") // 10, 100)
    except DriverError as error:
        yield Finding("driver", str(error), torch.cuda.device_count() > 0)
        return
    if major < _CUDA:
        yield Finding("driver", f"it runs CUDA {major}.{minor} at most. Install one for CUDA {_CUDA} or later.", True)
    elif not torch.cuda.is_available():
        yield Finding("driver", "it has a GPU that torch cannot use. Install a build of torch for this card.", True)
    else:
        yield Finding("driver", f"for CUDA {major}.{minor}")


def _gpus() -> Iterator[Finding]:
    import torch

    from moe_quant_plugin.runtime.gpu import gpu

    if not torch.cuda.is_available():
        yield Finding("GPU", "there is none, so no kernel was run")
        return
    for index in range(torch.cuda.device_count()):
        yield from examine_device(f"GPU {index}", torch.cuda.get_device_name(index), gpu(index))


def examine_device(topic: str, name: str, device: "Device") -> Iterator[Finding]:
    from moe_quant_plugin.cli.doctor.trials import trials
    from moe_quant_plugin.kernels import cards

    card = device.card
    yield Finding(topic, f"{name}: sm{card.arch}, {card.sms} SMs, {card.shared_per_sm // 1024} KiB of shared memory")
    try:
        cards.architecture(card.arch)
    except ValueError as error:
        yield Finding(topic, str(error), True)
        return
    for trial in trials(card):
        try:
            distance = trial.run(device)
        except Exception as error:
            yield Finding("", f"{trial.name}: {error}", True)
        else:
            text = f"{trial.name}: off by {distance:.2g}, where the limit is {trial.limit:g}"
            yield Finding("", text, not distance <= trial.limit)
