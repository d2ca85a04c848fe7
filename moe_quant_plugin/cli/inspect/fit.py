"""Whether a model fits on cards of a given memory, how much KV cache is left, and the fewest cards that would do."""

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

from moe_quant_plugin.cli.inspect.forecast import Forecast
from moe_quant_plugin.cli.inspect.kv_cache import KvCache
from moe_quant_plugin.cli.inspect.reserve import default_batch, reserve, runtime
from moe_quant_plugin.cli.inspect.weights import stage_blocks

_LEAST_TOKENS = 4096  # with less KV cache than this, a model that loads is still of little use
_USUAL_TP = (1, 2, 4, 8)  # tensor parallelism needs the links inside one machine


class Fit:
    """One way to spread the model over cards.

    Attributes:
        weight_bytes: On the fullest rank.
        reserve_bytes: An estimate of all that a rank needs beside its weights and its KV cache.
        least_tokens: The model fits if the KV cache holds a sequence of this length.
        can_load: There is room for the largest layer that is quantized on load, while it has 16 bits.
    """

    def __init__(self, forecast: Forecast, stages: int, memory: int) -> None:
        model, batch = forecast.model, default_batch(memory, forecast.policy.arch or 0)
        self.memory, self.cache = memory, KvCache(model, forecast.policy.dtype.itemsize)
        weights = [max(rank.total for rank in ranks) for ranks in forecast.weights.by_stage(stages)]
        self.weight_bytes, self.reserve_bytes = max(weights), reserve(model, batch, cards=model.ranks * stages)
        loading = forecast.loading_bytes
        self.can_load = not loading or self.weight_bytes + loading + runtime(model.ranks * stages) <= memory
        self.least_tokens = min(_LEAST_TOKENS, self.cache.context)
        self._in_flight = batch.tokens * (stages + 1)  # vLLM schedules a batch for each stage, and one ahead
        free = (memory - self.reserve_bytes - size for size in weights)
        self._stages = list(zip(stage_blocks(model.blocks, stages), free, strict=True))

    def holds(self, length: int) -> bool:
        """Whether every rank has room for one sequence of this length."""
        sizes = ((self.cache.sequence_bytes(length, blocks, self._in_flight), free) for blocks, free in self._stages)
        return self.can_load and all(size <= free for size, free in sizes)

    @property
    def fits(self) -> bool:
        return self.holds(self.least_tokens)

    @property
    def tokens(self) -> int:
        """As vLLM's log counts them: in sequences of the full context, or else the longest sequence that fits."""
        context = self.cache.context
        if not self.holds(context):
            return bisect.bisect_left(range(1, context + 1), True, key=lambda length: not self.holds(length))
        sizes = ((self.cache.sequence_bytes(context, blocks, self._in_flight), free) for blocks, free in self._stages)
        return min((free * context // size for size, free in sizes if size), default=context)


class Cards(NamedTuple):
    tp: int
    pp: int

    @property
    def total(self) -> int:
        return self.tp * self.pp


class Search:
    """Tries the usual tensor-parallel sizes and that of `given`, each with every pipeline size."""

    def __init__(self, given: Forecast, forecast_for: Callable[[int], Forecast], memory: int) -> None:
        @functools.cache
        def forecast(tp: int) -> Forecast | None:
            try:
                return given if tp == given.model.ranks else forecast_for(tp)
            except ValueError:  # the model cannot be split in this way
                return None

        self._forecast, self._memory, self._blocks = forecast, memory, given.model.blocks
        self._sizes = sorted({*_USUAL_TP, given.model.ranks})

    def fewest_cards(self, length: int) -> Cards | None:
        """For one sequence of this length. Of equally many cards, those with the shortest pipeline."""
        ways = (Cards(tp, pp) for tp in self._sizes for pp in range(1, self._blocks + 1))
        for cards in sorted(ways, key=lambda cards: (cards.total, cards.pp)):
            forecast = self._forecast(cards.tp)
            if forecast and Fit(forecast, cards.pp, self._memory).holds(length):
                return cards
        return None
