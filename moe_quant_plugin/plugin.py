"""The entry point that vLLM calls in each of its processes, with or without `--quantization moe_quant`.

An exception here would stop vLLM for those who never use the flag, so none gets out, on any release of vLLM.
"""

import logging
import os
import re
import sys
from typing import Any, NoReturn

from moe_quant_plugin.settings import NAME

TESTED_VLLM = ("0.35",)  # pyproject.toml has the same bounds
OVERRIDE = "MOE_QUANT_ALLOW_UNTESTED_VLLM"
VLLM_REQUIREMENT = f"vllm=={TESTED_VLLM[-1]}.*"

_logger = logging.getLogger(f"vllm.{NAME}")  # vLLM shows only the loggers under its own name


def why_untested(version: str) -> str | None:
    """None for a release of vLLM that the tests pass on."""
    if (series := re.match(r"[0-9]+\.[0-9]+", version)) and series[0] in TESTED_VLLM:
        return None
    return (
        f"{NAME} is tested with vLLM {' and '.join(TESTED_VLLM)}, and this is vLLM {version}. "
        f"Run pip install '{VLLM_REQUIREMENT}', or set {OVERRIDE}=1 to try this release anyway."
    )


def register() -> None:
    """Make the name known. This loads no kernels and is safe to repeat."""
    import vllm

    version = str(getattr(vllm, "__version__", "unknown"))
    refusal = None if os.environ.get(OVERRIDE) == "1" else why_untested(version)
    if refusal is None:
        try:
            from moe_quant_plugin.layers import compat
            from moe_quant_plugin.layers.config import MoeQuantConfig

            compat.hook_config(_build_config)
            return _register(MoeQuantConfig)
        except Exception as error:
            refusal = f"{NAME} does not work with vLLM {version} ({error!r}). Run pip install '{VLLM_REQUIREMENT}'."
    try:
        _register(_refusing_config(refusal))
    except Exception:  # vLLM will call the name unknown, so this is the only place to say why
        has_flag = any(argument.rpartition("=")[2] == NAME for argument in sys.argv)
        _logger.log(logging.ERROR if has_flag else logging.DEBUG, "%s", refusal)


def _build_config(*arguments: Any) -> Any:
    from moe_quant_plugin.layers.startup import build_config

    return build_config(*arguments)


def _register(config: type) -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    register_quantization_config(NAME)(config)


def _refusing_config(message: str) -> type:
    """A config that assumes as little of vLLM as it can, and raises as soon as it is chosen."""
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(message)

    def override(*arguments: Any, **named: Any) -> None:
        """vLLM asks this about every quantized checkpoint, and passes the flag's value among other things."""
        if any(isinstance(value, str) and value == NAME for value in (*arguments, *named.values())):
            refuse()

    methods = dict.fromkeys(("__new__", "from_config", "get_config_filenames"), staticmethod(refuse))
    return type(
        "UntestedVllm", (QuantizationConfig,), {**methods, "override_quantization_method": staticmethod(override)}
    )
