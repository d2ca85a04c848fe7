"""The routers' kernels, and which one serves a rule for choosing experts."""

import enum
from typing import NamedTuple

import torch

from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.kernels import params
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.structs import layout_of

LOGIT_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of LogitType in csrc/kernels/top_k.cuh
MAX_ROUTED_EXPERTS, MAX_ROUTED_CHOICES = 1024, 32  # a lane holds up to 32 logits, and one choice
MAX_ROUTED_GROUPS = 8

_LANES = 32
_LOGITS_PER_LANE = (1, 2, 4, 8, 16, 32)


def _kernels(name: str, body: str, twin: type) -> list[Kernel]:
    return [
        Kernel(
            name=f"{name}_{_LANES * count}",
            header=f"kernels/{name}.cuh",
            body=f"{body}<{count}>",
            threads=128,
            params=layout_of(twin),
        )
        for count in _LOGITS_PER_LANE
    ]


_SOFTMAX = _kernels("route_softmax", "RouteSoftmax", params.RouteParams)
_SCORES = _kernels("route_scores", "RouteScores", params.RouteScoresParams)
KERNELS = (*_SOFTMAX, *_SCORES)


class Scoring(enum.IntEnum):
    """Scoring in csrc/kernels/route_scores.cuh."""

    SOFTMAX = 0
    SIGMOID = 1
    SIGMOID_BY_TANH = 2


class RoutingRule(NamedTuple):
    """How a token's logits become its experts and their weights.

    Attributes:
        has_bias: A correction bias is added to the scores for the choice, and not for the weights.
        groups: So many equal runs of experts. A token chooses among the `kept_groups` whose two best add up highest.
        scaling_factor: It multiplies the weights, after any renormalization.
    """

    experts: int
    top_k: int
    renormalizes: bool
    scoring: Scoring = Scoring.SOFTMAX
    has_bias: bool = False
    groups: int = 1
    kept_groups: int = 1
    scaling_factor: float = 1.0

    @property
    def is_grouped(self) -> bool:
        return self.kept_groups < self.groups

    @property
    def is_plain_softmax(self) -> bool:
        return self.scoring is Scoring.SOFTMAX and not (self.has_bias or self.is_grouped or self.scaling_factor != 1)

    @property
    def width(self) -> int:
        """The lanes that hold experts. Each group takes one register of each."""
        return self.experts // self.groups if self.is_grouped else _LANES

    @property
    def has_kernel(self) -> bool:
        if not self.is_grouped:
            return self.experts <= MAX_ROUTED_EXPERTS and self.top_k <= min(self.experts, MAX_ROUTED_CHOICES)
        fits = self.groups <= MAX_ROUTED_GROUPS and self.experts % self.groups == 0 and 2 <= self.width <= _LANES
        return fits and self.top_k <= min(self.kept_groups * self.width, MAX_ROUTED_CHOICES)

    @property
    def kernel(self) -> Kernel:
        """The smallest that holds all the logits."""
        return (_SOFTMAX if self.is_plain_softmax else _SCORES)[(ceil_div(self.experts, self.width) - 1).bit_length()]
