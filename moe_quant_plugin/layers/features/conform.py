"""Bringing a packed matrix to the layout that another of its scheme got from other numbers."""

from collections.abc import Sequence
from dataclasses import replace

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import ScaleType
from moe_quant_plugin.formats.marlin import change_order
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.ops import PackedMatrix


def form_of(packed: PackedMatrix) -> tuple[str, list[str]]:
    """Matrices of one form can take each other's bytes."""
    return packed.layout.key, list(packed.tensors())


def describe(packed: PackedMatrix) -> str:
    static = ["it has a static input_scale"] * (packed.input_scale is not None)
    return "; ".join([packed.layout.description, *packed.layout.notes, *static, f"key {packed.layout.key}"])


def conform(packed: PackedMatrix, others: Sequence[MatrixSpec], reason: str) -> PackedMatrix:
    """Give up, in place, each faster path that one of the other layouts lacks. No tensor changes its size.

    `reason` is what the summary says if FP8 activations are among them.
    """
    layout, form = packed.layout, packed.layout.format
    if layout.policy.activations.is_fp8 and not all(other.policy.activations.is_fp8 for other in others):
        notes = *layout.notes, f"it keeps 16-bit activations, since {reason}"
        layout = replace(layout.with_policy(activations=ActivationFormat.A16), notes=notes)
        packed = replace(packed, input_scale=None)
    if form.scale_type is ScaleType.BOUNDED and any(other.format.scale_type is ScaleType.HALF for other in others):
        form = replace(form, scale_type=ScaleType.HALF)
    orders = {form.order, *(other.format.order for other in others)}
    # The spread order suits any FP4 matrix that does not round, and the Marlin order any matrix.
    order = form.order if len(orders) == 1 else "spread" if "spread" in orders else "marlin"
    if order != form.order:
        for codes in packed.codes.split(1):
            codes.copy_(change_order(change_order(codes, form.order, back=True), order))
    return replace(packed, layout=replace(layout, format=replace(form, order=order)))


def fit_in_place(new: PackedMatrix, old: PackedMatrix) -> PackedMatrix:
    """For a reload, since compiled code and CUDA graphs hold the old layout."""
    new = conform(new, [old.layout], "the weights before did")
    if form_of(new) != form_of(old):
        raise ValueError(
            f"the new weights need another packed layout ({describe(new)}) than the engine started with "
            f"({describe(old)}), so the reload stopped part-way; restart the engine on the new weights"
        )
    return new
