"""What a GEMM is for: its scheduler, its epilogue and the format of its activations.

A GemmSpec, a weight Format and a tile make one kernel.
"""

import enum
from typing import NamedTuple

import torch

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format
from moe_quant_plugin.kernels import params
from moe_quant_plugin.kernels.structs import StructLayout, layout_of

MAX_UNSORTED_SLOTS = 128  # kMaxUnsortedSlots in csrc/scheduler/indexed.cuh
MAX_UNSORTED_BLOCK_M = 16  # kMaxUnsortedBlockM there

CPP_TYPES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "float"}


class Scheduler(enum.StrEnum):
    """Each value names a template in csrc/scheduler/. BY_TOKEN is part of csrc/kernels/skinny_top_k_sum.cuh."""

    DENSE = "DenseScheduler"
    SPLIT_K = "SplitKScheduler"
    INDEXED = "IndexedScheduler"
    TO_SORTED = "ToSortedScheduler"
    FROM_SORTED = "FromSortedScheduler"
    BY_TOKEN = "ByTokenScheduler"
    CONTIGUOUS = "ContiguousScheduler"
    MASKED = "MaskedScheduler"


class Epilogue(enum.StrEnum):
    """Each value names a struct in csrc/epilogue/. TOP_K_SUM is part of csrc/kernels/skinny_top_k_sum.cuh."""

    STORE = "StoreEpilogue"
    ACTIVATE = "ActivateEpilogue"
    ACTIVATE_QUANT = "ActivateQuantEpilogue"
    ADD_ACTIVATE = "AddActivateEpilogue"
    COMBINE = "CombineEpilogue"
    TOP_K_SUM = "TopKSumEpilogue"


_TWINS: dict[Scheduler | Epilogue, type] = {
    Scheduler.DENSE: params.DenseParams,
    Scheduler.SPLIT_K: params.SplitKParams,
    Scheduler.INDEXED: params.IndexedParams,
    Scheduler.TO_SORTED: params.IndexedParams,
    Scheduler.FROM_SORTED: params.IndexedParams,
    Scheduler.BY_TOKEN: params.ByTokenParams,
    Scheduler.CONTIGUOUS: params.ContiguousParams,
    Scheduler.MASKED: params.MaskedParams,
    Epilogue.STORE: params.StoreParams,
    Epilogue.ACTIVATE: params.ActivateParams,
    Epilogue.ACTIVATE_QUANT: params.ActivateQuantParams,
    Epilogue.ADD_ACTIVATE: params.AddActivateParams,
    Epilogue.COMBINE: params.CombineParams,
    Epilogue.TOP_K_SUM: params.TopKSumParams,
}


class GemmSpec(NamedTuple):
    """The parts of a GEMM kernel that its op decides.

    Attributes:
        name: The op's part of the kernel's name.
        function: The activation function of an epilogue that has one, and `gated` whether it takes gate and up rows.
        routing_is_settled: An earlier kernel of the same call has already waited for the routing, so the scheduler
            may read it before the PDL wait. See csrc/scheduler/work_tile.cuh.
        has_bf16_partials: Set only by `moe_specs_for_tile` in plans.py.
    """

    name: str
    scheduler: Scheduler
    epilogue: Epilogue
    activations: ActivationFormat = ActivationFormat.A16
    function: str | None = None
    gated: bool = False
    routing_is_settled: bool = False
    has_bf16_partials: bool = False

    @property
    def is_indexed(self) -> bool:
        return self.scheduler in (Scheduler.INDEXED, Scheduler.TO_SORTED, Scheduler.FROM_SORTED)

    @property
    def gathers_rows(self) -> bool:
        """Whether an M block's activations may lie anywhere. Otherwise they are consecutive rows."""
        return self.scheduler in (Scheduler.INDEXED, Scheduler.TO_SORTED)

    @property
    def splits_k(self) -> bool:
        return self.scheduler is Scheduler.SPLIT_K

    @property
    def partials_dtype(self) -> torch.dtype | None:
        """The type in which partial results pass through global memory, if the epilogue writes any.

        The epilogue, the reduce kernel, the workspace and the cost model all ask here, so they cannot disagree.
        """
        if self.epilogue is not Epilogue.COMBINE:
            return None
        return torch.bfloat16 if self.has_bf16_partials else torch.float32

    def with_activations(self, activations: ActivationFormat) -> "GemmSpec":
        return self._replace(activations=activations)

    def template_arguments(self) -> str:
        """The last three arguments of MarlinGemm and WgmmaGemm."""
        epilogue: str = self.epilogue
        if self.function:
            epilogue += f"<Function::{self.function}, {cpp_bool(self.gated)}>"
        elif self.partials_dtype:
            epilogue += f"<{CPP_TYPES[self.partials_dtype]}>"
        return f"{self.scheduler}, {epilogue}, RoutingState::{'kSettled' if self.routing_is_settled else 'kInFlight'}"

    def params(self, uses_tma: bool = False) -> StructLayout:
        twin = params.TmaGemmParams if uses_tma else params.GemmParams
        return layout_of(twin, scheduler=_TWINS[self.scheduler], epilogue=_TWINS[self.epilogue])


