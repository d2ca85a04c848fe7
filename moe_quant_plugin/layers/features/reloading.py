"""Our part in vLLM's layerwise reload.

vLLM puts the loaders' parameters back, without memory, and collects a layer's tensors. Once the loaders have copied
as many elements as the parameters want, it gives them memory, runs the loaders again and has the layer processed. It
then copies the result into the parameters that were serving, so CUDA graphs stay valid.
"""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor, nn

from moe_quant_plugin.layers import compat


def has_our_loader(parameter: Tensor) -> bool:
    """False once a model has given the parameter a loader of its own."""
    return getattr(getattr(parameter, "weight_loader", None), "is_counted", False)


class ReloadCounter:
    """Tells vLLM when a layer has all its tensors, so that it need not hold the whole model's until the end.

    Counting elements would not do: some parameters are padded or optional, and other ranks' experts must still find
    a parameter when they come. So we count pieces, such as one expert's gate scales, and pass each off as one element.
    A reload is expected to fill the parameters that the last load filled. If it brings less, vLLM waits until the end.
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
                if has_our_loader(getattr(layer, other)):
                    compat.expect_in_reload(getattr(layer, other), count * (other in self._expected))
        announced = self._announced.setdefault(name, set())
        before = len(announced)
        announced.update(pieces)
        if name in self._expected:
            news = torch.empty(len(announced) - before, device="meta")
            news.copy_(news)
        return False

    def finish(self) -> None:
        self._expected, self._filled, self._announced = self._filled or self._expected, set(), {}
