"""The few stored values that decide who serves a layer, read before the layer is built."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.scheme import Scheme


class ReadAhead:
    def __init__(self, files: Callable[[], Sequence[Path]]) -> None:
        """`files` gives the checkpoint's safetensors files, and is not called until a value is needed."""
        self._files = files

    @cached_property
    def _holders(self) -> dict[str, safe_open]:
        opened = [safe_open(path, "pt") for path in self._files()]
        return {name: file for file in opened for name in file.keys()}  # noqa: SIM118

    def _read(self, name: str) -> Tensor | None:
        return self._holders[name].get_tensor(name) if name in self._holders else None

    def is_reordered(self, module: str, scheme: Scheme) -> bool:
        """Whether a module's group index is in activation order."""
        index = self._read(f"{module}.{scheme.group_index}") if scheme.group_index and scheme.group_size else None
        return index is not None and not is_in_order(index, scheme)

    def share_scales(self, fused: Sequence[Sequence[str]], scheme: Scheme, checkpoint: Checkpoint) -> bool:
        """Whether the modules of each fused matrix are known to have one and the same per-tensor or global scale."""
        for modules in fused:
            if len(modules) == 1:  # fused on disk too. A stack of experts may still have a scale for each half.
                scales = [h for suffix, h in checkpoint.modules[modules[0]].items() if "scale" in suffix]
                if modules[0].endswith(".experts.gate_up_proj") and any(h.shape[1:] == (2,) for h in scales):
                    return False
                continue
            values = [self._read(f"{module}.{scheme.global_scale or scheme.scales}") for module in modules]
            if len({None if value is None else float(value) for value in values}) > 1 or values[0] is None:
                return False
        return True

    def close(self) -> None:
        vars(self).pop("_holders", None)


def is_in_order(index: Tensor, scheme: Scheme) -> bool:
    """Whether a whole group index says only what the group size does."""
    columns = torch.arange(index.shape[-1], device=index.device)
    return bool((index == columns // (scheme.group_size or len(columns))).all())
