"""From the names of vLLM's layers to the checkpoint's modules and their schemes."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from moe_quant_plugin.loading.checkpoint import Checkpoint, common_scheme, is_quantized
from moe_quant_plugin.loading.dialects.patterns import NameList
from moe_quant_plugin.loading.headers import PLAIN_DTYPES
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.plain_text import plain_error

# For models that fuse these without saying so.
USUAL_PARTS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
STACKED_GATE_UP = ["gate_up_proj", "w13"]

_USUAL_PROJECTIONS = {"down_proj": ["gate_proj", "up_proj"], "w2": ["w1", "w3"]}
_BLOCK = re.compile(r".*?\.\d+(?=\.)")  # a name up to its first number

Rename = Callable[[str], str | None]


def _find(name: str, on_disk: Mapping[str, str]) -> str | None:
    """The entry of this name or, where only the leading components differ, the one entry that ends alike."""
    if name in on_disk:
        return on_disk[name]
    parts = name.split(".")
    numbered = next((at for at, part in enumerate(parts) if part.isdecimal()), len(parts))
    for start in range(numbered):
        ending = "." + ".".join(parts[start:])
        if found := {stored for known, stored in on_disk.items() if f".{known}".endswith(ending)}:
            return found.pop() if len(found) == 1 else None
    return None


def parts_of(layer: str, fused: Mapping[str, list[str]]) -> list[str]:
    """The names of the modules that a linear layer may be made of. `fused` is vLLM's packed_modules_mapping."""
    leaf = layer.rpartition(".")[2]
    return [layer.removesuffix(leaf) + part for part in fused.get(leaf) or USUAL_PARTS.get(leaf, [leaf])]


