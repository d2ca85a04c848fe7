"""benchmarks.activations from end to end, with the host build in place of the GPU."""

import pytest
import torch

from benchmarks import activations, records
from benchmarks.meter import Meter
from benchmarks.reference import WrongOutput
from benchmarks.report.activations import NO_PDL, TORCH, TURING, W4A8, W4A8_MMA, W4A16, W4A16_MMA
from cpu_meter import CpuMeter
from moe_quant_plugin.cli.compare.shapes import ROTATED_BYTES
from moe_quant_plugin.kernels.cards import ARCHITECTURES

BUILD = [W4A16, W4A8, W4A16_MMA, W4A8_MMA]
ON_HOPPER = [TORCH, *BUILD, NO_PDL, *(TURING + column for column in BUILD)]


@pytest.fixture
def measure(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "query_gpu", lambda field: "580.1")

    def run(meter):
        activations.main(["--shapes", "64x256", "--rows", "5", "--output", str(tmp_path / "run.json")], meter)
        return records.load(tmp_path / "run.json")["activations"][0]

    return run


@pytest.mark.parametrize(("arch", "columns", "graphs"), [(90, ON_HOPPER, 6), (75, [TORCH, *BUILD], 3)])
def test_each_column_runs_what_it_names(measure, arch, columns, graphs):
    cell = measure(CpuMeter(ARCHITECTURES[arch].card))
    us = cell["us"]  # The invented times tell graphs apart.
    assert list(us) == columns and us[W4A16] == us[W4A8]
    assert len({us[column] for column in columns if column.endswith((TORCH, W4A16, W4A8_MMA, NO_PDL))}) == graphs
    for column, error in cell["relative_errors"].items():
        assert (error > 0.003) == column.endswith(W4A8_MMA), column


def test_a_wrong_output_ends_the_run(measure, monkeypatch):
    linear = activations.launches.linear
    monkeypatch.setattr(activations.launches, "linear", lambda *operands: 1.01 * linear(*operands))
    with pytest.raises(WrongOutput, match="W4A16 on 64x256 at M = 5"):
        measure(CpuMeter(ARCHITECTURES[75].card))


def test_forced_columns_never_use_wgmma():
    meter = CpuMeter()
    plan = activations.plan_cell(meter, activations.random_weights(activations.Linear(1024, 512), meter.device), 4096)
    assert plan[W4A16].gemm.kernel.name.startswith("wgmma")
    for column in (W4A16_MMA, W4A8_MMA, *(TURING + column for column in BUILD)):
        assert plan[column].gemm.kernel.name.startswith("marlin")


def test_rotated_weights_are_copies_that_outgrow_l2():
    copies = activations.rotation(torch.arange(4), size=ROTATED_BYTES // 10)
    assert len({copy.data_ptr() for copy in copies}) == 10 and copies[-1].tolist() == [0, 1, 2, 3]


@pytest.mark.gpu
def test_on_a_gpu(measure):
    assert {TORCH, *BUILD} <= set(measure(Meter())["us"])
