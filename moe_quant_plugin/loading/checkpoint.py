"""How each module of a checkpoint is stored. The tensors' headers decide, and the config where there are none."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from moe_quant_plugin.loading.dialects import mimo
from moe_quant_plugin.loading.dialects.detect import SideFiles, detect_dialect
from moe_quant_plugin.loading.headers import DAMAGED, PLAIN_DTYPES, Header, Module, read_headers, read_json, split_name
from moe_quant_plugin.loading.scheme import KV_SCALES, Scheme
from moe_quant_plugin.plain_text import plain_error

ROUTERS = ("gate", "router", "shared_expert_gate")

_EXPERT = re.compile(r"(.*\bexperts)\.(?:\d+\.)?(\w+)")
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_SIGNS_OF_CODES = ("qweight", "qzeros", "weight_packed", "blocks", *_WEIGHT_SCALES)


def loaded_suffix(suffix: str, module: Module) -> str:
    """The suffix that a tensor has once vLLM has read it: DeepSeek-V4's `scale` takes the usual names."""
    if suffix != "scale" or "weight" not in module or module["weight"].dtype in PLAIN_DTYPES:
        return suffix
    return "weight_scale_inv" if module["weight"].dtype == torch.float8_e4m3fn else "weight_scale"


def _is_quantized(module: Module) -> bool:
    has_codes = "weight" in module and module["weight"].dtype not in PLAIN_DTYPES
    return has_codes or any(suffix in module for suffix in _SIGNS_OF_CODES)


def common_scheme(layer: str, parts: Mapping[str, Scheme | None]) -> Scheme | None:
    """The scheme of modules that are computed as one matrix."""
    (first, scheme), *others = parts.items()
    for name, other in others:
        if other != scheme:
            raise plain_error(
                f"{layer} computes {first} and {name} as one matrix, but they are stored differently "
                f"({scheme or 'not quantized'}; {other or 'not quantized'}). "
                "Download the checkpoint again if it is damaged, or quantize these modules alike"
            )
    return scheme


class Checkpoint:
    """Modules go by their names on disk.

    Attributes:
        model: The content of config.json.
        modules: Each module's tensors. Empty for a bare config, or for files other than safetensors.
        experts: The modules of each layer of routed experts, by the layer's name and the projection's.
    """

    def __init__(self, model: Mapping[str, Any], side_files: SideFiles, headers: Mapping[str, Header]) -> None:
        self.model, self.dialect = model, detect_dialect(model, side_files)
        self.modules: dict[str, Module] = {}
        self.experts: dict[str, dict[str, list[str]]] = {}
        grouped: dict[str, Module] = defaultdict(dict)
        for name, header in headers.items():
            module, suffix = split_name(name)
            grouped[module][suffix] = header
        for module, tensors in grouped.items():
            self.modules[module] = {loaded_suffix(suffix, tensors): header for suffix, header in tensors.items()}
            if expert := _EXPERT.fullmatch(module):
                self.experts.setdefault(expert[1], {}).setdefault(expert[2], []).append(module)
        if self.modules and not any(map(_is_quantized, self.modules.values())):
            raise plain_error(
                f"the config says {self.dialect.name}, but the checkpoint's tensors are not quantized; "
                "remove quantization_config from config.json and serve it without --quantization moe_quant"
            )

    @classmethod
    def from_folder(cls, folder: Path) -> "Checkpoint":
        model = read_json(folder / "config.json")
        if model is None:
            raise plain_error(f"{folder} has no config.json; name the folder of a checkpoint")
        return cls(model, lambda name: read_json(folder / name), read_headers(folder))

    @property
    def has_kv_scales(self) -> bool:
        return any(
            name.endswith(("k_cache", "v_cache")) or not module.keys().isdisjoint(KV_SCALES)
            for name, module in self.modules.items()
        )

    def declared(self, module: str, *, expert: bool = False, head: bool = False) -> Scheme | None:
        """What the config says of a module. Tools leave routers and the head plain without listing them."""
        if module in self.dialect.skipped or module.rpartition(".")[2] in ROUTERS:
            return None
        return None if head and not self.dialect.quantizes_head(module) else self.dialect.scheme(module, expert)

    def stored(self, name: str) -> Scheme | None:
        """The scheme that one of `modules` has on disk; None if it is not quantized."""
        module, expert = self.modules[name], _EXPERT.fullmatch(name)
        if not _is_quantized(module):
            return None
        candidates = iter(self.dialect.candidates(name, expert is not None))
        if expert and name == f"{expert[1]}.{expert[2]}":
            # Each model's loader takes stacked experts apart in its own way. They are checked as they arrive.
            return next(candidates, None)
        nearest: list[str] = []
        for scheme in candidates:
            faults = scheme.misfits(mimo.as_one_grid(self.model, name, scheme, module))
            if not faults:
                dtype = module[scheme.scales].dtype
                return replace(scheme, scale_dtype=dtype if isinstance(dtype, torch.dtype) else None)
            if not nearest or len(faults) < len(nearest):
                nearest = faults
        cause = nearest[0] if nearest else "weight is quantized, but the config gives no scheme"
        raise plain_error(f"{name}.{cause}; {DAMAGED}")

    def stored_experts(self, layer: str, projections: list[str]) -> Scheme | None:
        """The one scheme that these projections have in all of a layer's experts."""
        unlike: dict[frozenset, str] = {}
        for projection in projections:
            for name in self.experts[layer].get(projection, ()):
                unlike.setdefault(frozenset(self.modules[name].items()), name)
        if not unlike:
            raise plain_error(f"{layer} has no tensors for {' or '.join(projections)}; {DAMAGED}")
        return common_scheme(layer, {name: self.stored(name) for name in unlike.values()})
