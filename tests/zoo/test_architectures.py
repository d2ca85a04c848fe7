"""Every layer of every architecture, on every rank, computes what its dequantized twin's does."""

import shutil

import pytest

from zoo.catalog import CI_SHARE, ZOO


def pytest_generate_tests(metafunc):
    runs_all = metafunc.config.getoption("--zoo-all")
    cases = [
        # A process of the zoo takes a while to start, so the share keeps to one.
        pytest.param(
            name, kind, ranks, id=f"{name}-{kind}-tp{ranks}", marks=pytest.mark.xdist_group(name if runs_all else "zoo")
        )
        for name, architecture in ZOO.items()
        for kind in architecture.schemes
        for ranks in (1, 2)
        if runs_all or (ranks == 2 and kind in CI_SHARE.get(name, ()))
    ]
    metafunc.parametrize(("name", "kind", "ranks"), cases)


def test_layers_equal_the_twins(worker, tmp_path, name, kind, ranks):
    quantized, twin = worker.run("write", name=name, kind=kind, folder=tmp_path)
    for rank in range(ranks):
        result = worker.run("compare_rank", name=name, quantized=quantized, twin=twin, rank=rank, ranks=ranks)
        assert not result.faults, f"on rank {rank}:\n" + "\n".join(result.faults)
        assert result.expert_layers
        assert result.linear_layers or ZOO[name].schemes[kind].experts_only
    shutil.rmtree(tmp_path)  # The whole zoo would leave several gigabytes.
