"""The two wgmma main loops (csrc/mainloop/sm90/), on Hopper: their tiles, their resource rules and their cost.

RS dequantizes the weights into registers, as wgmma's A operand. SS reads FP8 weights and activations from shared memory
as they are. The two share their producer and their pipeline, and so most of these rules.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import CHUNK_COLUMNS, PANEL_ROWS, TILE_ROWS, Format, ceil_div, round_up
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import dequant
from moe_quant_plugin.kernels.cards import RESERVED_SHARED_BYTES, Card
from moe_quant_plugin.kernels.cost_constants import CostConstants
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.mainloops.tile import TensorCoreTile, Work, token_bytes
from moe_quant_plugin.kernels.specs import GemmSpec, Scheduler

STAGE_CHUNKS = 2  # a pipeline stage has 128 columns
_MAX_STAGES = 12
_WARPGROUP_THREADS = 128
_CONSUMER_REGISTERS = {2: 232, 4: 104}  # WgmmaTile::kConsumerRegisters, by the number of consumer warpgroups


class _PanelCost(NamedTuple):
    """What the consumers spend on one panel of one stage."""

    dequant: float  # cycles
    mma: float  # relative to 16-bit MMAs that need no promotion


@dataclass(frozen=True, kw_only=True)
class PersistentTile(TensorCoreTile):
    """WgmmaTile in csrc/mainloop/sm90/tile.cuh. A block has as many stages as fit its share of an SM.

    Attributes:
        warpgroups_n, warpgroups_k: How many consumer warpgroups share the block along each axis.
        m_step: The loop is compiled for each multiple of this up to `block_m`, so that fewer tokens cost less.
    """

    warpgroups_n: int
    warpgroups_k: int
    m_step: int
    blocks_per_sm: int = 1
    is_persistent: ClassVar[bool] = True

    @property
    def warpgroups(self) -> int:
        """Of consumers. One more produces."""
        return self.warpgroups_n * self.warpgroups_k

    @property
    def warp_tiles_n(self) -> int:
        return self.block_n // (PANEL_ROWS * self.warpgroups_n)

    @property
    def producer_teams(self) -> int:
        """WgmmaTile::kTeams."""
        return min(max(self.warpgroups_k, self.warpgroups // 2), max(_WARPGROUP_THREADS // self.block_m, 1))

    def tma_box_m(self, spec: GemmSpec) -> int:
        """WgmmaTile::kBoxM."""
        if spec.gathers_rows:
            return 0
        small, panels = max(self.m_step, 32), self.block_n // PANEL_ROWS
        return small if self.producer_teams == 1 and self.block_m <= small * panels else self.block_m

    def kernel(self, form: Format, spec: GemmSpec, card: Card) -> Kernel:
        stages = self.stages(form, spec, card)
        mainloop, tile = self._cpp_types(stages)
        return Kernel(
            name=self.kernel_name(form, spec),
            header="kernels/wgmma_gemm.cuh",
            body=f"WgmmaGemm<{mainloop}, {dequant.format_type(form, spec)}, {tile}, {spec.template_arguments()}>",
            threads=_WARPGROUP_THREADS * (1 + self.warpgroups),
            params=spec.params(uses_tma=not spec.gathers_rows),
            shared_bytes=self.shared_bytes(form, spec, stages),
            min_blocks=self.blocks_per_sm,
        )

    @abstractmethod
    def _cpp_types(self, stages: int) -> tuple[str, str]:
        """The main loop and the tile."""

    # --- Resources

    def fit(self, form: Format, spec: GemmSpec, card: Card, policy: KernelPolicy) -> Self | None:
        if not (card.architecture.has_wgmma and self._suits(form, spec)):
            return None
        return self if self.shared_bytes(form, spec, self.stages(form, spec, card)) <= self._room(card) else None

    @abstractmethod
    def _suits(self, form: Format, spec: GemmSpec) -> bool: ...

    def stages(self, form: Format, spec: GemmSpec, card: Card) -> int:
        """The most that fit, as a multiple of the warpgroups and of the producer teams that take them in turn."""
        counts = range(2 * self.warpgroups_k, _MAX_STAGES + 1, max(self.warpgroups_k, self.producer_teams))
        return max((n for n in counts if self.shared_bytes(form, spec, n) <= self._room(card)), default=counts[0])

    def _room(self, card: Card) -> int:
        return min(card.shared_per_block, card.shared_per_sm // self.blocks_per_sm - RESERVED_SHARED_BYTES)

    def resident_blocks(self, form: Format, spec: GemmSpec, card: Card) -> int:
        return self.blocks_per_sm

    def shared_bytes(self, form: Format, spec: GemmSpec, stages: int) -> int:
        """sizeof(SharedStorage), in csrc/mainloop/sm90/shared_storage.cuh. An unused array there has 16 bytes."""
        tiles = self.block_n // TILE_ROWS
        activations = token_bytes(spec.activations) * self.block_m + 16 * (not spec.activations.has_block_scales)
        records = max(16, tiles * form.record_bytes * (STAGE_CHUNKS // form.chunks_per_record))
        stage = round_up(activations + STAGE_CHUNKS * tiles * form.tile_bytes + records, 1024)
        tile_info = 8 * self.block_n + 16 * self.block_m + 16
        k_reduction = max(16, 4 * (self.warpgroups_k - 1) * self.block_n * self.block_m)
        mbarriers, fetched_indices = 16 * (stages + 2), 8
        return round_up(stages * stage + 2 * tile_info + k_reduction + mbarriers + fetched_indices, 1024)

    def _mean_over_m_blocks(self, work: Work, cycles_of: Callable[[int], float]) -> float:
        """The mean of a work tile's cycles, which `cycles_of` gives for its number of tokens."""
        cuts = ((matrices, *divmod(tokens, self.block_m)) for matrices, tokens in work.load)
        total = sum(n * (full * cycles_of(self.block_m) + (rest > 0) * cycles_of(rest)) for n, full, rest in cuts)
        return total / work.m_blocks


