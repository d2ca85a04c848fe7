"""NVIDIA ModelOpt's exports: FP8, MXFP8, NVFP4, and mixtures of those."""

from collections.abc import Iterator, Mapping
from typing import Any

from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.dialect import Dialect, supported
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.dialects.patterns import NameList
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.scheme import FP8_PER_CHANNEL, FP8_PER_TENSOR, MXFP8, NVFP4, Scheme, fp8_blocks

_ALGORITHMS = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "FP8": FP8_PER_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_PER_CHANNEL,
    "FP8_PB_WO": fp8_blocks(128, 128),
    "FP8_BLOCK_SCALES": fp8_blocks(128, 128, "weight_scale_inv"),
    "MXFP8": MXFP8,
}


def _parse(config: Mapping[str, Any]) -> Scheme:
    algorithm = option(config, "quant_algo", str, "none").upper()
    if encoding := config.get("weight_scale_encoding"):
        raise Unsupported(f"ModelOpt's weight_scale_encoding {encoding!r}")
    if algorithm not in _ALGORITHMS:
        raise Unsupported(f"ModelOpt's quant_algo {algorithm!r}")
    scheme = _ALGORITHMS[algorithm]
    if scheme.group_size and option(config, "group_size", int, scheme.group_size) != scheme.group_size:
        raise Unsupported(f"{algorithm} with a group_size of {config['group_size']}")
    declared = algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES", "MXFP8")
    return scheme.with_fp8_activations(declared=declared, static=algorithm == "FP8")


class ModelOpt(Dialect):
    name = "ModelOpt"
    methods = ("modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8", "modelopt_int8")
    side_file = "hf_quant_config.json"

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        config = {**option(config, "quantization", dict, {}), **config}  # the side file nests its keys
        self.skipped = NameList(options.names(config, "exclude_modules", "ignore"))
        mixed = option(config, "quant_algo", str, "").upper() == "MIXED_PRECISION"
        self._default = None if mixed else _parse(config)
        layers = option(config, "quantized_layers", dict) if mixed else {}
        self._layers = {name: self._deferred(_parse, option(layers, name, dict)) for name in layers}

    def scheme(self, module: str, expert: bool) -> Scheme | None:
        while module and module not in self._layers:
            module = module.rpartition(".")[0]
        return supported(self._layers.get(module, self._default))

    def candidates(self, module: str, expert: bool) -> Iterator[Scheme]:
        return filter(None, (self.scheme(module, expert), *_ALGORITHMS.values()))

    def quantizes_head(self, module: str) -> bool:
        return module in self._layers
