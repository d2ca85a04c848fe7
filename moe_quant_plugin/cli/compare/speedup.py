"""A ratio of two sets of timings, its noise, and the verdict on several of them."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

MIN_NOISE = 0.02  # Samples of one process do not show how two processes differ, as in where their memory lies.


class Speedup(NamedTuple):
    """A ratio above 1 is in the plugin's favour. `noise` is relative."""

    ratio: float
    noise: float

    @property
    def is_faster(self) -> bool:
        return self.ratio > 1 + self.noise

    @property
    def is_slower(self) -> bool:
        return 1 / self.ratio > 1 + self.noise

    @property
    def is_level(self) -> bool:
        return not (self.is_faster or self.is_slower)

    def __str__(self) -> str:
        return f"{'~' * self.is_level}{self.ratio:.2f}x"


def _spread(samples: Sequence[float]) -> float:
    """The interquartile range over the median. One stall of the host moves neither."""
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / median


def ratio_of(numerator: Sequence[float], denominator: Sequence[float]) -> Speedup:
    """The plugin's rates over stock's, or stock's times over the plugin's."""
    noise = max(MIN_NOISE, _spread(numerator) + _spread(denominator))
    return Speedup(round(statistics.median(numerator) / statistics.median(denominator), 4), round(noise, 4))


def judge(speedups: Mapping[str, Speedup]) -> list[str]:
    """Clauses on who is faster where, with stock's wins first. The keys complete "faster at ..."."""
    places = {
        "stock vLLM is faster": [f"{name} ({1 / one.ratio:.2f}x)" for name, one in speedups.items() if one.is_slower],
        "the plugin is faster": [f"{name} ({one.ratio:.2f}x)" for name, one in speedups.items() if one.is_faster],
        "the difference is within the measured noise": [name for name, one in speedups.items() if one.is_level],
    }
    return [f"{clause} at {'; '.join(names)}" for clause, names in places.items() if names]