@dataclass(frozen=True, kw_only=True)
class WgmmaTile(PersistentTile):
    """What the cost of the RS and the SS main loop have in common."""

    sorts_hidden: ClassVar[bool] = True

    def cycles(self, work: Work, constants: CostConstants) -> float:
        blocks = work.waves(work.blocks_per_sm, constants)
        if self._may_halve_last_wave(work) and blocks - work.blocks_per_sm >= 0.5:
            blocks -= constants.wgmma_halved_wave
        issuing = blocks * self._work_tile_cycles(work, constants)
        loading = blocks * work.block_bytes / constants.sm_bandwidth
        return constants.wgmma_launch + work.overlap(issuing, loading, constants)

    def _may_halve_last_wave(self, work: Work) -> bool:
        """TileScheduler::kHalvesLastWave, and whether a tile has tokens for a second half."""
        is_able = work.spec.scheduler is Scheduler.DENSE and (self.block_m, self.m_step) == (128, 64)
        return is_able and any(tokens > self.m_step for _, tokens in work.load)

    def _work_tile_cycles(self, work: Work, constants: CostConstants) -> float:
        dequantizing, mma = self._panel_cost(work, constants)
        panels, stages = self.block_n // PANEL_ROWS, ceil_div(work.layout.chunks, STAGE_CHUNKS)
        fixed = constants.wgmma_work_tile + constants.wgmma_k_reduction * (self.warpgroups_k - 1)
        producing = constants.wgmma_fill / self.producer_teams
        if work.spec.gathers_rows:
            producing += constants.wgmma_gather * self.block_m
            mma *= constants.wgmma_gather_slowdown

        def work_tile(tokens: int) -> float:
            m = round_up(tokens, self.m_step)
            stage = max(panels * (dequantizing + constants.wgmma_mma * m * mma), producing)
            return fixed + stages * stage + constants.wgmma_epilogue * panels * m

        return self._mean_over_m_blocks(work, work_tile)

    @abstractmethod
    def _panel_cost(self, work: Work, constants: CostConstants) -> _PanelCost: ...


