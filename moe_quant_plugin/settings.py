"""The settings that users give as `--additional-config '{"moe_quant": {...}}'`."""

from dataclasses import dataclass, fields

NAME = "moe_quant"

_ACTIVATIONS = ("auto", "16bit", "fp8")


@dataclass(frozen=True)
class Settings:
    activations: str = "auto"

    def __post_init__(self) -> None:
        if self.activations not in _ACTIVATIONS:
            fault = "has no kernels in this release" if self.activations == "int8" else "is not a known value"
            raise ValueError(f"{NAME} setting activations={self.activations!r} {fault}; use auto, 16bit or fp8")


def read_settings(additional_config: object) -> Settings:
    given = additional_config.get(NAME, {}) if isinstance(additional_config, dict) else {}
    if not isinstance(given, dict):
        raise ValueError(f'the {NAME} settings must be an object such as {{"activations": "auto"}}; got {given!r}')
    known = [field.name for field in fields(Settings)]
    for key in given:
        if key not in known:
            raise ValueError(f"unknown {NAME} setting {key!r}; the settings are: {', '.join(known)}")
    return Settings(**given)
