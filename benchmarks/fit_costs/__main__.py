"""Time the candidate tiles on this card, fit the cost model's constants, and say what the model's choices lose.

    python -m benchmarks.fit_costs --quick                 three formats and a few shapes
    python -m benchmarks.fit_costs --save timings.json     every format; keeps the timings
    python -m benchmarks.fit_costs --load timings.json     fits those again, with no GPU
    python -m benchmarks.fit_costs --load timings.json --only mma_sync_ skinny_

A case is one layer at one number of tokens. Its loss is how much longer the candidate that the model ranks first takes
than the fastest one. A quarter of the cases are held out of the fit, so that their loss shows whether the fitted
constants carry over. To adopt the constants, copy them into moe_quant_plugin/kernels/cost_constants.py.

The fit is to the times. With --only it is to the losses instead, and changes only the constants whose names begin so.
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.fit_costs.cases import (
    FULL,
    QUICK,
    Timed,
)
from benchmarks.fit_costs.files import load, save
from benchmarks.fit_costs.fitting import fit
from benchmarks.fit_costs.losses import report
from benchmarks.fit_costs.ranking import fit_ranking
from benchmarks.fit_costs.timing import Bench, GpuBench, measure
from moe_quant_plugin.kernels.cost_constants import FITTED

HELD_OUT_EVERY = 4


def main(argv: Sequence[str] | None = None, bench: Bench | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.fit_costs", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--quick", action="store_true", help="time three formats and a few shapes")
    source.add_argument("--load", type=Path, metavar="FILE", help="fit saved timings, and time nothing")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the timings as JSON, before the fit")
    parser.add_argument("--only", nargs="+", default=[], metavar="PREFIX", help="fit these constants, to the losses")
    options = parser.parse_args(argv)
    names = [name for name in dataclasses.asdict(FITTED) if name.startswith(tuple(options.only))]
    if unknown := [prefix for prefix in options.only if not any(name.startswith(prefix) for name in names)]:
        parser.error(f"--only: no constant begins with {unknown[0]}; see moe_quant_plugin/kernels/cost_constants.py")
    if options.save and not options.save.parent.is_dir():
        parser.error(f"--save: there is no folder {options.save.parent}")
    if options.load:
        try:
            card, timings = load(options.load)
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"--load: {options.load} is not a file that --save wrote ({error!r})")
        if not timings:
            parser.error(f"--load: {options.load} has no timings of the present tiles")
    else:
        if not (bench or torch.cuda.is_available()):
            parser.error("timing needs a GPU; without one, use --load")
        bench = bench or GpuBench()
        card, timings = bench.device.card, measure(QUICK if options.quick else FULL, bench)
    if options.save:
        save(options.save, card, timings)

    held_out = timings[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    used = [timed for timed in timings if timed not in held_out]
    groups: dict[str, Sequence[Timed]] = {"all": timings, "in the fit": used, "held out": held_out}
    groups["linear"] = [timed for timed in timings if not timed.case.shape.experts]
    groups["MoE"] = [timed for timed in timings if timed.case.shape.experts]
    fitted = fit_ranking(used, card, names) if names else fit(used, card)
    print("\n".join(report(groups, card, fitted)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
