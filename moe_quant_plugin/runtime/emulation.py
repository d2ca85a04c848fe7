"""Lets a GPU stand in for an older one, so that the older card's code and tiles can be tested on it."""

import os

from moe_quant_plugin.runtime.kernel import Card

VARIABLE = "MOE_QUANT_EMULATE"

# Bytes of shared memory for a block and for an SM. The tests hold these to the cards in dispatch.py.
SHARED_BYTES = {75: (65536, 65536), 80: (166912, 167936), 86: (101376, 102400), 89: (101376, 102400)}

_NAMES = {f"sm{arch}": arch for arch in SHARED_BYTES}


def requested_arch() -> int | None:
    """The architecture that the environment asks for, if any."""
    name = os.environ.get(VARIABLE)
    if name and name not in _NAMES:
        raise ValueError(f"{VARIABLE} is {name!r}. Set it to one of {', '.join(_NAMES)}, or unset it.")
    return _NAMES[name] if name else None


def emulated_card(real: Card, arch: int) -> Card:
    """The real card's SMs, with no more shared memory than either card has."""
    if arch not in SHARED_BYTES:
        raise ValueError(f"Cannot emulate {arch!r}. Choose one of {', '.join(map(str, SHARED_BYTES))}.")
    if arch > real.arch:
        raise ValueError(
            f"This sm{real.arch} GPU cannot run code for sm{arch}, which is newer. "
            f"Emulate an older architecture, or unset {VARIABLE}."
        )
    per_block, per_sm = SHARED_BYTES[arch]
    return Card(arch, real.sms, min(per_block, real.shared_per_block), min(per_sm, real.shared_per_sm))
