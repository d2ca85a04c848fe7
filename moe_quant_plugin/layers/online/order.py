"""What `--quantization-config` asks for one layer. This needs no vLLM, so that `moe-quant inspect` need not."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.loading.errors import Unsupported

if TYPE_CHECKING:
    from moe_quant_plugin.layers.online.forms import Form


class Order(NamedTuple):
    """By default, nothing.

    Attributes:
        log_entry: For vLLM's log, if the layer's weights are to be quantized.
        form: What to, unless our kernels lack it.
        keeps_16_bits: It says `"activation": null`.
        refusal: Why the layer needs vLLM's kernels, if it is to be quantized and the checkpoint has it plain.
        refusal_of_codes: Why it does if the checkpoint has it quantized. We never change codes.
    """

    log_entry: tuple[str, str, str | None] | None = None
    form: "Form | None" = None
    keeps_16_bits: bool = False
    refusal: Unsupported | None = None
    refusal_of_codes: Unsupported | None = None

    @property
    def quantizes(self) -> bool:
        return self.log_entry is not None

    def applied_to(self, policy: Policy) -> Policy:
        """What is said of this layer goes before the setting for all."""
        return replace(policy, settings=replace(policy.settings, activations="16bit")) if self.keeps_16_bits else policy
