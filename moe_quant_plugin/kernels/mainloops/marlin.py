"""The Marlin main loop (csrc/mainloop/sm80/), on mma.sync: its tiles, its resource rules and its cost.

It runs on every card. On Hopper it serves calls of few tokens, since its blocks start and finish sooner than a
persistent one does.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import CHUNK_COLUMNS, TILE_ROWS, Format, ceil_div, round_up
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.kernels import dequant
from moe_quant_plugin.kernels.cards import REGISTERS_PER_SM, Card
from moe_quant_plugin.kernels.cost_constants import CostConstants
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.mainloops.tile import TensorCoreTile, Work, token_bytes
from moe_quant_plugin.kernels.mainloops.waves import Block, cycles_in_waves
from moe_quant_plugin.kernels.specs import MAX_UNSORTED_SLOTS, GemmSpec, Scheduler, cpp_bool

_MMA_TOKENS = 8  # of one mma.sync
_MAX_REGISTERS = 256  # of a thread, rounded up to the 8 in which they are allotted
_REGISTER_SLACK = 19 / 16  # `registers` is generous: ptxas gets by with up to a sixth fewer
_INDEXED_REGISTER_USE = 5 / 6  # the share of `registers` that the experts' kernels really take
_INDEXED_SHARED_BYTES = 4 * MAX_UNSORTED_SLOTS + 2 * MAX_UNSORTED_SLOTS // 8  # IndexedScheduler::Smem


@dataclass(frozen=True, kw_only=True)
class MarlinTile(TensorCoreTile):
    """MarlinTile in csrc/mainloop/sm80/tile.cuh.

    Attributes:
        block_k: The columns of one pipeline stage.
        warps_m, warps_n, warps_k: How many warps share the block along each axis.
        stages: The most that are wanted. `fit` lowers it to what the card holds.
        fp16_accum: Accumulates each chunk in FP16 first. `fit` sets it.
    """

    block_k: int
    warps_m: int
    warps_n: int
    warps_k: int
    stages: int
    fp16_accum: bool = False

    def __str__(self) -> str:
        shape, warps = f"m{self.block_m}n{self.block_n}k{self.block_k}", f"{self.warps_m}x{self.warps_n}x{self.warps_k}"
        return f"marlin_{shape}_w{warps}_s{self.stages}" + "_fp16acc" * self.fp16_accum

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n * self.warps_k

    @property
    def warp_tiles_m(self) -> int:
        return self.block_m // (_MMA_TOKENS * self.warps_m)

    @property
    def warp_tiles_n(self) -> int:
        return self.block_n // (TILE_ROWS * self.warps_n)

    @property
    def stage_chunks(self) -> int:
        return self.block_k // CHUNK_COLUMNS

    def kernel(self, form: Format, spec: GemmSpec, card: Card) -> Kernel:
        weights = dequant.format_type(form, spec, has_spare_registers=self.warp_tiles_m * self.warp_tiles_n <= 16)
        sizes = self.block_m, self.block_n, self.block_k, self.warps_m, self.warps_n, self.warps_k, self.stages
        tile = f"MarlinTile<{', '.join(map(str, sizes))}, {cpp_bool(self.fp16_accum)}>"
        return Kernel(
            name=self.kernel_name(form, spec),
            header="kernels/marlin_gemm.cuh",
            body=f"MarlinGemm<{weights}, {tile}, {spec.template_arguments()}>",
            threads=self.threads,
            params=spec.params(),
            shared_bytes=self.shared_bytes(form, spec),
            min_blocks=self.resident_blocks(form, spec, card),
        )

    # --- Resources

    def fit(self, form: Format, spec: GemmSpec, card: Card, policy: KernelPolicy) -> Self | None:
        features = card.architecture
        may_use_fp16 = features.has_fast_fp16_accum and not (spec.activations.is_quantized or policy.fp32_accumulation)
        # Up to 16 tokens, reading the weights takes longer than the slower FP32 accumulation.
        tile = replace(self, fp16_accum=may_use_fp16 and self.block_m > 16)
        if tile.registers(form, spec, card) > min(_MAX_REGISTERS, REGISTERS_PER_SM // self.threads) * _REGISTER_SLACK:
            return None
        # Without cp.async one more stage is held in registers, so one in shared memory is enough.
        counts = range(self.stages, 1, -1) if features.has_cp_async else (2, 1)
        choices = (replace(tile, stages=count) for count in counts)
        return next((choice for choice in choices if choice.shared_bytes(form, spec) <= card.shared_per_block), None)

    def shared_bytes(self, form: Format, spec: GemmSpec) -> int:
        """MarlinGemm::kSmemBytes. The epilogue's accumulators reuse the pipeline's memory."""
        pipeline = self.stages * round_up(self._stage_bytes(form, spec), 128)
        staged_tokens = self.block_m if self.warps_k > 1 or self.block_m <= 16 else 1
        accumulators = 4 * self.warps_k * staged_tokens * (self.block_n + (2 if self.block_n == TILE_ROWS else 4))
        # MarlinResults::Factors has a scale and a bias for each row. Each token has a slot and a routing weight, and
        # may have two block maxima, a scale or an overflow flag.
        extras = 2 if spec.activations.has_block_scales else int(spec.activations.is_quantized or self.fp16_accum)
        factors = 8 * self.block_n + 4 * (2 + extras) * self.block_m
        return max(pipeline, accumulators) + factors + _INDEXED_SHARED_BYTES * spec.is_indexed

    def _stage_bytes(self, form: Format, spec: GemmSpec) -> int:
        weights = self.block_n // TILE_ROWS * (form.tile_bytes + form.record_bytes)
        return self.stage_chunks * (token_bytes(spec.activations) // 2 * self.block_m + weights)

    def registers(self, form: Format, spec: GemmSpec, card: Card) -> int:
        """An estimate of what a thread needs."""
        addresses, accumulators = 56, 5 * self.warp_tiles_m * self.warp_tiles_n
        fragment = 8 + form.weight_type.bits + 2 * form.groups_per_record + 12 * form.has_fp32_scales
        if spec.activations is ActivationFormat.INT8 and form.weight_type.bits == 8:
            fragment -= 4  # the codes become the operands in place
        prefetched_activations = self.warp_tiles_m // 8 * 8
        held_stage = 0 if card.architecture.has_cp_async else self._stage_bytes(form, spec) // (2 * self.threads) + 8
        promotion = 48 * self.fp16_accum
        if spec.activations.is_quantized:
            promotion = 24 + 24 * form.groups_per_record * (form.record_bytes > 0)
            promotion += 6 * self.warp_tiles_m * spec.activations.is_fp8
        operands = self.warp_tiles_n * fragment + prefetched_activations + held_stage
        return round_up(addresses + accumulators + operands + promotion, 8)

    def resident_blocks(self, form: Format, spec: GemmSpec, card: Card, register_use: float = 1) -> int:
        """How many blocks share an SM, if they take this share of `registers`."""
        registers = min(_MAX_REGISTERS, round_up(int(self.registers(form, spec, card) * register_use), 8))
        return card.occupancy(threads=self.threads, registers=registers, shared_bytes=self.shared_bytes(form, spec))

    # --- Cost

    def cycles(self, work: Work, constants: CostConstants) -> float:
        form, spec, warp = work.layout.format, work.spec, self._warp_cycles(work, constants)
        in_flight = max(1, self.stages - 1) * work.block_bytes * min(1, self.stage_chunks / work.layout.chunks)
        if spec.is_indexed:
            block = Block(
                warps=self.threads // 32,
                warp_cycles=warp * constants.marlin_indexed_issue + constants.marlin_indexed_block,
                stalls=constants.marlin_indexed_stalls,
                bytes=work.block_bytes,
                bytes_in_flight=in_flight,
                latency=constants.marlin_indexed_latency,
            )
            resident = self.resident_blocks(form, spec, work.card, _INDEXED_REGISTER_USE)
            return cycles_in_waves(
                work, block, mean=work.blocks_per_sm, resident=resident, spread=work.spread, constants=constants
            )
        blocks, resident = math.ceil(work.blocks_per_sm - 1e-6), self.resident_blocks(form, spec, work.card)
        waves = math.ceil(blocks / resident)
        busy = (blocks * self.threads / 128 + waves * constants.marlin_stalls) * warp
        # Little's law: an SM loads no faster than its bytes in flight over the memory's latency.
        bandwidth = min(constants.sm_bandwidth, min(blocks, resident) * in_flight / constants.memory_latency)
        issuing, loading = (waves - 1) * constants.marlin_latency + busy, blocks * work.block_bytes / bandwidth
        return constants.marlin_latency + work.overlap(issuing, loading, constants)

    def _warp_cycles(self, work: Work, constants: CostConstants) -> float:
        """What one warp issues, from the start of its block to the end."""
        dequantizing = constants.marlin_dequant * dequant.relative_cost(work.layout.format, work.spec, constants)
        chunk = self.warp_tiles_n * (dequantizing + self._mma_cycles(work, constants) * self.warp_tiles_m)
        stage = constants.marlin_stage + self.stage_chunks // self.warps_k * chunk
        return constants.marlin_block + ceil_div(work.layout.chunks, self.stage_chunks) * stage

    def _mma_cycles(self, work: Work, constants: CostConstants) -> float:
        """For 16 rows by 64 columns by 8 tokens, with their promotion."""
        form, activations, promotion = work.layout.format, work.spec.activations, constants.marlin_promotion
        slowdown = work.card.architecture.mma_slowdown
        if activations.is_fp8:
            relative = slowdown / 2 + promotion * form.groups_per_record * (1 + form.has_fp32_scales)
        elif activations is ActivationFormat.INT8:
            # INT8 runs at twice the rate of FP16 accumulation, which only the slower cards have above that of FP32.
            relative = max(1, slowdown / 2) / 2 + promotion * form.groups_per_record * (form.record_bytes > 0)
        else:
            relative = slowdown / 2 + promotion if self.fp16_accum else slowdown
        return constants.marlin_mma * relative


# Each list runs from few tokens to many. Within those it runs from narrow blocks, which fill the SMs, to wide ones.
_LINEAR_TILES = (
    MarlinTile(block_m=16, block_n=16, block_k=1024, warps_m=1, warps_n=1, warps_k=8, stages=3),
    MarlinTile(block_m=16, block_n=32, block_k=512, warps_m=1, warps_n=1, warps_k=8, stages=4),
    MarlinTile(block_m=16, block_n=64, block_k=512, warps_m=1, warps_n=1, warps_k=8, stages=3),
    MarlinTile(block_m=32, block_n=32, block_k=512, warps_m=1, warps_n=1, warps_k=8, stages=3),
)
# In place of the skinny tiles of 8 tokens, which are slower without cp.async.
_TURING_LINEAR_TILES = (
    MarlinTile(block_m=8, block_n=16, block_k=1024, warps_m=1, warps_n=1, warps_k=8, stages=3),
    MarlinTile(block_m=8, block_n=32, block_k=1024, warps_m=1, warps_n=1, warps_k=8, stages=3),
    MarlinTile(block_m=8, block_n=64, block_k=512, warps_m=1, warps_n=2, warps_k=4, stages=3),
)
_MOE_TILES = (
    MarlinTile(block_m=8, block_n=32, block_k=1024, warps_m=1, warps_n=1, warps_k=8, stages=3),
    MarlinTile(block_m=8, block_n=32, block_k=256, warps_m=1, warps_n=1, warps_k=4, stages=4),
    MarlinTile(block_m=8, block_n=32, block_k=512, warps_m=1, warps_n=1, warps_k=4, stages=3),
    MarlinTile(block_m=8, block_n=64, block_k=256, warps_m=1, warps_n=2, warps_k=2, stages=3),
    MarlinTile(block_m=8, block_n=128, block_k=128, warps_m=1, warps_n=4, warps_k=1, stages=3),
    MarlinTile(block_m=16, block_n=128, block_k=128, warps_m=1, warps_n=4, warps_k=1, stages=3),
)
# The first three suit cards with less shared memory than Hopper. The rest serve the calls that wgmma serves there.
_TILES_WITHOUT_WGMMA = (
    MarlinTile(block_m=8, block_n=32, block_k=512, warps_m=1, warps_n=1, warps_k=8, stages=4),
    MarlinTile(block_m=8, block_n=32, block_k=1024, warps_m=1, warps_n=1, warps_k=16, stages=2),
    MarlinTile(block_m=16, block_n=64, block_k=512, warps_m=1, warps_n=2, warps_k=8, stages=2),
    MarlinTile(block_m=32, block_n=128, block_k=128, warps_m=1, warps_n=4, warps_k=2, stages=4),
    MarlinTile(block_m=64, block_n=64, block_k=128, warps_m=1, warps_n=2, warps_k=2, stages=3),
    MarlinTile(block_m=64, block_n=128, block_k=64, warps_m=2, warps_n=4, warps_k=1, stages=4),
    MarlinTile(block_m=64, block_n=128, block_k=64, warps_m=1, warps_n=4, warps_k=1, stages=4),
    MarlinTile(block_m=128, block_n=128, block_k=64, warps_m=2, warps_n=4, warps_k=1, stages=4),
    MarlinTile(block_m=128, block_n=256, block_k=64, warps_m=2, warps_n=4, warps_k=1, stages=4),
)
_INT8_TILES = (
    MarlinTile(block_m=32, block_n=128, block_k=128, warps_m=1, warps_n=4, warps_k=1, stages=3),
    MarlinTile(block_m=64, block_n=64, block_k=256, warps_m=1, warps_n=2, warps_k=2, stages=3),
    MarlinTile(block_m=64, block_n=128, block_k=128, warps_m=1, warps_n=4, warps_k=1, stages=3),
    MarlinTile(block_m=128, block_n=128, block_k=128, warps_m=2, warps_n=4, warps_k=1, stages=3),
    MarlinTile(block_m=128, block_n=128, block_k=128, warps_m=2, warps_n=2, warps_k=1, stages=3),
    MarlinTile(block_m=128, block_n=256, block_k=128, warps_m=2, warps_n=4, warps_k=1, stages=3),
)
_FP8_LINEAR_TILES = (
    MarlinTile(block_m=32, block_n=64, block_k=256, warps_m=1, warps_n=2, warps_k=2, stages=3),
    MarlinTile(block_m=64, block_n=128, block_k=128, warps_m=2, warps_n=4, warps_k=1, stages=3),
    MarlinTile(block_m=64, block_n=256, block_k=128, warps_m=2, warps_n=4, warps_k=1, stages=3),
)
# A block of 256 gate and up rows has all 128 results that share a scale, so its epilogue can quantize them.
_FP8_MOE_TILES = (
    MarlinTile(block_m=32, block_n=256, block_k=128, warps_m=1, warps_n=8, warps_k=1, stages=3),
    MarlinTile(block_m=64, block_n=256, block_k=128, warps_m=2, warps_n=4, warps_k=1, stages=3),
)
# No warps share K, so all of these accumulate in the same order.
_BATCH_INVARIANT_TILES = (
    MarlinTile(block_m=16, block_n=128, block_k=128, warps_m=1, warps_n=4, warps_k=1, stages=3),
    MarlinTile(block_m=64, block_n=128, block_k=64, warps_m=1, warps_n=4, warps_k=1, stages=4),
    MarlinTile(block_m=128, block_n=128, block_k=64, warps_m=2, warps_n=4, warps_k=1, stages=4),
)


def candidates(spec: GemmSpec, card: Card, policy: KernelPolicy) -> tuple[MarlinTile, ...]:
    """The tiles to try for this GEMM. `fit` then drops those that the card cannot hold."""
    has_wgmma = card.architecture.has_wgmma
    if spec.splits_k or (has_wgmma and (policy.batch_invariant or spec.activations.is_quantized)):
        return ()
    if policy.batch_invariant:
        return _BATCH_INVARIANT_TILES
    if spec.activations.is_fp8:
        return _FP8_MOE_TILES if spec.is_indexed else _FP8_LINEAR_TILES
    if spec.activations is ActivationFormat.INT8:
        return _INT8_TILES
    linear = _LINEAR_TILES if card.architecture.has_cp_async else _TURING_LINEAR_TILES + _LINEAR_TILES
    small = linear if spec.scheduler is Scheduler.DENSE else _MOE_TILES
    return small if has_wgmma else small + _TILES_WITHOUT_WGMMA
