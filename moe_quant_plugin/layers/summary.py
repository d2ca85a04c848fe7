"""Which kernel serves which layers, as the start-up log and `moe-quant inspect` tell it."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.plain_text import plain

_NUMBERED = re.compile(r"(.*?\.)(0|[1-9][0-9]{0,8})(\..*)")


class Group(NamedTuple):
    """What layers that are served alike have in common."""

    kind: str
    weights: str
    kernel: str
    rounding: str | None


class Summary:
    """`groups` has the names of each group's layers, and `notes` those of the layers that each note is about."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._has_fp8_linear = policy, False
        self.groups: dict[Group, list[str]] = {}
        self.notes: dict[str, list[str]] = {}

    def note(self, layer: str, note: str) -> None:
        self.notes.setdefault(note, []).append(layer)

    def add(self, layer: str, kind: str, schemes: Sequence[Scheme], layouts: Sequence[MatrixSpec]) -> None:
        policy, weights = self._policy, ", then ".join(dict.fromkeys(map(str, schemes)))
        self.groups.setdefault(Group(kind, weights, policy.kernel, policy.rounding(layouts)), []).append(layer)
        self._has_fp8_linear |= kind == "linear" and schemes[0].weight_type is WeightType.FP8
        _, declined = policy.activations(kind, schemes)
        for note in dict.fromkeys(itertools.chain(*(layout.notes for layout in layouts), declined)):
            self.note(layer, note)

    @property
    def remarks(self) -> list[str]:
        return self._policy.remarks + self._policy.cuda_core_remarks * self._has_fp8_linear

    def lines(self) -> list[str]:
        lines = []
        for (kind, weights, kernel, rounding), layers in self.groups.items():
            rounds = f", with {rounding} activations where they are faster" if rounding else ""
            lines.append(f"{len(layers)} {kind} layer{'s' * (len(layers) > 1)}: {weights}, on {kernel}{rounds}")
        return lines + self.remarks + [f"{abridge(layers)}: {note}" for note, layers in self.notes.items()]


def abridge(layers: Iterable[str]) -> str:
    """All the names, with those that differ only in their block's number as one: `layers.{0-2,5}.o_proj`."""
    numbers: dict[tuple[str, str], set[int]] = {}
    for layer in layers:
        if match := _NUMBERED.fullmatch(layer):
            numbers.setdefault((match[1], match[3]), set()).add(int(match[2]))
        else:
            numbers.setdefault((layer, ""), set())
    return plain(", ".join(f"{before}{_runs(found)}{after}" for (before, after), found in numbers.items()))


def _runs(numbers: set[int]) -> str:
    firsts, lasts = (sorted(n for n in numbers if n + step not in numbers) for step in (-1, 1))
    runs = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return f"{{{runs}}}" if len(numbers) > 1 else runs
