"""The constants of the cost model, fitted to timings on an H200. `python -m benchmarks.fit_costs` fits them again.

Times are in cycles of one of an SM's four warp schedulers. A poor value costs speed, and never changes a result beyond
the documented roundings.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CostConstants:
    # The Marlin main loop: see mainloops/marlin.py.
    marlin_dequant: float = 35.9  # a warp dequantizes 16 rows by 64 columns of INT4
    marlin_mma: float = 18.5  # it multiplies those by 8 tokens
    marlin_promotion: float = 0.5  # it promotes those accumulators, relative to marlin_mma
    marlin_stage: float = 71.6  # its copies and its barrier, for each stage
    marlin_block: float = 132.0  # its prologue and epilogue
    marlin_latency: float = 3640.0  # a block's first loads and last stores
    marlin_stalls: float = 1.48  # the cycles that a lone warp stalls for each one that it issues
    marlin_imbalance: float = 0.557  # the extra blocks that uneven routing gives the busiest SM
    marlin_tail: float = 5.89  # what a nearly empty last wave wastes, in a warp's whole times

    # The wgmma main loops: see mainloops/wgmma.py.
    wgmma_dequant: float = 77.5  # a warpgroup dequantizes 64 rows by 64 columns of INT4
    wgmma_mma: float = 3.13  # it multiplies 64 rows by 128 columns by one token
    wgmma_stalls: float = 0.409  # the share of dequantization that one panel in flight cannot hide
    wgmma_epilogue: float = 11.3  # it stores 64 results of one token
    wgmma_work_tile: float = 2950.0  # the pipeline fills and drains, for each work tile
    wgmma_k_reduction: float = 300.0  # what each further warpgroup along K adds to that
    wgmma_launch: float = 3730.0
    wgmma_halved_wave: float = 0.2  # the share of a wave that is saved if its tiles are halved
    wgmma_fill: float = 136.0  # a team of producers starts the loads of one stage
    wgmma_gather: float = 1.04  # the same for each token, if its row comes by cp.async and not by TMA
    wgmma_gather_slowdown: float = 1.06  # the factor by which those copies slow the MMAs

    # wgmma's MMAs with their promotion, relative to 16-bit ones that need none.
    promoted_16_bits: float = 1.3
    promoted_int8: float = 0.45  # for each promotion in 128 columns, on top of 0.5 for the MMAs
    promoted_fp8: float = 0.634
    promoted_block_scales: float = 0.193  # what block scales of the activations add to that
    promoted_mxfp8: float = 1.0  # what three more promotions in 128 columns add
    promoted_ss: float = 0.486  # FP8 in the SS main loop, whatever its scales

    # Dequantization, relative to that of INT4 to a 16-bit float: see dequant.py.
    dequant_by_fma: float = 0.818
    dequant_spread: float = 0.814
    dequant_8_bits: float = 1.72
    dequant_group: float = 0.0537  # for each further group of a chunk
    dequant_int4_as_int8: float = 0.3  # twice that with zero points; INT8 codes take about as long
    dequant_fp4_as_fp8: float = 0.5
    dequant_int4_as_fp8: float = 1.0  # twice that with zero points
    dequant_fp8_as_fp8: float = 0.089

    # The launches around a GEMM: see costs.py.
    quant_launch: float = 2090.0
    quant_value: float = 0.253  # an SM quantizes one activation
    reduce_launch: float = 2280.0  # after split-K
    sort_launches: float = 4160.0  # the sort and the reduction of a sorted MoE call
    sort_and_quant: float = 17700.0  # what FP8 activations with block scales add to those

    # Memory.
    card_bandwidth: float = 24.4  # bytes a cycle for each SM, when all of them read
    sm_bandwidth: float = 72.5  # bytes a cycle for one SM alone
    memory_latency: float = 1180.0
    partial_byte: float = 0.12  # an SM writes one byte of partials, and another reads it back
    overlap: float = 2.9  # limits that overlap combine as a norm of this order


FITTED = CostConstants()
