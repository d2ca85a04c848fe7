"""The launcher against a fake driver, and against the real one where there is a GPU."""

import ctypes
import json
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

from host import H100
from moe_quant_plugin.kernels import cards
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.runtime import emulation
from moe_quant_plugin.runtime import gpu as launcher
from moe_quant_plugin.runtime.driver import Driver, DriverError
from moe_quant_plugin.runtime.gpu import Gpu, gpu
from probes import HERE, pack, probe, random_words

STREAM = 0x7F12_3456_7000  # needs all of a pointer's bits
ADDRESSES = [0x7E00_0000_0100, 0x7D00_0000_0200]
REVERSE = probe("Reverse<65536>", 128, 65536)  # more shared memory than a kernel has without asking
STEP = probe("Step", 256)


@pytest.fixture(scope="module")
def cuda(tmp_path_factory: pytest.TempPathFactory) -> Driver:
    nvrtc = Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
    includes = [f"-I{folder}" for folder in (nvrtc.parents[1] / "include", "/usr/local/cuda/include")]
    library = tmp_path_factory.mktemp("driver") / "fake_driver.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", *includes]
    subprocess.run(["g++", *flags, HERE / "fake_driver.cpp", "-o", library], check=True)
    driver = Driver(str(library))
    driver.library.fake_last_launch.restype = ctypes.c_char_p
    return driver


def open_gpu(cuda: Driver, index: int = 0, emulate: int | None = None) -> Gpu:
    device = Gpu(index, cuda, lambda asked: STREAM + asked, emulate)
    device.load([REVERSE])
    return device


def launch(cuda: Driver, device: Gpu, grid: tuple[int, int, int] = (1, 1, 1)) -> dict[str, Any]:
    device.launch(REVERSE, grid, pack(*ADDRESSES))
    return json.loads(cuda.library.fake_last_launch())


@pytest.mark.parametrize(("index", "card"), [(0, H100), (1, Card(86, 82, 101376, 102400))])
def test_the_driver_reads_what_was_asked(cuda: Driver, index: int, card: Card) -> None:
    device = open_gpu(cuda, index)
    assert device.card == card
    assert launch(cuda, device, (2**31 - 1, 3, 4)) == {
        "name": REVERSE.name,
        "grid": [2**31 - 1, 3, 4],
        "block": [128, 1, 1],
        "shared": 65536,
        "carveout": 100,
        "stream": STREAM + index,
        "starts_early": card.arch >= 90,
        "params": ADDRESSES,
    }


def test_the_driver_maps_the_rows_that_were_asked(cuda: Driver) -> None:
    device = open_gpu(cuda)
    for matrix in ((ADDRESSES[0], 7, 200, 2**32 - 16, 96), (ADDRESSES[0], 8, 200, 416, 96)):
        assert struct.unpack("5Q88x", device.tensor_map(*matrix)) == matrix
    assert cuda.library.fake_contexts_pushed() == 0


@pytest.mark.parametrize("current", [0, 1])
def test_a_launch_leaves_the_current_context_alone(cuda: Driver, current: int) -> None:
    device, context = open_gpu(cuda), cuda.get_handle("cuDevicePrimaryCtxRetain", current)
    cuda.call("cuCtxPushCurrent_v2", context)
    assert launch(cuda, device, (5 + current, 1, 1))["grid"] == [5 + current, 1, 1]
    assert cuda.get_handle("cuCtxPopCurrent_v2").value == context.value
    assert cuda.library.fake_contexts_pushed() == 0


def test_threads_load_a_kernel_once_and_do_not_mix_their_launches(cuda: Driver) -> None:
    device, before = Gpu(0, cuda, lambda _: STREAM), cuda.library.fake_modules()

    def work(blocks: int) -> set[int]:
        device.load([REVERSE, REVERSE])
        return {launch(cuda, device, (blocks, 1, 1))["grid"][0] for _ in range(500)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1, 2, 3, 4])) == [{1}, {2}, {3}, {4}]
    assert cuda.library.fake_modules() == before + 1


def test_a_refused_launch_names_the_kernel_and_restores_the_context(cuda: Driver) -> None:
    with pytest.raises(DriverError, match=rf"{REVERSE.name} with grid \(0, 1, 1\).*INVALID_VALUE: invalid argument"):
        launch(cuda, open_gpu(cuda), (0, 1, 1))
    assert cuda.library.fake_contexts_pushed() == 0


def test_misuse_is_refused_before_it_reaches_the_driver(cuda: Driver) -> None:
    device = open_gpu(cuda, 1)
    with pytest.raises(RuntimeError, match=r"probe_Step is not loaded.*prepare_linear"):
        device.launch(STEP, (1, 1, 1), pack(*ADDRESSES))
    with pytest.raises(ValueError, match="takes 16 bytes of parameters, not 8"):
        device.launch(REVERSE, (1, 1, 1), bytes(8))
    with pytest.raises(ValueError, match=r"needs 131072 bytes.*sm86.*101376"):
        device.load([probe("Reverse<131072>", 128, 131072)])


