"""benchmarks/fit_costs without a GPU: its calls run on the host build, and its fit finds constants that we plant."""

import dataclasses

import pytest
import torch

from benchmarks.fit_costs.__main__ import main
from benchmarks.fit_costs.cases import FORMATS, Shape, Suite, Timed
from benchmarks.fit_costs.fitting import fit
from benchmarks.fit_costs.losses import chosen, loss
from benchmarks.fit_costs.ranking import fit_ranking
from benchmarks.fit_costs.timing import make_layers
from host import H100, HostDevice
from moe_quant_plugin.kernels import cards, dispatch
from moe_quant_plugin.kernels.cost_constants import FITTED

# A card on which wgmma starts slowly, and the Marlin loop's MMAs are quick.
PLANTED = dataclasses.replace(FITTED, wgmma_launch=12000.0, wgmma_work_tile=6000.0, marlin_mma=11.0)


class HostBench:
    """Runs each candidate's first call, and says that it took as many microseconds as its place among the others."""

    place = torch.device("cpu")

    def __init__(self, card=H100):
        self.device, self.results = HostDevice(card), []

    def microseconds(self, sequences):
        self.results.append([calls[0]() for calls in sequences])
        return [10.0 + place for place in range(len(sequences))]


@pytest.fixture(scope="module")
def cases():
    """Layers of real sizes. Only their descriptions are used."""
    suite = Suite(["int4"], [Shape(2048, 2048), Shape(512, 1024, 16, 2)], [8, 16, 32, 64, 128, 512])
    return [layer.case(m) for layer in make_layers(suite, HostBench()) for m in suite.tokens]


def timed_with(constants, case):
    choices = list(case.candidates(H100))
    return Timed(
        case, {c: cycles / 1700 for c, cycles in zip(choices, case.predict(choices, H100, constants), strict=True)}
    )


def test_the_model_here_chooses_what_the_dispatcher_does(cases):
    for case in cases:
        keys, (_, _, experts, top_k) = [matrix.key for matrix in case.matrices], case.shape
        if experts:
            expected = dispatch.moe_plan(*keys, "silu", H100, case.tokens, top_k, experts, experts)
        else:
            expected = dispatch.linear_plan(*keys, H100, case.tokens)
        assert case.plan(chosen(timed_with(PLANTED, case), H100, FITTED), H100) == expected


def test_the_fit_recovers_what_the_present_constants_lose_and_leaves_unused_ones(cases):
    timings = [timed_with(PLANTED, case) for case in cases]
    fitted = fit(timings, H100)
    assert max(loss(timed, H100, FITTED) for timed in timings) > 0.1
    assert max(loss(timed, H100, fitted) for timed in timings) < 0.03
    assert fitted.wgmma_launch > 1.5 * FITTED.wgmma_launch
    assert (fitted.promoted_ss, fitted.sort_and_quant) == (FITTED.promoted_ss, FITTED.sort_and_quant)


def test_the_fit_to_the_losses_changes_only_the_named_constants(cases):
    timings, names = [timed_with(PLANTED, case) for case in cases], ["wgmma_launch", "wgmma_work_tile", "promoted_ss"]
    fitted = fit_ranking(timings, H100, names)
    before, after = (sum(loss(timed, H100, constants) for timed in timings) for constants in (FITTED, fitted))
    assert after < before / 4
    changed = {name for name, value in dataclasses.asdict(fitted).items() if value != getattr(FITTED, name)}
    assert changed <= {"wgmma_launch", "wgmma_work_tile"}  # no case depends on the third


def test_a_prefix_that_names_no_constant_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--only", "wgmma_", "cutlass_"])
    assert "no constant begins with cutlass_" in capsys.readouterr().err


def test_every_candidate_computes_the_layer_and_saved_timings_give_the_same_report(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(
        "benchmarks.fit_costs.__main__.QUICK", Suite(["int4"], [Shape(64, 128), Shape(128, 128, 4, 2)], [3])
    )
    monkeypatch.setattr("benchmarks.fit_costs.cases.HOPELESS", 1.1)  # each candidate costs a compilation
    bench, saved = HostBench(), str(tmp_path / "timings.json")
    assert main(["--quick", "--save", saved], bench) == 0
    assert [results[0].shape for results in bench.results] == [(3, 64), (3, 128)]
    assert max(map(len, bench.results)) > 1
    for first, *others in bench.results:
        assert first.isfinite().all() and first.any()
        for other in others:
            torch.testing.assert_close(other, first, rtol=0.02, atol=0.02 * float(first.abs().max()))

    report = capsys.readouterr().out.partition("\nTime lost")[2]
    assert "| all | 2 |" in report
    assert main(["--load", saved]) == 0
    assert capsys.readouterr().out.partition("\nTime lost")[2] == report


@pytest.mark.parametrize("arch", [75, 90])
def test_each_format_takes_its_fast_layout(arch):
    suite = Suite(list(FORMATS), [Shape(128, 256, 4, 2)], [])
    layers = list(make_layers(suite, HostBench(cards.ARCHITECTURES[arch].card)))
    assert len(layers) == len(FORMATS) - 3 * (arch == 75)  # Turing has no MXFP4 or MXFP8
    assert [matrix.layout.notes for layer in layers for matrix in layer.matrices] == [()] * 2 * len(layers)


@pytest.mark.parametrize("content", [None, "not JSON", "{}", '{"card": {"arch": 90}, "cases": []}'])
def test_a_file_that_is_not_saved_timings_is_refused(tmp_path, capsys, content):
    if content:
        (tmp_path / "timings.json").write_text(content)
    with pytest.raises(SystemExit):
        main(["--load", str(tmp_path / "timings.json")])
    assert "is not a file that --save wrote" in capsys.readouterr().err