class Lookup:
    """Where a layer's modules are found on disk, their headers give its scheme. Otherwise the config does."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        in_experts = {name for layer in checkpoint.experts.values() for names in layer.values() for name in names}
        self._dense = [name for name in checkpoint.modules if name not in in_experts]
        self._on_disk = {name: name for name in (*self._dense, *checkpoint.experts)}
        self._skipped = checkpoint.dialect.skipped
        self._renames: list[Rename] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_renames": []}  # a model's mapper may hold closures

    def rename(self, rename: Rename) -> None:
        """Learn a model's renaming of tensors. Old names stay, since nested models each bring their own."""

        def renamed(module: str) -> str:
            return (rename(f"{module}.weight") or module).removesuffix(".weight")

        self._renames.append(rename)
        self._on_disk |= {renamed(name): on_disk for name, on_disk in self._on_disk.items()}
        self._skipped = NameList([*self._skipped, *map(renamed, self._skipped)])

    def quantized_dense(self) -> list[str]:
        """The quantized modules on disk that are not experts."""
        return [name for name in self._dense if is_quantized(self.checkpoint.modules[name])]

    @property
    def has_renames(self) -> bool:
        return bool(self._renames)

    def renames_suffix(self, module: str, old: str, new: str) -> bool:
        """Whether the model gives this tensor of a module on disk the suffix `new`."""
        return any((rename(f"{module}.{old}") or "").endswith(f".{new}") for rename in self._renames)

    def modules(self, layer: str, fused: Mapping[str, list[str]]) -> list[str]:
        """The modules on disk that a linear layer is made of."""
        for find in (self._on_disk.get, lambda name: _find(name, self._on_disk)):
            for names in ([layer], parts_of(layer, fused)):
                if found := [module for module in map(find, names) if module in self.checkpoint.modules]:
                    return [module for module in found if module]
        return []

    def is_skipped(self, layer: str, parts: list[str], *, head: bool = False) -> bool:
        """Whether the config leaves a layer, or all its parts, plain: under their names on disk or in the model."""
        return any(
            all(name in self._skipped or self.checkpoint.is_left_plain(name, head=head) for name in names)
            for names in ([layer], parts)
        )

    def linear(self, layer: str, fused: Mapping[str, list[str]], *, head: bool = False) -> Scheme | None:
        checkpoint, parts = self.checkpoint, parts_of(layer, fused)
        if modules := self.modules(layer, fused):
            return common_scheme(layer, {module: checkpoint.stored(module) for module in modules})
        if self.is_skipped(layer, parts, head=head):
            return None
        return common_scheme(layer, {part: checkpoint.declared(part, head=head) for part in parts})

    def _block_of(self, layer: str) -> str | None:
        """The start of the names on disk of the decoder block that holds a layer."""
        pairs = ((_BLOCK.match(known), _BLOCK.match(stored)) for known, stored in self._on_disk.items())
        blocks = {known[0]: f"{stored[0]}." for known, stored in pairs if known and stored}
        return _find(block[0], blocks) if (block := _BLOCK.match(layer)) else None

    def experts_on_disk(self, layer: str) -> str | None:
        """The key of `Checkpoint.experts` for a layer: the one of its name, or else the only one in its block."""
        if (on_disk := _find(layer, self._on_disk)) in self.checkpoint.experts:
            return on_disk
        block = self._block_of(layer)
        found = [name for name in self.checkpoint.experts if block and name.startswith(block)]
        return found[0] if len(found) == 1 else None

    def has_plain_experts(self, layer: str) -> bool | None:
        """None if the headers do not tell. Stacks of experts under a model's own names are known by their shape."""
        modules = self.checkpoint.modules
        if on_disk := self.experts_on_disk(layer):
            names = [name for names in self.checkpoint.experts[on_disk].values() for name in names]
        else:
            block = self._block_of(layer)
            in_block = (name for name in self._dense if block and name.startswith(block) and "conv" not in name)
            names = [
                name for name in in_block if any(len(h.shape) == 3 and min(h.shape) > 1 for h in modules[name].values())
            ]
        if not names:
            return None
        has_codes = (header.dtype not in PLAIN_DTYPES for name in names for header in modules[name].values())
        return not (any(has_codes) or any(is_quantized(modules[name]) for name in names))

    def _projections(self, layer: str, first: list[str], second: str) -> tuple[str, list[str], str] | None:
        """A layer's name on disk, and the names there of the projections of its first matrix and of its second."""
        on_disk = self.experts_on_disk(layer)
        for down, others in ((second, first), *_USUAL_PROJECTIONS.items()):
            if on_disk and down in self.checkpoint.experts[on_disk]:
                return on_disk, others + STACKED_GATE_UP, down
        return None

    def first_projections(self, layer: str, first: list[str], second: str) -> list[list[str]]:
        """For each expert, the modules on disk that make up its first matrix. Empty if they are not found."""
        if (found := self._projections(layer, first, second)) is None:
            return []
        stored, by_expert = self.checkpoint.experts[found[0]], defaultdict(list)
        for module in (module for name in found[1] for module in stored.get(name, ())):
            by_expert[module.rpartition(".")[0]].append(module)
        return list(by_expert.values())

    def experts(self, layer: str, first: list[str], second: str) -> tuple[Scheme, Scheme] | None:
        """The schemes of a layer's two matrices, given the names of their projections."""
        if self.has_plain_experts(layer):
            return None
        if found := self._projections(layer, first, second):
            on_disk, firsts, down = found
            return _both(layer, *(self.checkpoint.stored_experts(on_disk, names) for names in (firsts, [down])))
        if self.is_skipped(layer, [f"{layer}.0.{name}" for name in (*first, second)]):
            return None
        declared = {name: self.checkpoint.declared(f"{layer}.0.{name}", expert=True) for name in (*first, second)}
        return _both(layer, common_scheme(layer, {name: declared[name] for name in first}), declared[second])


def _both(layer: str, w13: Scheme | None, w2: Scheme | None) -> tuple[Scheme, Scheme] | None:
    if w13 and w2:
        return w13, w2
    if w13 or w2:
        raise plain_error(f"{layer} has only one of its two matrices quantized; quantize both, or neither")
    return None
