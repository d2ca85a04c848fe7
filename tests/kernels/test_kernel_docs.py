"""The pages about the kernels say what the code has."""

import re
import runpy
from pathlib import Path

from moe_quant_plugin.runtime.headers import CSRC

ROOT = Path(__file__).parents[2]
FOLDERS = "csrc|ptx|dequant|mainloop|mainloops|scheduler|epilogue|kernels|formats|runtime|ops|tests|benchmarks|scripts"
PATH = re.compile(rf"(?<![\w/.])(?:{FOLDERS})/[\w/]+\.(?:cuh|py)\b")


def test_the_generated_tables_are_current():
    script = runpy.run_path(str(ROOT / "scripts" / "kernel_tables.py"))
    assert script["PAGE"].read_text() == script["render"](), "run python scripts/kernel_tables.py"


def test_every_file_that_the_kernels_and_their_page_point_to_exists():
    package = CSRC.parent
    sources = [path for folder in ("formats", "kernels", "runtime", "ops") for path in (package / folder).rglob("*.py")]
    files = [ROOT / "docs" / "architecture.md", *CSRC.rglob("*.cuh"), *sources]
    named = {(file.name, path) for file in files for path in PATH.findall(file.read_text())}
    assert len(named) > 200
    roots = ROOT, package, CSRC, package / "kernels"
    assert [(file, path) for file, path in sorted(named) if not any((root / path).exists() for root in roots)] == []
