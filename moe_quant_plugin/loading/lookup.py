"""From the names of vLLM's layers to the checkpoint's modules and their schemes."""

from collections.abc import Callable, Mapping

from moe_quant_plugin.loading.checkpoint import Checkpoint, common_scheme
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
GRANITE_STACKS = ["input_linear", "output_linear"]  # On disk they stand in the place of `experts`.


class Lookup:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        in_experts = {name for layer in checkpoint.experts.values() for names in layer.values() for name in names}
        self._on_disk = {name: name for name in (*checkpoint.modules, *checkpoint.experts) if name not in in_experts}

    def rename(self, rename: Callable[[str], str | None]) -> None:
        """Learn a model's renaming of tensors. Old names stay, since nested models each bring their own."""
        for name, on_disk in list(self._on_disk.items()):
            if renamed := rename(f"{name}.weight"):
                self._on_disk[renamed.removesuffix(".weight")] = on_disk

    def _find(self, name: str) -> str | None:
        """The module of this name or, where only the leading components differ, the one module that ends alike."""
        if name in self._on_disk:
            return self._on_disk[name]
        parts = name.split(".")
        numbered = next((at for at, part in enumerate(parts) if part.isdecimal()), len(parts))
        for start in range(numbered):
            ending = "." + ".".join(parts[start:])
            if found := {on_disk for known, on_disk in self._on_disk.items() if f".{known}".endswith(ending)}:
                return found.pop() if len(found) == 1 else None
        return None

    def modules(self, layer: str, fused: Mapping[str, list[str]]) -> list[str]:
        """The modules on disk that a linear layer is made of."""
        for find in (self._on_disk.get, self._find):
            for names in ([layer], self._parts(layer, fused)):
                if found := [module for module in map(find, names) if module in self.checkpoint.modules]:
                    return [module for module in found if module]
        return []

    @staticmethod
    def _parts(layer: str, fused: Mapping[str, list[str]]) -> list[str]:
        leaf = layer.rpartition(".")[2]
        return [layer.removesuffix(leaf) + part for part in fused.get(leaf) or USUAL_PARTS.get(leaf, [leaf])]

    def linear(self, layer: str, fused: Mapping[str, list[str]], *, head: bool = False) -> Scheme | None:
        checkpoint = self.checkpoint
        if modules := self.modules(layer, fused):
            return common_scheme(layer, {module: checkpoint.stored(module) for module in modules})
        if layer in checkpoint.dialect.skipped:
            return None
        return common_scheme(layer, {part: checkpoint.declared(part, head=head) for part in self._parts(layer, fused)})

    def _has_plain_stacks(self, layer: str) -> bool:
        stacks = [self._find(layer.removesuffix("experts") + name) for name in GRANITE_STACKS]
        tensors = [self.checkpoint.modules.get(stack or "", {}) for stack in stacks]
        return all(stack.keys() == {"weight"} and stack["weight"].dtype in PLAIN_DTYPES for stack in tensors)

    def experts(self, layer: str, first: list[str], second: str) -> tuple[Scheme, Scheme] | None:
        """The schemes of a layer's two matrices, given the names of their projections."""
        checkpoint, on_disk = self.checkpoint, self._find(layer)
        stored = checkpoint.experts.get(on_disk or "", {})
        if on_disk and second in stored:
            w13 = checkpoint.stored_experts(on_disk, first + STACKED_GATE_UP)
            w2 = checkpoint.stored_experts(on_disk, [second])
        elif self._has_plain_stacks(layer):
            return None
        else:
            declared = {name: checkpoint.declared(f"{layer}.0.{name}", expert=True) for name in (*first, second)}
            w13, w2 = common_scheme(layer, {name: declared[name] for name in first}), declared[second]
        if w13 and w2:
            return w13, w2
        if w13 or w2:
            raise plain_error(f"{layer} has only one of its two matrices quantized; quantize both, or neither")
        return None
