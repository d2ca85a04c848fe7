"""How each module of a checkpoint is stored. The tensors' headers decide, and the config where there are none."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from moe_quant_plugin.loading.dialects import mimo
from moe_quant_plugin.loading.dialects.detect import SideFiles, detect_dialect, find_config
from moe_quant_plugin.loading.dialects.dialect import Foreign
from moe_quant_plugin.loading.errors import DAMAGED, NOT_UNDERSTOOD, NotQuantized, Unsupported
from moe_quant_plugin.loading.files import read_json, weight_files
from moe_quant_plugin.loading.headers import PLAIN_DTYPES, Header, Module, read_headers, split_name
from moe_quant_plugin.loading.scheme import INPUT_SCALES, KV_SCALES, SELF_EVIDENT, Scheme, TensorKind
from moe_quant_plugin.plain_text import plain_error

ROUTERS = ("gate", "router", "shared_expert_gate")

_EXPERT = re.compile(r"(.*\bexperts)\.(?:\d+\.)?(\w+)")
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_SIGNS_OF_CODES = ("qweight", "qzeros", "weight_packed", "blocks", *_WEIGHT_SCALES)
_CODES = ("weight", "packed")  # suffixes that mean codes unless the tensor is of a plain dtype
_BLOCK = re.compile(r"\blayers\.(\d{1,9})\.")


def loaded_suffix(suffix: str, module: Module) -> str:
    """The suffix that a tensor has once vLLM has read it: DeepSeek-V4's `scale` takes the usual names."""
    if suffix != "scale" or "weight" not in module or module["weight"].dtype in PLAIN_DTYPES:
        return suffix
    return "weight_scale_inv" if module["weight"].dtype == torch.float8_e4m3fn else "weight_scale"


def is_quantized(module: Module) -> bool:
    has_codes = any(suffix in module and module[suffix].dtype not in PLAIN_DTYPES for suffix in _CODES)
    return has_codes or any(suffix in module for suffix in _SIGNS_OF_CODES)


def common_scheme(layer: str, parts: Mapping[str, Scheme | None]) -> Scheme | None:
    """The scheme of modules that are computed as one matrix."""
    (first, scheme), *others = parts.items()
    for name, other in others:
        if other != scheme:
            raise plain_error(
                f"{layer} computes {first} and {name} as one matrix, but they are stored differently "
                f"({scheme or 'not quantized'}; {other or 'not quantized'}). "
                "Quantize these modules alike"
            )
    return scheme


def _despite_faults(name: str, module: Module, scheme: Scheme, faults: list[str]) -> Scheme:
    """Settle a module that fits no scheme, given the nearest one and its `misfits`."""
    missing, unknown = scheme.missing(module), scheme.unknown(module)
    if len(faults) == len(missing) + len(unknown):
        if not unknown:
            raise plain_error(f"{name}.{faults[0]}; {DAMAGED}")
        if missing and scheme.codes in module:
            return scheme  # the model may rename these tensors as it loads, and the load proves that they arrived
        # vLLM drops these two without a word, and would then compute with other weights.
        if not any("zero" in suffix or "g_idx" in suffix for suffix in unknown):
            raise Unsupported(f"{scheme} with a tensor called {unknown[0]}")
    if scales := module.get(scheme.scales):
        usual = scales._replace(dtype=scheme.dtypes(TensorKind.SCALES)[0])
        if scales.dtype in PLAIN_DTYPES and not scheme.misfits(module | {scheme.scales: usual}):
            raise Unsupported(f"{scheme} with scales of {scales.dtype}")
    raise plain_error(f"{name}.{faults[0]}; {NOT_UNDERSTOOD}")


