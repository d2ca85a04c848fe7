"""The markdown that the reports are made of."""

from collections.abc import Sequence

MISSING = "-"


def show(value: float | None, pattern: str, unit: float = 1) -> str:
    return MISSING if value is None else pattern.format(value / unit)


def table(title: str, header: Sequence[object], rows: Sequence[Sequence[object]], labels: int = 1) -> list[str]:
    """Nothing without rows. All but the first `labels` columns are aligned right."""
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, rule, *rows)]
    return [title, "\n".join(lines)] if rows else []
