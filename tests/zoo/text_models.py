"""The zoo's text models, by family."""

from dataclasses import replace

from zoo import families as f
from zoo import layouts, schemes
from zoo.architecture import Architecture
from zoo.configs import EXPERT_WIDTH, HIDDEN, TEXT
from zoo.schemes import AWQ, GPTQ

GRANITE_STACKS = {r"moe\.input_linear": "moe.experts.gate_up_proj", r"moe\.output_linear": "moe.experts.down_proj"}
MISTRAL_NAMES = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    r"\bq(_a|_b)?_proj": r"wq\1",
    r"kv_([ab])_proj": r"wkv_\1",
    "o_proj": "wo",
    "_a_layernorm": "_a_norm",
    r"mlp\.(experts|shared_experts|gate)\.": r"\1.",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
ALICE = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "kda_allow_negative_eigenvalues": False,
    "router_score_function": "sigmoid",
    "router_bias_correction": True,
    "block_attn_res_block_size": 2,
}
K2_HORIZON = {
    "moe_gate_bias": False,
    "router_score_func": "sigmoid",
    "router_scaling_factor": 1.0,
    "decoder_sparse_step": 1,
    "mova_num_experts": 0,
    "mova_num_experts_per_tok": 0,
    "rope_head_dim": 128,
    "query_key_norm": False,
    "attention_gate_func": None,
    "layernorm_num_groups": 1,
}
LONGCAT = {
    "num_layers": 1,
    "ffn_hidden_size": EXPERT_WIDTH,
    "expert_ffn_hidden_size": EXPERT_WIDTH,
    "zero_expert_num": 2,
    "zero_expert_type": "identity",
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
}
DASH_ATTENTION = {"image_token_id": 2, "page_token_id": 3, "sparse_attention_freq": [0, 1], "sparse_block_size": 128}
DASH_ATTENTION |= {"sparse_index_dim": 128, "sparse_local_block": 1}

