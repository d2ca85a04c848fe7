"""The repack kernel against the layout's definition."""

import pytest
import torch

from matrices import BF16, Scheme
from moe_quant_plugin import ops
from moe_quant_plugin.ops import launches


@pytest.mark.parametrize(
    ("kind", "order"),
    [("int4", "marlin"), ("int8", "marlin"), ("mxfp4", "spread"), ("mxfp4", "signs"), ("fp8", "direct")],
)
@pytest.mark.parametrize(("rows", "gated"), [(128, False), (70, False), (128, True), (74, True)])
def test_it_packs_as_torch_does(device, kind, order, rows, gated):
    matrix, _ = Scheme(kind, BF16, None if kind == "fp8" else 32).random(3, rows, 192)
    expected = ops.pack(matrix, BF16, gated=gated, activations="fp8" if order in ("signs", "direct") else "16bit")
    assert expected.layout.format.order == order
    transposed = device.copy(matrix.codes.mT).mT
    for codes in (device.copy(matrix.codes), transposed):
        assert torch.equal(launches.repack(device, codes, expected.layout).cpu(), expected.codes)
