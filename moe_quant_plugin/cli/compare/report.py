"""What a comparison found, as plain text and as Markdown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from moe_quant_plugin.cli.compare.workers import Results
from moe_quant_plugin.plain_text import plain

MISSING = "-"


class Panel(NamedTuple):
    """One plot of a chart: speed-ups by tokens or by batch size, and those that a kernel at the floor would have."""

    name: str
    speedups: Mapping[int, float]
    ceilings: Mapping[int, float] = {}


def show(value: float | None, pattern: str, unit: float = 1) -> str:
    return MISSING if value is None else pattern.format(value / unit)


def table(title: str, header: Sequence[object], rows: Sequence[Sequence[object]], labels: int = 1) -> list[str]:
    """A title and a Markdown table, or nothing without rows. All but the first `labels` columns are aligned right."""
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, rule, *rows)]
    return [title, "\n".join(lines)] if rows else []


@dataclass(kw_only=True)
class Report:
    """One table and its verdict.

    Attributes:
        labels: How many of the table's columns are words, and so aligned left.
        figures: What the JSON has beside the samples: the speed-ups and the like.
        panels: The chart's plots, by their heading.
        is_complete: Both sides finished, and their answers are not known to differ.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    labels: int
    verdict: list[str]
    notes: list[str]
    figures: Results = field(default_factory=dict)
    panels: dict[str, list[Panel]] = field(default_factory=dict)
    is_complete: bool = True

    def as_lines(self) -> list[str]:
        rows = [self.header, *self.rows] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = ["<" if column < self.labels else ">" for column in range(len(widths))]
        lines = [
            "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, aligns, widths, strict=True)).rstrip()
            for row in rows
        ]
        blocks = [[self.title], lines, self.notes, ["Verdict", *(f"  {sentence}" for sentence in self.verdict)]]
        return [line for block in blocks if block for line in ("", *block)][1:]

    def as_markdown(self, results: Results, log_ends: Mapping[str, Sequence[str]]) -> str:
        """For a bug report, so it has the command, the versions and the end of each failed job's log."""

        def items(lines: Sequence[str]) -> str:
            return "\n".join(f"- {_escaped(line)}" for line in lines)

        def fenced(lines: Sequence[str]) -> str:
            return "\n".join(["````text", *map(plain, lines), "````"])

        versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
        rows = [[_escaped(cell) for cell in row] for row in self.rows]
        blocks = [f"### {_escaped(self.title)}", fenced([results["command"]]), f"Versions: {versions}."]
        blocks += [*table("", self.header, rows, self.labels), items(self.notes), "**Verdict**", items(self.verdict)]
        for name, lines in log_ends.items():
            blocks += [f"The end of the log of {_escaped(name)}:", fenced(lines)]
        return "\n\n".join(filter(None, blocks)) + "\n"


def _escaped(text: str) -> str:
    return "".join(f"\\{character}" if character in "\\`*<|~" else character for character in plain(text))


def sentence(text: str) -> str:
    """On one line, with a capital and a full stop."""
    return " ".join((text[:1].upper() + text[1:]).split()).rstrip(".") + "."
