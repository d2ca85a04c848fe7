"""What the dispatcher and the cost model ask of a tile, whichever main loop it belongs to."""

import math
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
    reading: float  # the cycles in which the whole card reads all the weights
    is_overlapped: bool = False  # the next GEMM begins on the SMs that this one leaves idle
    tokens: int = 0  # of an MoE call, with its `top_k`
    top_k: int = 1

    @property
    def matrices(self) -> float:
        return sum(matrices for matrices, _ in self.load)

    @property
    def slots(self) -> float:
        return sum(matrices * m for matrices, m in self.load)

    @property
    def spread(self) -> float:
        """About the standard deviation of the number of experts that get any token, as a share of its mean."""
        repeats = min(max(0.0, self.slots - self.matrices), self.matrices)
        return min(0.25, math.sqrt(repeats / 2) / self.matrices)

    def overlap(self, issuing: float, loading: float, constants: CostConstants, share: float = 1) -> float:
        """How long the busiest SM takes to issue and to load, while the card reads this share of the weights."""
        limits = issuing, loading, share * self.reading
        return float(sum(limit**constants.overlap for limit in limits) ** (1 / constants.overlap))

    def waves(self, mean: float, constants: CostConstants) -> float:
        """How long `mean` waves of persistent blocks take, given that the last is not full."""
        whole = math.ceil(mean - 1e-6)
        if not self.is_overlapped or whole == 1:
            return whole
        early = min(1.0, mean - 1)  # the waves that the next GEMM can begin with
        return whole - constants.overlapped_wave * early * (whole - mean)


@dataclass(frozen=True, kw_only=True)
class Tile(ABC):
    """A block's share of a GEMM: `block_m` tokens by `block_n` rows of the weights. str() gives its name."""

    block_m: int
    block_n: int
    is_persistent: ClassVar[bool] = False  # its blocks stay on their SMs, and take work tiles until none is left
    is_skinny: ClassVar[bool] = False  # as the experts' second GEMM, it goes by token and writes no partials
    sorts_hidden: ClassVar[bool] = False  # the experts' hidden activations are best kept in sorted order

    @abstractmethod
    def kernel(self, form: Format, spec: GemmSpec, card: Card) -> Kernel: ...

    def resident_blocks(self, form: Format, spec: GemmSpec, card: Card) -> int:
        """How many blocks share an SM."""
        return 1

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
    def cycles(self, work: Work, constants: CostConstants) -> float: ...


def token_bytes(activations: ActivationFormat) -> int:
    """The shared memory of 128 columns of one token, with their scale if they have their own."""
    return FP8_BLOCK * activations.itemsize + 4 * activations.has_block_scales