@dataclass(frozen=True, kw_only=True)
class RsTile(WgmmaTile):
    """A tile of the RS main loop."""

    def __str__(self) -> str:
        return f"wgmma_rs_m{self.block_m}n{self.block_n}_wg{self.warpgroups_n}x{self.warpgroups_k}_step{self.m_step}"

    def _cpp_types(self, stages: int) -> tuple[str, str]:
        sizes = self.block_m, self.block_n, self.warpgroups_n, self.warpgroups_k, self.m_step, stages
        return "RsMainloop", f"WgmmaTile<{', '.join(map(str, sizes))}>"

    def _suits(self, form: Format, spec: GemmSpec) -> bool:
        is_quantized, is_large = spec.activations.is_quantized, min(self.block_m, self.block_n) > 64
        if is_large and _can_use_ss(form, spec):
            return False  # SS is faster
        if is_large and is_quantized and form.weight_type is WeightType.MXFP8:
            return False  # and here 16-bit MMAs are, which need no promotion after every step
        has_scales = dequant.scales_accumulators(form, spec.activations)
        if has_scales and is_quantized and form.weight_type.bits == 4 and form.group == STAGE_CHUNKS * CHUNK_COLUMNS:
            return True  # Rs8BitLoops::multiply_by_chunks has registers for any tile
        if self.block_m > 128:
            return False  # which no other loop has
        # Promotion needs a second set of accumulators. The largest tiles have no registers for that beside 16-bit
        # operands, nor beside the weights' scales if the loop is compiled for several M.
        is_tight = has_scales and (self.m_step < self.block_m or not is_quantized)
        accumulators, operands_and_addresses = (self.warp_tiles_n + 1) * self.block_m // 2, 56
        return not is_tight or accumulators + operands_and_addresses <= _CONSUMER_REGISTERS[self.warpgroups]

    def _panel_cost(self, work: Work, constants: CostConstants) -> _PanelCost:
        form, activations = work.layout.format, work.spec.activations
        stalls = 1 + constants.wgmma_stalls / (self.warpgroups * self.warp_tiles_n)
        dequantizing = STAGE_CHUNKS * constants.wgmma_dequant * dequant.relative_cost(form, work.spec, constants)
        if activations is ActivationFormat.INT8:
            mma = 0.5 + constants.promoted_int8 * (128 / form.group if form.record_bytes else 0)
        elif activations.is_fp8:
            block_scales = constants.promoted_block_scales * activations.has_block_scales
            mma = constants.promoted_fp8 + block_scales * (1 + dequant.scales_accumulators(form, activations))
            if form.weight_type is WeightType.MXFP8:  # it promotes after each of a stage's four steps
                mma += constants.promoted_mxfp8 + 3 * block_scales
        else:
            mma = constants.promoted_16_bits if form.has_fp32_scales else 1.0
        return _PanelCost(dequant=dequantizing * stalls, mma=mma)


@dataclass(frozen=True, kw_only=True)
class SsTile(WgmmaTile):
    """A tile of the SS main loop: SsTile in csrc/mainloop/sm90/ss_mainloop.cuh. `block_n` is 128, 192 or 256."""

    block_m: int = field(default=128, init=False)
    warpgroups_n: int = field(default=2, init=False)
    warpgroups_k: int = field(default=1, init=False)
    m_step: int = field(init=False)

    def __post_init__(self) -> None:
        # Below 256 rows the warpgroups share M, and so always multiply all of it.
        object.__setattr__(self, "m_step", 64 if self.block_n == 256 else self.block_m)

    def __str__(self) -> str:
        return f"wgmma_ss_m{self.block_m}n{self.block_n}"

    def _cpp_types(self, stages: int) -> tuple[str, str]:
        return "SsMainloop", f"SsTile<{self.block_n}, {stages}>"

    def _suits(self, form: Format, spec: GemmSpec) -> bool:
        return _can_use_ss(form, spec)

    def _panel_cost(self, work: Work, constants: CostConstants) -> _PanelCost:
        return _PanelCost(dequant=0, mma=constants.promoted_ss)


def _can_use_ss(form: Format, spec: GemmSpec) -> bool:
    return form.order == "direct" and spec.activations.is_fp8


