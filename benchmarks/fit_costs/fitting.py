"""The constants that best explain the timings."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.fit_costs.cases import Timed
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.cost_constants import FITTED, CostConstants

CASE_WEIGHT = 0.3  # of an error that all of a case's candidates share, which cannot change their ranking
PRIOR_WEIGHT = 0.1  # of a constant's distance from its present value; one that no timing depends on stays there
FIT_STEPS = 8


def log_errors(timed: Timed, card: Card, constants: CostConstants) -> Tensor:
    """log(predicted cycles / measured microseconds), for each candidate."""
    cycles = torch.tensor(timed.case.predict(list(timed.microseconds), card, constants), dtype=torch.float64)
    return (cycles / torch.tensor(list(timed.microseconds.values()), dtype=torch.float64)).log()


def fit(timings: Sequence[Timed], card: Card) -> CostConstants:
    """Levenberg-Marquardt, on the logarithms of the constants and of the times, from the present constants.

    Only the ranking within a case matters, and most at its top. So each error counts from its case's mean, and a
    candidate weighs less the slower it is.
    """
    present = dataclasses.asdict(FITTED)
    log_megahertz = torch.cat([log_errors(timed, card, FITTED) for timed in timings]).median()  # keeps the unit
    times = [torch.tensor(list(timed.microseconds.values()), dtype=torch.float64) for timed in timings]
    weights = [own.min() / own / math.sqrt(len(own)) for own in times]

    def constants_at(point: Tensor) -> CostConstants:
        factors = point.exp().tolist()
        return CostConstants(**{name: present[name] * factor for name, factor in zip(present, factors, strict=True)})

    def residuals(point: Tensor) -> Tensor:
        constants, found = constants_at(point), [PRIOR_WEIGHT * point]
        for timed, weight in zip(timings, weights, strict=True):
            errors = log_errors(timed, card, constants) - log_megahertz
            mean = (errors * weight.square()).sum() / weight.square().sum()
            found += [weight * (errors - mean), CASE_WEIGHT * mean[None]]
        return torch.cat(found)

    identity, delta, damping = torch.eye(len(present), dtype=torch.float64), 1e-3, 1e-2
    point = torch.zeros(len(present), dtype=torch.float64)
    current = residuals(point)
    for _ in range(FIT_STEPS):
        jacobian = torch.stack([(residuals(point + delta * axis) - current) / delta for axis in identity], 1)
        for _ in range(8):
            step = torch.linalg.solve(jacobian.T @ jacobian + damping * identity, -jacobian.T @ current).clamp(-1, 1)
            if (tried := residuals(point + step)).norm() < current.norm():
                break
            damping *= 4
        else:
            break  # no step helps
        gain = 1 - float(tried.norm() / current.norm())
        point, current, damping = point + step, tried, damping / 4
        if gain < 0.01:
            break
    rounded = {name: float(f"{value:.3g}") for name, value in dataclasses.asdict(constants_at(point)).items()}
    return CostConstants(**rounded)
