"""The skinny main loop (csrc/mainloop/sm80/skinny_mainloop.cuh), on mma.sync: its tiles, resource rules and cost.

It runs on every card, and serves linear layers and the experts' second GEMM in the calls with the fewest tokens, whose
time is mostly latency.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from moe_quant_plugin.formats.layout import TILE_ROWS, Format, ceil_div, round_up
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.kernels import dequant
from moe_quant_plugin.kernels.cards import REGISTERS_PER_SM, Card
from moe_quant_plugin.kernels.cost_constants import CostConstants
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.mainloops.tile import TensorCoreTile, Work
from moe_quant_plugin.kernels.mainloops.waves import Block, cycles_in_waves
from moe_quant_plugin.kernels.specs import Epilogue, GemmSpec, Scheduler

_STAGE_CHUNKS = 2
_MAX_BLOCK_M = 8


@dataclass(frozen=True, kw_only=True)
class SkinnyTile(TensorCoreTile):
    """SkinnyTile in csrc/mainloop/sm80/skinny_mainloop.cuh.

    Attributes:
        warps: They share K or, in the experts' second GEMM, a token's experts and their K.
        stages: The most that are wanted in each warp's pipeline. `fit` lowers it to what the card holds.
    """

    warps: int
    stages: int
    is_skinny: ClassVar[bool] = True

    def __str__(self) -> str:
        return f"skinny_m{self.block_m}n{self.block_n}_w{self.warps}_s{self.stages}"

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def tiles_n(self) -> int:
        return self.block_n // TILE_ROWS

    @property
    def max_linear_tokens(self) -> int:
        """Each M block dequantizes all the weights again. A second pays only if no larger tile exists."""
        return self.block_m * (2 if self.block_m == _MAX_BLOCK_M else 1)

    def kernel(self, form: Format, spec: GemmSpec, card: Card) -> Kernel:
        tile = f"SkinnyTile<{self.block_m}, {self.block_n}, {self.warps}, {self.stages}>"
        parts = f"{dequant.format_type(form, spec)}, {tile}"
        header, body = "kernels/skinny_gemm.cuh", f"SkinnyGemm<{parts}>"
        if spec.epilogue is Epilogue.TOP_K_SUM:
            header, body = "kernels/skinny_top_k_sum.cuh", f"SkinnyTopKSum<{parts}>"
        return Kernel(
            name=self.kernel_name(form, spec),
            header=header,
            body=body,
            threads=self.threads,
            params=spec.params(),
            shared_bytes=self.shared_bytes(form, spec),
            # Registers for more blocks than shared memory holds let PDL start the next kernel.
            min_blocks=card.occupancy(threads=self.threads, registers=self.registers(form), shared_bytes=0),
        )

    # --- Resources

    def fit(self, form: Format, spec: GemmSpec, card: Card, policy: KernelPolicy) -> Self | None:
        if self.registers(form) * self.threads > REGISTERS_PER_SM:
            return None
        if self.block_m == _MAX_BLOCK_M and not card.architecture.has_cp_async:  # Marlin's tiles are then faster
            return None
        counts = range(self.stages, 1, -1) if card.architecture.has_cp_async else (1,)
        choices = (replace(self, stages=count) for count in counts)
        return next((choice for choice in choices if choice.shared_bytes(form, spec) <= card.shared_per_block), None)

    def shared_bytes(self, form: Format, spec: GemmSpec) -> int:
        """SkinnyMainloop::kSmemBytes."""
        records = _STAGE_CHUNKS // form.chunks_per_record
        stage = 256 * self.block_m + self.tiles_n * (_STAGE_CHUNKS * form.tile_bytes + records * form.record_bytes)
        return self.warps * self.stages * round_up(stage, 128)

    def registers(self, form: Format) -> int:
        """An estimate of what a thread needs."""
        promotion = (12 * form.groups_per_record - 8) * form.has_fp32_scales  # each group has accumulators of its own
        of_tile = 4 + form.weight_type.bits + 2 * form.groups_per_record + promotion
        return round_up(40 + self.block_m + self.tiles_n * (of_tile + 2 * form.has_zeros), 8)

    def resident_blocks(self, form: Format, spec: GemmSpec, card: Card) -> int:
        shared_bytes = self.shared_bytes(form, spec)
        return card.occupancy(threads=self.threads, registers=self.registers(form), shared_bytes=shared_bytes)

    # --- Cost

    def cycles(self, work: Work, constants: CostConstants) -> float:
        form, spec, card = work.layout.format, work.spec, work.card
        mean, block_bytes, parts, warps = work.blocks_per_sm, work.block_bytes, self.warps, self.warps
        if spec.epilogue is Epilogue.TOP_K_SUM:  # a block has all of a token's slots
            parts = self.warps // work.top_k
            warps, mean = parts * work.top_k, work.tokens * ceil_div(work.layout.rows, self.block_n) / card.sms
            block_bytes *= work.blocks_per_sm / mean
            repeats = work.slots / work.matrices - 1
            work = work._replace(reading=work.reading * (1 + constants.skinny_repeat * repeats))

        stages = ceil_div(ceil_div(work.layout.chunks, _STAGE_CHUNKS), parts)  # of the busiest warp
        stage, in_flight = self._stage_cycles(work, constants), block_bytes * min(1, self.stages / stages)
        resident = self.resident_blocks(form, spec, card)
        together = min(math.ceil(mean), resident)

        # What an SM has in flight arrives together, so the last of it is multiplied with no loads to hide that.
        drain = (together * warps / 4 + constants.skinny_stalls) * min(stages, self.stages) * stage
        latency = constants.skinny_latency + constants.skinny_drain * drain
        if card.architecture.has_pdl and spec.epilogue is Epilogue.TOP_K_SUM:
            early = together * in_flight * min(1, mean)
            latency -= constants.skinny_head_start * early / (early + constants.skinny_head_start_bytes)
        elif card.architecture.has_pdl and spec.scheduler is Scheduler.DENSE and 1 < together < resident:
            latency += constants.skinny_crowding * warps / 4 * stages * stage

        block = Block(
            warps=warps,
            warp_cycles=constants.skinny_block + stages * stage,
            stalls=constants.skinny_stalls,
            bytes=block_bytes,
            bytes_in_flight=in_flight,
            latency=latency,
        )
        return cycles_in_waves(work, block, mean=mean, resident=resident, spread=0.0, constants=constants)

    def _stage_cycles(self, work: Work, constants: CostConstants) -> float:
        """What a warp issues for one stage."""
        dequantizing = constants.skinny_dequant * dequant.relative_cost(work.layout.format, work.spec, constants)
        chunk = self.tiles_n * (dequantizing + constants.marlin_mma * work.card.architecture.mma_slowdown)
        return constants.skinny_stage + constants.skinny_token * self.block_m + _STAGE_CHUNKS * chunk


# Each list runs from narrow blocks with many warps, which fill the SMs with a small matrix, to wide ones.
_LINEAR_TILES = (
    SkinnyTile(block_m=4, block_n=16, warps=16, stages=2),
    SkinnyTile(block_m=2, block_n=16, warps=8, stages=2),
    SkinnyTile(block_m=4, block_n=32, warps=8, stages=2),
    SkinnyTile(block_m=8, block_n=16, warps=16, stages=2),
    SkinnyTile(block_m=8, block_n=16, warps=8, stages=2),
    SkinnyTile(block_m=8, block_n=32, warps=8, stages=2),
    SkinnyTile(block_m=8, block_n=64, warps=8, stages=2),
    SkinnyTile(block_m=8, block_n=64, warps=4, stages=2),
)
_SECOND_GEMM_TILES = (
    SkinnyTile(block_m=1, block_n=16, warps=8, stages=6),
    SkinnyTile(block_m=1, block_n=32, warps=16, stages=3),
    SkinnyTile(block_m=1, block_n=32, warps=16, stages=2),
    SkinnyTile(block_m=1, block_n=32, warps=8, stages=2),
    SkinnyTile(block_m=1, block_n=32, warps=8, stages=3),
    SkinnyTile(block_m=1, block_n=64, warps=16, stages=2),
)


def candidates(spec: GemmSpec, card: Card, policy: KernelPolicy) -> tuple[SkinnyTile, ...]:
    """The tiles to try for this GEMM. `fit` then drops those that the card cannot hold."""
    if policy.batch_invariant or spec.activations.is_quantized:
        return ()
    if spec.is_indexed:
        return () if spec.function else _SECOND_GEMM_TILES
    return _LINEAR_TILES if spec.scheduler is Scheduler.DENSE else ()
