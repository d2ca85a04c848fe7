"""Finding a checkpoint's quantization config, and the dialect that it is in."""

from collections.abc import Callable, Mapping
from typing import Any

from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.auto_round import AutoRound
from moe_quant_plugin.loading.dialects.awq import Awq
from moe_quant_plugin.loading.dialects.compressed_tensors import CompressedTensors
from moe_quant_plugin.loading.dialects.dialect import Dialect, Foreign
from moe_quant_plugin.loading.dialects.fp8 import Fp8
from moe_quant_plugin.loading.dialects.gptq import Gptq
from moe_quant_plugin.loading.dialects.modelopt import ModelOpt
from moe_quant_plugin.loading.dialects.mxfp4 import Mxfp4
from moe_quant_plugin.loading.dialects.mxfp8 import Mxfp8
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.dialects.w4afp8 import W4afp8
from moe_quant_plugin.loading.errors import NotQuantized, Unsupported
from moe_quant_plugin.plain_text import abridged

DIALECTS: tuple[type[Dialect], ...] = (Gptq, Awq, AutoRound, CompressedTensors, Fp8, ModelOpt, Mxfp4, Mxfp8, W4afp8)

SideFiles = Callable[[str], Mapping[str, Any] | None]  # a JSON file beside config.json, if it exists


def _named_dialect(config: Mapping[str, Any]) -> type[Dialect] | None:
    if method := option(config, "quant_method", str, "").lower():
        return next((dialect for dialect in DIALECTS if method in dialect.methods), None)
    return ModelOpt if "quant_algo" in config or "quantization" in config else None


def find_config(model: Mapping[str, Any], side_files: SideFiles) -> dict[str, Any]:
    """The quantization config of the model with this config.json, with its words in lower case. Empty if it has none.

    A side file fills in what config.json leaves out.
    """
    text = option(model, "text_config", dict, {})
    places = ((model, "quantization_config"), (text, "quantization_config"), (model, "compression_config"))
    config: dict[str, Any] = next(filter(None, (option(holder, key, dict, None) for holder, key in places)), {})
    named = _named_dialect(config)
    for dialect in [named] if named else [] if config.get("quant_method") else DIALECTS:
        side = side_files(dialect.side_file) if dialect.side_file else None
        if named or side:
            config = {**(side or {}), **config}
            config["quant_method"] = config.get("quant_method") or (_named_dialect(config) or dialect).methods[0]
            break
    options.lower_words(config)
    return config


def detect_dialect(config: Mapping[str, Any], model: Mapping[str, Any]) -> Dialect:
    """`config` is what `find_config` gave for `model`."""
    if not config:
        return Foreign("unquantized", NotQuantized("its config.json has no quantization_config"))
    if not (method := option(config, "quant_method", str, "")):
        raise ValueError("the quantization config names no quant_method; add that key to config.json")
    if (dialect := _named_dialect(config)) is None:
        return Foreign(abridged(method), Unsupported(f"the quant_method {method!r}"))
    try:
        return dialect(config, {**option(model, "text_config", dict, {}), **model})
    except Unsupported as refusal:
        return Foreign(dialect.name, refusal)
