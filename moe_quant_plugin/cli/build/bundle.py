"""The kernels that setup.py puts in a wheel: those of the common formats, with the default settings."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from moe_quant_plugin.cli.build.targets import card_of
from moe_quant_plugin.formats.layout import Format, Layout, ScaleType
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.formats.survey import choose_order
from moe_quant_plugin.kernels import cards, dispatch, specs
from moe_quant_plugin.runtime.compiler import portable_key, precompile
from moe_quant_plugin.runtime.kernel import Card, Kernel


def _formats(row: cards.Architecture) -> Iterator[Format]:
    """docs/install.md lists these."""
    for dtype in row.dtypes:
        for group in (32, 64, 128):
            for has_zeros in (False, True):
                scale_type = ScaleType.MODEST if dtype is torch.bfloat16 else ScaleType.HALF
                yield Format(WeightType.INT4, dtype, scale_type, group, has_zeros)
        yield Format(WeightType.INT8, dtype, ScaleType.HALF, 128, False)
    usual = torch.bfloat16 if torch.bfloat16 in row.dtypes else torch.float16  # such checkpoints are BF16 models
    yield Format(WeightType.FP8, usual, ScaleType.FLOAT_BLOCK, 128, False)
    yield Format(WeightType.FP8, usual, ScaleType.NONE, 128, False)
    yield Format(WeightType.NVFP4, usual, ScaleType.E4M3, 16, False)
    if WeightType.MXFP4 in row.weights:
        yield Format(WeightType.MXFP4, usual, ScaleType.EXPONENT, 32, False)


def bundled_kernels(card: Card) -> set[Kernel]:
    found = {*specs.REPACK.values(), *specs.ROUTE}
    for form in _formats(cards.architecture(card.arch)):
        # FP8 checkpoints declare FP8 activations, and MXFP4 ones come with and without.
        rounds = cards.multiplies_fp8(card.arch, form.weight_type)
        for fp8 in {rounds, rounds and form.weight_type is WeightType.FP8}:
            ordered = replace(form, order=choose_order(form, fp8, True))
            # Kernels do not depend on a matrix's size.
            plain, gated = (Layout(ordered, 128, 128, is_gated, 2, 1, 0, True, fp8) for is_gated in (False, True))
            found.update(dispatch.linear_kernels(plain, card), dispatch.moe_kernels(gated, plain, "silu", card))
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
