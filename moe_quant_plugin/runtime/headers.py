"""Finds the headers that a kernel's source includes."""

import re
from collections.abc import Sequence
from pathlib import Path

CSRC = Path(__file__).resolve().parents[1] / "csrc"

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


def included_headers(source: str, roots: Sequence[Path] = (CSRC,)) -> dict[str, str]:
    """The text of each header that `source` includes, directly or not, by its name under the first root that has it.

    The compiler is given these and no others, so a cache key made from them cannot miss one. A name that no root
    has is left for the compiler to report.
    """
    found: dict[str, str] = {}
    names = _INCLUDE.findall(source)
    while names:
        name = names.pop()
        if name in found:
            continue
        for root in roots:
            if (root / name).is_file():
                found[name] = (root / name).read_text(encoding="utf-8")
                names += _INCLUDE.findall(found[name])
                break
    return dict(sorted(found.items()))
