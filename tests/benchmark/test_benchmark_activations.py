"""benchmarks.activations from end to end, with the host build in place of the GPU, and its tables."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import activations, report, run
from benchmarks.activations_report import NO_PDL, TORCH, TURING, W4A8, W4A8_MMA, W4A16, W4A16_MMA
from benchmarks.meter import Meter
from benchmarks.schedule import Results
from dry_run import CpuMeter
from moe_quant_plugin.kernels.cards import ARCHITECTURES

BUILD = [W4A16, W4A8, W4A16_MMA, W4A8_MMA]
ON_HOPPER = [TORCH, *BUILD, NO_PDL, *(TURING + column for column in BUILD)]


@pytest.fixture(autouse=True)
def no_driver(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(run, "describe_software", lambda: {"torch": "2"})


def measure(output: Path, meter: Meter) -> tuple[int, list[Results]]:
    status = activations.main(["--shapes", "64x256", "--rows", "1", "5", "--output", str(output)], meter)
    return status, json.loads(output.read_text())["activations"]


@pytest.mark.parametrize(("arch", "columns"), [(90, ON_HOPPER), (75, [TORCH, *BUILD])])
def test_each_column_runs_what_it_names(tmp_path: Path, arch: int, columns: list[str]) -> None:
    status, cells = measure(tmp_path / "run.json", CpuMeter(ARCHITECTURES[arch].card))
    assert status == 0
    assert [(cell["shape"], cell["rows"], list(cell["us"])) for cell in cells] == [
        ("64x256", rows, columns) for rows in (1, 5)
    ]
    for column, launch in cells[-1]["launches"].items():
        assert launch["activations"] == ("int8" if column.endswith(W4A8_MMA) else "16bit")
        assert (launch["error"] > 0.003) == (launch["activations"] == "int8")
    us = cells[-1]["us"]  # the invented times tell graphs apart
    assert us[W4A16] == us[W4A8]
    assert len({us[column] for column in columns if column.endswith((TORCH, W4A16, W4A8_MMA, NO_PDL))}) == (
        6 if arch == 90 else 3
    )


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_answer_fails_the_run(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str], factor: float
) -> None:
    linear = activations.launches.linear
    monkeypatch.setattr(activations.launches, "linear", lambda *operands: factor * linear(*operands))
    assert measure(tmp_path / "run.json", CpuMeter(ARCHITECTURES[75].card))[0] == 1
    assert "**Wrong answers**: 8, starting with W4A16 on 64x256 at 1 rows" in capsys.readouterr().out


def test_forced_columns_never_use_wgmma() -> None:
    meter = CpuMeter()
    plan = activations.plan_cell(meter, activations.random_weights(activations.Linear(1024, 512), meter.device), 4096)
    assert plan[W4A16].gemm.kernel.name.startswith("wgmma")
    for column in (W4A16_MMA, W4A8_MMA, *(TURING + column for column in BUILD)):
        assert plan[column].gemm.kernel.name.startswith("marlin")


def test_rotated_weights_are_copies_that_outgrow_l2(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(activations, "ROTATED_BYTES", 10 * 64 * 128)
    packed = activations.random_weights(activations.Linear(64, 256), torch.device("cpu")).packed["int8"]
    copies = activations.rotate_packed(packed)
    for name, tensor in packed.tensors().items():
        assert len({copy.tensors()[name].data_ptr() for copy in copies}) == 10
        assert torch.equal(copies[-1].tensors()[name], tensor)


def test_graphs_take_turns_and_each_gets_its_own_median(monkeypatch: pytest.MonkeyPatch) -> None:
    replays: list[int] = []  # of a pretended GPU, on which a call takes as many milliseconds as it returns

    class Event:
        def __init__(self, enable_timing: bool) -> None:
            self.synchronize = mock.Mock()

        def record(self) -> None:
            self.clock = sum(replays)

        def elapsed_time(self, end: "Event") -> float:
            return end.clock - self.clock

    def capture(calls: list[Callable[[], int]]) -> mock.Mock:
        return mock.Mock(replay=lambda: replays.append(sum(call() for call in calls)))

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr("benchmarks.meter._capture", capture)
    assert Meter().interleaved_microseconds([[lambda: 1], 4 * [lambda: 2], 2 * [lambda: 3]]) == [1000, 2000, 3000]
    assert replays[:6] == [1, 8, 6, 1, 8, 6]


def scripted_cells() -> Iterator[Results]:
    for shape, gain in (("8x8", 1.0), ("8x16", 4.0)):
        for rows, weight in ((16, 1), (32, 100), (512, 100), (1024, 1)):
            us = {W4A16: 2.0, W4A16_MMA: 8.0 * weight, W4A8_MMA: 8 / gain, TURING + W4A16: 2.5 * weight}
            yield {"shape": shape, "rows": rows, "us": us, "launches": {}}


def test_the_summary_takes_its_own_rows_and_joins_the_cards_other_tables() -> None:
    floor = {"floor": {"error": "no memory"}}
    earlier = {"started": "1", "card": "Test card", "cores": 1, "versions": {}, "jobs": floor}
    text = report.render([earlier, earlier | {"started": "2", "jobs": {}, "activations": list(scripted_cells())}])
    assert text.count("### Test card") == 1
    for line in (
        "both on mma.sync | from 1024 | 2.00x | 1.00x | 4.00x |",
        "over the native one, W4A16 | up to 16 | 1.25x | 1.25x | 1.25x |",
        "| W4A8, mma.sync | 4.0 | 4.0 | 4.0 | 4.0 |",
        "| floor | no memory |",
    ):
        assert line in text
    assert "over torch" not in text


@pytest.mark.parametrize(("arguments", "message"), [("--shapes 64x63", "even K"), ("--rows 0", "must be positive")])
def test_bad_arguments(capsys: pytest.CaptureFixture[str], arguments: str, message: str) -> None:
    with pytest.raises(SystemExit):
        activations.parse(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_gpu(tmp_path: Path) -> None:
    status, cells = measure(tmp_path / "run.json", Meter())
    assert status == 0
    assert {TORCH, *BUILD} <= set(cells[0]["us"])
