"""What vLLM's model classes do with a checkpoint's modules, told from config.json and the modules' names."""

import enum
import reprlib
from typing import Any

from moe_quant_plugin.formats.layout import round_up
from moe_quant_plugin.loading.checkpoint import ROUTERS, Checkpoint
from moe_quant_plugin.loading.errors import DAMAGED, NOT_UNDERSTOOD
from moe_quant_plugin.loading.lookup import USUAL_PARTS
from moe_quant_plugin.loading.rewrite import OFTEN_PLAIN_IN_VLLM
from moe_quant_plugin.plain_text import plain_error

# The model types whose list of modules is known, and which the tests compare with real engines.
TESTED = ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "glm4_moe", "granitemoe")

# Granite's published checkpoints stack a block's plain experts in these two modules.
GRANITE_STACKS = ("input_linear", "output_linear")

_MAX_BLOCKS = 1024
_VOCABULARY_UNIT = 64  # vLLM pads to this
_FUSED = {part: fused for fused, parts in USUAL_PARTS.items() for part in parts} | {"w1": "w13", "w3": "w13"}


class Split(enum.Enum):
    """How tensor parallelism divides a matrix. Each value lists the last components of such modules' names."""

    ROWS = (
        *("q_proj", "qkv_proj", "q_b_proj", "kv_b_proj", "wq_b", "wo_a", "gate_proj", "up_proj", "gate_up_proj"),
        *("w1", "w3", "in_proj_qkvz", "in_proj_qkv", "in_proj_z", "in_proj_ba", "in_proj_a", "in_proj_b"),
    )
    KV_HEADS = ("k_proj", "v_proj")
    COLUMNS = ("o_proj", "out_proj", "wo_b", "down_proj", "w2")
    VOCABULARY = ("embed_tokens", "lm_head")
    NONE = ("q_a_proj", "kv_a_proj_with_mqa", "wq_a", "wkv", *ROUTERS)


_SPLITS = {name: split for split in Split for name in split.value}


def leaf(module: str) -> str:
    return module.rpartition(".")[2]


def split_of(module: str) -> Split | None:
    """None for a name that is not known."""
    return Split.NONE if ".indexer." in module or module.endswith(".router.layer") else _SPLITS.get(leaf(module))


