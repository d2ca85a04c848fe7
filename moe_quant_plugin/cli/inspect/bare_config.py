"""The headers that a checkpoint would have, worked out from its config.json where there are no safetensors files."""

from collections.abc import Iterator

import torch

from moe_quant_plugin.cli.inspect.model import TESTED, Model
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.errors import NotQuantized, Unsupported
from moe_quant_plugin.loading.headers import Header, Module
from moe_quant_plugin.loading.lookup import Lookup
from moe_quant_plugin.loading.scheme import Scheme, TensorKind
from moe_quant_plugin.plain_text import plain_error

_REMEDY = "inspect the hub name, or a folder with the safetensors files"
_MAX_EXPERTS = 2**17  # in all blocks together; the largest models have under half of that
# Keys of models whose blocks are not each an attention and an MLP, or whose experts are not as wide as the model.
_OTHER_LAYOUTS = ("hybrid_override_pattern", "layers_block_type", "block_configs", "moe_latent_size", "compress_ratios")


def caveat(model: Model) -> str:
    if model.type in TESTED:
        return "There are no safetensors files, so config.json alone says which layers are quantized"
    return (
        "There are no safetensors files, so the sizes are rough: they are those of a usual decoder with the numbers "
        "in config.json, and leave out any vision or audio tower"
    )


def with_declared_headers(checkpoint: Checkpoint, dtype: torch.dtype) -> Checkpoint:
    """`dtype` is that of the tensors which are not quantized."""
    try:
        modules = dict(_Decoder(checkpoint, dtype).modules())
    except Unsupported as refusal:
        raise plain_error(f"config.json alone gives no sizes, since {refusal.reason}; {_REMEDY}") from None
    headers = {f"{name}.{suffix}": header for name, module in modules.items() for suffix, header in module.items()}
    return Checkpoint({**checkpoint.model, "quantization_config": checkpoint.config}, lambda _: None, headers)


