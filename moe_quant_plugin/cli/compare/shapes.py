"""The layers that can be timed alone, as vLLM's constructors need them described."""

import math
from dataclasses import dataclass

ROTATED_BYTES = 200e6  # of weights that a graph goes through; several times any card's L2
MAX_COPIES = 256  # calls in a graph; enough to fill ROTATED_BYTES from 1024x2048 in INT4 up


def count_copies(weight_bytes: int) -> int:
    """How many copies of a linear layer a graph goes through, so that no call finds its weights in L2."""
    return min(MAX_COPIES, max(4, math.ceil(ROTATED_BYTES / weight_bytes)))


@dataclass(frozen=True)
class Linear:
    """One rank's share of a layer that is split among `ranks`: along N if it has `parts`, and otherwise along K."""

    n: int
    k: int
    parts: tuple[int, ...] = ()  # the share of N of each fused module, such as q, k and v
    ranks: int = 1

    @property
    def weights(self) -> int:
        return self.n * self.k

    @property
    def channels(self) -> int:
        return self.n

    def __str__(self) -> str:
        return f"{self.n}x{self.k}"


@dataclass(frozen=True)
class Router:
    """A top-k router. Any but a softmax one has an expert-score correction bias, which is zero here."""

    scoring: str = "softmax"  # vLLM's `scoring_func`
    groups: int = 1
    top_groups: int = 1
    has_fp32_logits: bool = False  # otherwise they have the activations' type


@dataclass(frozen=True)
class Experts:
    """A whole layer of routed experts. vLLM works out the share of the first of `ranks`."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    router: Router = Router()
    is_gpt_oss: bool = False  # has biases and an activation of its own
    activation: str = "silu"  # of any other model, by vLLM's name
    projections: tuple[str, str, str | None] = ("gate_proj", "down_proj", "up_proj")  # vLLM's `ckpt_names`
    ranks: int = 1

    @property
    def weights(self) -> int:
        return self.hidden * self.experts * self.intermediate * (2 + bool(self.projections[2]))

    @property
    def channels(self) -> int:
        return self.experts * (self.intermediate * (1 + bool(self.projections[2])) + self.hidden)

    def __str__(self) -> str:
        return f"{self.experts} of {self.intermediate}x{self.hidden}, {self.router.scoring} top-{self.top_k}"
