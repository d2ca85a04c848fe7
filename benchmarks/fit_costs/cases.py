"""What to time: the formats and shapes, and each case's candidates with the model's cycles for them."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from moe_quant_plugin import ops
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.kernels import costs, dispatch
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.cost_constants import FITTED, CostConstants
from moe_quant_plugin.kernels.costs import GemmChoice, MoeChoice
from moe_quant_plugin.kernels.plans import GemmPlan, MoePlan

Choice = GemmChoice | MoeChoice

SWIGLU = ops.Activation()
HOPELESS = 3.0  # a candidate that the present model puts at more than this times its best is not timed


class Weights(NamedTuple):
    """A weight format, and the format that its activations may be quantized to."""

    weight_type: ops.WeightType
    group: int | None
    activations: str = "16bit"
    has_zeros: bool = False


class Shape(NamedTuple):
    """A linear layer of n by k, or `experts` experts with a hidden size of k and a width of n."""

    n: int
    k: int
    experts: int = 0
    top_k: int = 0

    def __str__(self) -> str:
        return f"{self.n}x{self.k}" + (f" top-{self.top_k} of {self.experts}" if self.experts else "")


class Suite(NamedTuple):
    formats: Sequence[str]
    shapes: Sequence[Shape]
    tokens: Sequence[int]  # with at most five significant bits, as the dispatcher plans for


FORMATS = {
    "int4": Weights(ops.WeightType.INT4, 128),
    "fp8-block": Weights(ops.WeightType.FP8, 128, "fp8"),
    "mxfp4+fp8": Weights(ops.WeightType.MXFP4, 32, "fp8"),
    "mxfp4": Weights(ops.WeightType.MXFP4, 32),
    "nvfp4": Weights(ops.WeightType.NVFP4, 16),
    "fp8-channel": Weights(ops.WeightType.FP8, None, "fp8"),
    "int4-zeros+int8": Weights(ops.WeightType.INT4, 128, "int8", has_zeros=True),
    "int4-channel+int8": Weights(ops.WeightType.INT4, None, "int8"),
    "w8a8": Weights(ops.WeightType.INT8, None, "int8"),
    "int4+fp8": Weights(ops.WeightType.INT4, 128, "fp8"),
    "mxfp8+fp8": Weights(ops.WeightType.MXFP8, 32, "fp8"),
}
QUICK = Suite(
    formats=("int4", "fp8-block", "mxfp4+fp8"),
    shapes=(Shape(4096, 4096), Shape(2048, 8192), Shape(768, 2048, 128, 8), Shape(2048, 4096, 32, 4)),
    tokens=(1, 8, 32, 96, 256, 1024, 4096),
)
FULL = Suite(
    formats=tuple(FORMATS),
    shapes=(*QUICK.shapes, Shape(2048, 2048), Shape(15360, 5120), Shape(256, 7168, 256, 8), Shape(14336, 4096, 8, 2)),
    tokens=(1, 4, 8, 16, 32, 64, 128, 256, 512, 2048, 8192),
)


class Case(NamedTuple):
    """One layer at one number of tokens."""

    name: str
    matrices: tuple[MatrixSpec, ...]  # a linear layer's, or w13 and w2
    shape: Shape
    tokens: int

    @property
    def call(self) -> costs.MoeCall:
        experts = self.shape.experts
        return costs.MoeCall(tokens=self.tokens, top_k=self.shape.top_k, experts=experts, all_experts=experts)

    def choices(self, card: Card) -> list[Choice]:
        if not self.shape.experts:
            return list(dispatch.linear_choices(self.matrices[0], card, self.tokens))
        w13, w2 = self.matrices
        return list(dispatch.moe_choices(w13, w2, SWIGLU.function, card, self.call))

    def predict(self, choices: Sequence[Choice], card: Card, constants: CostConstants) -> list[float]:
        """The model's cycles for each choice."""
        if not self.shape.experts:
            load, gemms = costs.dense(self.tokens), cast(Sequence[GemmChoice], choices)
            return [costs.gemm_cycles(self.matrices[0], choice, card, load, constants) for choice in gemms]
        w13, w2 = self.matrices
        cycles = costs.moe_cost(w13, w2, card, self.call, constants)
        return [cycles(choice) for choice in cast(Sequence[MoeChoice], choices)]

    def candidates(self, card: Card) -> dict[Choice, float]:
        """The choices that are worth timing, with the present model's cycles."""
        choices = self.choices(card)
        cycles = self.predict(choices, card, FITTED)
        return {choice: own for choice, own in zip(choices, cycles, strict=True) if own <= HOPELESS * min(cycles)}

    def plan(self, choice: Choice, card: Card) -> GemmPlan | MoePlan:
        if isinstance(choice, GemmChoice):
            return dispatch.plan_linear(self.matrices[0], choice, card, self.tokens)
        w13, w2 = self.matrices
        return dispatch.plan_moe(w13, w2, choice, card, self.call)


class Timed(NamedTuple):
    case: Case
    microseconds: dict[Choice, float]


def describe(choice: Choice) -> str:
    if isinstance(choice, MoeChoice):
        return f"{describe(choice.first)} + {choice.second.tile}" + " sorted" * choice.sorts
    return f"{choice.tile} {choice.spec.activations}" + f" split by {choice.part_chunks}" * bool(choice.part_chunks)
