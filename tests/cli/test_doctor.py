"""`moe-quant doctor`. The host build stands in for a GPU."""

from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from host import H100, Guarded, HostDevice
from moe_quant_plugin import cli
from moe_quant_plugin.cli.doctor import findings, trials
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import cards
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.runtime import cache, compiler
from moe_quant_plugin.runtime.driver import DriverError
from moe_quant_plugin.runtime.headers import CSRC


@pytest.fixture
def doctor(capsys, monkeypatch):
    """Runs it on a machine with this device, and gives the exit status, the output and the lines of problems."""

    def run(device=None, driver=13020):
        def open_driver():
            if device is None:
                raise DriverError("Cannot load the NVIDIA driver")
            return SimpleNamespace(get_int={"cuDriverGetVersion": driver}.get)

        monkeypatch.setattr(findings, "Driver", open_driver)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: device is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(device is not None))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Host build")
        monkeypatch.setattr("moe_quant_plugin.runtime.gpu.gpu", lambda _: device)
        capsys.readouterr()
        status, out = cli.main(["doctor"]), capsys.readouterr().out
        return status, out, [line for line in out.splitlines() if "PROBLEM" in line]

    return run


def only_trials(monkeypatch, *words):
    every = trials.trials
    monkeypatch.setattr(trials, "trials", lambda card: [t for t in every(card) if any(w in t.name for w in words)])


class Faulty(HostDevice):
    """Calls `damage` on a GEMM's result."""

    def __init__(self, damage):
        super().__init__()
        self._damage, self._last = damage, None

    def empty(self, shape, dtype):
        self._last = super().empty(shape, dtype)
        return self._last

    def launch(self, kernel, grid, params):
        super().launch(kernel, grid, params)
        if "linear_int4" in kernel.name:
            self._damage(self._last)


class Idle(HostDevice):
    """Keeps the kernels that it is asked to launch, and runs none."""

    def __init__(self, card):
        super().__init__(card)
        self.launched = set()

    def launch(self, kernel, grid, params):
        assert kernel.name in self._loaded
        self.launched.add(kernel)


def test_sound_kernels_pass(doctor):
    device = Guarded(HostDevice())
    status, out, problems = doctor(device)
    device.check_guards()
    assert (status, problems) == (0, [])
    assert "Host build: sm90, 132 SMs, 228 KiB" in out
    assert "for CUDA 13.2" in out
    assert out.count("off by") == len(list(trials.trials(H100)))


@pytest.mark.gpu
def test_the_real_gpu_passes(capsys):
    assert cli.main(["doctor"]) == 0
    assert "off by" in capsys.readouterr().out


def fault(_):
    raise DriverError("CUDA_ERROR_ILLEGAL_ADDRESS")


@pytest.mark.parametrize(
    ("damage", "sign"),
    [
        (lambda out: out[-1, -1].add_(0.25), "off by 0.0"),
        (lambda out: out[0, 0].fill_(torch.nan), "off by nan"),
        (fault, "CUDA_ERROR_ILLEGAL_ADDRESS"),
    ],
    ids=["one wrong element", "one NaN", "a fault"],
)
def test_a_wrong_result_is_named_and_the_rest_still_run(doctor, monkeypatch, damage, sign):
    only_trials(monkeypatch, "INT4 x float16", "INT8 x float16")
    status, out, (problem,) = doctor(Faulty(damage))
    assert status == 1
    assert f"linear, INT4 x float16, few tokens: {sign}" in problem
    assert "linear, INT8 x float16, few tokens: off by" in out
    assert out.endswith("Found 1 problem.\n")


@pytest.mark.parametrize("arch", cards.ARCHITECTURES)
def test_every_kind_of_kernel_is_tried_and_none_passes_by_doing_nothing(arch):
    device = Idle(cards.ARCHITECTURES[arch].card)
    _, *results = findings.examine_device("GPU", "idle", device)
    assert all(result.is_problem and "off by" in result.text for result in results)
    headers = {f"kernels/{path.name}" for path in (CSRC / "kernels").iterdir()}
    absent = {
        "kernels/wgmma_gemm.cuh": arch != 90,
        "kernels/plain_mma_gemm.cuh": arch != 90,
        "kernels/sort_and_quant.cuh": not cards.multiplies_fp8(arch, WeightType.FP8),
        "kernels/quant_segment.cuh": True,  # shared by two kernels, and none itself
        "kernels/top_k.cuh": True,  # likewise
    }
    assert {kernel.header for kernel in device.launched} == {name for name in headers if not absent.get(name)}
    assert any("_fp16acc_" in kernel.name for kernel in device.launched) == (arch == 75)


def test_without_a_gpu_it_says_so_and_checks_the_rest(doctor, cache_folder):
    cache.write("entry", bytes(2**20))
    (cache.BUNDLE / "sm90").mkdir(parents=True)
    status, out, problems = doctor()
    assert (status, problems) == (0, [])
    for line in (
        f"vLLM     {metadata.version('vllm')}\n",
        "compiled a test kernel",
        f"{cache_folder} has 1 kernels in 1.0 MiB\n",
        "the package has kernels for sm90",
        "there is none, so no kernel was run",
    ):
        assert line in out


def test_each_fault_of_an_installation_is_reported_with_its_remedy(doctor, monkeypatch, cache_folder):
    def no_compiler(*_):
        raise compiler.CompileError("Cannot load NVRTC")

    cache_folder.write_text("a file is in the way")
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    monkeypatch.setattr(metadata, "version", lambda _: "9.1.0")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(compiler, "compile_kernel", no_compiler)
    status, out, problems = doctor(Idle(Card(70, 80, 98304, 98304)), driver=12080)
    causes = ["VLLM_PLUGINS", "this is vLLM 9.1.0", "not built for CUDA 13", "NVRTC", "CUDA 12.8 at most", "sm70"]
    assert status == 1
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))
    assert "set MOE_QUANT_CACHE_DIR" in out
