"""The activation function between an expert's two GEMMs."""

import math
from dataclasses import dataclass

# The enumerators of Function in csrc/epilogue/activate.cuh.
FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2", "silu_capped", "situ")


@dataclass(frozen=True)
class Activation:
    """`f(gate) * u` when the first matrix is gated, and `f(x)` when it is not.

    | function    | f(g)                                        | u                                      |
    |-------------|---------------------------------------------|----------------------------------------|
    | silu        | c * sigmoid(alpha * c), c = min(g, limit)   | clamp(up, -limit, limit) + beta        |
    | gelu        | gelu(c)                                     | the same                               |
    | gelu_tanh   | gelu(c), by its tanh approximation          | the same                               |
    | relu2       | max(c, 0) ** 2                              | the same                               |
    | silu_capped | min(g * sigmoid(alpha * g), limit)          | the same                               |
    | situ        | alpha * tanh(g / alpha) * sigmoid(g)        | limit * tanh(up / limit) + beta        |

    An infinite limit leaves `up` as it is. gpt-oss is `Activation("silu", limit=7, alpha=1.702, beta=1)`.
    """

    function: str = "silu"
    limit: float = math.inf
    alpha: float = 1.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"unknown activation {self.function!r}; use one of {', '.join(FUNCTIONS)}")
        if not (self.limit > 0 and 0 < self.alpha < math.inf and math.isfinite(self.beta)):
            raise ValueError(f"an activation needs limit > 0, a finite alpha > 0 and a finite beta; got {self}")
        if self.alpha != 1 and self.function in ("gelu", "gelu_tanh", "relu2"):
            raise ValueError(f"activation {self.function} has no alpha; leave it at 1")


SWIGLU = Activation()
