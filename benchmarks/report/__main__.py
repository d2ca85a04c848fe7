"""Make markdown tables of benchmark results, and put them between the markers in docs/performance.md.

    python -m benchmarks.report
    python -m benchmarks.report some.json --print

Each row comes whole from the latest run that timed the plugin on it, so both sides of a ratio share a run.
Each card gets its own tables. The chart, speedup.svg, is drawn beside the page.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import records
from benchmarks.report.page import DOCUMENT, publish, render


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.report", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, help="results (default: all in benchmarks/results/)")
    parser.add_argument("--document", type=Path, default=DOCUMENT, help="the page to rewrite")
    parser.add_argument("--print", action="store_true", help="print the tables and change no file")
    options = parser.parse_args(argv)
    if not (files := options.files or sorted(records.FOLDER.glob("*.json"))):
        parser.error(f"{records.FOLDER} holds no results. Make some with: python -m benchmarks.run")
    try:
        runs = [records.load(file) for file in files]
        if options.print:
            print(render(runs))
        else:
            publish(runs, options.document)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
