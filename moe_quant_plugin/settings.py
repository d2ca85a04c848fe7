"""The settings that users give as `--additional-config '{"moe_quant": {...}}'`."""

from dataclasses import dataclass

NAME = "moe_quant"

CHOICES = {
    "activations": ("auto", "16bit", "int8", "fp8"),
    "accumulation": ("auto", "fp32"),
    "cuda_core_gemm": ("auto", "on", "off"),
}


@dataclass(frozen=True)
class Settings:
    activations: str = "auto"
    accumulation: str = "auto"
    cuda_core_gemm: str = "auto"

    def __post_init__(self) -> None:
        for key, choices in CHOICES.items():
            if (value := getattr(self, key)) not in choices:
                known = f"{', '.join(choices[:-1])} or {choices[-1]}"
                raise ValueError(f"{NAME} setting {key}={value!r} is not a known value; use {known}")


def read_settings(additional_config: object) -> Settings:
    given = additional_config.get(NAME, {}) if isinstance(additional_config, dict) else {}
    if not isinstance(given, dict):
        raise ValueError(f'the {NAME} settings must be an object such as {{"activations": "auto"}}; got {given!r}')
    for key in given:
        if key not in CHOICES:
            raise ValueError(f"unknown {NAME} setting {key!r}; the settings are: {', '.join(CHOICES)}")
    return Settings(**given)