def test_an_error_without_a_name_gives_its_number(cuda: Driver) -> None:
    with pytest.raises(DriverError, match="cuDeviceGet failed with CUDA error 101"):
        open_gpu(cuda, 2)


def test_a_missing_driver_says_what_to_do(tmp_path: Path) -> None:
    with pytest.raises(DriverError, match=r"Cannot load the NVIDIA driver.*Install it"):
        Driver(str(tmp_path / "libcuda.so.1"))


@pytest.mark.parametrize("arch", emulation.ARCHS)
def test_an_emulated_card_has_its_own_limits_and_never_uses_pdl(cuda: Driver, arch: int) -> None:
    device = open_gpu(cuda, emulate=arch)
    assert (device.card, device.real_card) == (replace(cards.ARCHITECTURES[arch].card, sms=H100.sms), H100)
    assert not launch(cuda, device)["starts_early"]
    with pytest.raises(ValueError, match=f"needs 200000 bytes.*sm{arch}"):
        device.load([probe("Reverse<200000>", 128, 200000)])


def test_emulation_never_offers_more_than_the_real_card_has(cuda: Driver) -> None:
    assert open_gpu(cuda, 1, emulate=80).card == Card(80, 82, 101376, 102400)
    with pytest.raises(ValueError, match=r"sm86 GPU cannot run code for sm89.*unset MOE_QUANT_EMULATE"):
        open_gpu(cuda, 1, emulate=89)
    with pytest.raises(ValueError, match=r"Cannot emulate 70.*75, 80, 86, 89"):
        open_gpu(cuda, 1, emulate=70)


def test_a_twin_without_pdl_shares_the_kernels(cuda: Driver) -> None:
    device = open_gpu(cuda)
    assert not launch(cuda, device.without_pdl())["starts_early"]
    assert launch(cuda, device)["starts_early"]


@pytest.fixture
def unopened(cuda: Driver, monkeypatch: pytest.MonkeyPatch) -> None:
    """`gpu` as in a new process, on the fake driver."""
    monkeypatch.setattr(launcher, "_gpus", {})
    monkeypatch.setattr(launcher, "_torch_streams", lambda: lambda _: STREAM)
    monkeypatch.setattr(launcher.driver, "Driver", lambda: cuda)


@pytest.mark.usefixtures("unopened")
@pytest.mark.parametrize(("value", "arch"), [("", 90), ("sm75", 75), ("sm89", 89)])
def test_the_environment_chooses_the_default_device_only(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture, value: str, arch: int
) -> None:
    monkeypatch.setenv("MOE_QUANT_EMULATE", value)
    assert (gpu(0, emulate=80).card.arch, gpu(0).card.arch) == (80, arch)
    assert gpu(0) is gpu(0) and gpu(0, emulate=80) is gpu(0, emulate=80)
    assert [value in message for message in caplog.messages] == [True] * bool(value)


@pytest.mark.usefixtures("unopened")
@pytest.mark.parametrize("value", ["75", "sm_75", "sm70", "sm90", "turing"])
def test_a_bad_value_lists_the_good_ones(monkeypatch: pytest.MonkeyPatch, value: str) -> None:
    monkeypatch.setenv("MOE_QUANT_EMULATE", value)
    with pytest.raises(ValueError, match=f"MOE_QUANT_EMULATE is '{value}'.*sm75, sm80, sm86, sm89"):
        gpu(0)


def step_twice(words: torch.Tensor) -> None:
    """Adds 2, by two kernels."""
    between = gpu(0).empty(tuple(words.shape), words.dtype)
    for source, result in ((words, between), (between, words)):
        gpu(0).launch(STEP, (len(words) // 256, 1, 1), pack(source.data_ptr(), result.data_ptr()))


@pytest.mark.gpu
def test_a_graph_captures_launches_with_their_parameters() -> None:
    given, graph = random_words(2048) // 2, torch.cuda.CUDAGraph()
    words = given.cuda()
    gpu(0).load([STEP])
    with torch.cuda.graph(graph):
        step_twice(words)
        words += 10
        step_twice(words)
    for _ in range(3):
        graph.replay()
    assert torch.equal(words.cpu(), given + 42)


@pytest.mark.gpu
def test_a_thread_that_has_not_used_cuda_can_launch() -> None:
    given = random_words(256) // 2
    source, result = given.cuda(), torch.zeros_like(given, device="cuda")
    gpu(0).load([STEP])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gpu(0).launch, STEP, (1, 1, 1), pack(source.data_ptr(), result.data_ptr())).result()
    assert torch.equal(result.cpu(), given.flip(0) + 1)
