"""The kernels that setup.py puts in a wheel: those of the common formats, with the default settings."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from moe_quant_plugin.cli.build.targets import card_of
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format, ScaleType
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.formats.selection import choose_order
from moe_quant_plugin.kernels import auxiliary, cards, dispatch, plain_gemm, routers
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.runtime.compiler import portable_key, precompile


def _formats(row: cards.Architecture) -> Iterator[Format]:
    """The formats of common checkpoints, as docs/install.md lists them."""
    for dtype in row.dtypes:
        for group in (32, 64, 128):
            for has_zeros in (False, True):
                scale_type = ScaleType.BOUNDED if dtype is torch.bfloat16 else ScaleType.HALF
                yield Format(WeightType.INT4, dtype, scale_type, group, has_zeros)
        yield Format(WeightType.INT8, dtype, ScaleType.HALF, 128, False)
    usual = torch.bfloat16 if torch.bfloat16 in row.dtypes else torch.float16  # such checkpoints are BF16 models
    yield Format(WeightType.FP8, usual, ScaleType.FLOAT_BLOCK, 128, False)
    yield Format(WeightType.FP8, usual, ScaleType.NONE, 128, False)
    yield Format(WeightType.NVFP4, usual, ScaleType.E4M3, 16, False)
    if WeightType.MXFP4 in row.weights:
        yield Format(WeightType.MXFP4, usual, ScaleType.EXPONENT, 32, False)


def bundled_kernels(card: Card) -> set[Kernel]:
    found = {*auxiliary.REPACK.values(), *routers.KERNELS}
    found.update(plain_gemm.kernels(card, *card.architecture.dtypes, torch.float32))
    for form in _formats(card.architecture):
        # FP8 checkpoints declare FP8 activations, and MXFP4 ones come with and without. Few INT4 ones have them.
        can_use_fp8 = not form.weight_type.is_integer and cards.multiplies_fp8(card.arch, form.weight_type)
        for takes_fp8 in {can_use_fp8, can_use_fp8 and form.weight_type is WeightType.FP8}:
            # Kernels do not depend on a matrix's size, so any will do.
            plain = MatrixSpec(
                format=replace(form, order=choose_order(form, takes_fp8, panels_share_scales=True)),
                rows=128,
                columns=128,
                gated=False,
                chunks=2,
                records=1,
                lead=0,
                gathered=False,
                policy=KernelPolicy(activations=ActivationFormat.FP8 if takes_fp8 else ActivationFormat.A16),
            )
            found.update(dispatch.linear_kernels(plain, card))
            for w2 in (plain, replace(plain, gathered=True)):  # the second for activation order, or an odd width
                found.update(dispatch.moe_kernels(replace(plain, gated=True), w2, "silu", card))
    return found


def write_bundle(arch: int, folder: Path) -> None:
    """Leaves exactly this architecture's kernels in the folder, and keeps those that an earlier build compiled."""
    wanted = bundled_kernels(card_of(arch))
    print(f"Bundling {len(wanted)} kernels for sm{arch}", flush=True)
    for done, _ in enumerate(precompile(wanted, arch, folder), 1):
        if done % 100 == 0:
            print(f"  {done} of {len(wanted)}", flush=True)
    keys = {portable_key(kernel, arch) for kernel in wanted}
    for entry in list(folder.iterdir()):
        if entry.name not in keys:
            entry.unlink()