ROWS = [
    # DeepSeek
    Architecture("DeepseekForCausalLM", TEXT, model_type="deepseek"),
    Architecture("DeepseekV2ForCausalLM", {"q_lora_rank": None}, int4=AWQ),
    Architecture(
        "DeepseekV3ForCausalLM",
        f.BIASED_ROUTER,
        fp8=replace(schemes.FP8_BLOCK, skip_key=None),
        int4=AWQ,
        others=(schemes.MODELOPT_MXFP8, schemes.CT_W8A8, schemes.W4AFP8),
    ),
    Architecture(
        "DeepseekV3BidirectionalModel",
        f.BIASED_ROUTER | {"is_causal": False},
        transformers_class="DeepseekV3ForCausalLM",
    ),
    Architecture("DeepseekV32ForCausalLM", f.BIASED_ROUTER, **f.PLAIN_INDEXER),
    Architecture("DeepseekV4ForCausalLM", f.DEEPSEEK_V4, model_type="deepseek_v4", **f.DEEPSEEK_V4_STORAGE),
    # Qwen
    Architecture("Qwen2MoeForCausalLM", int4=GPTQ),
    Architecture("Qwen3MoeForCausalLM", {"head_dim": 128, "num_attention_heads": 4}, int4=GPTQ),
    Architecture("Qwen3NextForCausalLM", f.LINEAR_THEN_FULL),
    Architecture("Qwen3_5MoeForCausalLM", f.LINEAR_THEN_FULL, int4=GPTQ),
    Architecture("Qwen4ExpForCausalLM", f.QWEN4, **f.QWEN4_STORAGE),
    # GLM
    Architecture("Glm4MoeForCausalLM", {"head_dim": 128, "attention_bias": True}),
    Architecture("Glm4MoeLiteForCausalLM", f.BIASED_ROUTER | {"first_k_dense_replace": 1}),
    Architecture("GlmMoeDsaForCausalLM", f.BIASED_ROUTER, **f.PLAIN_INDEXER),
    Architecture(
        "Glm5NextForCausalLM",
        TEXT | f.MLA | f.GLM5_NEXT | {"qk_rope_head_dim": 0, "linear_num_heads": 2, "index_n_heads": 4},
        model_type="glm5_next_text",
        fused=f.KDA_CONVOLUTIONS | {"in_proj_qkvbfg_a": [f"{x}_proj" for x in ("q", "k", "v", "b", "f_a", "g_a")]},
        also_skipped=("model.layers.0.self_attn.in_proj_qkvbfg_a",),
        plain=f.KDA_LAYER,
        **f.PLAIN_INDEXER,
    ),
    # Kimi and MiniMax
    Architecture(
        "KimiLinearForCausalLM",
        f.KIMI_LINEAR | {"q_lora_rank": None},
        model_type="kimi_linear",
        fused=f.KDA_CONVOLUTIONS | {"in_proj_qkvgfab": ["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"]},
        renames=f.NUMBERED_EXPERTS,
        plain=f.KDA_LAYER,
    ),
    Architecture("MiniMaxM2ForCausalLM", {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True}),
    Architecture(
        "MiniMaxM3SparseForCausalLM",
        TEXT | f.MINIMAX_M3,
        model_type="minimax_m3_vl_text",
        fused={"qkv_proj": ["q_proj", "k_proj", "v_proj", "index_q_proj", "index_k_proj"]},
        **f.MINIMAX_M3_STORAGE,
    ),
    # Mistral
    Architecture("MixtralForCausalLM", int4=AWQ),
    Architecture("MistralLarge3ForCausalLM", TEXT | f.MLA, model_type="deepseek_v3", renames=MISTRAL_NAMES),
    Architecture(
        "MistralLarge4ForCausalLM",
        TEXT | f.MLA | {"q_lora_rank": None, "scoring_func": "softmax", "topk_method": None},
        model_type="mistral_large4",
        plain="wkv_",
        # The configs of compressed-tensors and ModelOpt add KV-cache scales, which this model then demands.
        int4=AWQ,
        fp4=schemes.MXFP4,
        renames=MISTRAL_NAMES,
    ),
    # Meta, OpenAI, Google and NVIDIA
    Architecture("Llama4ForCausalLM", f.LLAMA4),
    Architecture("GptOssForCausalLM", fp8=None, int4=None, fp4=schemes.GPT_OSS_MXFP4),
    Architecture("Gemma4ForCausalLM", f.GEMMA4),
    Architecture("NemotronHForCausalLM", f.NEMOTRON_H),
    Architecture("NemotronHPuzzleForCausalLM", f.NEMOTRON_H, transformers_class="NemotronHForCausalLM"),
    # Granite
    Architecture("GraniteMoeForCausalLM", renames=GRANITE_STACKS),
    Architecture("GraniteMoeSharedForCausalLM", renames=GRANITE_STACKS),
    Architecture("GraniteMoeSWAForCausalLM", renames=GRANITE_STACKS),
    Architecture(
        "GraniteMoeHybridForCausalLM",
        f.LINEAR_THEN_FULL | {"mamba_n_heads": 8},
        renames=GRANITE_STACKS,
        # Two ranks share the one Mamba2 group, and vLLM can then slice `in_proj` in none of these schemes.
        plain="in_proj",
        also_skipped=("model.layers.0.mixer.in_proj",),
    ),
    # Ling
    Architecture("BailingMoeForCausalLM", f.BAILING, model_type="bailing_moe"),
    Architecture("BailingMoeV2ForCausalLM", f.BAILING, model_type="bailing_moe"),
    Architecture(
        "BailingMoeV2_5ForCausalLM",
        f.BAILING | f.MLA | {"layer_group_size": 2, "group_norm_size": 2},
        model_type="bailing_hybrid",
    ),
    Architecture("BailingMoeV3ForCausalLM", f.BAILING_V3, model_type="bailing_hybrid", **f.BAILING_V3_STORAGE),
    # Hunyuan
    Architecture("HunYuanMoEV1ForCausalLM", {"head_dim": 128}, int4=GPTQ),
    Architecture(
        "HYV3ForCausalLM",
        {"first_k_dense_replace": 1, "expert_hidden_dim": EXPERT_WIDTH, "route_norm": True, "qk_norm": True},
    ),
    Architecture("HYV4ForCausalLM", f.HY_V4, model_type="hy_v4", **f.PLAIN_INDEXER),
    Architecture("HYV4FlashForCausalLM", f.HY_V4_FLASH, model_type="hy_v4_flash", **f.HY_V4_FLASH_STORAGE),
    # Step
    Architecture("Step3TextForCausalLM", f.STEP3, model_type="step3_text", **f.STEP3_STORAGE),
    Architecture("Step3p5ForCausalLM", f.STEP3P5, model_type="step3p5", **f.STEP3P5_STORAGE),
    Architecture("Step5ForCausalLM", f.STEP5, model_type="step5", **f.STEP5_STORAGE),
    # The others, by name
    Architecture("AfmoeForCausalLM", {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1}),
    Architecture(
        "AliceAIForCausalLM",
        TEXT | f.LINEAR_THEN_FULL | ALICE,
        model_type="alice_ai",
        fused=f.KDA_CONVOLUTIONS,
        plain="linear_attn",
    ),
    Architecture("AXK1ForCausalLM"),
    Architecture("BeamForCausalLM", f.DENSE_THEN_SPARSE),
    Architecture("Cohere2MoeForCausalLM"),
    Architecture("Ernie4_5_MoeForCausalLM"),
    Architecture("ExaoneMoeForCausalLM"),
    Architecture("ExaoneMoEForCausalLM", transformers_class="ExaoneMoeForCausalLM"),
    Architecture("FlexOlmoForCausalLM"),
    Architecture(
        "FlintForCausalLM",
        {"mlp_only_layers": [0]},
        stand_ins={"vllm.v1.attention.backends.flashinfer.FlashInferImpl": object},
    ),
    Architecture("InklingForCausalLM", f.INKLING, **f.INKLING_STORAGE),
    Architecture("K2HorizonForCausalLM", TEXT | K2_HORIZON, model_type="k2_horizon"),
    Architecture("Kolibri1ForCausalLM"),
    # The CPU's router is a module, and gives the router's bias a second name, which vLLM then finds unloaded.
    Architecture("LagunaForCausalLM", engine={"model_loader_extra_config": {"enable_weights_track": False}}),
    Architecture("Lfm2MoeForCausalLM", {"layer_types": ["conv", "full_attention"]}),
    Architecture("LongcatFlashForCausalLM", LONGCAT),
    Architecture(
        "LongcatFlashNgramForCausalLM",
        TEXT | f.MLA | LONGCAT | {"emb_split_num": 2, "emb_neighbor_num": 2, "ngram_vocab_size_ratio": 2},
        model_type="longcat_flash_ngram",
        renames={"oe_embedder|oe_projection": None},
        extra_tensors={f"model.ngram_embeddings.embedders.{n}.weight": (513 + 2 * n, 128) for n in range(2)}
        | {f"model.ngram_embeddings.post_projs.{n}.weight": (HIDDEN, 128) for n in range(2)},
    ),
    Architecture("MellumForCausalLM"),
    Architecture("MiMoV2FlashForCausalLM", f.MIMO),
    Architecture("MiMoV2ForCausalLM", TEXT | f.MIMO, model_type="mimo_v2", **f.MIMO_STORAGE),
    Architecture("MiniCPM5MoEForCausalLM", TEXT, model_type="minicpm5_moe"),
    Architecture("OlmoeForCausalLM"),
    Architecture("PanguProMoEV2ForCausalLM", TEXT, model_type="PanguProMoE"),
    Architecture("PanguUltraMoEForCausalLM", TEXT | f.MLA, model_type="pangu_ultra_moe"),
    Architecture("Param2MoEForCausalLM", f.BAILING | {"rope_theta": 10000.0}, model_type="param2_moe"),
    Architecture(
        "PhiMoEForCausalLM", {"attention_bias": True, "lm_head_bias": True}, transformers_class="PhimoeForCausalLM"
    ),
    Architecture("SarvamMLAForCausalLM", {"q_lora_rank": None}, transformers_class="SarvamMLAConfig"),
    Architecture("SarvamMoEForCausalLM", {"head_dim": 128}, transformers_class="SarvamMoEConfig"),
    Architecture(
        "UnlimitedOCR2TextForCausalLM",
        TEXT | {"unlimited_ocr2_attention_backend": "CPU_ATTN", "sparse_attention_config": DASH_ATTENTION},
        model_type="unlimited_ocr2_text",
    ),
    Architecture(
        "ZayaForCausalLM",
        {"num_experts_per_tok": 1},
        plain=r"\.gate\.",
        fp8=replace(schemes.FP8_BLOCK, name="fp8-block-stacked", store=layouts.zaya),
        int4=replace(schemes.CT_INT4, name="ct-int4-stacked", store=layouts.zaya),
        fp4=replace(schemes.CT_MXFP4, name="ct-mxfp4-stacked", store=layouts.zaya),
    ),
]
