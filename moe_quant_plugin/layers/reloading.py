"""Our part in vLLM's layerwise reload.

vLLM puts the loaders' parameters back, without memory, and collects a layer's tensors. Once the loaders have copied
as many elements as the parameters want, it gives them memory, runs the loaders again and has the layer processed. It
then copies the result into the parameters that were serving, so CUDA graphs stay valid.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from moe_quant_plugin.ops import PackedMatrix


class Arrivals:
    """Tells vLLM when a layer has all its tensors, so that it need not hold the whole model's until the end.

    Staged tensors have other sizes than stored ones, so we count pieces, such as one expert's gate scales, and pass
    each off as one element. Other ranks' experts count too, since their tensors must still find a parameter. A reload
    is expected to fill the parameters that the last load filled. If it brings less, vLLM waits until the end.
    """

    def __init__(self) -> None:
        self._pieces: dict[str, int] = {}
        self._expected: set[str] = set()
        self._filled: set[str] = set()
        self._announced: dict[str, set[Hashable]] = {}

    def add(self, name: str, pieces: int, is_expected: bool) -> None:
        """`is_expected` is a guess, for when the first load is of dummy weights."""
        self._pieces[name] = pieces
        if is_expected:
            self._expected.add(name)

    def note(self, layer: nn.Module, name: str, parameter: Tensor, pieces: Iterable[Hashable]) -> bool:
        """Whether the loader should store these pieces now."""
        if not parameter.is_meta:
            self._filled.add(name)
            return True
        if not self._announced:
            for other, count in self._pieces.items():
                vars(getattr(layer, other))["weight_loader_numel"] = count * (other in self._expected)
        announced = self._announced.setdefault(name, set())
        before = len(announced)
        announced.update(pieces)
        if name in self._expected:
            news = torch.empty(len(announced) - before, device="meta")
            news.copy_(news)
        return False

    def finish(self) -> None:
        self._expected, self._filled, self._announced = self._filled or self._expected, set(), {}


def without_fp8(packed: PackedMatrix, reason: str) -> PackedMatrix:
    """The same bytes serve 16-bit activations."""
    if not packed.layout.rounds_to_fp8:
        return packed
    notes = *packed.layout.notes, f"it keeps 16-bit activations, since {reason}"
    return replace(packed, layout=replace(packed.layout, rounds_to_fp8=False, notes=notes), input_scale=None)


def form_of(packed: PackedMatrix) -> tuple[str, list[str]]:
    """Matrices of one form can take each other's bytes."""
    return packed.layout.key, list(packed.tensors())


def describe(packed: PackedMatrix) -> str:
    static = ["it has a static input_scale"] * (packed.input_scale is not None)
    return "; ".join([packed.layout.description, *packed.layout.notes, *static])


def fit_in_place(new: PackedMatrix, old: PackedMatrix) -> PackedMatrix:
    """Compiled code and CUDA graphs hold the old layout."""
    if not old.layout.rounds_to_fp8:
        new = without_fp8(new, "the weights before did")
    if form_of(new) != form_of(old):
        raise ValueError(
            f"the new weights need another packed layout ({describe(new)}) than the engine started with "
            f"({describe(old)}), so the reload stopped part-way; restart the engine on the new weights"
        )
    return new
