"""Lets a GPU stand in for an older one, so that the older card's code and tiles can be tested on it."""

import os

from moe_quant_plugin.kernels.cards import ARCHITECTURES, Card

VARIABLE = "MOE_QUANT_EMULATE"

ARCHS = (75, 80, 86, 89)  # those whose PTX every newer GPU can run

_NAMES = {f"sm{arch}": arch for arch in ARCHS}


def requested_arch() -> int | None:
    """The architecture that the environment asks for, if any."""
    name = os.environ.get(VARIABLE)
    if name and name not in _NAMES:
        raise ValueError(f"{VARIABLE} is {name!r}. Set it to one of {', '.join(_NAMES)}, or unset it.")
    return _NAMES[name] if name else None


def emulated_card(real: Card, arch: int) -> Card:
    """The real card's SMs, with no more shared memory than either card has."""
    if arch not in ARCHS:
        raise ValueError(f"Cannot emulate {arch!r}. Choose one of {', '.join(map(str, ARCHS))}.")
    if arch > real.arch:
        raise ValueError(
            f"This sm{real.arch} GPU cannot run code for sm{arch}, which is newer. "
            f"Emulate an older architecture, or unset {VARIABLE}."
        )
    older = ARCHITECTURES[arch].card
    return Card(
        arch=arch,
        sms=real.sms,
        shared_per_block=min(older.shared_per_block, real.shared_per_block),
        shared_per_sm=min(older.shared_per_sm, real.shared_per_sm),
    )
