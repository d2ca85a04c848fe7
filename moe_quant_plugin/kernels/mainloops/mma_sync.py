"""The persistent kernel's main loop on mma.sync (csrc/mainloop/sm90/mma_sync_mainloop.cuh): its tiles and its cost.

It serves routed experts of up to about 32 tokens each on Hopper. Its producer and its pipeline are those of wgmma.py.
"""

from dataclasses import dataclass, field

from moe_quant_plugin.formats.layout import PANEL_ROWS, Format, round_up
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.kernels import dequant
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.cost_constants import CostConstants
from moe_quant_plugin.kernels.mainloops.tile import Work
from moe_quant_plugin.kernels.mainloops.wgmma import STAGE_CHUNKS, PersistentTile
from moe_quant_plugin.kernels.specs import GemmSpec


@dataclass(frozen=True, kw_only=True)
class MmaSyncTile(PersistentTile):
    """MmaSyncTile in csrc/mainloop/sm90/mma_sync_mainloop.cuh."""

    warpgroups_n: int = field(default=2, init=False)
    warpgroups_k: int = field(default=1, init=False)
    m_step: int = field(default=8, init=False)

    def __str__(self) -> str:
        return f"mma_sync_m{self.block_m}n{self.block_n}_x{self.blocks_per_sm}"

    @property
    def producer_teams(self) -> int:
        return 2

    def _cpp_types(self, stages: int) -> tuple[str, str]:
        return "MmaSyncMainloop", f"MmaSyncTile<{self.block_m}, {self.block_n}, {self.blocks_per_sm}, {stages}>"

    def _suits(self, form: Format, spec: GemmSpec) -> bool:
        """Half of an SM lacks the stages for 8-bit codes, and the registers to promote or for zeros in a first GEMM."""
        spills = form.has_fp32_scales or (form.has_zeros and spec.function is not None)
        return self.blocks_per_sm == 1 or (form.weight_type.bits == 4 and not spills)

    def cycles(self, work: Work, constants: CostConstants) -> float:
        form = work.layout.format
        dequantizing = constants.mma_sync_dequant * dequant.relative_cost(form, work.spec, constants)
        dequantizing += constants.mma_sync_groups * form.groups_per_record * (form.groups_per_record - 1)
        # A warp scheduler has one tile of each panel.
        chunks = self.block_n // PANEL_ROWS * round_up(work.layout.chunks, STAGE_CHUNKS)
        stalls = 1 + constants.mma_sync_stalls / self.blocks_per_sm
        first_step = (dequantizing + constants.mma_sync_mma * self.m_step) * stalls
        further_token = constants.mma_sync_further_mma * constants.mma_sync_crowded_mma ** (self.blocks_per_sm - 1)

        def work_tile(tokens: int) -> float:
            chunk = first_step + further_token * (round_up(tokens, self.m_step) - self.m_step)
            return constants.mma_sync_work_tile / self.blocks_per_sm + chunks * chunk

        blocks = self.blocks_per_sm * work.waves(work.blocks_per_sm / self.blocks_per_sm, constants)
        issuing = blocks * self._mean_over_m_blocks(work, work_tile)
        loading = blocks * work.block_bytes / constants.sm_bandwidth
        return constants.mma_sync_launch + work.overlap(issuing, loading, constants)


_TILES = (MmaSyncTile(block_m=32, block_n=256), MmaSyncTile(block_m=32, block_n=256, blocks_per_sm=2))


def candidates(spec: GemmSpec, card: Card, policy: KernelPolicy) -> tuple[MmaSyncTile, ...]:
    """The tiles to try for this GEMM. `fit` then drops those that do not suit its format."""
    is_served = spec.is_indexed and not (spec.activations.is_quantized or policy.batch_invariant)
    return _TILES if is_served else ()
