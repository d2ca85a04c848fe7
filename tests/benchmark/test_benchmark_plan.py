"""Which jobs a command line makes, and which of them share a wave or a process."""

import itertools
from pathlib import Path

import pytest

from benchmarks import plan, run
from benchmarks.catalog import ASIDES, SETS, parse_row
from benchmarks.schedule import Job

H200_BYTES = 143771 << 20


def waves_of(arguments: str, card_bytes: float = H200_BYTES) -> list[list[Job]]:
    return plan.plan(run.parse(arguments.split()), card_bytes)


def row_of(job: Job) -> str:
    return job.name.rpartition(":")[0]


def test_rows_and_back_ends_can_be_chosen() -> None:
    (wave,) = waves_of("mixtral:awq 64x128:gptq --backends machete marlin")
    assert [job.name for job in wave] == ["floor", "mixtral:awq:marlin", "64x128:gptq:marlin", "64x128:gptq:machete"]
    (wave,) = waves_of("grouped v4-flash:mxfp4+fp8 --backends plugin-e8m0 humming")
    assert [job.name for job in wave[-2:]] == ["contiguous:32x4096x7168:plugin-e8m0", "v4-flash:mxfp4+fp8:humming"]


def test_the_comparison_takes_two_waves_on_an_h200() -> None:
    assert [len({job.process for job in wave}) for wave in waves_of("comparison --speed-only")] == [20, 20]


@pytest.mark.parametrize("card_bytes", [80e9, H200_BYTES])
def test_a_wave_holds_whole_rows_and_fits_the_card(card_bytes: float) -> None:
    waves = waves_of("comparison grouped", card_bytes)
    runs = [(row, len(list(jobs))) for wave in waves for row, jobs in itertools.groupby(wave, row_of) if row]
    assert sorted(runs) == sorted((row, len(parse_row(row).backends)) for row in SETS["comparison"] + SETS["grouped"])
    for wave in waves:
        assert sum(parse_row(row).job_bytes for row in map(row_of, wave) if row) <= plan.WEIGHTS_SHARE * card_bytes


def test_global_state_is_never_shared() -> None:
    for wave in waves_of("comparison grouped turing --processes 12"):
        for first, second in itertools.combinations(wave, 2):
            if first.process == second.process:
                assert not {first.name, second.name} & {"floor", "cold-start", "engine:plugin", "engine:stock"}
                backends = {job.name.rpartition(":")[2] for job in (first, second)}
                assert len(backends) == 1 or backends <= set(ASIDES)
                if backends == {"humming"}:
                    assert first.arguments[0].activations == second.arguments[0].activations


def test_isolated_jobs_have_a_process_each() -> None:
    for wave in waves_of("layers --isolate --processes 8"):
        assert len({job.process for job in wave}) == len(wave) <= 8


def test_a_row_that_is_too_large_still_gets_a_wave() -> None:
    assert [len(wave) for wave in waves_of("v4-flash:fp8-block --processes 2", 16e9)] == [1, 5]


def test_every_job_names_a_function_in_the_benchmarks() -> None:
    """Without importing them, since that would choose vLLM's platform for this process."""
    folder = Path(plan.__file__).parent
    for function in {job.function for wave in waves_of("comparison grouped") for job in wave}:
        module, name = function.removeprefix("benchmarks.").split(":")
        assert f"\ndef {name}(" in (folder / f"{module}.py").read_text()
