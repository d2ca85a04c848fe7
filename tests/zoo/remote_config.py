"""Copied into the checkpoints whose model type neither transformers nor vLLM knows, as their publishers do."""

from transformers import AutoConfig, PreTrainedConfig


class Config(PreTrainedConfig):
    def __init__(self, **settings):
        for key, value in settings.items():
            if key == "text_config":
                settings[key] = AutoConfig.for_model(**value)
            elif key in ("vision_config", "vit_config"):
                settings[key] = PreTrainedConfig(**value)
        super().__init__(**settings)
