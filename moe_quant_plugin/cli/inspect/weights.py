"""The bytes of weights that each rank holds, kept by decoder block so that any pipeline size can be tried."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

from moe_quant_plugin.cli.inspect.model import Model, leaf
from moe_quant_plugin.plain_text import plain_error

_BLOCK = re.compile(r"\blayers\.(\d{1,9})\.")
_WHOLE_ON_EVERY_STAGE = ("mixtral", "granitemoe")  # vLLM builds their embedding and head on every stage


class RankWeights(NamedTuple):
    packed: int  # the plugin's matrices
    other: int

    @property
    def total(self) -> int:
        return self.packed + self.other


def stage_blocks(blocks: int, stages: int) -> list[range]:
    """vLLM's partition: even shares, with what is left over going to the stages just before the last."""
    share, rest = divmod(blocks, stages)
    sizes = [share + (stages - 1 - rest <= stage < stages - 1) for stage in range(stages)]
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))


class Weights:
    def __init__(self, model: Model) -> None:
        self._model = model
        # For each tensor-parallel rank, by the number of a block or the name of a module outside the blocks.
        self._packed: list[Counter[int | str]] = [Counter() for _ in range(model.ranks)]
        self._other: list[Counter[int | str]] = [Counter() for _ in range(model.ranks)]

    def add(self, layer: str, size: int, *, rank: int | None = None, packed: bool = False) -> None:
        """To one tensor-parallel rank, or to each."""
        block = None if re.search("vis|audio", layer) else _BLOCK.search(layer)
        counters = self._packed if packed else self._other
        for counter in counters if rank is None else [counters[rank]]:
            counter[int(block[1]) if block else leaf(layer)] += size

    def by_stage(self, stages: int) -> list[list[RankWeights]]:
        """For each pipeline stage, its tensor-parallel ranks."""
        model = self._model
        if stages == 1:
            return [[RankWeights(a.total(), b.total()) for a, b in zip(self._packed, self._other, strict=True)]]
        if stages > model.blocks:
            raise plain_error(f"{model.blocks} decoder layers cannot fill {stages} pipeline stages; use a smaller --pp")

        def held(counter: Counter[int | str], blocks: range) -> int:
            return sum(size for place, size in counter.items() if self._is_held(place, blocks))

        return [
            [RankWeights(held(a, blocks), held(b, blocks)) for a, b in zip(self._packed, self._other, strict=True)]
            for blocks in stage_blocks(model.blocks, stages)
        ]

    def _is_held(self, place: int | str, blocks: range) -> bool:
        """Whether the stage with these blocks has it. What is not known, such as a vision tower, counts on all."""
        if isinstance(place, int):
            return place in blocks
        is_first, is_last = blocks.start == 0, blocks.stop == self._model.blocks
        ends = {"embed_tokens": is_first or (is_last and self._model.is_tied), "lm_head": is_last}
        return self._model.type in _WHOLE_ON_EVERY_STAGE or ends.get(place, True)
