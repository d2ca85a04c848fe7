"""The settings that users give as `--additional-config '{"moe_quant": {...}}'`."""

import difflib
import json
import re
from dataclasses import dataclass

NAME = "moe_quant"

CHOICES = {
    "activations": ("auto", "16bit", "int8", "fp8"),
    "accumulation": ("auto", "fp32"),
    "cuda_core_gemm": ("auto", "on", "off"),
    "fallback": ("auto", "never"),
}


@dataclass(frozen=True)
class Settings:
    activations: str = "auto"
    accumulation: str = "auto"
    cuda_core_gemm: str = "auto"
    fallback: str = "auto"

    def __post_init__(self) -> None:
        for key, choices in CHOICES.items():
            if (value := getattr(self, key)) not in choices:
                known = f"{', '.join(choices[:-1])} or {choices[-1]}"
                raise ValueError(f"{NAME} setting {key}={value!r} is not a known value; use {known}")


def _refuse_misspelling(additional_config: dict) -> None:
    """Other plugins share `--additional-config`, so only a key that is clearly meant for us is refused."""
    for key in additional_config:
        letters = re.sub("[^a-z]", "", str(key).lower())
        if key != NAME and (
            letters.startswith("moequant") or difflib.get_close_matches(letters, ["moequant"], 1, 0.85)
        ):
            raise ValueError(f'--additional-config has the key {key!r}; spell it "{NAME}"')
    if stray := [key for key, choices in CHOICES.items() if additional_config.get(key) in choices]:
        example = json.dumps({NAME: {stray[0]: additional_config[stray[0]]}})
        raise ValueError(f"--additional-config has the {NAME} setting {stray[0]!r} at its top level; write {example}")


def read_settings(additional_config: object) -> Settings:
    if not isinstance(additional_config, dict):
        return Settings()
    _refuse_misspelling(additional_config)
    given = additional_config.get(NAME, {})
    if not isinstance(given, dict):
        raise ValueError(f'the {NAME} settings must be an object such as {{"activations": "auto"}}; got {given!r}')
    for key in given:
        if key not in CHOICES:
            raise ValueError(f"unknown {NAME} setting {key!r}; the settings are: {', '.join(CHOICES)}")
    return Settings(**given)
