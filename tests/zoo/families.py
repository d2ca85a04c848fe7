"""What several rows of the zoo share: settings of a config, and keyword arguments of `Architecture`."""

from dataclasses import replace
from functools import partial
from unittest import mock

from zoo import layouts, schemes
from zoo.configs import EXPERT_WIDTH, MLA_HEADS, TEXT


def plain_outside_fp8(pattern):
    return {"int4": replace(schemes.CT_INT4, plain=pattern), "fp4": replace(schemes.NVFP4, plain=pattern)}


DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
MLA = MLA_HEADS | {"q_lora_rank": 128, "kv_lora_rank": 512}
MLA |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
NUMBERED_EXPERTS = {
    r"(experts\.\d+)\.gate_proj": r"\1.w1",
    r"(experts\.\d+)\.down_proj": r"\1.w2",
    r"(experts\.\d+)\.up_proj": r"\1.w3",
}
# vLLM fuses the sparse indexer's `wk` with a plain matrix, and can dequantize it only from FP8.
PLAIN_INDEXER = plain_outside_fp8(r"indexer\.wk")
# Kimi's delta attention (KDA) fuses q, k and v with matrices of a few rows, which no tool quantizes.
KDA_LAYER = r"layers\.0\.self_attn"
KDA_CONVOLUTIONS = {"conv1d": dict.fromkeys(["q_conv1d", "k_conv1d", "v_conv1d"], 256)}

# DeepSeek
DEEPSEEK_V4 = TEXT | {
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_topk": 512,
    "compress_ratios": [0, 4],
    "num_hash_layers": 1,
    "sliding_window": 128,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "swiglu_limit": 10.0,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "rope_theta": 10000.0,
    "compress_rope_theta": 160000.0,
}
DEEPSEEK_V4_STORAGE = {
    "fused": {"fused_wqa_wkv": ["wq_a", "wkv"], "fused_wkv_wgate": ["wkv", "wgate"], "gate_up_proj": ["w1", "w3"]},
    "renames": NUMBERED_EXPERTS
    | {
        r"^(language_model\.)?(model\.)?": "",
        "embed_tokens": "embed",
        "lm_head": "head",
        "e_score_correction_bias": "bias",
        "down_proj": "w2",
    },
    "plain": "compressor",
    "read_by_model": ("wo_a",),
    "fp8": schemes.DEEPSEEK_V4_FP8,
    "int4": replace(schemes.CT_INT4, experts_only=True, also_skipped=(r"re:.*\.(attn|shared_experts)\..*",)),
    "fp4": schemes.DEEPSEEK_V4_MXFP4,
}

# Qwen
QWEN4 = LINEAR_THEN_FULL | {
    "head_dim": 128,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 128,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
QWEN4_STORAGE = {"fp4": replace(schemes.NVFP4, plain="self_attn")}  # vLLM takes ModelOpt's attention to be BF16.

# GLM
GLM5_NEXT = DENSE_THEN_SPARSE | BIASED_ROUTER | {"layer_types": ["linear_attention", "indexed_attention"]}
GLM5_NEXT |= {"mhc": True, "indexer_rope_interleave": True, "mla_use_nope": True}

# Kimi
KDA = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 128, "num_heads": 2, "short_conv_kernel_size": 4}
KIMI_LINEAR = TEXT | MLA | {"num_experts_per_token": 2, "mla_use_nope": True, "linear_attn_config": KDA}

# MiniMax
MINIMAX_M3 = DENSE_THEN_SPARSE | {"layer_types": ["full_attention", "minimax_m3_sparse"], "index_n_heads": 2}
MINIMAX_M3_STORAGE = {
    "fp8": schemes.CT_FP8_BLOCK,  # The model renames `weight_scale_inv` to this scheme's `weight_scale`.
    "fp4": replace(schemes.NVFP4, plain=r"layers\.1\.self_attn"),  # vLLM has no global scale for the indexer's rows.
    "others": (schemes.MINIMAX_MXFP8, schemes.CT_W8A8),
}

