"""The zoo's table, and the share of it that every test run covers."""

from zoo import multimodal_models, text_models

ZOO = {architecture.name: architecture for architecture in text_models.ROWS + multimodal_models.ROWS}

# The kinds of scheme that run without `--zoo-all`, on two ranks. Most of these models load in a way of their own.
CI_SHARE = {
    "DeepseekV3ForCausalLM": ["fp8", "int4", "fp4", "ct-w8a8", "w4afp8"],
    "DeepseekV32ForCausalLM": ["fp8"],
    "DeepseekV4ForCausalLM": ["fp8", "fp4"],
    "DeepseekV41ForCausalLM": ["fp4"],
    "Qwen3MoeForCausalLM": ["fp8", "int4", "fp4"],
    "Qwen2MoeForCausalLM": ["int4"],
    "Qwen3NextForCausalLM": ["fp8"],
    "Qwen3VLMoeForConditionalGeneration": ["fp8"],
    "Qwen3_5MoeForConditionalGeneration": ["fp8", "int4"],
    "Glm4MoeForCausalLM": ["int4"],
    "Glm5NextForConditionalGeneration": ["fp8"],
    "KimiK25ForConditionalGeneration": ["int4"],
    "KimiK3ForConditionalGeneration": ["fp4"],
    "MiniMaxM2ForCausalLM": ["fp8"],
    "MiniMaxM3SparseForCausalLM": ["mxfp8"],
    "MixtralForCausalLM": ["int4"],
    "MistralLarge3ForCausalLM": ["fp8"],
    "Llama4ForConditionalGeneration": ["fp4"],
    "GptOssForCausalLM": ["fp4"],
    "Gemma4ForCausalLM": ["fp4"],
    "NemotronHForCausalLM": ["fp4"],
    "GraniteMoeHybridForCausalLM": ["int4"],
    "BailingMoeV3ForCausalLM": ["fp8"],
    "HYV4ForCausalLM": ["fp8"],
    "Step3p5ForCausalLM": ["fp8"],
    "InklingForCausalLM": ["fp4"],
    "LongcatFlashForCausalLM": ["fp8"],
}