def cpp_bool(value: bool) -> str:
    return "true" if value else "false"


LINEAR = GemmSpec("linear", Scheduler.DENSE, Epilogue.STORE)
LINEAR_INT8 = LINEAR.with_activations(ActivationFormat.INT8)
LINEAR_FP8 = LINEAR.with_activations(ActivationFormat.FP8_PER_TOKEN)
SPLIT_K = GemmSpec("linear_split_k", Scheduler.SPLIT_K, Epilogue.COMBINE)
CONTIGUOUS = GemmSpec("contiguous", Scheduler.CONTIGUOUS, Epilogue.STORE, ActivationFormat.FP8)
MASKED = GemmSpec("masked", Scheduler.MASKED, Epilogue.STORE, ActivationFormat.FP8)

_MOE_DOWN = GemmSpec("moe_down", Scheduler.INDEXED, Epilogue.COMBINE, routing_is_settled=True)
_BATCHED_DOWN = GemmSpec("batched_down", Scheduler.MASKED, Epilogue.STORE, routing_is_settled=True)


def experts_fp8(form: Format) -> ActivationFormat:
    """What FP8 activations are for routed experts with these weights.

    Block scales save two launches, since the first GEMM can quantize its own results. But they add to every promotion,
    which a main loop that must also convert 4-bit codes has no time for.
    """
    return ActivationFormat.FP8 if form.weight_type.is_e4m3 else ActivationFormat.FP8_PER_TOKEN


def _up(op: str, scheduler: Scheduler, epilogue: Epilogue, function: str, gated: bool) -> GemmSpec:
    return GemmSpec(f"{op}_{'gated_' * gated}{function}", scheduler, epilogue, function=function, gated=gated)


def moe_specs(
    function: str, gated: bool, activations: ActivationFormat = ActivationFormat.A16
) -> tuple[GemmSpec, GemmSpec]:
    """The two GEMMs of routed experts, as any tile can run them. plans.py has the faster forms of some tiles."""
    epilogue = Epilogue.ACTIVATE_QUANT if activations.has_block_scales else Epilogue.ACTIVATE
    up = _up("moe", Scheduler.INDEXED, epilogue, function, gated)
    return up.with_activations(activations), _MOE_DOWN.with_activations(activations)


def adapted_specs(function: str, gated: bool) -> tuple[GemmSpec, GemmSpec]:
    """The two GEMMs of routed experts, where a LoRA adapter adds to the first one's result."""
    return _up("adapted", Scheduler.INDEXED, Epilogue.ADD_ACTIVATE, function, gated), _MOE_DOWN


def batched_specs(function: str, gated: bool) -> tuple[GemmSpec, GemmSpec]:
    """The two GEMMs of experts that each have a buffer of tokens."""
    return _up("batched", Scheduler.MASKED, Epilogue.ACTIVATE, function, gated), _BATCHED_DOWN
