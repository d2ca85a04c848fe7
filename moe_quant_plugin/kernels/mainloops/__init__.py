"""One module for each main loop of csrc/mainloop/, with its tiles, its resource rules and its cost."""

import functools

from moe_quant_plugin.formats.layout import Format
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.kernels.cards import Card, require_support
from moe_quant_plugin.kernels.mainloops import marlin, mma_sync, skinny, wgmma
from moe_quant_plugin.kernels.mainloops.tile import TensorCoreTile
from moe_quant_plugin.kernels.specs import GemmSpec

_DEFAULT_POLICY = KernelPolicy()


@functools.cache
def tiles_for(
    form: Format, spec: GemmSpec, card: Card, policy: KernelPolicy = _DEFAULT_POLICY
) -> tuple[TensorCoreTile, ...]:
    """The tensor-core tiles that can run this GEMM on this card, from small to large. Raises if the card has none."""
    require_support(card.arch, form.weight_type, form.dtype)
    candidates = (tile for loop in (skinny, marlin, mma_sync, wgmma) for tile in loop.candidates(spec, card, policy))
    return tuple(fitted for tile in candidates if (fitted := tile.fit(form, spec, card, policy)))
