"""What the dispatcher and the cost model ask of a tile, whichever main loop it belongs to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import FP8_BLOCK, Format, Layout
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.cost_constants import CostConstants
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.specs import GemmSpec

# The expected work of a GEMM, as pairs: so many matrices (an expectation, so not whole) get so many tokens each.
Load = tuple[tuple[float, int], ...]


class Work(NamedTuple):
    """A GEMM, cut into the blocks of one tile."""

    layout: Layout
    spec: GemmSpec
    card: Card
    load: Load
    m_blocks: float  # over all matrices
    blocks_per_sm: float  # on average
    block_bytes: float  # of both operands, which one block reads


class MainloopCycles(NamedTuple):
    """The time of the busiest SM. Its issuing and its loading overlap; `fixed` overlaps with nothing."""

    fixed: float
    issuing: float
    loading: float


@dataclass(frozen=True, kw_only=True)
class Tile(ABC):
    """A block's share of a GEMM: `block_m` tokens by `block_n` rows of the weights. str() gives its name."""

    block_m: int
    block_n: int
    is_persistent: ClassVar[bool] = False  # one block on each SM takes work tiles until none is left

    @abstractmethod
    def kernel(self, form: Format, spec: GemmSpec, card: Card) -> Kernel: ...

    def tma_box_m(self, spec: GemmSpec) -> int:
        """The rows of a box, if the activations come through a tensor map that the launch must provide. Else 0."""
        return 0

    def kernel_name(self, form: Format, spec: GemmSpec) -> str:
        activations = [f"x_{spec.activations}"] * spec.activations.is_quantized
        return "_".join([str(self), spec.name, *form.words, *activations])


@dataclass(frozen=True, kw_only=True)
class TensorCoreTile(Tile):
    """A tile that the cost model ranks against the others."""

    @abstractmethod
    def fit(self, form: Format, spec: GemmSpec, card: Card, policy: KernelPolicy) -> Self | None:
        """The tile as this card runs it, or None if it lacks the instructions, registers or shared memory."""

    @abstractmethod
    def cycles(self, work: Work, constants: CostConstants) -> MainloopCycles: ...


def token_bytes(activations: ActivationFormat) -> int:
    """The shared memory of 128 columns of one token, with their scale if they have their own."""
    return FP8_BLOCK * activations.itemsize + 4 * activations.has_block_scales
