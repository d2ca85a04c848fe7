"""What `--quantization moe_quant` does as the engine's config is made, before any worker starts."""

from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform

from moe_quant_plugin import __version__
from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.chooser import Chooser
from moe_quant_plugin.layers.config import MoeQuantConfig, with_our_methods
from moe_quant_plugin.layers.features import conflicts
from moe_quant_plugin.layers.online.request import Request
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.layers.source import Source
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.dialects import mimo
from moe_quant_plugin.loading.errors import NotQuantized, Unsupported
from moe_quant_plugin.plain_text import plain, plain_error
from moe_quant_plugin.settings import NAME, read_settings

_logger = init_logger(f"vllm.{NAME}")  # vLLM shows only the loggers under its own name

# vLLM refuses a config for these keys, which only our own loader and kernels need to see.
_PLAIN_WORDS = {"desc_act": False, "sym": True, "actorder": None, "activation_scheme": "dynamic"}


def build_config(model_config: Any, load_config: Any, vllm_config: Any) -> Any:
    """The quantization config of a model or a draft. `vllm_config` is None if there is no engine in sight."""
    settings = read_settings(getattr(vllm_config, "additional_config", None))
    source = Source(model_config.model, model_config.revision)
    checkpoint = source.open(model_config.hf_config.to_dict(), load_config.load_format)
    # This process may not touch the GPU, so the card is the one that NVML reports.
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    policy = Policy(capability and capability.to_int(), model_config.dtype, settings)
    option, is_plain = model_config.quantization_config, isinstance(checkpoint.unsupported, NotQuantized)
    request = None if option is None else Request.from_option(option, checkpoint)
    schemes = checkpoint.sample_schemes() + (request.schemes if request else [])
    policy.admit(*schemes)

    unsupported = None if request and is_plain else checkpoint.unsupported
    whole = unsupported or (vllm_config and conflicts.of_all_layers(vllm_config, model_config))
    linear = vllm_config and conflicts.of_linear_layers(vllm_config)
    if settings.fallback == "never":
        if not (request and is_plain):
            checkpoint.require_support()
        if refusal := whole or linear or (vllm_config and conflicts.of_experts(vllm_config)):
            raise refusal
        if request and (refusal := _refusal_of(request, vllm_config)):
            raise refusal
    if whole:
        checkpoint.check_intact()
        return _step_aside(model_config, load_config, checkpoint, whole)

    if request and is_plain:
        native, vllm_refusal = request.config, None
    else:
        native, vllm_refusal = _native_config(model_config, load_config, checkpoint)
    config = with_our_methods(native, Chooser(checkpoint, source, vllm_refusal))
    if request and not is_plain:
        config.online_quantization_config = with_our_methods(request.config, config.chooser)  # type: ignore[assignment]
    if mimo.is_mimo(checkpoint.model) and not linear and getattr(native, "weight_block_size", None):
        # Given a block size, MiMo pads and requantizes its attention rows to suit vLLM's kernels.
        config.hidden_fields["weight_block_size"] = vars(config)["weight_block_size"]
        vars(config)["weight_block_size"] = None
    if schemes and not vllm_refusal and policy.prefers_vllm(schemes):
        model_config.quantization = native.get_name()  # vLLM keys fusions and exchanges for its kernels on this
    return config


def _refusal_of(request: Request, vllm_config: Any) -> Unsupported | None:
    is_known = vllm_config and request.names_weights
    return request.refusal or (conflicts.of_quantizing_on_load(vllm_config) if is_known else None)


def _step_aside(model_config: Any, load_config: Any, checkpoint: Checkpoint, cause: Unsupported) -> Any:
    """Leave the whole model to vLLM, exactly as if the flag had not been given."""
    try:
        stock = compat.without_flag(model_config, {} if checkpoint.is_plain else checkpoint.config)
        if checkpoint.is_plain:
            stock.quantization = None
        config = compat.checked_config(stock, load_config)
    except Exception as error:
        raise plain_error(f"{cause.reason}, and vLLM's own kernels cannot serve this checkpoint: {error}") from error
    if config is None and model_config.quantization_config is not None:
        stock.quantization = "online"
        config = compat.checked_config(stock, load_config)
    model_config.quantization = stock.quantization
    _logger.info("%s", plain(f"{NAME} {__version__}: every layer runs on vLLM's own kernels, since {cause.reason}"))
    return config


def _native_config(model_config: Any, load_config: Any, checkpoint: Checkpoint) -> tuple[Any, str | None]:
    """vLLM's config for the checkpoint and, if it is good only for loading, why vLLM's kernels refuse it."""
    try:
        return compat.checked_config(compat.without_flag(model_config, checkpoint.config), load_config), None
    except Exception as error:  # vLLM's configs raise errors of every kind
        refusal = str(error) or repr(error)
    # The first keeps static activation scales, which vLLM refuses only beside blocks.
    for words in (_PLAIN_WORDS | {"activation_scheme": "static"}, _PLAIN_WORDS):
        if words["activation_scheme"] == "static" != checkpoint.config.get("activation_scheme"):
            continue
        try:
            stock = compat.without_flag(model_config, words | _replaced(checkpoint.config, words))
            return compat.unchecked_config(stock, load_config), refusal
        except Exception as error:
            _logger.debug("vLLM makes no config for this checkpoint, so %s loads it alone: %r", NAME, error)
    return MoeQuantConfig(), refusal


def _replaced(config: dict[str, Any], words: dict[str, Any]) -> dict[str, Any]:
    nested = {key: _replaced(value, words) for key, value in config.items() if isinstance(value, dict)}
    return config | nested | {key: value for key, value in words.items() if key in config}
