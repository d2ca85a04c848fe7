"""Tiny seeded models of real MoE architectures, built by transformers, and their float32 logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

VOCABULARY = 256
PROMPT_LENGTH = 32
_EXPERTS = 8
_TOP_K = 2

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 384,  # Half of it is one and a half groups of 128, so two ranks cut a group.
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": _TOP_K,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
_SHARED_EXPERTS = {
    "n_routed_experts": _EXPERTS,
    "n_shared_experts": 1,
    "moe_intermediate_size": 384,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 0,
}

# By transformers' model type.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_experts": _EXPERTS, "moe_intermediate_size": 384, "head_dim": 64, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": _EXPERTS, "head_dim": 64},
    "gpt_oss": {
        "num_local_experts": _EXPERTS,
        "intermediate_size": 352,  # Like the real 2880: an odd number of groups, and no multiple of 128.
        "head_dim": 64,
        "sliding_window": 16,
        "max_position_embeddings": 131072,
    },
    # The head sizes keep their real values, which are the only ones that vLLM's MLA kernels all take.
    "deepseek_v3": {
        **_SHARED_EXPERTS,
        "num_key_value_heads": 4,
        "q_lora_rank": 128,
        "n_group": 4,
        "topk_group": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "glm4_moe": {**_SHARED_EXPERTS, "head_dim": 64, "attention_bias": True, "use_qk_norm": True},
    "granitemoe": {
        "num_local_experts": _EXPERTS,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.8,
        "logits_scaling": 2.0,
    },
}


def build_model(architecture: str, generator: torch.Generator) -> Any:
    """A float32 model with random weights, each of which BF16 holds exactly."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(architecture, **(_COMMON | ARCHITECTURES[architecture]))
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    model.eval().requires_grad_(False)
    for name, tensor in sorted(model.state_dict().items()):
        noise = torch.randn(tensor.shape, generator=generator)
        if "norm" in name:
            tensor.copy_(1 + 0.1 * noise)
        elif name.endswith("bias"):
            tensor.copy_((0.03 if "correction" in name else 0.1) * noise)
        else:
            tensor.copy_(noise)
    for _, matrix in matrices(model):
        # Rows and whole matrices differ in size, so that a scale used in the wrong place shows.
        sizes = 0.6 + 0.8 * torch.rand(len(matrix), 1, generator=generator)
        matrix *= sizes * (0.8 + 0.4 * torch.rand((), generator=generator)) / matrix.shape[1] ** 0.5
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    return model


def matrices(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Every matrix that may be quantized: its module's name in transformers' terms, and a view [N, K] of it."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not _is_router(name):
            yield name, module.weight.data
        elif name.endswith(".experts"):
            for expert, (gate_up, down) in enumerate(zip(module.gate_up_proj.data, module.down_proj.data, strict=True)):
                if model.config.model_type == "gpt_oss":
                    parts = {"gate_up_proj": gate_up.T, "down_proj": down.T}
                else:
                    gate, up = gate_up.chunk(2)
                    parts = {"gate_proj": gate, "up_proj": up, "down_proj": down}
                yield from ((f"{name}.{expert}.{part}", matrix) for part, matrix in parts.items())


def routers(model: Any) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if _is_router(name)}


def _is_router(name: str) -> bool:
    return name.endswith((".mlp.gate", ".mlp.router", ".block_sparse_moe.router"))


def fit_routers(model: Any, prompt: Tensor, generator: torch.Generator) -> None:
    """Make the routing of this prompt use every expert and survive 16-bit rounding.

    A random router has near-ties, where rounding picks another expert and the logits jump. The prompt has fewer
    tokens than the model has hidden dimensions, so each router can be solved for: chosen experts get logits
    above 1 and the others below -1.
    """

    def fit(router: Any, inputs: tuple[Tensor, ...]) -> None:
        hidden = inputs[0].reshape(len(prompt), -1)
        first = torch.arange(len(prompt))[:, None] % _EXPERTS
        steps = torch.rand(len(prompt), _EXPERTS - 1, generator=generator).argsort(1)[:, : _TOP_K - 1] + 1
        chosen = torch.cat([first, (first + steps) % _EXPERTS], 1)
        signs = torch.full((len(prompt), _EXPERTS), -1.0).scatter(1, chosen, 1.0)
        logits = signs * (1 + torch.rand(signs.shape, generator=generator))
        router.weight.copy_((torch.linalg.pinv(hidden) @ logits).T.bfloat16())

    hooks = [router.register_forward_pre_hook(fit) for router in routers(model).values()]
    compute_logits(model, prompt)
    for hook in hooks:
        hook.remove()


def compute_logits(model: Any, prompt: Tensor) -> Tensor:
    """[tokens, vocabulary]."""
    return model(prompt[None], use_cache=False).logits[0]
