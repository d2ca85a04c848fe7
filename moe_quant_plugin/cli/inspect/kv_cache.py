"""How many bytes of KV cache a sequence takes on one rank, from config.json."""

import math

from moe_quant_plugin.cli.inspect.model import Model
from moe_quant_plugin.plain_text import plain_error

_RECURRENT = ("linear", "mamba", "conv", "recurrent", "kda")  # words in the types of layers that cache no tokens
_OWN_KIND = ("compress_ratios", "index_head_dim", "num_kv_shared_layers", "global_head_dim", "swa_num_key_value_heads")
_DEFAULT_CONTEXT = 2048  # vLLM's, for a config that gives none


class KvCache:
    """The cache of one tensor-parallel rank.

    Attributes:
        context: The longest sequence that the model allows.
        token_bytes: Of one token in one attention layer.
        caveats: Why the figures may be off.
    """

    def __init__(self, model: Model, itemsize: int) -> None:
        """`itemsize` is that of the model's dtype."""
        self._model, number = model, model.number
        heads = number("num_attention_heads")
        if not (heads and model.hidden and model.blocks):
            raise plain_error(
                "config.json lacks num_attention_heads, hidden_size or num_hidden_layers, so the KV cache cannot be "
                "sized; give --arch in place of --card and --memory to see the weights alone"
            )
        self.context, self.caveats = number("max_position_embeddings") or _DEFAULT_CONTEXT, []
        if latent := number("kv_lora_rank"):
            values = latent + (number("qk_rope_head_dim") or 0)
            if model.ranks > 1:
                self.caveats.append("Every tensor-parallel rank holds the whole MLA cache; only --pp divides it")
        else:
            head, kv_heads = number("head_dim") or model.hidden // heads, number("num_key_value_heads") or heads
            values = max(1, kv_heads // model.ranks) * (head + (number("v_head_dim") or head))
        if self._is_fp8():
            itemsize = 1
            self.caveats.append("The KV cache is counted as FP8, which the checkpoint asks for")
        self.token_bytes = values * itemsize
        self._windows = [self._window(block) for block in range(model.blocks)]
        if any(0 < window < self.context for window in self._windows):
            self.caveats.append(
                "Sliding-window layers are counted for sequences of the full context; shorter ones take more a token"
            )
        if 0 in self._windows:
            self.caveats.append("The states of recurrent layers are not counted, so fewer tokens will fit")
        if key := next((key for key in _OWN_KIND if model.config.get(key)), None):
            self.caveats.append(f"The KV cache is a rough figure, since it takes no account of {key} in config.json")

    def _is_fp8(self) -> bool:
        config = self._model.checkpoint.config
        inner = config["quantization"] if isinstance(config.get("quantization"), dict) else config
        scheme = inner.get("kv_cache_scheme") or inner.get("kv_cache_quant_algo")
        return scheme.get("num_bits") == 8 if isinstance(scheme, dict) else str(scheme).lower() == "fp8"

    def _window(self, block: int) -> float:
        """How many tokens a block attends to: infinity for full attention, and 0 if it has none."""
        model, window = self._model, self._model.config.get("sliding_window")
        is_used = model.config.get("use_sliding_window") is not False
        sliding = window if is_used and type(window) is int and window > 0 else math.inf
        if block < len(types := model.entries("layer_types") or model.entries("layers_block_type")):
            kind = str(types[block])
            if kind in ("moe", "mlp") or any(word in kind for word in _RECURRENT):
                return 0
            return sliding if "sliding" in kind else math.inf
        if isinstance(pattern := model.config.get("hybrid_override_pattern"), str):  # Nemotron-H
            return math.inf if pattern[block : block + 1] == "*" else 0
        if interval := model.number("full_attention_interval"):  # Qwen3-Next
            return 0 if (block + 1) % interval else math.inf
        if isinstance(linear := model.config.get("linear_attn_config"), dict):  # Kimi Linear, which counts from 1
            return 0 if isinstance(layers := linear.get("kda_layers"), list) and block + 1 in layers else math.inf
        is_sliding = model.entries("hybrid_layer_pattern")[block : block + 1] == [1]  # MiMo
        return sliding if is_sliding or (model.type == "gpt_oss" and block % 2 == 0) else math.inf

    def sequence_bytes(self, length: int, blocks: range, in_flight: int) -> int:
        """A sliding window also keeps the `in_flight` tokens that have been scheduled and are not yet computed."""
        windows = self._windows[blocks.start : blocks.stop]
        return self.token_bytes * sum(int(min(length, window + in_flight)) for window in windows if window)
