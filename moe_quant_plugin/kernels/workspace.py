"""The workspace of one MoE call. Only this module knows where its parts lie."""

import functools

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import round_up
from moe_quant_plugin.kernels.auxiliary import REDUCE_VECTOR
from moe_quant_plugin.kernels.params import PartialsParams, SortedSlotsParams, ZeroFillParams
from moe_quant_plugin.kernels.plans import MoePlan

_WORD_BYTES = 4
_UNSORTED, _NO_ZERO_FILL = SortedSlotsParams(), ZeroFillParams()


def partials_stride(n: int) -> int:
    return round_up(n, REDUCE_VECTOR)


class MoeWorkspace:
    """One allocation of `words` 32-bit words, since each allocation costs host time. Its parts are, in order:

    | Call     | Part      | Shape                   | Written by                                       |
    |----------|-----------|-------------------------|--------------------------------------------------|
    | any      | partials  | [slots][stride]         | the second GEMM, in its spec's `partials_dtype`  |
    | sorted   | slots     | [max_m_blocks][block_m] | the sort                                         |
    | sorted   | m_blocks  | [max_m_blocks][4]       | the sort                                         |
    | sorted   | counters  | [4]                     | the sort; the GEMMs' tile schedulers count there |
    | unsorted | arrivals  | [tokens][n_blocks]      | the first GEMM zeroes them, the second counts    |

    It is empty if the second GEMM writes no partials.

    Get one from `moe_workspace`. Its methods take the allocation, and give the parameter structs that point into it.
    """

    DTYPE = torch.float32

    def __init__(
        self,
        sorts: bool,
        block_m: int,
        n_blocks: int,
        partials_dtype: torch.dtype | None,
        tokens: int,
        top_k: int,
        experts: int,
        n: int,
    ) -> None:
        slots = tokens * top_k
        self._sorts, self._top_k, self._stride = sorts, top_k, partials_stride(n)
        self._outputs = tokens * n
        # Every expert that is in use may have one M block that is not full. Unsorted, one block takes all its slots.
        self.max_m_blocks = min(slots, experts) + (slots // block_m if sorts else 0)

        # Offsets, in words.
        self._after_partials = slots * self._stride * partials_dtype.itemsize // _WORD_BYTES if partials_dtype else 0
        self._arrivals = tokens * n_blocks if partials_dtype and not sorts else 0
        if sorts:
            self._m_blocks = self._after_partials + self.max_m_blocks * block_m
            self._counters = self._m_blocks + 4 * self.max_m_blocks
            self.words = self._counters + 4
        else:
            self.words = self._after_partials + self._arrivals

    def partials(self, memory: Tensor, out: Tensor) -> PartialsParams:
        return PartialsParams(values=memory.data_ptr(), out=out.data_ptr(), stride=self._stride, per_token=self._top_k)

    def sorted_slots(self, memory: Tensor) -> SortedSlotsParams:
        if not self._sorts:
            return _UNSORTED
        start = memory.data_ptr()
        return SortedSlotsParams(
            slots=start + _WORD_BYTES * self._after_partials,
            m_blocks=start + _WORD_BYTES * self._m_blocks,
            counters=start + _WORD_BYTES * self._counters,
        )

    def served_slots(self, memory: Tensor) -> int:
        """The address of SortCounters::slots, in a sorted call."""
        return memory.data_ptr() + _WORD_BYTES * (self._counters + 1)

    def zero_fill(self, memory: Tensor, out: Tensor) -> ZeroFillParams:
        """What the first GEMM of an unsorted call clears. Its `counters` are the arrivals, or null."""
        if not self._arrivals:
            return _NO_ZERO_FILL
        return ZeroFillParams(
            counters=memory.data_ptr() + _WORD_BYTES * self._after_partials,
            out=out.data_ptr(),
            counter_count=self._arrivals,
            out_count=self._outputs,
        )


_cached_workspace = functools.lru_cache(1024)(MoeWorkspace)  # all layers of a model ask for the same one in turn


def moe_workspace(plan: MoePlan, *, tokens: int, top_k: int, experts: int, n: int) -> MoeWorkspace:
    """For a call of these sizes, where `experts` are on this device and `n` is the width of the result."""
    first, second = plan.first, plan.second
    return _cached_workspace(
        plan.sorts, first.tile.block_m, second.n_blocks, second.partials_dtype, tokens, top_k, experts, n
    )
