"""The table in docs/cards.md says what cards.ARCHITECTURES does."""

from pathlib import Path

import torch

from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels.cards import ARCHITECTURES, multiplies_fp8
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.settings import Settings

DTYPES = {torch.float16: "FP16", torch.bfloat16: "BF16"}


def test_the_documented_matrix_is_the_table():
    lines = (Path(__file__).parents[2] / "docs" / "cards.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| sm")]
    assert [[row[0], *row[2:]] for row in rows] == [
        [
            f"sm{arch} ({row.name})",
            ", ".join(kind.name for kind in row.weights),
            ", ".join([*map(DTYPES.get, row.dtypes), "INT8", *["FP8"] * multiplies_fp8(arch, WeightType.FP8)]),
            Policy(arch, torch.float16, Settings()).kernel,
            "FP16 runs, then FP32" if row.has_fast_fp16_accum else "FP32",
        ]
        for arch, row in ARCHITECTURES.items()
    ]
