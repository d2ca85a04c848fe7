"""The zoo's multimodal models, by family. Their towers stay in BF16, and are loaded and compared too."""

from dataclasses import replace
from unittest import mock

from torch import nn

from zoo import families as f
from zoo import schemes
from zoo.architecture import Architecture
from zoo.configs import EXPERT_WIDTH, EXPERTS, HIDDEN, TEXT, TINY_TOWER
from zoo.schemes import AWQ, GPTQ


def language_model(config, model_type, architecture):
    """A nested config, for the wrappers that take any model from the registry."""
    return config | {"model_type": model_type, "architectures": [architecture]}


# For the towers that cannot be shrunk.
NO_TOWER = {"language_model_only": True, "skip_tokenizer_init": False}
TEXT_AT_TOP = {r"^language_model\.": ""}

VIT = TINY_TOWER | {"image_size": 56, "patch_size": 14, "num_channels": 3, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
QWEN_VIT = TINY_TOWER | {"patch_size": 4, "deepstack_visual_indexes": []}
INTERN_VIT = VIT | {"initializer_factor": 1.0, "norm_type": "layer_norm", "qk_normalization": False, "qkv_bias": True}
OVIS_VIT = VIT | {"model_type": "siglip2_navit", "attention_dropout": 0.0, "fullatt_block_indexes": None}
OVIS_VIT |= {"hidden_stride": 2, "num_patches": -1, "preserve_original_pe": True, "temporal_patch_size": 1}
OVIS_VIT |= {"use_rope": True, "window_size": 112}
MIMO_VIT = QWEN_VIT | {"fullatt_block_indexes": [0], "use_sink": False, "vit_window_attn_types": [-1]}
MIMO_VIT |= {"spatial_merge_size": 2, "temporal_patch_size": 2, "tokens_per_second": 2, "in_channels": 3}
MIMO_VIT |= {"hidden_act": "silu", "visual_token_window_size": 64, "qk_channels": 64, "kv_channels": 64}
MIMO_VIT |= {"window_size": 128}
LLAMA4_VIT = {"intermediate_size": 512, "image_size": 56}
LLAMA4_VIT |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 128)
STEP_VIT = {"width": 128, "layers": 1, "heads": 2, "mlp_ratio": 1.0, "image_size": 56, "patch_size": 14}
STEP_VIT |= {"hidden_act": "quick_gelu", "output_dim": None, "ls_init_value": 0.1, "use_abs_posemb": True}
STEP_VIT |= {"use_cls_token": False, "use_ln_post": False, "use_ln_pre": True, "use_rope2d": True}
DEEPSEEK_V4_VIT = {"vision_n_layers": 1, "vision_dim": 128, "vision_n_heads": 2, "vision_inter_dim": 128}
DEEPSEEK_V4_VIT |= {"vision_patch_size": 14, "vision_downsample_ratio": 2, "vision_rope_theta": 10000.0}

