"""What `--quantization-config` asks for each layer. Loading and `moe-quant inspect` both ask here."""

import json
from typing import Any

from pydantic import ValidationError
from vllm.config.quantization import QuantizationConfigArgs, quant_key_name
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from moe_quant_plugin.layers.features.conflicts import Conflict
from moe_quant_plugin.layers.online import compat
from moe_quant_plugin.layers.online.forms import FORMS
from moe_quant_plugin.layers.online.order import Order
from moe_quant_plugin.layers.policy import is_read_by_attention
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.errors import NotQuantized
from moe_quant_plugin.loading.lookup import USUAL_PARTS
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.plain_text import plain_error

OPTION = "--quantization-config"
_EXAMPLE = '{"linear": "fp8_per_block", "moe": "fp8_per_block"}'
_AGAIN = f"quantizing a quantized layer again ({OPTION} selects it, and its ignore list can spare it)"
_CLASSES = {"linear": LinearBase, "head": ParallelLMHead, "tied head": ParallelLMHead, "MoE": RoutedExperts}


def _refusal(spec: Any, *, quantizes: bool) -> Conflict | None:
    if quantizes and spec.weight not in FORMS:
        return Conflict(f"{quant_key_name(spec.weight)} weights ({OPTION})")
    if quantizes and spec.hadamard_size is not None:
        return Conflict(f"a Hadamard rotation ({OPTION})")
    if spec.activation is not None:  # ours choose for each call whether to quantize activations, and how
        return Conflict(f"a fixed format of activations ({quant_key_name(spec.activation)} in {OPTION})")
    return None


class Request:
    """vLLM matches the patterns, and says which forms each kind of layer may have."""

    def __init__(self, config: Any) -> None:
        """`config` is vLLM's OnlineQuantizationConfig."""
        self.config, self._specs = config, compat.written_specs(config.args)

    @classmethod
    def from_option(cls, value: Any, checkpoint: Checkpoint) -> "Request":
        """`value` is the option's JSON object, or what vLLM has made of it."""
        try:
            request = cls(
                OnlineQuantizationConfig(QuantizationConfigArgs(**value) if isinstance(value, dict) else value)
            )
        except (TypeError, ValueError) as error:
            first = error.errors()[0] if isinstance(error, ValidationError) else None
            cause = ": ".join([*map(str, first["loc"]), first["msg"]]) if first else str(error)
            raise plain_error(f"{OPTION}: {cause.rstrip('.')}. Write it like {_EXAMPLE}") from None
        is_plain = isinstance(checkpoint.unsupported, NotQuantized)
        if is_plain and any("weight" not in spec.fields_set for spec in request._specs):
            raise ValueError(
                f"{OPTION} has an entry with no weight format, and this checkpoint is not quantized; "
                f"write it like {_EXAMPLE}"
            )
        return request

    @classmethod
    def from_json(cls, text: str, checkpoint: Checkpoint) -> "Request":
        """For the command line, where no model tells which modules it fuses."""
        try:
            value = json.loads(text)
        except ValueError:
            value = None
        if not isinstance(value, dict):
            raise ValueError(f"{OPTION} must be a JSON object, such as {_EXAMPLE}")
        request = cls.from_option(value, checkpoint)
        request.config.packed_modules_mapping = USUAL_PARTS
        return request

    @classmethod
    def within(cls, config: Any) -> "Request | None":
        """That of a model's quantization config: the online one itself, or a checkpoint's which carries it."""
        online = config if isinstance(config, OnlineQuantizationConfig) else config.online_quantization_config
        return None if online is None else cls(online)

    @property
    def names_weights(self) -> bool:
        return any(spec.weight is not None for spec in self._specs)

    @property
    def schemes(self) -> list[Scheme]:
        """Those that it names, as far as our kernels have them."""
        return [FORMS[spec.weight].scheme for spec in self._specs if spec.weight in FORMS]

    @property
    def refusal(self) -> Conflict | None:
        """Why some layers would need vLLM's kernels, as far as that shows before any is built."""
        return next(filter(None, (_refusal(spec, quantizes=spec.weight is not None) for spec in self._specs)), None)

    def order(self, kind: str, name: str) -> Order:
        """`kind` is "linear", "head", "tied head" or "MoE", and `name` the layer's in vLLM."""
        try:
            spec, entry = compat.target_of(self.config, _CLASSES[kind], "moe" if kind == "MoE" else "linear", name)
        except (NotImplementedError, ValueError) as error:
            raise plain_error(f"{name}: vLLM refuses {OPTION} here, so change that: {error}") from None
        if spec is None:
            return Order()
        refusal = _refusal(spec, quantizes=entry is not None)
        if entry and kind == "tied head":
            refusal = refusal or Conflict(f"quantizing a head that is tied to the embedding ({OPTION} selects it)")
        if entry and is_read_by_attention(name):
            refusal = refusal or Conflict(f"quantizing a weight that vLLM's attention reads ({OPTION} selects it)")
        return Order(
            log_entry=entry,
            form=FORMS.get(spec.weight) if entry else None,
            keeps_16_bits="activation" in spec.fields_set and spec.activation is None,
            refusal=refusal,
            refusal_of_codes=Conflict(_AGAIN) if entry else refusal,
        )
