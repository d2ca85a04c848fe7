"""`moe-quant build`: every kernel that loading a checkpoint can ask for, whatever numbers its tensors hold."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

from moe_quant_plugin.cli.build.targets import card_of
from moe_quant_plugin.cli.inspect.dry_pack import Slice, dry_pack
from moe_quant_plugin.cli.inspect.forecast import Forecast
from moe_quant_plugin.cli.inspect.model import TESTED
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import ScaleType
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.formats.scales import COMPACT
from moe_quant_plugin.formats.selection import choose_order, why_not_fp8, why_not_int8
from moe_quant_plugin.kernels import auxiliary, dispatch, plain_gemm, routers
from moe_quant_plugin.kernels.activation import FUNCTIONS
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.errors import NotQuantized
from moe_quant_plugin.runtime import cache
from moe_quant_plugin.runtime.compiler import CompileError, precompile
from moe_quant_plugin.runtime.gpu import gpu

if TYPE_CHECKING:
    from moe_quant_plugin.layers.online.request import Request

_GROUPS = (16, 32, 64, 128)


def cards(archs: Sequence[int] | None) -> list[Card]:
    """Those of these architectures, or else this machine's own."""
    if archs:
        return [card_of(arch) for arch in archs]
    if not torch.cuda.is_available():
        raise ValueError("this machine has no GPU, so name the cards that will serve, such as --arch sm80 sm90")
    return [gpu(index).real_card for index in range(torch.cuda.device_count())]


def possible_layouts(piece: Slice, policy: Policy, activations: str) -> set[MatrixSpec]:
    """Headers do not tell whether zero points matter, which form holds the scales, or the activation order."""
    scheme, columns, found = piece.scheme, piece.columns, set()
    for symmetric, reordered in itertools.product({scheme.symmetric, True}, {scheme.reordered, False}):
        variant = piece._replace(scheme=replace(scheme, symmetric=symmetric, reordered=reordered))
        layout, _ = dry_pack(variant, policy.dtype, activations)
        form = layout.format
        compact = COMPACT[form.weight_type]
        scale_types = {form.scale_type} | (set() if form.scale_type is ScaleType.NONE else {compact, ScaleType.FLOAT})
        # A slice gets any share of each group, and the packed groups are those that need the least padding.
        groups = _GROUPS if reordered and columns.length < columns.total else [form.group]
        for scale_type, group, is_usual in itertools.product(scale_types, groups, (True, False)):
            other = replace(form, scale_type=scale_type, group=group)
            # Unusual numbers cost MXFP4 its FP8 activations, and FP8 its direct order.
            fp8 = activations == ActivationFormat.FP8 and (is_usual or form.weight_type is not WeightType.MXFP4)
            fp8 = fp8 and not why_not_fp8(other, is_in_order=not (layout.lead or layout.gathered))
            int8 = activations == ActivationFormat.INT8 and not why_not_int8(other, columns.length)
            granted = layout.with_policy(
                activations=ActivationFormat.FP8 if fp8 else ActivationFormat.INT8 if int8 else ActivationFormat.A16,
                cuda_core_gemm=policy.settings.cuda_core_gemm,
                fp32_accumulation=policy.settings.accumulation == "fp32",
            )
            other = replace(other, order=choose_order(other, fp8, is_usual))
            found.add(replace(granted, format=other))
    return found


def model_kernels(
    checkpoint: Checkpoint, policy: Policy, card: Card, sizes: Sequence[int], request: "Request | None" = None
) -> set[Kernel]:
    """For each of these tensor-parallel sizes, with and without expert parallelism."""
    pieces = {piece for ranks in sizes for piece in Forecast(checkpoint, policy, ranks, request=request).pieces}
    if 1 not in sizes:  # expert parallelism keeps each expert whole
        pieces |= {piece for piece in Forecast(checkpoint, policy, 1, request=request).pieces if len(piece[1]) == 2}
    # A model's class chooses its experts' function, and need not go by the config.
    functions = ["silu"] if _is_tested(checkpoint) else FUNCTIONS
    found = {*routers.KERNELS, *plain_gemm.kernels(card, policy.dtype, torch.float32)} if pieces else set()
    for activations, slices in pieces:
        for first, *rest in itertools.product(*(possible_layouts(piece, policy, activations) for piece in slices)):
            found.update(auxiliary.repack(layout.format) for layout in (first, *rest))
            if rest:
                found.update(*(dispatch.moe_kernels(first, rest[0], function, card) for function in functions))
            else:
                found.update(dispatch.linear_kernels(first, card))
    return found


def _is_tested(checkpoint: Checkpoint) -> bool:
    return checkpoint.model.get("model_type") in TESTED


def fill_cache(
    checkpoint: Checkpoint, policies: dict[Card, Policy], sizes: Sequence[int], request: "Request | None" = None
) -> Iterator[str]:
    """Compiles the kernels, and yields lines that say so. A card that refuses the model stops it before any is."""
    wanted = {card: model_kernels(checkpoint, policy, card, sizes, request) for card, policy in policies.items()}
    place = cache.folder()
    if checkpoint.unsupported and not (request and isinstance(checkpoint.unsupported, NotQuantized)):
        yield f"Every layer runs on vLLM's own kernels, since {checkpoint.unsupported.reason}."
    elif not _is_tested(checkpoint):
        yield "This model type is not a tested one. Its layers are inferred from names, so a load may need others."
    for card, found in wanted.items():
        steps = precompile(found, card.arch, place)
        try:
            compiled = sum(tqdm(steps, f"sm{card.arch}", len(found), leave=False, disable=None, unit="kernel"))
        except OSError as error:
            raise ValueError(
                f"cannot write to the kernel cache {place} ({error.strerror}); "
                "set MOE_QUANT_CACHE_DIR to a writable folder"
            ) from None
        except CompileError as error:
            raise ValueError(str(error)) from None
        dtype = str(policies[card].dtype).removeprefix("torch.")
        yield f"sm{card.arch}, {dtype}: {len(found)} kernels are ready, of which {compiled} were compiled now"
    yield f"The cache is {place}. Serve with that folder, or a copy, as MOE_QUANT_CACHE_DIR."
