"""A packed matrix: its tensors, and the description that travels with them."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import ACTIVATION_DTYPES, Format, Layout, ScaleType
from moe_quant_plugin.formats.options import CUDA_CORE_CHOICES, KernelPolicy
from moe_quant_plugin.formats.quantized import WeightType

# A key is an argument of the torch ops, and so is saved in exported graphs. Its words never change.
_SCALE_WORDS = {kind: kind.name.lower() for kind in ScaleType} | {ScaleType.BOUNDED: "modest"}
_SCALE_TYPES = {word: kind for kind, word in _SCALE_WORDS.items()}
_ORDERS = {"": "marlin", "spread": "spread", "signs": "signs", "direct": "direct"}


@dataclass(frozen=True)
class MatrixSpec(Layout):
    """Everything about a packed matrix but its numbers: the Layout of its bytes, and the policy for its kernels.

    Code that only places bytes takes a Layout. A torch op's arguments cannot be objects, so ops receive `key`.
    """

    policy: KernelPolicy = field(default_factory=KernelPolicy)
    notes: tuple[str, ...] = field(default=(), compare=False)  # why the matrix takes a slower path, if it does
    key: str = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        policy, (weights, dtype, _, group, zeros) = self.policy, self.format.words
        words = weights, dtype, _SCALE_WORDS[self.format.scale_type], group, zeros
        numbers = (
            *(self.rows, self.columns, self.gated, self.chunks, self.records, self.lead, self.gathered),
            policy.activations == ActivationFormat.FP8,
            policy.activations == ActivationFormat.INT8,
            policy.fp32_accumulation,
            CUDA_CORE_CHOICES.index(policy.cuda_core_gemm),
            policy.batch_invariant,
        )
        object.__setattr__(self, "key", ":".join([*words, *(str(int(number)) for number in numbers)]))

    def with_policy(self, **changes: Any) -> "MatrixSpec":
        """The same bytes, with these fields of the KernelPolicy changed."""
        return replace(self, policy=replace(self.policy, **changes))

    @staticmethod
    @functools.cache
    def from_key(key: str) -> "MatrixSpec":
        """The inverse of `key`, except that the notes are lost."""
        try:
            codes, dtype, scales, group, zeros, *numbers = key.split(":")
            rows, columns, gated, chunks, records, lead, gathered, fp8, int8, fp32, *optional = map(int, numbers)
            cuda_cores, batch_invariant = optional or (0, 0)
            weights, _, order = codes.partition("_")
            form = Format(
                weight_type=WeightType(weights),
                dtype=ACTIVATION_DTYPES[dtype],
                scale_type=_SCALE_TYPES[scales],
                group=int(group[1:]),
                has_zeros=zeros == "zeros",
                order=_ORDERS[order],
            )
            policy = KernelPolicy(
                activations=ActivationFormat.FP8 if fp8 else ActivationFormat.INT8 if int8 else ActivationFormat.A16,
                fp32_accumulation=bool(fp32),
                cuda_core_gemm=CUDA_CORE_CHOICES[cuda_cores],
                batch_invariant=bool(batch_invariant),
            )
        except (LookupError, ValueError):
            raise ValueError(f"{key!r} is not a layout; pass the `layout.key` of what ops.pack returned") from None
        return MatrixSpec(
            format=form,
            rows=rows,
            columns=columns,
            gated=bool(gated),
            chunks=chunks,
            records=records,
            lead=lead,
            gathered=bool(gathered),
            policy=policy,
        )


@dataclass(frozen=True)
class PackedMatrix:
    """E matrices as the kernels read them. Every tensor is contiguous, and all but `input_scale` have experts first."""

    layout: MatrixSpec
    codes: Tensor  # uint8 [E, layout.code_bytes]
    scales: Tensor | None = None  # uint8 [E, layout.scale_bytes]
    row_scales: Tensor | None = None  # float32 [E, rows], in the checkpoint's row order
    columns: Tensor | None = None  # int32 [E, layout.padded_k]: the source of each packed column, -1 for padding
    input_scale: Tensor | None = None  # float32 [1]: the static scale of FP8 activations

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that this matrix has, by field name."""
        named = {"codes": self.codes, "scales": self.scales, "row_scales": self.row_scales, "columns": self.columns}
        named["input_scale"] = self.input_scale
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def select(self, experts: slice) -> "PackedMatrix":
        """Some of the experts, as views."""
        tensors = {name: t if name == "input_scale" else t[experts] for name, t in self.tensors().items()}
        return PackedMatrix(self.layout, **tensors)

    def to(self, device: torch.device | str) -> "PackedMatrix":
        return PackedMatrix(self.layout, **{name: tensor.to(device) for name, tensor in self.tensors().items()})
