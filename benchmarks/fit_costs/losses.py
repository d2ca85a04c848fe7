"""The time that the model's choices lose to the fastest candidates."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.fit_costs.cases import Choice, Timed, describe
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.cost_constants import FITTED, CostConstants


def chosen(timed: Timed, card: Card, constants: CostConstants) -> Choice:
    choices = list(timed.microseconds)
    cycles = timed.case.predict(choices, card, constants)
    return choices[cycles.index(min(cycles))]


def loss(timed: Timed, card: Card, constants: CostConstants) -> float:
    return timed.microseconds[chosen(timed, card, constants)] / min(timed.microseconds.values()) - 1


def report(groups: dict[str, Sequence[Timed]], card: Card, fitted: CostConstants) -> Iterator[str]:
    yield f"\nTime lost to the best candidate, on sm{card.arch} with {card.sms} SMs\n"
    yield "| Cases | Count | Present, mean | Present, worst | Fitted, mean | Fitted, worst |"
    yield "|---|---|---|---|---|---|"
    for name, timings in groups.items():
        if timings:
            losses = [[loss(timed, card, constants) for timed in timings] for constants in (FITTED, fitted)]
            cells = [f"{summary(own):.1%}" for own in losses for summary in (statistics.mean, max)]
            yield f"| {name} | {len(timings)} | {' | '.join(cells)} |"

    yield "\nThe largest losses with the present constants\n"
    yield "| Case | Tokens | Loss | Chosen | Best | Best, us |"
    yield "|---|---|---|---|---|---|"
    for timed in sorted(groups["all"], key=lambda timed: -loss(timed, card, FITTED))[:8]:
        best, us = min(timed.microseconds.items(), key=lambda item: item[1])
        case, names = timed.case, f"{describe(chosen(timed, card, FITTED))} | {describe(best)}"
        yield f"| {case.name} {case.shape} | {case.tokens} | {loss(timed, card, FITTED):.1%} | {names} | {us:.1f} |"

    yield "\nThe constants that the fit changed\n"
    for name, value in dataclasses.asdict(fitted).items():
        if value != getattr(FITTED, name):
            yield f"    {name}: float = {value}  # is {getattr(FITTED, name)}"
