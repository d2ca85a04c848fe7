"""Finding a checkpoint's quantization config, and the dialect that it is in."""

from collections.abc import Callable, Mapping
from typing import Any

from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.auto_round import AutoRound
from moe_quant_plugin.loading.dialects.awq import Awq
from moe_quant_plugin.loading.dialects.compressed_tensors import CompressedTensors
from moe_quant_plugin.loading.dialects.dialect import Dialect
from moe_quant_plugin.loading.dialects.fp8 import Fp8
from moe_quant_plugin.loading.dialects.gptq import Gptq
from moe_quant_plugin.loading.dialects.modelopt import ModelOpt
from moe_quant_plugin.loading.dialects.mxfp4 import Mxfp4
from moe_quant_plugin.loading.dialects.options import option

DIALECTS: tuple[type[Dialect], ...] = (Gptq, Awq, AutoRound, CompressedTensors, Fp8, ModelOpt, Mxfp4)

SideFiles = Callable[[str], Mapping[str, Any] | None]  # a JSON file beside config.json, if it exists


def _named_dialect(config: Mapping[str, Any]) -> type[Dialect] | None:
    method = option(config, "quant_method", str, "").lower()
    if not method:
        return ModelOpt if "quant_algo" in config or "quantization" in config else None
    for dialect in DIALECTS:
        if method in dialect.methods:
            return dialect
    options.refuse(f"the quant_method {method!r}")


def detect_dialect(model: Mapping[str, Any], side_files: SideFiles) -> Dialect:
    """The dialect of the model with this config.json. A side file fills in what that leaves out."""
    text = option(model, "text_config", dict, {})
    places = ((model, "quantization_config"), (text, "quantization_config"), (model, "compression_config"))
    config: dict[str, Any] = next(filter(None, (option(holder, key, dict, None) for holder, key in places)), {})
    named = _named_dialect(config)
    for dialect in [named] if named else DIALECTS:
        side = side_files(dialect.side_file) if dialect.side_file else None
        if named or side:
            merged = {**(side or {}), **config}
            return (named or _named_dialect(merged) or dialect)(merged, {**text, **model})
    if config:
        raise ValueError("the quantization config names no quant_method; add that key to config.json")
    raise ValueError(
        "this checkpoint is not quantized: its config.json has no quantization_config. "
        "Serve it without --quantization moe_quant, or use a quantized release of the model"
    )
