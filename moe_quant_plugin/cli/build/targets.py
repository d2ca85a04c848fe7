"""The cards that kernels can be compiled for in their absence. Builds import this before they have torch."""

import os
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moe_quant_plugin.kernels.cards import Card

VARIABLE = "TORCH_CUDA_ARCH_LIST"
LONG_LISTS = "MOE_QUANT_BUNDLE_LONG_LIST"

# Container images preset VARIABLE to every card that their torch runs on, which says nothing of what the user wants.
# Each card costs minutes of compiling, so a list with more entries than this counts only if LONG_LISTS is 1.
_MAX_ENTRIES = 3

# The compute capabilities whose shared memory kernels/cards.py knows. That module needs torch, so they are repeated
# here, and a test compares the two.
KNOWN_ARCHS = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)

# The words that torch takes in place of numbers, with those of their capabilities that we run on.
_WORDS: dict[str, tuple[int, ...]] = {
    "Turing": (75,),
    "Ampere": (80, 86),
    "Ampere+Tegra": (87,),
    "Ada": (89,),
    "Hopper": (90,),
    "Blackwell": (100, 103, 120, 121),
    "Blackwell+Tegra": (110,),
    **dict.fromkeys(("Kepler", "Kepler+Tesla", "Maxwell", "Maxwell+Tegra", "Pascal", "Volta", "Volta+Tegra"), ()),
    **dict.fromkeys(("Rubin", "native", "Auto", "Common", "All"), ()),
}


def _entries() -> list[str]:
    return re.findall(r"""[^\s;,"']+""", os.environ.get(VARIABLE, ""))


def why_ignored() -> str | None:
    """Why TORCH_CUDA_ARCH_LIST is taken for a container's preset, if it is."""
    if (choice := os.environ.get(LONG_LISTS, "")) not in ("", "0", "1"):
        raise ValueError(f"{LONG_LISTS} is {choice!r}; set it to 1 or 0")
    if choice == "1" or len(_entries()) <= _MAX_ENTRIES:
        return None
    return (
        f"{VARIABLE} has {len(_entries())} entries, as a container's preset does, so no kernels are bundled and they "
        f"compile as a model loads. To bundle them, list at most {_MAX_ENTRIES} cards, or set {LONG_LISTS}=1."
    )


def requested() -> tuple[list[int], list[str]]:
    """The architectures in TORCH_CUDA_ARCH_LIST that can be bundled, and its entries that name none."""
    found: set[int] = set()
    skipped = []
    for entry in [] if why_ignored() else _entries():
        word = entry.removesuffix("+PTX")
        if number := re.fullmatch(r"([0-9]{1,2})\.([0-9])[af]?", word):
            known = {int(number[1] + number[2])} & set(KNOWN_ARCHS)
        elif word in _WORDS:
            known = set(_WORDS[word])
        else:
            raise ValueError(
                f'{VARIABLE} has {entry!r}, which is no compute capability. Write a list such as "8.0;9.0a+PTX", '
                "or make the variable empty to bundle no kernels."
            )
        found |= known
        skipped += [entry] * (not known)
    return sorted(found), skipped


def card_of(arch: int) -> "Card":
    """A card that loads the same kernels as every real one of this compute capability."""
    from moe_quant_plugin.kernels import cards

    architecture = cards.architecture(arch)  # refuses older cards
    if arch not in KNOWN_ARCHS:
        raise ValueError(
            f"the shared memory of sm{arch} is not known, and its kernels depend on that. Choose among "
            f"{', '.join(f'sm{known}' for known in KNOWN_ARCHS)}, or build on such a card with no --arch"
        )
    return architecture.card