class Model:
    def __init__(self, checkpoint: Checkpoint, ranks: int) -> None:
        self.checkpoint, self.ranks = checkpoint, ranks
        self.config: dict[str, Any] = {**checkpoint.model, **(checkpoint.model.get("text_config") or {})}
        self.type = str(checkpoint.model.get("model_type"))
        self.hidden = self.number("hidden_size")
        self.experts = self.number("num_experts", "num_local_experts", "n_routed_experts")
        self.blocks, self._heads = self.number("num_hidden_layers") or 0, self.number("num_attention_heads")
        if self.blocks > _MAX_BLOCKS:
            raise plain_error(f"'num_hidden_layers' in config.json is {self.blocks}, over {_MAX_BLOCKS}. Correct it")
        self.mlp_name = "block_sparse_moe" if self.type in ("mixtral", "granitemoe") else "mlp"
        self.router_name = {"gpt_oss": "router", "granitemoe": "router.layer"}.get(self.type, "gate")
        self._kv_heads = None if self.number("kv_lora_rank") else self.number("num_key_value_heads")
        self.is_tied = bool(checkpoint.model.get("tie_word_embeddings"))

    def number(self, *keys: str) -> int | None:
        """The first of these that the config gives."""
        for key in keys:
            if (value := self.config.get(key)) is not None and (type(value) is not int or not 0 <= value < 2**31):
                raise plain_error(
                    f"{key!r} in config.json must be a whole number below 2^31; got {reprlib.repr(value)}. Correct it"
                )
            if value:
                return value
        return None

    def entries(self, key: str) -> list[Any]:
        """A list in the config; empty if it has none under this key."""
        return value if isinstance(value := self.config.get(key), list) else []

    def is_loaded(self, module: str) -> bool:
        """Layers for multi-token prediction are not, nor a head that is tied to the embedding."""
        return not (self.checkpoint.is_draft(module) or (self.is_tied and leaf(module) == "lm_head"))

    def layer_of(self, module: str) -> str:
        """The linear layer that a module is a part of, with others or alone."""
        name = leaf(module)
        parent, fused = module.removesuffix(name), _FUSED.get(name, name)
        parts = [part for part, whole in _FUSED.items() if whole == fused and parent + part in self.checkpoint.modules]
        return parent + fused if len(parts) > 1 else module

    def name_in_vllm(self, layer: str) -> str:
        """The name that the patterns of `--quantization-config` are matched against."""
        return layer.replace(".self_attn.", ".attn.") if self.type == "gpt_oss" else layer

    def is_built_plain(self, module: str) -> bool:
        """Whether the model builds it without asking the plugin."""
        if leaf(module) == "lm_head":
            return self.type == "gpt_oss"
        if module.endswith(".router.layer"):
            return True
        return leaf(module) in OFTEN_PLAIN_IN_VLLM and (leaf(module), self.type) != ("gate", "qwen3_moe")

    def divide(self, what: str, size: int, ranks: int | None = None) -> int:
        if size % (ranks or self.ranks):
            raise plain_error(f"vLLM cannot split {what} ({size}) evenly among {self.ranks} ranks; use another --tp")
        return size // (ranks or self.ranks)

    def share(self, module: str, rows: int, columns: int) -> tuple[int, int]:
        """The rows and columns that each rank has."""
        split = split_of(module)
        if split is Split.COLUMNS:
            return rows, self.divide(f"the columns of {module}", columns)
        if split is Split.VOCABULARY:
            return self.divide(f"the padded rows of {module}", round_up(rows, _VOCABULARY_UNIT)), columns
        if split not in (Split.ROWS, Split.KV_HEADS):
            return rows, columns
        if leaf(module) == "qkv_proj" and self._heads and self._kv_heads:
            kv_rows = rows * 2 * self._kv_heads // (self._heads + 2 * self._kv_heads)
            return (rows - kv_rows) // self.ranks + kv_rows // min(self.ranks, self._kv_heads), columns
        ranks = min(self.ranks, self._kv_heads or self.ranks) if split is Split.KV_HEADS else self.ranks
        return self.divide(f"the rows of {module}", rows, ranks), columns

    def local_experts(self, layer: str, count: int) -> list[int]:
        """How many of a layer's experts each rank has under expert parallelism."""
        if count < self.ranks:
            raise plain_error(
                f"{layer} has {count} experts for {self.ranks} ranks; lower --tp, or drop --enable-expert-parallel"
            )
        return [count // self.ranks + (rank < count % self.ranks) for rank in range(self.ranks)]

    def check_ranks(self) -> None:
        if self._heads:
            self.divide("the attention heads", self._heads)
        if self._kv_heads and self.ranks % self._kv_heads:
            self.divide("the KV heads", self._kv_heads)
        if self.type == "qwen3_moe" and self.experts and self.ranks > self.experts:
            raise plain_error(f"vLLM allows this model no more ranks than its {self.experts} experts; use another --tp")

    def check_modules(self) -> None:
        """Every matrix of a tested model type is there."""
        if self.type not in TESTED:
            return
        self._require("model.embed_tokens", *[] if self.is_tied else ["lm_head"])
        attention = ["q_a_proj", "q_b_proj"] if self.number("q_lora_rank") else ["q_proj"]
        attention += ["kv_a_proj_with_mqa", "kv_b_proj"] if self.number("kv_lora_rank") else ["k_proj", "v_proj"]
        dense = ("gate_proj", "up_proj", "down_proj")
        for block in (f"model.layers.{index}" for index in range(self.blocks)):
            self._require(*(f"{block}.self_attn.{name}" for name in (*attention, "o_proj")))
            mlp = f"{block}.{self.mlp_name}"
            router = f"{mlp}.{self.router_name}"
            if self.type == "granitemoe":  # vLLM takes three names for its router
                others = (f"{mlp}.router", f"{mlp}.gate")
                router = next((name for name in others if name in self.checkpoint.modules), router)
            if any(f"{mlp}.{stack}" in self.checkpoint.modules for stack in GRANITE_STACKS):
                self._require(router, *(f"{mlp}.{stack}" for stack in GRANITE_STACKS))
            elif f"{mlp}.experts" in self.checkpoint.experts:
                shared = dense if self.number("n_shared_experts") else ()
                self._require(router, *(f"{mlp}.shared_experts.{name}" for name in shared))
            elif router in self.checkpoint.modules:
                self._require(f"{mlp}.experts")
            else:
                self._require(*(f"{mlp}.{name}" for name in dense))

    def _require(self, *modules: str) -> None:
        for module in modules:
            fused = module.removesuffix(leaf(module)) + _FUSED.get(leaf(module), leaf(module))
            if self.checkpoint.modules.keys().isdisjoint((module, fused)):
                raise plain_error(f"{module} is missing; {DAMAGED}")

    def check_size(self, module: str, rows: int, columns: int) -> None:
        """A matrix of a tested model type has the size that the config gives it."""
        name, head = leaf(module), self.number("head_dim") if self._kv_heads else None
        heads, kv = ((count * head if count and head else None) for count in (self._heads, self._kv_heads))
        width = None if ".shared_experts." in module else self.number("intermediate_size")
        if ".experts." in module:
            width = self.number("moe_intermediate_size", "intermediate_size")
        sizes = {"q_proj": (heads, self.hidden), "o_proj": (self.hidden, heads)}
        sizes |= dict.fromkeys(Split.KV_HEADS.value, (kv, self.hidden))
        sizes |= dict.fromkeys(Split.VOCABULARY.value, (self.number("vocab_size"), self.hidden))
        sizes |= dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), (width, self.hidden))
        sizes |= dict.fromkeys(("down_proj", "w2"), (self.hidden, width))
        wanted = [size or found for size, found in zip(sizes.get(name, (None, None)), (rows, columns), strict=True)]
        if self.type in TESTED and wanted != [rows, columns]:
            raise plain_error(
                f"{module} is {rows}x{columns}, but config.json needs {wanted[0]}x{wanted[1]}; {NOT_UNDERSTOOD}"
            )
