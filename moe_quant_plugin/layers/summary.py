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
from moe_quant_plugin.settings import Settings

VLLM = "vLLM"  # the `kernel` of the layers that are not ours

_NUMBERED = re.compile(r"(.*?\.)(0|[1-9][0-9]{0,8})(\..*)")


class Group(NamedTuple):
    """What layers that are served alike have in common. `reason` says why quantized ones run on vLLM's kernels."""

    kind: str
    weights: str
    kernel: str
    rounding: str | None = None
    reason: str | None = None


class Summary:
    """`groups` has the names of each group's layers, and `notes` those of the layers that each note is about."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._has_fp8_linear = policy, False
        self.groups: dict[Group, list[str]] = {}
        self.notes: dict[str, list[str]] = {}
        self.selects_nothing = False  # --quantization-config names formats, and no layer got one

    def note(self, layer: str, note: str) -> None:
        self.notes.setdefault(note, []).append(layer)

    def add(
        self,
        layer: str,
        kind: str,
        schemes: Sequence[Scheme],
        layouts: Sequence[MatrixSpec],
        policy: Policy | None = None,
    ) -> None:
        """A layer on our kernels. `policy` is its own, if that may differ from the model's."""
        policy, weights = policy or self._policy, _describe(schemes)
        self.groups.setdefault(Group(kind, weights, policy.kernel, policy.rounding(layouts)), []).append(layer)
        self._has_fp8_linear |= kind == "linear" and schemes[0].weight_type is WeightType.FP8
        _, declined = policy.activations(kind, schemes)
        for note in dict.fromkeys(itertools.chain(*(layout.notes for layout in layouts), declined)):
            self.note(layer, note)

    def add_vllm(self, layer: str, kind: str, schemes: Sequence[Scheme], reason: str | None) -> None:
        """A layer on vLLM's kernels: for this reason or, without one, because it is not quantized."""
        weights = _describe(schemes) or ("quantized" if reason else "not quantized")
        self.groups.setdefault(Group(kind, weights, VLLM, reason=reason), []).append(layer)

    @property
    def remarks(self) -> list[str]:
        remarks = self._policy.remarks + self._policy.cuda_core_remarks * self._has_fp8_linear
        remarks *= any(group.kernel != VLLM for group in self.groups)
        if any(group.reason for group in self.groups) and self._policy.settings != Settings():
            remarks.append("The moe_quant settings do not reach the layers on vLLM's kernels")
        return remarks + ["--quantization-config selects none of these layers"] * self.selects_nothing

    def lines(self) -> list[str]:
        ours, others = [], []
        for (kind, weights, kernel, rounding, reason), layers in self.groups.items():
            start = f"{len(layers)} {kind} layer{'s' * (len(layers) > 1)}: {weights}"
            if kernel == VLLM:
                others.append(f"{start}, on vLLM's kernels{f', since {reason}' if reason else ''} ({abridge(layers)})")
            else:
                rounds = f", with {rounding} activations where they are faster" if rounding else ""
                ours.append(f"{start}, on {self._policy.kernel_in_words}{rounds}")
        return ours + self.remarks + [f"{abridge(layers)}: {note}" for note, layers in self.notes.items()] + others


def _describe(schemes: Sequence[Scheme]) -> str:
    return ", then ".join(dict.fromkeys(map(str, schemes)))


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
