"""The host build finds each kind of mistake that it promises to."""

import re
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from torch import Tensor

from host import UNDER_SANITIZER, Guarded, HostDevice, KernelFault, run_sanitized
from host.build import BuildError
from moe_quant_plugin.kernels.structs import I64, layout_of
from probes import HERE, ProbeParams, probe, run


@dataclass
class FlawedParams(ProbeParams):
    mistake: I64


PARAMS = layout_of(FlawedParams)
FLAWED = replace(probe("Flawed", 64, 1024, "mistakes.cuh"), params=PARAMS)
MISTAKES = re.findall(r"^  k(\w+),$", (HERE / "mistakes.cuh").read_text(), re.M)
GIVEN = torch.arange(256.0).view(64, 4)


def reverse(mistake: str, device: HostDevice | None = None, grid: tuple[int, int, int] = (1, 1, 1)) -> Tensor:
    guarded = Guarded(device or HostDevice())
    source, result = guarded.copy(GIVEN), guarded.empty((64, 4), torch.float32)
    guarded.load([FLAWED])
    guarded.launch(
        FLAWED, grid, PARAMS.pack(FlawedParams(source.data_ptr(), result.data_ptr(), MISTAKES.index(mistake)))
    )
    guarded.check_guards()
    return result


@pytest.mark.parametrize("portable_fibers", [False, True])
def test_the_kernel_is_right_without_a_mistake(portable_fibers: bool) -> None:
    assert torch.equal(reverse("None", HostDevice(portable_fibers=portable_fibers)), GIVEN.flip(0))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("NoKernelWait", "without calling pdl_wait"),
        ("DependentsBeforeWait", "pdl_launch_dependents came before pdl_wait"),
        ("StoreDuringCopy", "written while a copy to it was under way"),
        ("MisalignedCopy", "cp_async: .* is not aligned to 16"),
        ("MisalignedStore", r"mistakes.cuh:\d+: .* is not aligned for its type"),
        ("CopyPastShared", "thread 63: cp_async: offset 1024 is outside the 1024 bytes"),
        ("WritePastShared", "wrote at offset 1024, outside its 1024 bytes"),
        ("WildRead", "Segmentation fault"),
        ("HalfWarpBallot", "only 16 lanes"),
    ],
)
def test_a_fault_fails_one_launch_only(mistake: str, message: str) -> None:
    with pytest.raises(KernelFault, match=message):
        reverse(mistake)
    assert torch.equal(reverse("None"), GIVEN.flip(0))


@pytest.mark.parametrize(
    "mistake", ["NoCopy", "NoCommit", "NoCopyWait", "NoBarrier", "ReadPastShared", "ReadPastInput"]
)
def test_a_bad_read_gives_nan_in_every_order(mistake: str) -> None:
    for seed in range(20):
        assert reverse(mistake, HostDevice(seed=seed)).isnan().any()


@pytest.mark.parametrize(
    ("mistake", "message"), [("WritePastOutput", "past the end"), ("WriteBeforeOutput", "before the start")]
)
def test_guards_show_a_write_beside_a_tensor(mistake: str, message: str) -> None:
    with pytest.raises(AssertionError, match=rf"16 bytes were written {message} of a torch.float32 tensor"):
        reverse(mistake)


def test_a_read_that_changes_no_result() -> None:
    """Passes as it is. The next test runs it under AddressSanitizer, where it must not."""
    assert torch.equal(reverse("None"), GIVEN.flip(0))
    print("the correct kernel passed", file=sys.__stdout__ if UNDER_SANITIZER else None, flush=True)
    assert torch.equal(reverse("UnusedReadPastInput"), GIVEN.flip(0))


def test_the_sanitizer_finds_it() -> None:
    result = run_sanitized(f"{__file__}::{test_a_read_that_changes_no_result.__name__}")
    assert result.returncode
    assert re.search("(?s)the correct kernel passed.*heap-buffer-overflow.*prefetch", result.stdout), result.stdout


def test_the_seed_decides_the_order_of_threads() -> None:
    def order(seed: int) -> list[int]:
        like = torch.empty(96, dtype=torch.int32)
        return run(HostDevice(seed=seed), probe("Claim", 96, 16), torch.zeros(1), like).tolist()

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize("grid", [(0, 1, 1), (1, 65536, 1)])
def test_a_grid_that_a_gpu_would_refuse(grid: tuple[int, int, int]) -> None:
    with pytest.raises(KernelFault, match="is outside"):
        reverse("None", grid=grid)


def test_kernels_that_a_gpu_would_confuse_or_refuse() -> None:
    with pytest.raises(ValueError, match="Two different kernels are named probe_Flawed"):
        HostDevice().load([FLAWED, replace(FLAWED, min_blocks=2)])
    with pytest.raises(ValueError, match="has 2048 threads"):
        HostDevice().load([replace(FLAWED, threads=2048)])
    with pytest.raises(BuildError, match=r"(?s)g\+\+ failed on probe_Flawed.*parameters"):
        HostDevice().build([replace(FLAWED, params=layout_of(ProbeParams))])
