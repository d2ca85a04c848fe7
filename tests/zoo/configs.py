"""An architecture's config.json, shrunk."""

import copy
import json

import transformers

VOCABULARY = 256
HIDDEN = 256
EXPERTS = 4
EXPERT_WIDTH = 256  # Each of two ranks gets one whole FP8 block or INT4 group.


def _all(value, names):
    return dict.fromkeys(names.split(), value)


# A config takes those of these settings that it has. Head sizes stay real, since vLLM accepts only a few.
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    **_all(1, "bos_token_id eos_token_id pad_token_id"),
    **_all(EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_all(2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    **_all(1, "n_group topk_group first_k_dense_replace num_dense_layers"),
    **_all(1, "n_shared_experts num_shared_experts moe_num_shared_experts"),
    **_all(EXPERT_WIDTH, "intermediate_size moe_intermediate_size shared_expert_intermediate_size"),
    **_all(EXPERT_WIDTH, "shared_intermediate_size dense_intermediate_size moe_shared_expert_intermediate_size"),
    "num_nextn_predict_layers": 0,
}
# A whole config, for the rows that have no class in transformers to fill in the rest.
TEXT = TINY | {
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "attention_bias": False,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
# These are only shrunk. Giving them to a config that lacks them would switch a feature on.
TINY_FEATURES = {
    "q_lora_rank": 128,
    "index_n_heads": 4,
    **_all(2, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
}
# A head of MLA is one and a half FP8 blocks, so a rank needs two.
MLA_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
# For vision and audio towers.
TINY_TOWER = {
    **_all(1, "depth num_hidden_layers encoder_layers"),
    **_all(128, "hidden_size intermediate_size d_model encoder_ffn_dim"),
    **_all(2, "num_heads num_attention_heads num_key_value_heads encoder_attention_heads"),
    **_all(HIDDEN, "out_hidden_size output_dim text_hidden_size"),
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}


def transformers_class(architecture):
    return getattr(transformers, architecture.transformers_class or architecture.name)


def transformers_config(architecture):
    config_class = transformers_class(architecture).config_class
    return config_class(**_shrink(config_class(), copy.deepcopy(architecture.config), TINY | TINY_FEATURES))


def _shrink(default, overrides, tiny):
    """The arguments for a tiny config of the same class as `default`."""
    known = default.to_dict()
    settings = {key: value for key, value in tiny.items() if key in known}
    if "kv_lora_rank" in known:
        settings |= MLA_HEADS
    for key in default.sub_configs:
        if (nested := getattr(default, key, None)) is not None and overrides.get(key, {}) is not None:
            sizes = TINY | TINY_FEATURES if key == "text_config" else TINY_TOWER
            settings[key] = {"model_type": nested.model_type} | _shrink(nested, overrides.pop(key, {}), sizes)
    return settings | overrides


def config_json(architecture):
    if architecture.model_type:
        config = architecture.config | {"model_type": architecture.model_type}
    else:
        config = json.loads(transformers_config(architecture).to_json_string())
    return config | {"architectures": [architecture.name], "dtype": "bfloat16"}
