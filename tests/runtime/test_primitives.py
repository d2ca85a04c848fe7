"""The functions of csrc/ptx/ against torch. Passing on the host and on a GPU shows that the twins are faithful.

Those of mbarrier.cuh, tma.cuh, copies.cuh and wgmma.cuh, and the FP16 and integer MMAs of mma.cuh, are tested through
the kernels that use them.
"""

import re

import pytest
import torch
from torch import Tensor

from host import Guarded, HostDevice
from host.build import HERE as HOST
from moe_quant_plugin.runtime.device import Device
from moe_quant_plugin.runtime.gpu import gpu
from moe_quant_plugin.runtime.headers import CSRC
from probes import pack, probe, random_words, run

each_type = pytest.mark.parametrize(("name", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> Device:
    return HostDevice() if request.param == "host" else gpu(0)


def run_map(device: Device, body: str, given: Tensor, like: Tensor) -> Tensor:
    return run(device, probe(body, 256), given, like, (len(given) // 256, 1, 1))


def every_value(dtype: torch.dtype) -> Tensor:
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def assert_same_numbers(got: Tensor, expected: Tensor) -> None:
    """Bit for bit, but that any NaN stands for any other."""
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert (got.signbit() == expected.signbit())[~expected.isnan()].all()


@pytest.mark.parametrize("header", sorted(path.name for path in (CSRC / "ptx").iterdir()))
def test_twin_has_the_same_functions(header: str) -> None:
    real, twin = (
        set(re.findall(r"^ *MQ_DEVICE [^(]*?(\w+)\(", (root / "ptx" / header).read_text(), re.M))
        for root in (CSRC, HOST)
    )
    assert real
    assert real - {"smem_address"} == twin - {"smem_address"}  # which only the inline PTX needs


def test_bit_operations(device: Device) -> None:
    words = random_words(512, 4)
    a, b, c, _ = words.unbind(1)
    eight_bytes, halves = words.view(torch.uint8)[:, :8], words.view(torch.int16)

    def permuted(selector: Tensor) -> Tensor:
        return eight_bytes.gather(1, selector[:, None] >> torch.arange(0, 16, 4) & 7).view(torch.int32)[:, 0]

    columns = [
        (a[:, None] >> torch.arange(32) & 1).sum(1).int(),
        permuted(c),
        permuted(torch.full((512,), 0x7250)),
        a & b ^ c,
        a & 0x000F000F ^ 0x64006400,
        *halves[:, [0, 0, 1, 1]].view(torch.int32).unbind(1),
        torch.zeros_like(a),
    ]
    expected = torch.stack(columns, 1)
    assert torch.equal(run_map(device, "Bits", words, expected), expected)


def test_leading_zeros_and_spread_signs(device: Device) -> None:
    words = random_words(512, 4)
    words[:, 3] = (words[:, 3].long() & 0xFFFFFFFF) >> torch.arange(512) % 33
    digits = words[:, 2:3] >> torch.arange(0, 16, 4) & 15
    chosen = words.view(torch.int8).gather(1, digits & 7)
    spread = torch.where(digits < 8, chosen, chosen >> 7).view(torch.int32)
    zeros = torch.tensor([[32 - (word & 0xFFFFFFFF).bit_length()] for word in words[:, 3].tolist()]).int()
    expected = torch.cat([zeros, spread], 1)
    assert torch.equal(run_map(device, "TopBits", words, expected), expected)


def test_extremes_let_nan_through(device: Device) -> None:
    values = torch.cat([torch.linspace(-3, 3, 13), torch.tensor([torch.nan, torch.inf, -torch.inf])])
    pairs = torch.cartesian_prod(values, values)
    assert_same_numbers(run_map(device, "Extremes", pairs, pairs), torch.stack([pairs.amin(1), pairs.amax(1)], 1))


def test_rounding_to_e4m3_saturates(device: Device) -> None:
    if device.card.arch < 89:
        pytest.skip("needs sm89")
    given = every_value(torch.float16).float().view(-1, 2)
    expected = given.clamp(-448, 448).to(torch.float8_e4m3fn)
    got = run_map(device, "RoundToE4m3", given, expected.view(torch.uint8))
    assert_same_numbers(got.view(expected.dtype).float(), expected.float())


@each_type
def test_pair_arithmetic_rounds_once_and_keeps_subnormals(device: Device, name: str, dtype: torch.dtype) -> None:
    values = every_value(dtype)
    shuffled = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    a = values.repeat(4).view(-1, 2)
    b = torch.cat([shuffled, values, values.roll(3), torch.zeros_like(values)]).view(-1, 2)
    expected = torch.cat([a.float() * b.float(), a.float() - b.float()], 1).to(dtype)
    assert_same_numbers(run_map(device, f"PairArithmetic<{name}>", torch.cat([a, b], 1), expected), expected)


@each_type
def test_rounding_to_pairs(device: Device, name: str, dtype: torch.dtype) -> None:
    values = every_value(dtype).float()
    ties = values / 2 + values.roll(1) / 2
    beside_ties = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 1)]
    overflow = torch.tensor([65519.996, 65520, -65520, 3.4e38]).repeat(128)
    given = torch.cat([values, ties, *beside_ties, overflow, random_words(4096).view(torch.float32)]).view(-1, 2)
    assert_same_numbers(run_map(device, f"Round<{name}>", given, given.to(dtype)), given.to(dtype))


@each_type
def test_widening_every_value(device: Device, name: str, dtype: torch.dtype) -> None:
    values = every_value(dtype)
    assert_same_numbers(run_map(device, f"Widen<{name}>", values, values.float()), values.float())


def test_float_functions(device: Device) -> None:
    x = torch.cat([torch.linspace(-20, 20, 1016), torch.tensor([0, 88, -88, -89, 1e4, -1e4, torch.inf, -torch.inf])])
    expected = torch.stack([x.sigmoid(), x.tanh(), x.erf(), 1 / x], 1)
    torch.testing.assert_close(run_map(device, "Functions", x, expected), expected, rtol=1e-5, atol=1e-30)


def test_ballot(device: Device) -> None:
    words = random_words(512)
    expected = ((words.view(-1, 32) & 1).long() << torch.arange(32)).sum(1).int().repeat_interleave(32)
    assert torch.equal(run_map(device, "Ballot", words, expected), expected)


def test_reading_another_lane(device: Device) -> None:
    words = random_words(16, 32)
    expected = words.gather(1, words.long() & 31).flatten()
    assert torch.equal(run_map(device, "FromLane", words.flatten(), expected), expected)


def test_barrier_among_some_warps(device: Device) -> None:
    values = random_words(64).float().abs()
    expected = torch.stack([values.flip(0), values.max().expand(64)], 1)
    assert torch.equal(run(device, probe("SomeWarps", 96, 260), values, expected), expected)


def test_positions(device: Device) -> None:
    expected = torch.cartesian_prod(400 + torch.arange(4), torch.arange(3), torch.arange(2), torch.arange(40)).int()
    assert torch.equal(run(device, probe("Positions", 40), torch.zeros(1), expected, (2, 3, 4)), expected)


def test_barrier_and_all_of_shared_memory(device: Device) -> None:
    words, size = random_words(128, 4), device.card.shared_per_block
    assert torch.equal(run(device, probe(f"Reverse<{size}>", 128, size), words, words), words.flip(0))


def test_asynchronous_copies(device: Device) -> None:
    words = random_words(8, 64, 4)
    expected = (words * (torch.arange(64) % 3 != 2)[:, None]).flip(1)
    assert torch.equal(run(device, probe("Pipeline", 64, 3072), words, words), expected)


def test_load_matrices(device: Device) -> None:
    rows = random_words(32, 4)
    expected = rows[5 * torch.arange(32) % 32].view(4, 32).T
    assert torch.equal(run(device, probe("LoadMatrices", 32, 512), rows, rows), expected)


@each_type
def test_mma(device: Device, name: str, dtype: torch.dtype) -> None:
    rows = (random_words(3, 24, 64) % 255 - 127).float()  # integers, so that any order of additions is exact
    rows[1, :16] *= 2**-24  # subnormal in FP16
    expected = rows[:, :16] @ rows[:, 16:].mT
    assert torch.equal(run(device, probe(f"Product<{name}, 64>"), rows.to(dtype), expected, (3, 1, 1)), expected)


def test_shared_counter_hands_out_disjoint_ranges(device: Device) -> None:
    starts, order = run(device, probe("Claim", 96, 16), torch.zeros(1), torch.empty(96, dtype=torch.int32)).sort()
    sizes = order + 1
    assert torch.equal(starts, sizes.cumsum(0) - sizes)


def test_draws_are_distinct_and_only_wanted_bytes_are_stored(device: Device) -> None:
    counter, like = torch.zeros(1, dtype=torch.int32), torch.empty(96, dtype=torch.uint8)
    stored = run(device, probe("Draw", 32), counter, like, (3, 1, 1))
    assert stored.sort().values.tolist() == [*range(0, 96, 2)] + 48 * [0xFF]  # the poison stays


def test_last_block_to_arrive_sees_every_write(device: Device) -> None:
    counter = torch.zeros(1, dtype=torch.int32)
    rows = run(device, probe("LastBlockSums", 64, 16), counter, torch.empty(301, 64, 4), (300, 1, 1))
    assert torch.equal(rows[-1], rows[:-1].sum(0))
    assert rows[-1, 5].tolist() == [300 * 299 / 2, 1500, 300, -600]


def test_kernels_that_start_early_keep_their_order(device: Device) -> None:
    guarded, kernel, words = Guarded(device), probe("Step", 256), random_words(8 * 256) // 2
    here, there = guarded.copy(words), guarded.copy(words)
    guarded.load([kernel])
    for _ in range(51):
        guarded.launch(kernel, (8, 1, 1), pack(here.data_ptr(), there.data_ptr()))
        here, there = there, here
    assert torch.equal(here.cpu(), words.flip(0) + 51)