# Each list runs from few tokens to many. Within those it runs from narrow blocks, which fill the SMs, to wide ones.
_LINEAR_TILES = (
    RsTile(block_m=32, block_n=64, warpgroups_n=1, warpgroups_k=4, m_step=16),
    RsTile(block_m=32, block_n=128, warpgroups_n=2, warpgroups_k=2, m_step=16),
    RsTile(block_m=64, block_n=64, warpgroups_n=1, warpgroups_k=2, m_step=16),
    RsTile(block_m=64, block_n=128, warpgroups_n=2, warpgroups_k=2, m_step=64),
    RsTile(block_m=128, block_n=128, warpgroups_n=2, warpgroups_k=1, m_step=128),
    RsTile(block_m=96, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=96),
    RsTile(block_m=128, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=128),
)
_SPLIT_K_TILES = (
    RsTile(block_m=32, block_n=64, warpgroups_n=1, warpgroups_k=4, m_step=16),
    RsTile(block_m=64, block_n=128, warpgroups_n=2, warpgroups_k=2, m_step=64),
    RsTile(block_m=128, block_n=128, warpgroups_n=2, warpgroups_k=1, m_step=128),
)
_MOE_TILES = (
    RsTile(block_m=32, block_n=256, warpgroups_n=4, warpgroups_k=1, m_step=16),
    RsTile(block_m=64, block_n=256, warpgroups_n=4, warpgroups_k=1, m_step=16),
    RsTile(block_m=96, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=32),
    RsTile(block_m=128, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=32),
)
_8_BIT_LINEAR_TILES = (
    RsTile(block_m=32, block_n=64, warpgroups_n=1, warpgroups_k=4, m_step=16),
    RsTile(block_m=32, block_n=128, warpgroups_n=2, warpgroups_k=2, m_step=16),
    RsTile(block_m=64, block_n=64, warpgroups_n=1, warpgroups_k=2, m_step=16),
    RsTile(block_m=64, block_n=128, warpgroups_n=2, warpgroups_k=2, m_step=64),
    RsTile(block_m=128, block_n=64, warpgroups_n=1, warpgroups_k=2, m_step=16),
    RsTile(block_m=128, block_n=128, warpgroups_n=2, warpgroups_k=1, m_step=128),
    RsTile(block_m=128, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=128),
    RsTile(block_m=256, block_n=128, warpgroups_n=2, warpgroups_k=1, m_step=128),
    SsTile(block_n=128),
    SsTile(block_n=192),
    SsTile(block_n=256),
)
# A block of 256 gate and up rows has all 128 results that share a scale, so its epilogue can quantize them.
_8_BIT_MOE_TILES = (
    RsTile(block_m=32, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=16),
    RsTile(block_m=64, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=16),
    RsTile(block_m=96, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=32),
    RsTile(block_m=128, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=32),
    SsTile(block_n=256),
)
_GROUPED_TILES = (
    RsTile(block_m=32, block_n=256, warpgroups_n=2, warpgroups_k=2, m_step=16),
    RsTile(block_m=64, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=32),
    RsTile(block_m=128, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=128),
)
# No warpgroups share K, so all of these accumulate in the same order.
_BATCH_INVARIANT_TILES = (
    RsTile(block_m=32, block_n=128, warpgroups_n=2, warpgroups_k=1, m_step=16),
    RsTile(block_m=128, block_n=128, warpgroups_n=2, warpgroups_k=1, m_step=128),
    RsTile(block_m=96, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=32),
)


def candidates(spec: GemmSpec, card: Card, policy: KernelPolicy) -> tuple[WgmmaTile, ...]:
    """The tiles to try for this GEMM. `fit` then drops those that do not suit its format."""
    if not card.architecture.has_wgmma:
        return ()
    if policy.batch_invariant:
        return _BATCH_INVARIANT_TILES
    if spec.splits_k:
        return _SPLIT_K_TILES
    if not spec.activations.is_quantized:
        return _LINEAR_TILES if spec.scheduler is Scheduler.DENSE else _MOE_TILES
    if spec.scheduler is Scheduler.DENSE:
        return _8_BIT_LINEAR_TILES
    return _8_BIT_MOE_TILES if spec.is_indexed else _GROUPED_TILES
