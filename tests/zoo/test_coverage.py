"""A new MoE architecture in vLLM is noticed, and the docs say what the zoo has."""

import re
from pathlib import Path

import pytest

from zoo.catalog import CI_SHARE, ZOO
from zoo.left_out import DENSE, NOT_BUILT

pytestmark = pytest.mark.xdist_group("zoo")

PAGE = Path(__file__).parents[2] / "docs" / "zoo.md"


def test_every_moe_architecture_is_in_the_zoo_or_left_out_for_a_reason(worker):
    found, registered = worker.run("list_architectures")
    left_out = {*DENSE, *(name for names in NOT_BUILT.values() for name in names)}
    assert found - set(ZOO) == left_out
    assert set(ZOO) <= registered


def test_the_share_names_cases_that_exist():
    assert all(set(kinds) <= set(ZOO[name].schemes) for name, kinds in CI_SHARE.items())


def covered_rows():
    for name, architecture in sorted(ZOO.items()):
        names = {kind: scheme.name for kind, scheme in architecture.schemes.items()}
        names |= {kind: f"**{names[kind]}**" for kind in CI_SHARE.get(name, ())}
        usual = [names.pop(kind, "") for kind in ("fp8", "int4", "fp4")]
        yield f"| `{name}` | {' | '.join(usual)} | {', '.join(names.values())} |"


def left_out_rows():
    for reason, names in NOT_BUILT.items():
        yield f"| {', '.join(f'`{name}`' for name in names)} | {reason} |"


@pytest.mark.parametrize(("heading", "rows"), [("Covered", covered_rows), ("Left out", left_out_rows)])
def test_the_docs_list_the_same_architectures(heading, rows):
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    wanted = list(rows())
    assert re.findall(r"^\| `.*", section, re.MULTILINE) == wanted, "the table should be:\n" + "\n".join(wanted)
