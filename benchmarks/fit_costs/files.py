"""Saved timings, as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.fit_costs.cases import Case, Shape, Timed, describe
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.kernels.cards import Card


def save(path: Path, card: Card, timings: Sequence[Timed]) -> None:
    cases = [
        {
            "name": case.name,
            "keys": [matrix.key for matrix in case.matrices],
            "shape": case.shape,
            "tokens": case.tokens,
            "us": {describe(choice): round(us, 3) for choice, us in microseconds.items()},
        }
        for case, microseconds in timings
    ]
    path.write_text(json.dumps({"card": dataclasses.asdict(card), "cases": cases}, indent=1) + "\n")


def load(path: Path) -> tuple[Card, list[Timed]]:
    """Leaves out the timings of tiles that the dispatcher no longer has."""
    saved = json.loads(path.read_text())
    card, timings = Card(**saved["card"]), []
    for one in saved["cases"]:
        case = Case(one["name"], tuple(map(MatrixSpec.from_key, one["keys"])), Shape(*one["shape"]), one["tokens"])
        if found := {
            choice: one["us"][name] for choice in case.choices(card) if (name := describe(choice)) in one["us"]
        }:
            timings.append(Timed(case, found))
    return card, timings