# Llama 4, Gemma 4 and Nemotron-H
LLAMA4 = {"intermediate_size_mlp": EXPERT_WIDTH, "interleave_moe_layer_step": 2, "num_experts_per_tok": 1}
GEMMA4_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = GEMMA4_LAYERS | {"enable_moe_block": True, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
NEMOTRON_H = {"mamba_num_heads": 8, "n_groups": 2, "layers_block_type": ["linear_attention", "moe", "full_attention"]}

# Ling
BAILING = TEXT | {"use_bias": False, "use_qkv_bias": False, "embedding_dropout": 0.0, "use_qk_norm": True}
BAILING_V3 = BAILING | MLA | {"layer_group_size": 2, "short_conv_kernel_size": 4, "no_kda_lora": True}
BAILING_V3_STORAGE = plain_outside_fp8(rf"{KDA_LAYER}\.[qkv]_proj") | {"unfused": {"qkvb_proj": ["qkv_proj", "b_proj"]}}

# Hunyuan
HY_V4 = TEXT | MLA | DENSE_THEN_SPARSE | {"index_n_heads": 4}
HY_V4_FLASH = HY_V4 | {"routed_expert_hidden_size": 128}
HY_V4_FLASH |= {"layer_types": ["sliding_attention", "deepseek_sparse_attention"]}
HY_V4_FLASH_STORAGE = {
    # Of an expert's tensors, the model's loader knows only codes and block scales, and it wants every parameter.
    "int4": None,
    "fp4": replace(schemes.CT_MXFP4, experts_only=True),
    "stand_ins": {"vllm.models.hy_v4_flash.nvidia.model.validate_platform": lambda: None},
}

# MiMo
MIMO = {
    "hybrid_layer_pattern": [0, 1],
    "moe_layer_freq": [0, 1],
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 192,
    "v_head_dim": 128,
    "swa_num_attention_heads": 8,
    "swa_num_key_value_heads": 8,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "sliding_window_size": 128,
    "add_swa_attention_sink_bias": True,
    "layernorm_epsilon": 1e-5,
}
MIMO_STORAGE = {"fp8": replace(schemes.FP8_BLOCK, name="fp8-block-slabs", store=partial(layouts.mimo, config=MIMO))}

# Step
_STEP = TEXT | {"moe_top_k": 2, "moe_layers_enum": "1", "share_expert_dim": EXPERT_WIDTH, "norm_expert_weight": True}
STEP3 = _STEP | {"share_q_dim": 128, "num_attention_groups": 1}
STEP3P5 = _STEP | {
    "num_attention_groups": 2,
    "use_moe_router_bias": True,
    "need_fp32_gate": True,
    "moe_router_scaling_factor": 1.0,
    "moe_router_activation": "sigmoid",
    "use_head_wise_attn_gate": True,
    "layer_types": ["full_attention", "full_attention"],
    "swiglu_limits": [0, 7],
    "rope_theta": 10000.0,
}
STEP5 = STEP3P5 | {
    "num_attention_heads": 32,
    "head_dim": 192,
    "sparse_config": {"enabled": True, "sparse_indexer_num_heads": 4, "index_tp_size": 2},
}
STEP3P5_STORAGE = {
    "renames": {r"^language_model\.": "", r"moe\.share_expert": "share_expert"},
    "fp8": replace(schemes.FP8_BLOCK, name="fp8-block-stacked", store=layouts.step),
    "fp4": replace(schemes.NVFP4, name="nvfp4-stacked", store=layouts.step),
}
_STEP_INT4 = replace(schemes.CT_INT4, name="ct-int4-stacked", store=layouts.step)
STEP3_STORAGE = STEP3P5_STORAGE | {
    "int4": _STEP_INT4,
    "fp4": replace(schemes.CT_MXFP4, name="ct-mxfp4-stacked", store=layouts.step),  # The loader knows no `input_scale`.
    "fused": {"qkv_proj": {"q_proj": 128, "k_proj": 128, "v_proj": 128}},
    "plain": r"\b[qkv]_proj",  # The loader copies these into place itself, and only as BF16.
}
STEP5_STORAGE = STEP3P5_STORAGE | {
    "int4": _STEP_INT4,
    "plain": r"self_attn\.(?!o_proj)",  # vLLM refuses to quantize this fused layer.
    "fused": {
        "qkv_indexer_proj": {"q_proj": 32 * 192, "k_proj": 2 * 192, "v_proj": 2 * 192}
        | {"sparse_indexer_q": 4 * 256, "sparse_indexer_k": 256, "sparse_indexer_z": 256, "g_proj": 32}
    },
    "stand_ins": {"vllm.models.step5.nvidia.flashinfer_sparse.Step5FlashInferSparse": mock.MagicMock()},
}

# Inkling
INKLING = {
    "text_config": DENSE_THEN_SPARSE
    | dict.fromkeys(["use_embed_norm", "use_global_scale", "norm_after_topk", "use_gate_bias"], True)
    | {"q_bias": False, "o_bias": False, "final_logit_softcapping": None, "gate_activation": "sigmoid"}
    | {"local_layer_ids": [0], "dense_mlp_idx": 1, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2},
    "vision_config": {"n_layers": 3, "patch_size": 2},
}
INKLING_STORAGE = {
    "transformers_class": "InklingForConditionalGeneration",
    "renames": {
        r"^model\.(audio|visual)": None,  # vLLM builds the towers only from settings that transformers lacks.
        r"experts\.w13_weight": "experts.gate_up_proj",
        r"experts\.w2_weight": "experts.down_proj",
    },
    "fp8": None,  # The model's loader would take alternate rows of the block scales, as it does of the weights.
    "int4": replace(schemes.CT_INT4, name="ct-int4-stacked", experts_only=True, store=layouts.inkling),
    "fp4": replace(schemes.LLAMA4_NVFP4, experts_only=True, store=layouts.inkling),
}
