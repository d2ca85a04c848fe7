"""Adjusts some constants so that the model's choices lose the least time, however far off its cycles then are."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence

import torch

from benchmarks.fit_costs.cases import Timed
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.cost_constants import FITTED, CostConstants

TIE = 0.015  # candidates whose cycles differ by about this share are all counted, so that a narrow win counts little
PRIOR_WEIGHT = 7e-4  # of the squared logarithm of a constant's change, beside the mean loss
FACTORS = (1.5, 1.3, 1.2, 1.2, 1.1, 1.1, 1.05, 1.05)  # one pass over the constants for each


def expected_loss(timed: Timed, card: Card, constants: CostConstants) -> float:
    cycles = torch.tensor(timed.case.predict(list(timed.microseconds), card, constants), dtype=torch.float64)
    times = torch.tensor(list(timed.microseconds.values()), dtype=torch.float64)
    return float((-cycles.log() / TIE).softmax(0) @ (times / times.min()).log())


def fit_ranking(timings: Sequence[Timed], card: Card, names: Sequence[str]) -> CostConstants:
    """Coordinate descent on the named constants, from their present values."""

    def objective(constants: CostConstants) -> float:
        drift = sum(math.log(getattr(constants, name) / getattr(FITTED, name)) ** 2 for name in names)
        return statistics.mean(expected_loss(timed, card, constants) for timed in timings) + PRIOR_WEIGHT * drift

    best, lowest = FITTED, objective(FITTED)
    for factor, name, direction in itertools.product(FACTORS, names, (1, -1)):
        while True:
            tried = dataclasses.replace(best, **{name: float(f"{getattr(best, name) * factor**direction:.3g}")})
            if (value := objective(tried)) >= lowest:
                break
            best, lowest = tried, value
    return best
