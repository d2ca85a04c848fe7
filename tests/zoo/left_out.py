"""The architectures that `registry.moe_architectures` finds and the zoo lacks, by reason."""

NOT_BUILT = {
    "The experts are plain tensors of the model's own, which no quantization method sees": [
        "MiniCPMForCausalLM",
        "Moondream3ForCausalLM",
        "HfMoondream",
        "NomicBertModel",
    ],
    "The experts run on the model's own CUDA kernels, in a checkpoint format of its own": [
        "Inkling2ForConditionalGeneration",
        "Inkling2LoopForConditionalGeneration",
    ],
    "The experts choose a method of the model's own, which needs CUDA, and never use the config's": [
        "MuseSparkForConditionalGeneration",
        "Nemotron4ForConditionalGeneration",
    ],
    "vLLM runs the checkpoint's own Python code for the model, and transformers has none": [
        "SarvamMLAForCausalLM",
        "SarvamMoEForCausalLM",
    ],
    "vLLM's loader fails on its experts in MXFP4, the one quantized form of the gpt-oss layout": [
        "OpenAIPrivacyFilterForTokenClassification",
    ],
    "It is the Qwen3-Omni thinker, which the zoo has, with a plain head in a second file, which the zoo cannot write": [
        "ClefOmniForJointSchema",
    ],
}

# Dense models that share their source with an MoE model.
DENSE = [
    "BgeM3EmbeddingModel",
    "ClefFlashForJointSchema",
    "ColBERTJinaRobertaModel",
    "ColBERTLfm2Model",
    "ColBERTModernBertModel",
    "ColQwen3_5",
    "Cosmos3EdgeForConditionalGeneration",
    "D3ForSequenceClassification",
    "EmbeddingGemma2Model",
    "Gemma4UnifiedForConditionalGeneration",
    "Glm4vForConditionalGeneration",
    "GlmOcrForConditionalGeneration",
    "GteForSequenceClassification",
    "GteModel",
    "GteNewForSequenceClassification",
    "GteNewModel",
    "HF_ColBERT",
    "MiniCPM3ForCausalLM",
    "MiniCPMO",
    "MiniCPMOcrForConditionalGeneration",
    "MiniCPMV",
    "MiniCPMV4_6ForConditionalGeneration",
    "PanguEmbeddedForCausalLM",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5ForSlotDecision",
    "RobertaForMaskedLM",
    "RobertaForSequenceClassification",
    "RobertaForTokenClassification",
    "RobertaModel",
    "XLMRobertaForSequenceClassification",
    "XLMRobertaForTokenClassification",
    "XLMRobertaModel",
]