class _Decoder:
    """An embedding, blocks of attention and an MLP or experts, and a head, named as the tested model types do."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._model, self._lookup, self._dtype = Model(checkpoint, 1), Lookup(checkpoint), dtype
        self._is_plain = isinstance(checkpoint.unsupported, NotQuantized)
        self._hidden = self._need("hidden_size")

    def _need(self, *keys: str) -> int:
        if (value := self._model.number(*keys)) is None:
            raise plain_error(f"there are no safetensors files, and config.json has no {keys[0]!r}; {_REMEDY}")
        return value

    def modules(self) -> Iterator[tuple[str, Module]]:
        model, hidden, vocabulary = self._model, self._hidden, self._need("vocab_size")
        self._need("num_hidden_layers")
        if key := next((key for key in _OTHER_LAYOUTS if model.config.get(key)), None):
            raise plain_error(f"config.json alone does not give the layers of a model with {key!r}; {_REMEDY}")
        if any("expert" in key and value for key, value in model.config.items()):
            self._need("num_experts", "num_local_experts", "n_routed_experts")
        if model.blocks * (model.experts or 1) > _MAX_EXPERTS:
            raise plain_error(f"config.json gives the model over {_MAX_EXPERTS:,} experts in all; correct it")
        yield "model.embed_tokens", self._plain(vocabulary, hidden)
        yield "model.norm", self._plain(hidden)
        yield self._linear("lm_head", vocabulary, hidden)
        for index in range(model.blocks):
            block = f"model.layers.{index}"
            for norm in ("input_layernorm", "post_attention_layernorm"):
                yield f"{block}.{norm}", self._plain(hidden)
            for name, (rows, columns) in self._attention_sizes().items():
                yield self._linear(f"{block}.self_attn.{name}", rows, columns)
            if self._has_experts(index):
                yield from self._moe(f"{block}.{model.mlp_name}")
            else:
                yield from self._mlp(f"{block}.{model.mlp_name}", self._need("intermediate_size"))

    def _attention_sizes(self) -> dict[str, tuple[int, int]]:
        number, hidden, heads = self._model.number, self._hidden, self._need("num_attention_heads")
        if not (latent := number("kv_lora_rank")):
            head = number("head_dim") or hidden // heads
            value, kv_heads = number("v_head_dim") or head, number("num_key_value_heads") or heads
            return {
                "q_proj": (heads * head, hidden),
                "k_proj": (kv_heads * head, hidden),
                "v_proj": (kv_heads * value, hidden),
                "o_proj": (hidden, heads * value),
            }
        nope, rope, value = map(self._need, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        queries = {"q_proj": (heads * (nope + rope), hidden)}
        if rank := number("q_lora_rank"):
            queries = {"q_a_proj": (rank, hidden), "q_b_proj": (heads * (nope + rope), rank)}
        return queries | {
            "kv_a_proj_with_mqa": (latent + rope, hidden),
            "kv_b_proj": (heads * (nope + value), latent),
            "o_proj": (hidden, heads * value),
        }

    def _has_experts(self, block: int) -> bool:
        model = self._model
        if block < (model.number("first_k_dense_replace") or 0) or block in model.entries("mlp_only_layers"):
            return False
        if isinstance(flags := model.config.get("moe_layer_freq"), list):
            return flags[block : block + 1] == [1]
        step = model.number("decoder_sparse_step", "interleave_moe_layer_step") or 1
        return bool(model.experts) and (block + 1) % step == 0 and block % (model.number("moe_layer_freq") or 1) == 0

    def _mlp(self, mlp: str, width: int) -> Iterator[tuple[str, Module]]:
        yield self._linear(f"{mlp}.gate_proj", width, self._hidden)
        yield self._linear(f"{mlp}.up_proj", width, self._hidden)
        yield self._linear(f"{mlp}.down_proj", self._hidden, width)

    def _moe(self, mlp: str) -> Iterator[tuple[str, Module]]:
        model, hidden, layer = self._model, self._hidden, f"{mlp}.experts"
        count, width = model.experts or 0, self._need("moe_intermediate_size", "intermediate_size")
        gate, up, down = ("w1", "w3", "w2") if model.type == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        schemes = None if self._is_plain else self._lookup.experts(layer, [gate, up], down)
        first, second = schemes or (None, None)
        widening, narrowing = self._matrix(first, width, hidden), self._matrix(second, hidden, width)
        for expert in range(count):
            for name, module in ((gate, widening), (up, widening), (down, narrowing)):
                yield f"{layer}.{expert}.{name}", module
        yield f"{mlp}.{model.router_name}", self._plain(count, hidden)
        if shared := model.number("n_shared_experts"):
            yield from self._mlp(f"{mlp}.shared_experts", shared * width)
        elif shared_width := model.number("shared_expert_intermediate_size"):
            yield from self._mlp(f"{mlp}.shared_expert", shared_width)

    def _linear(self, name: str, rows: int, columns: int) -> tuple[str, Module]:
        scheme = None if self._is_plain else self._lookup.linear(name, {}, head=name == "lm_head")
        return name, self._matrix(scheme, rows, columns)

    def _plain(self, *shape: int) -> Module:
        return {"weight": Header(self._dtype, shape)}

    def _matrix(self, scheme: Scheme | None, rows: int, columns: int) -> Module:
        if scheme is None:
            return self._plain(rows, columns)
        dtypes = {kind: scheme.dtypes(kind)[0] for kind in scheme.suffixes}
        usual = scheme.scale_dtype or (self._dtype if scheme.weight_type.is_integer else torch.float32)
        if usual in scheme.dtypes(TensorKind.SCALES):
            dtypes[TensorKind.SCALES] = usual
        return {name: Header(dtypes[kind], scheme.shape(kind, rows, columns)) for kind, name in scheme.suffixes.items()}
