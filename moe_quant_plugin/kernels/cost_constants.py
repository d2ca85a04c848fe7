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

    # The same loop for routed experts, where more blocks share an SM.
    marlin_indexed_issue: float = 0.493  # the share of the cycles above that a warp then takes
    marlin_indexed_block: float = 488.0  # it finds its slots
    marlin_indexed_stalls: float = 3.61
    marlin_indexed_latency: float = 952.0
    marlin_combine: float = 7350.0  # in an unsorted call, blocks count their arrivals and the last adds the partials

    # The skinny main loop: see mainloops/skinny.py.
    skinny_dequant: float = 31.7  # as marlin_dequant; its MMAs are marlin_mma
    skinny_stage: float = 46.6  # a warp's copies of weights, for each stage
    skinny_token: float = 5.13  # what each token of the tile adds to that
    skinny_block: float = 242.0  # its prologue and epilogue
    skinny_stalls: float = 1.56
    skinny_latency: float = 1540.0
    skinny_drain: float = 0.293  # the share of the last stages' multiplication that no load hides
    skinny_crowding: float = 0.193  # the extra blocks that PDL puts on an SM with room for them
    skinny_repeat: float = 0.242  # loading weights that another token has just loaded, as a share of reading them
    skinny_head_start: float = 5000.0  # the most that the second GEMM gains by its loads before the PDL wait
    skinny_head_start_bytes: float = 82000.0  # of those on an SM, for half of that gain

    # Waves of blocks: see mainloops/waves.py.
    wave_memory_latency: float = 1310.0
    wave_issue: float = 0.0688  # the share of the issuing that overlaps with no load
    wave_gap: float = 348.0  # from one block's end to its successor's first stage
    wave_drift: float = 0.829  # how fast blocks stop ending together, for each wave

    # The persistent main loop on mma.sync: see mainloops/mma_sync.py.
    mma_sync_dequant: float = 40.8  # as marlin_dequant
    mma_sync_groups: float = 1.0  # times g (g - 1), what a chunk of g groups adds to that
    mma_sync_mma: float = 3.24  # a warp multiplies 16 rows by 64 columns by one token
    mma_sync_further_mma: float = 3.2  # the same for each token beyond 8, with its stalls
    mma_sync_crowded_mma: float = 1.4  # the factor on that with the few registers of two blocks on an SM
    mma_sync_stalls: float = 0.242  # what one block on an SM cannot hide, as a share of its issuing
    mma_sync_work_tile: float = 1190.0  # its epilogue, and the pipeline's start
    mma_sync_launch: float = 4520.0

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
    dequant_signs: float = 1.17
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
    sort_launches: float = 10300.0  # the sort and the reduction of a sorted MoE call
    sort_and_quant: float = 17700.0  # what FP8 activations with block scales add to those
    overlapped_launch: float = 7060.0  # what the second GEMM saves by beginning while the first still runs
    overlapped_wave: float = 0.77  # the share of a persistent first GEMM's idle last wave that it then fills
    overlapped_tail: float = 0.758  # the share of another first GEMM's that it leaves

    # Memory.
    card_bandwidth: float = 24.4  # bytes a cycle for each SM, when all of them read
    sm_bandwidth: float = 72.5  # bytes a cycle for one SM alone
    memory_latency: float = 1180.0
    partial_byte: float = 0.12  # an SM writes one byte of partials, and another reads it back
    overlap: float = 2.9  # limits that overlap combine as a norm of this order


FITTED = CostConstants()
