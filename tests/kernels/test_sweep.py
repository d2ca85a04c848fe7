"""Random cases against the float64 reference, on guarded memory: a few on the host build, and thousands on a GPU."""

import os

import pytest

from host import Guarded, HostDevice
from moe_quant_plugin.runtime.gpu import gpu
from random_cases import draw

pytestmark = pytest.mark.filterwarnings("ignore:These weights take a slower")


def batches(default_count, size):
    """Runs of seeds, so that pytest-xdist can share them out."""
    first = int(os.environ.get("MOE_QUANT_SWEEP_SEED", 0))
    seeds = range(first, first + int(os.environ.get("MOE_QUANT_SWEEP_CASES", default_count)))
    runs = [seeds[at : at + size] for at in range(0, len(seeds), size)]
    return pytest.mark.parametrize("seeds", runs, ids=lambda run: f"{run[0]}-{run[-1]}")


def sweep(seeds, test, real=None):
    for seed in seeds:
        case, card = draw(seed, real and real.card)
        device = Guarded(real or HostDevice(card, seed=seed))
        device.card = card
        try:
            case.check(device, seed)
            device.check_guards()
        except Exception as error:
            error.add_note(f"{case} on {card}. To repeat it:")
            error.add_note(f"MOE_QUANT_SWEEP_SEED={seed} MOE_QUANT_SWEEP_CASES=1 pytest {__file__}::{test.__name__}")
            raise


@batches(5, 1)
def test_on_the_host(seeds):
    sweep(seeds, test_on_the_host)


@pytest.mark.gpu
@batches(5000, 100)
def test_on_a_gpu(seeds):
    sweep(seeds, test_on_a_gpu, gpu(0))
