"""`quant_method: "fp8"`: E4M3 weights per tensor or in blocks, in some releases with FP4 experts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.dialect import Dialect, supported
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.dialects.patterns import NameList
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.scheme import FP8_PER_TENSOR, MXFP4, NVFP4, SELF_EVIDENT, Scheme, fp8_blocks


class Fp8(Dialect):
    name = "FP8"
    methods: ClassVar[tuple[str, ...]] = ("fp8", "deepseek_v4_fp8")

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        if "e4m3" not in option(config, "fmt", str, "e4m3") or "fnuz" in option(config, "fmt", str, ""):
            options.refuse(f"FP8 weights of the fmt {config['fmt']!r}")
        self.skipped = NameList(options.names(config, "ignored_layers", "modules_to_not_convert"))
        activations = options.word(config, "activation_scheme", ("dynamic", "static", "none"), None)
        self._activations = {"declared": activations in ("dynamic", "static"), "static": activations == "static"}
        self._dense = FP8_PER_TENSOR
        if config.get("weight_block_size") is not None:
            # Despite their name, these scales multiply.
            self._dense = fp8_blocks(*options.block_size(config, "weight_block_size"), "weight_scale_inv")
        self._experts = self._deferred(self._expert_scheme, config, model)

    def _expert_scheme(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> Scheme:
        stored = option(model, "expert_dtype", str, "fp4" if model.get("model_type") == "deepseek_v4" else "fp8")
        for key in ("expert_dtype", "routed_experts_quant_method", "store_dtype", "moe_quant_algo"):
            stored = option(config, key, str, "").lower() or stored
        if stored not in ("fp8", "fp4", "mxfp4", "nvfp4"):
            raise Unsupported(f"experts stored as {stored!r}")
        if option(config, "mxfp4_block_size", int, 32) != 32:
            raise Unsupported(f"an mxfp4_block_size of {config['mxfp4_block_size']}")
        return {"fp8": self._dense, "nvfp4": NVFP4}.get(stored, MXFP4)

    def scheme(self, module: str, expert: bool) -> Scheme:
        return (supported(self._experts) if expert else self._dense).with_fp8_activations(**self._activations)

    def candidates(self, module: str, expert: bool) -> Iterator[Scheme]:
        schemes = [self.scheme(module, expert), self._dense, replace(self._dense, scales="weight_scale"), *SELF_EVIDENT]
        return (scheme.with_fp8_activations(**self._activations) for scheme in schemes)