QWEN3_MOE = language_model(TEXT | {"shared_expert_intermediate_size": 0}, "qwen3_moe", "Qwen3MoeForCausalLM")
DEEPSEEK_V3 = language_model(TEXT | f.MLA | f.BIASED_ROUTER, "deepseek_v3", "DeepseekV3ForCausalLM")
NO_MLA = {"use_mla": False, "kv_lora_rank": None, "q_lora_rank": None}
NO_MLA |= {"qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "v_head_dim": 0}
DEEPSEEK_VL = {
    "language_config": language_model(TEXT | NO_MLA, "deepseek_v2", "DeepseekV2ForCausalLM"),
    "projector_config": {"input_dim": 128, "n_embed": HIDDEN},
    "tile_tag": "2D",
}
DEEPSEEK_V41 = f.DEEPSEEK_V4 | {"compress_ratios": [0, 2], "kv_source_layer_ids": [1], "index_source_layer_ids": [1]}
KIMI_K3 = {
    "text_config": f.KIMI_LINEAR
    | {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    | {"routed_expert_hidden_size": 128, "attn_res_block_size": 2, "mla_use_output_gate": True}
    | {"linear_attn_config": f.KDA | {"use_full_rank_gate": True}, "architectures": ["KimiLinearForCausalLM"]},
    "vision_config": {"vt_num_attention_heads": 2, "vt_num_hidden_layers": 1, "text_hidden_size": HIDDEN}
    | dict.fromkeys(["vt_hidden_size", "vt_intermediate_size", "qkv_hidden_size"], 128),
}
KIMI_K3_STORAGE = {
    "fused": f.KDA_CONVOLUTIONS
    | {
        "in_proj_qkvgfab": {"q_proj": 256, "k_proj": 256, "v_proj": 256, "g_proj": 256, "f_a_proj": 128, "b_proj": 2},
        "fused_qkv_a_g_proj": ["q_a_proj", "kv_a_proj_with_mqa", "g_proj"],
    },
    "renames": f.NUMBERED_EXPERTS,
    "plain": f.KDA_LAYER,
    "fp4": replace(schemes.CT_MXFP4, experts_only=True),
}
NEMOTRON_VL = {
    "text_config": language_model(TEXT | f.NEMOTRON_H | {"num_hidden_layers": 3}, "nemotron_h", "NemotronHForCausalLM")
    | {"dtype": "bfloat16"},
    "vision_config": {"args": {"model": "vit_small_patch16_224"}},
    "force_image_size": 224,
    "patch_size": 16,
    "template": None,
    "downsample_ratio": 0.5,
    "ps_version": "v2",
    "image_tag_type": "internvl",
    "norm_mean": [0.5] * 3,
    "norm_std": [0.5] * 3,
    "projector_hidden_size": 128,
    "vit_hidden_size": 384,
}
ERNIE_VL = TEXT | {
    "moe_intermediate_size": [EXPERT_WIDTH] * 2,
    "moe_num_experts": [EXPERTS] * 2,
    "moe_layer_start_index": [1, 1],
    "moe_layer_end_index": [1, 1],
    "im_patch_id": 2,
    "pixel_hidden_size": 128,
    "spatial_conv_size": 2,
    "temporal_conv_size": 2,
    "use_temporal_conv": True,
    "vision_config": VIT | {"embed_dim": 128, "mlp_ratio": 1, "spatial_merge_size": 2, "in_channels": 3},
}
# On disk the vision experts follow the text experts in one list, and the two routers are transposed.
ERNIE_VL_NAMES = TEXT_AT_TOP | {
    r"vision_experts\.(\d)": lambda found: f"experts.{EXPERTS + int(found[1])}",
    r"text_experts\.": "experts.",
    "text_experts_gate": "gate",
    "vision_experts_gate.weight": "gate.weight_1",
    "e_score": "moe_statics.e_score",
}
DOTS3 = {f"swa_{key}": value for key, value in f.MLA.items()} | {
    "layer_types": ["full_attention", "sliding_attention"],
    "attention_gate_type": "headwise",
    "swa_attention_gate_type": "headwise",
    "apply_mla_qkv_lora_rescale": True,
    "swa_rope_theta": 10000.0,
    "sliding_window_size": 512,
    "index_topk": 2048,
    "index_n_heads": 4,
    "index_head_dim": 128,
}
FOURIER_ROPE = TEXT["rope_parameters"] | {"fope_init_factor": 0.5, "fope_sep_head": True, "num_inv_freq": None}
_MODELS = "vllm.model_executor.models"

ROWS = [
    # DeepSeek
    Architecture(
        "DeepseekV4ForConditionalGeneration",
        f.DEEPSEEK_V4 | DEEPSEEK_V4_VIT,
        model_type="deepseek_v4",
        vllm_class="vllm.models.deepseek_v4.common.vl_model:DeepseekV4ForConditionalGeneration",
        **f.DEEPSEEK_V4_STORAGE,
    ),
    Architecture(
        "DeepseekV41ForCausalLM",
        {"text_config": DEEPSEEK_V41, "vision_config": TINY_TOWER},
        model_type="deepseek_v41",
        **f.DEEPSEEK_V4_STORAGE | {"plain": r"compressor|indexer\.wk", "fp4": schemes.DEEPSEEK_V41_MXFP4},
    ),
    Architecture(
        "DeepseekVLV2ForCausalLM",
        DEEPSEEK_VL,
        model_type="deepseek_vl_v2",
        renames={"^language_model": "language"},
        engine=NO_TOWER,
        stand_ins={f"{_MODELS}.deepseek_vl2.DeepseekVLV2ForCausalLM._init_vision_module": nn.Identity},
    ),
    Architecture(
        "DeepseekOCRForCausalLM", DEEPSEEK_VL, model_type="deepseek_vl_v2", renames=TEXT_AT_TOP, engine=NO_TOWER
    ),
    Architecture(
        "DeepseekOCR2ForCausalLM", DEEPSEEK_VL, model_type="deepseek_vl_v2", renames=TEXT_AT_TOP, engine=NO_TOWER
    ),
    Architecture(
        "UnlimitedOCRForCausalLM",
        DEEPSEEK_VL,
        model_type="unlimited-ocr",
        renames=TEXT_AT_TOP,
        engine=NO_TOWER | {"mm_encoder_attn_backend": "TORCH_SDPA"},
    ),
    # Qwen
    Architecture(
        "Qwen3VLMoeForConditionalGeneration",
        {"text_config": {"norm_topk_prob": True}},
        fp8=schemes.QWEN3_VL_FP8,
        int4=AWQ,
    ),
    Architecture(
        "Qwen3OmniMoeThinkerForConditionalGeneration",
        {
            "text_config": {"head_dim": 128},
            "audio_config": {"downsample_hidden_size": 16},
            "vision_config": {"image_size": 64, "apply_vit_abs_pos_embed": True},
        },
    ),
    Architecture(
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": f.LINEAR_THEN_FULL},
        int4=GPTQ,
        vllm_class="vllm.models.qwen3_5.nvidia.model:Qwen3_5MoeForConditionalGeneration",
    ),
    Architecture("Qwen4ExpForConditionalGeneration", {"text_config": f.QWEN4, "vision_config": QWEN_VIT}),
    # GLM
    Architecture(
        "Glm4vMoeForConditionalGeneration", {"text_config": {"head_dim": 128, "use_qk_norm": False}}, int4=AWQ
    ),
    Architecture(
        "Glm5NextForConditionalGeneration",
        {"text_config": f.GLM5_NEXT, "vision_config": {"projection_intermediate_size": 128}},
        plain=f.KDA_LAYER,
        **f.PLAIN_INDEXER,
    ),
    # Kimi and MiniMax
    Architecture(
        "KimiVLForConditionalGeneration",
        {"text_config": DEEPSEEK_V3, "vision_config": TINY_TOWER},
        model_type="kimi_vl",
    ),
    Architecture(
        "KimiK25ForConditionalGeneration",
        {"text_config": DEEPSEEK_V3, "vision_config": TINY_TOWER, "projection_hidden_size": 128},
        model_type="kimi_k25",
        int4=replace(schemes.CT_INT4, experts_only=True),
    ),
    Architecture("KimiK3ForConditionalGeneration", KIMI_K3, model_type="kimi_k3", **KIMI_K3_STORAGE),
    Architecture("KimiK31ForConditionalGeneration", KIMI_K3, model_type="kimi_k31", **KIMI_K3_STORAGE),
    Architecture(
        "MiniMaxM3SparseForConditionalGeneration",
        {"text_config": f.MINIMAX_M3, "projector_hidden_size": 128},
        **f.MINIMAX_M3_STORAGE,
    ),
    # Meta, Google and NVIDIA
    Architecture(
        "Llama4ForConditionalGeneration",
        {"text_config": f.LLAMA4, "vision_config": LLAMA4_VIT},
        fp4=schemes.LLAMA4_NVFP4,
    ),
    Architecture(
        "Gemma4ForConditionalGeneration",
        {"text_config": f.GEMMA4, "vision_config": TINY_TOWER | {"position_embedding_size": 16}},
    ),
    Architecture(
        "DiffusionGemmaForBlockDiffusion",
        {"text_config": f.GEMMA4_LAYERS, "vision_config": {"position_embedding_size": 16}},
    ),
    *(
        Architecture(
            f"NemotronH_{variant}",
            NEMOTRON_VL,
            model_type="nemotron_h_vl",
            renames={r"^language_model\.model": "language_model.backbone"},
            engine=NO_TOWER,
        )
        for variant in ("Nano_VL_V2", "Nano_Omni_Reasoning_V3", "Super_Omni_Reasoning_V3", "Omni_Reasoning_V3")
    ),
    # vLLM builds this audio tower only from NeMo's own config.
    Architecture(
        "Nemotron3_5TranscribeForConditionalGeneration",
        {
            "text_config": f.NEMOTRON_H,
            "audio_config": {"diarization_config": {"head_config": {"audio_hidden_size": 128}}},
        },
        renames={"^(perception|ctc_timestamp)": None},
        engine=NO_TOWER,
        stand_ins={f"{_MODELS}.nemotron3_5_transcribe.Nemotron3_5TranscribeAudioTower": nn.Identity},
    ),
    # Ling
    Architecture(
        "BailingMoeV3VLForConditionalGeneration",
        {"text_config": f.BAILING_V3, "vision_config": QWEN_VIT},
        model_type="bailing_moe_v3_vl",
        renames=TEXT_AT_TOP | {"^visual": "model.visual"},
        **f.BAILING_V3_STORAGE,
    ),
    Architecture(
        "MingV3ASRForConditionalGeneration",
        {"text_config": f.BAILING_V3, "audio_config": {"n_audio_state": 128, "n_audio_head": 2, "n_audio_layer": 1}},
        model_type="ming_v3_asr",
        renames=TEXT_AT_TOP,
        engine=NO_TOWER,
        **f.BAILING_V3_STORAGE,
    ),
    # Hunyuan
    Architecture(
        "HYV4VLForConditionalGeneration",
        {"text_config": f.HY_V4, "vision_config": TINY_TOWER},
        model_type="hy_v4_vl",
        vllm_class="vllm.models.hy_v4.common.vl_model:HYV4VLForConditionalGeneration",
        **f.PLAIN_INDEXER,
    ),
    Architecture(
        "HYV4FlashVLForConditionalGeneration",
        {"text_config": f.HY_V4_FLASH, "vision_config": TINY_TOWER},
        model_type="hy_v4_flash_vl",
        **f.HY_V4_FLASH_STORAGE,
    ),
    # Intern
    Architecture(
        "InternVLChatModel",
        {"text_config": QWEN3_MOE, "vision_config": INTERN_VIT}
        | {"force_image_size": 56, "downsample_ratio": 0.5, "ps_version": "v2", "select_layer": -1},
        model_type="internvl_chat",
    ),
    Architecture("InternVLForConditionalGeneration", {"text_config": QWEN3_MOE}),
    Architecture(
        "InternS1ForConditionalGeneration",
        {"text_config": QWEN3_MOE},
        transformers_class="InternVLForConditionalGeneration",
    ),
    Architecture(
        "InternS1ProForConditionalGeneration",
        {"text_config": {"norm_topk_prob": True, "rope_parameters": FOURIER_ROPE}},
        transformers_class="Qwen3VLMoeForConditionalGeneration",
        extra_tensors={f"model.language_model.rotary_emb.{part}_coef": (2, 36, 36) for part in ("sin", "cos")},
    ),
    Architecture(
        "InternS2PreviewForConditionalGeneration",
        {"text_config": f.LINEAR_THEN_FULL},
        transformers_class="Qwen3_5MoeForConditionalGeneration",
    ),
    Architecture(
        "InternS2MobiusForConditionalGeneration",
        {
            "text_config": TEXT
            | f.LINEAR_THEN_FULL
            | {"num_blocks": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
            "vision_config": QWEN_VIT,
        },
        model_type="qwen3_5_moe",
        fused={"in_proj_qkvz": {"in_proj_qkv": 768, "in_proj_z": 256}},
    ),
    # Step
    Architecture(
        "Step3VLForConditionalGeneration",
        {
            "text_config": language_model(f.STEP3, "step3_text", "Step3TextForCausalLM"),
            "vision_config": VIT | {"output_hidden_size": 128},
        },
        model_type="step3_vl",
        **f.STEP3_STORAGE,
    ),
    # vLLM reads the tower's size under the names of the published config, which transformers' class renames.
    Architecture(
        "Step3p7ForConditionalGeneration",
        {
            "text_config": language_model(f.STEP3P5, "step3p5", "Step3p5ForCausalLM"),
            "vision_config": STEP_VIT,
            "projector_bias": False,
        },
        model_type="step3p7_as_published",
        **f.STEP3P5_STORAGE,
    ),
    Architecture(
        "Step5ForConditionalGeneration",
        {"text_config": language_model(f.STEP5, "step5", "Step5ForCausalLM"), "vision_config": STEP_VIT},
        model_type="step5_vl",
        **f.STEP5_STORAGE,
    ),
    # The others, by name
    Architecture(
        "AriaForConditionalGeneration",
        {"projector_patch_to_query_dict": {"4": 4}},
        renames={r"experts\.fc1": "experts.gate_up_proj", r"experts\.fc2": "experts.down_proj"},
    ),
    Architecture(
        "Dots3NoteForCausalLM",
        TEXT | f.MLA | f.BIASED_ROUTER | DOTS3,
        model_type="dots3_note",
        renames=TEXT_AT_TOP,
        stand_ins={"vllm.v1.attention.backends.mla.prefill.flash_attn.flash_attn_varlen_func": mock.MagicMock()},
        **f.PLAIN_INDEXER,
    ),
    Architecture(
        "Ernie4_5_VLMoeForConditionalGeneration",
        ERNIE_VL,
        model_type="ernie4_5_moe_vl",
        renames=ERNIE_VL_NAMES,
        extra_tensors={f"model.layers.1.mlp.gate.{name}": (HIDDEN, EXPERTS) for name in ("weight", "weight_1")},
    ),
    Architecture("InklingForConditionalGeneration", f.INKLING, **f.INKLING_STORAGE),
    Architecture(
        "MiMoV2OmniForCausalLM", TEXT | f.MIMO | {"vision_config": MIMO_VIT}, model_type="mimo_v2", renames=TEXT_AT_TOP
    ),
    Architecture(
        "MiniCPMV4_7ForConditionalGeneration",
        {"text_config": TEXT | f.LINEAR_THEN_FULL | {"model_type": "qwen3_5_moe_text"}, "insert_layer_id": 0},
    ),
    Architecture(
        "Ovis2_6_MoeForCausalLM",
        {"text_config": QWEN3_MOE, "vit_config": OVIS_VIT, "visual_vocab_size": 256, "hidden_size": HIDDEN},
        model_type="ovis2_6_moe",
        plain="vte",
    ),
]