class Checkpoint:
    """Modules go by their names on disk.

    Attributes:
        model: The content of config.json.
        config: Its quantization config, completed from the tool's side file.
        modules: Each module's tensors. Empty for a bare config, or for files other than safetensors.
        experts: The modules of each layer of routed experts, by the layer's name and the projection's.
    """

    def __init__(self, model: Mapping[str, Any], side_files: SideFiles, headers: Mapping[str, Header]) -> None:
        self.model, self.config = model, find_config(model, side_files)
        self.dialect = detect_dialect(self.config, model)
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
        for projections in self.experts.values():  # W4AFP8 has activation scales under other names than its weights
            for name, modules in list(projections.items()):
                if len(projections) > 1 and all(self.modules[one].keys() <= {*INPUT_SCALES} for one in modules):
                    del projections[name]
        # Some models keep codes under names of their own, so any matrix of a narrow or an unknown dtype counts.
        has_codes = (len(h.shape) > 1 and h.dtype not in (*PLAIN_DTYPES, torch.int64) for h in headers.values())
        self.is_plain = bool(headers) and not (any(has_codes) or any(map(is_quantized, self.modules.values())))

    @classmethod
    def from_folder(cls, folder: Path) -> "Checkpoint":
        if folder.is_file():
            raise plain_error(f"{folder} is a file; name the checkpoint's folder, {folder.parent}")
        model = read_json(folder / "config.json")
        if model is None:
            raise plain_error(f"{folder} has no config.json; name the folder of a checkpoint")
        return cls(model, lambda name: read_json(folder / name), read_headers(weight_files(folder)))

    @property
    def unsupported(self) -> Unsupported | None:
        """Why our kernels can serve no layer at all, if so."""
        if isinstance(self.dialect, Foreign):
            return self.dialect.lacking
        if self.is_plain:
            return NotQuantized(f"the config says {self.dialect.name}, but its tensors are not quantized")
        return None

    def require_support(self) -> None:
        """Raise Unsupported if a module that the main model loads has a scheme that our kernels lack."""
        if self.unsupported:
            raise self.unsupported
        for error in self._faults():
            if isinstance(error, Unsupported):
                raise error

    def check_intact(self) -> None:
        """Raise if a module that the main model loads lacks a tensor. vLLM's own methods would not notice."""
        for error in self._faults():
            if str(error).endswith(DAMAGED):
                raise error

    def _faults(self) -> Iterator[ValueError]:
        """What `stored` raises for the main model's modules. Experts that look alike are asked about once a layer."""
        samples: dict[Any, str] = {}
        for name, module in self.modules.items():
            expert = _EXPERT.fullmatch(name)
            samples.setdefault((expert.groups(), *module.items()) if expert else name, name)
        for name in itertools.filterfalse(self.is_draft, samples.values()):
            try:
                self.stored(name)
            except ValueError as error:
                yield error

    def sample_schemes(self) -> list[Scheme]:
        """What the config says of a typical linear layer and a typical expert, as far as we support it."""
        schemes: list[Scheme] = []
        for name, expert in (
            ("model.layers.0.self_attn.o_proj", False),
            ("model.layers.0.mlp.experts.0.down_proj", True),
        ):
            with contextlib.suppress(Unsupported):
                schemes += itertools.islice(self.dialect.candidates(name, expert), 1)
        return schemes

    def is_draft(self, module: str) -> bool:
        """Whether a module is for multi-token prediction, and so is loaded only for speculative decoding."""
        text, block = self.model.get("text_config"), _BLOCK.search(module)
        blocks = (text if isinstance(text, dict) else self.model).get("num_hidden_layers")
        is_past_the_end = block is not None and type(blocks) is int and 0 < blocks <= int(block[1])
        return "mtp" in module.split(".") or (is_past_the_end and not re.search("vis|audio", module))

    @property
    def has_kv_scales(self) -> bool:
        return any(
            name.endswith(("k_cache", "v_cache")) or not module.keys().isdisjoint(KV_SCALES)
            for name, module in self.modules.items()
        )

    def is_left_plain(self, module: str, *, head: bool = False) -> bool:
        """Whether the config skips a module. Tools leave routers and the head plain without listing them."""
        is_unlisted = module.rpartition(".")[2] in ROUTERS or (head and not self.dialect.quantizes_head(module))
        return self.is_plain or is_unlisted or module in self.dialect.skipped

    def declared(self, module: str, *, expert: bool = False, head: bool = False) -> Scheme | None:
        """What the config says of a module."""
        return None if self.is_left_plain(module, head=head) else self.dialect.scheme(module, expert)

    def stored(self, name: str) -> Scheme | None:
        """The scheme that one of `modules` has on disk; None if it is not quantized."""
        module, expert = self.modules[name], _EXPERT.fullmatch(name)
        if not is_quantized(module):
            return None
        candidates = itertools.chain(self.dialect.candidates(name, expert is not None), SELF_EVIDENT)
        if expert and name == f"{expert[1]}.{expert[2]}":
            # Each model's loader takes stacked experts apart in its own way. They are checked as they arrive.
            return next(candidates)
        misfits = []
        for scheme in candidates:
            faults = scheme.misfits(mimo.as_one_grid(self.model, name, scheme, module))
            if not faults:
                dtype = module[scheme.scales].dtype
                return replace(scheme, scale_dtype=dtype if isinstance(dtype, torch.dtype) else None)
            misfits.append((scheme, faults))
        if self.dialect.lacking and not self.dialect.scheme(name, expert is not None):
            raise self.dialect.lacking
        nearest = min(misfits, key=lambda misfit: (misfit[0].codes not in module, len(misfit[1])))
        return _despite_faults(name, module, *nearest)

    def stored_experts(self, layer: str, projections: list[str]) -> Scheme | None:
        """The one scheme that these projections have in all of a layer's experts."""
        unlike: dict[frozenset, str] = {}
        for projection in projections:
            for name in self.experts[layer].get(projection, ()):
                unlike.setdefault(frozenset(self.modules[name].items()), name)
        if not unlike:
            raise plain_error(f"{layer} has no tensors for {' or '.join(projections)}; {NOT_UNDERSTOOD}")
        return common_scheme(layer, {name: self.stored(name) for name in unlike.values()})
