"""The cost of short-lived blocks, which come in waves: those of the skinny main loop, and Marlin's for experts."""

import math
from typing import NamedTuple

from moe_quant_plugin.kernels.cost_constants import CostConstants
from moe_quant_plugin.kernels.mainloops.tile import Work


class Block(NamedTuple):
    """What one block asks of its SM."""

    warps: int
    warp_cycles: float  # that each of those issues
    stalls: float  # the cycles that a lone warp stalls for each one that it issues
    bytes: float
    bytes_in_flight: float
    latency: float  # of its first loads and last stores


def cycles_in_waves(
    work: Work, block: Block, *, mean: float, resident: int, spread: float, constants: CostConstants
) -> float:
    """For `mean` blocks on an SM, `resident` at a time. From call to call, that varies by the share `spread`."""

    def wave(blocks: int, share: float) -> float:
        """With so many blocks on the busiest SM, and this share of all the work."""
        # Little's law: an SM loads no faster than its bytes in flight over the memory's latency.
        bandwidth = min(constants.sm_bandwidth, blocks * block.bytes_in_flight / constants.wave_memory_latency)
        issuing, loading = (
            (blocks * block.warps / 4 + block.stalls) * block.warp_cycles,
            blocks * block.bytes / bandwidth,
        )
        return work.overlap(issuing, loading, constants, share) + constants.wave_issue * issuing

    def all_waves(mean: float) -> float:
        full = max(0, math.ceil(mean / resident - 1e-6) - 1)
        rest = mean - full * resident
        last = wave(max(1, math.ceil(rest - 1e-6)), rest / mean)
        if not full:
            return block.latency + last
        # Blocks end less and less together, so the last wave's idle SMs count for less. The next GEMM may fill them.
        each = wave(resident, resident / mean) + constants.wave_gap / resident
        idle = (last + constants.wave_gap - each * rest / resident) / (1 + constants.wave_drift * (full - 1))
        idle *= constants.overlapped_tail if work.is_overlapped else 1
        return block.latency + each * mean / resident + idle

    return sum(all_waves(mean * (1 + spread * z)) for z in (-1, 0, 1)) / 3 if spread else all_waves(mean)
