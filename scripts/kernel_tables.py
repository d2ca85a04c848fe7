"""Writes docs/kernel-tables.md from the tables in moe_quant_plugin/kernels/. A test checks that the page is current."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format, ScaleType
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import cards, specs
from moe_quant_plugin.kernels.mainloops import tiles_for
from moe_quant_plugin.kernels.mainloops.skinny import SkinnyTile
from moe_quant_plugin.kernels.mainloops.wgmma import SsTile
from moe_quant_plugin.kernels.plans import moe_specs_for_tile

PAGE = Path(__file__).resolve().parents[1] / "docs" / "kernel-tables.md"

_INT4 = Format(WeightType.INT4, torch.float16, ScaleType.HALF, 128, has_zeros=False)
_FP8 = Format(WeightType.FP8, torch.bfloat16, ScaleType.FLOAT_BLOCK, 128, has_zeros=False, order="direct")
_MXFP4 = Format(WeightType.MXFP4, torch.bfloat16, ScaleType.EXPONENT, 32, has_zeros=False, order="signs")


def _moe_up(activations: ActivationFormat) -> specs.GemmSpec:
    return specs.moe_specs("silu", gated=True, activations=activations)[0]


_CALLS = {
    "Linear, INT4 weights, 16-bit activations": (_INT4, specs.LINEAR),
    "Linear with split-K, INT4 weights, 16-bit activations": (_INT4, specs.SPLIT_K),
    "Linear, INT4 weights, INT8 activations": (_INT4, specs.LINEAR_INT8),
    "Linear, FP8 block weights, FP8 activations": (_FP8, specs.LINEAR_FP8),
    "Linear, INT4 weights, FP8 activations": (_INT4, specs.LINEAR_FP8),
    "Routed experts, INT4 weights, 16-bit activations": (_INT4, _moe_up(ActivationFormat.A16)),
    "The same, second GEMM": (_INT4, specs.moe_specs("silu", gated=True)[1]),
    "Routed experts, INT4 weights, INT8 activations": (_INT4, _moe_up(ActivationFormat.INT8)),
    "Routed experts, FP8 block weights, FP8 activations": (_FP8, _moe_up(ActivationFormat.FP8)),
    "Routed experts, INT4 weights, FP8 activations": (_INT4, _moe_up(specs.experts_fp8(_INT4))),
    "Routed experts, MXFP4 weights, FP8 activations": (_MXFP4, _moe_up(specs.experts_fp8(_MXFP4))),
    "Grouped GEMMs, MXFP4 weights, FP8 activations": (_MXFP4, specs.MASKED),
}


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _cards() -> str:
    rows = cards.ARCHITECTURES.values()
    features = [field.name for field in dataclasses.fields(cards.Architecture) if field.name.startswith("has_")]
    same = [", ".join(f"sm{a}" for a, like in cards.SAME_AS.items() if like == arch) for arch in cards.ARCHITECTURES]
    return _table(
        ["", *(f"sm{arch}" for arch in cards.ARCHITECTURES)],
        [
            ["Also", *same],
            ["Shared memory of a block, KiB", *(row.card.shared_per_block // 1024 for row in rows)],
            ["`mma_slowdown`", *(row.mma_slowdown for row in rows)],
            *([f"`{name}`", *("yes" * getattr(row, name) for row in rows)] for name in features),
        ],
    )


def _gemms() -> str:
    w2 = MatrixSpec(_FP8, rows=128, columns=128, gated=False, chunks=2, records=1, lead=0, gathered=False)
    found = [
        specs.LINEAR,
        specs.SPLIT_K,
        *specs.moe_specs("silu", True),
        moe_specs_for_tile(*specs.moe_specs("silu", True), SkinnyTile(block_m=1, block_n=32, warps=8, stages=2), w2)[1],
        *moe_specs_for_tile(*specs.moe_specs("silu", True, ActivationFormat.FP8), SsTile(block_n=256), w2),
        specs.adapted_specs("silu", True)[0],
        *specs.batched_specs("silu", True),
        specs.CONTIGUOUS,
        specs.MASKED,
    ]
    rows = (
        [
            f"`{spec.name}`",
            spec.activations,
            f"`{spec.scheduler}`",
            f"`{spec.epilogue}`",
            str(spec.partials_dtype or "").removeprefix("torch."),
            "yes" * spec.routing_is_settled,
        ]
        for spec in found
    )
    return _table(["Name", "Activations", "Scheduler", "Epilogue", "Partials", "Routing is settled"], rows)


def _tiles(form: Format, spec: specs.GemmSpec) -> str:
    users: dict[str, list[str]] = {}
    for arch, row in cards.ARCHITECTURES.items():
        if not spec.activations.is_fp8 or cards.multiplies_fp8(arch, form.weight_type):
            for tile in dict.fromkeys(tiles_for(form, spec, row.card)):  # two may be the same once they are fitted
                users.setdefault(f"`{tile}`", []).append(f"sm{arch}")
    return _table(["Tile", "Cards"], ([tile, ", ".join(archs)] for tile, archs in users.items()))


def _sections() -> Iterator[str]:
    yield "# Kernel tables"
    yield (
        "`python scripts/kernel_tables.py` writes this page from the code, so do not edit it.\n"
        "[architecture.md](architecture.md) explains the terms and [the tiles' names](architecture.md#kernel-names)."
    )
    yield from ("## Cards", "From `kernels/cards.py`, which says what each feature means.", _cards())
    yield from ("## GEMMs", "From `kernels/specs.py` and `plans.py`, for gated SiLU experts.", _gemms())
    yield "## Tiles"
    yield (
        "From `kernels/mainloops/`, as each card runs them with the default settings.\n"
        "They are for groups of 128, or 32 for MXFP4. Other formats may fit fewer tiles, or fewer stages."
    )
    for title, (form, spec) in _CALLS.items():
        yield from (f"### {title}", _tiles(form, spec))


def render() -> str:
    return "\n\n".join(_sections()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
