"""How far two engines' answers agree."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from moe_quant_plugin.cli.compare.workers import Results

# Coarse limits, for a wrong kernel or a wrong load. Rounding alone should stay well inside them.
MAX_MEAN_DIFFERENCE = 0.25  # nats
MIN_SAME_TOP = 0.8


class Agreement(NamedTuple):
    """Differences are between log-probabilities, in nats.

    Attributes:
        tokens: The scored tokens of the text.
        same_top: The share of those positions at which both engines rank the same token first.
        greedy_tokens: The tokens that each engine made.
        same_greedy_tokens: Those of them that come before a continuation's first difference.
        greedy_difference: The mean over the decode steps at which both engines had the same context.
    """

    tokens: int
    mean_difference: float
    max_difference: float
    same_top: float
    greedy_tokens: int
    same_greedy_tokens: int
    greedy_difference: float

    @property
    def is_close(self) -> bool:
        """False with a NaN too."""
        differences = self.mean_difference, self.greedy_difference
        return all(difference <= MAX_MEAN_DIFFERENCE for difference in differences) and self.same_top >= MIN_SAME_TOP


def _joined(answers: Sequence[Results], key: str) -> list[float]:
    return [value for answer in answers for value in answer[key]]


def perplexity(answers: Sequence[Results]) -> float:
    loss = -statistics.fmean(_joined(answers, "logprobs"))
    return math.inf if loss > 700 else math.exp(loss)  # math.exp raises where a float overflows


def measure_agreement(ours: Sequence[Results], stock: Sequence[Results]) -> Agreement:
    def pairs(key: str) -> list[tuple[float, float]]:
        return list(zip(_joined(ours, key), _joined(stock, key), strict=True))

    differences = [abs(a - b) for a, b in pairs("logprobs")]
    same, greedy_differences = 0, []
    for first, second in zip(ours, stock, strict=True):
        are_equal = [a == b for a, b in zip(first["greedy_tokens"], second["greedy_tokens"], strict=True)]
        shared = [*are_equal, False].index(False)
        same += shared
        # The first token is the prefill's. The step at which they part counts: after a near tie, both winners are
        # about as likely, and after a wrong step they are not.
        steps = slice(min(1, shared), shared + 1)
        logprobs = zip(first["greedy_logprobs"][steps], second["greedy_logprobs"][steps], strict=True)
        greedy_differences += [abs(a - b) for a, b in logprobs]
    return Agreement(
        tokens=len(differences),
        mean_difference=statistics.fmean(differences),
        max_difference=max(differences),
        same_top=statistics.fmean(a == b for a, b in pairs("top_tokens")),
        greedy_tokens=len(pairs("greedy_tokens")),
        same_greedy_tokens=same,
        greedy_difference=statistics.fmean(greedy_differences or [0]),
    )
