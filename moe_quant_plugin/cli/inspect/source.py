"""A checkpoint's config and headers, from a folder or a hub name. No weights are read or downloaded."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.files import read_json
from moe_quant_plugin.loading.headers import parse_headers


def open_checkpoint(model: str) -> Checkpoint:
    checkpoint = Checkpoint.from_folder(Path(model)) if Path(model).exists() else _from_hub(model)
    if not checkpoint.modules:
        raise ValueError(f"{model} has no safetensors files to inspect; download them, or convert its weights")
    return checkpoint


def _from_hub(name: str) -> Checkpoint:
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    def read(file: str) -> dict[str, Any] | None:
        try:
            path = hub.hf_hub_download(name, file)
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise ValueError(f"{file} of {name} could not be downloaded ({error}); check the network") from None
        return read_json(Path(path))

    utils.disable_progress_bars()
    try:
        files = hub.get_safetensors_metadata(name).files_metadata.values()
    except errors.HFValidationError:
        raise ValueError(f"{name} is neither a folder nor a hub name; check its spelling") from None
    except Exception as error:  # the client's own errors and those of its HTTP library have no common base
        cached = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str) and any(Path(cached).parent.glob("*.safetensors")):
            return Checkpoint.from_folder(Path(cached).parent)
        raise ValueError(
            f"{name} is not a folder, and the hub gave no safetensors headers for it ({error}); "
            "check the name, your access and the network"
        ) from None
    config = read("config.json")
    if config is None:
        raise ValueError(f"{name} has no config.json; name the repository of a checkpoint")
    entries = {tensor: asdict(entry) for file in files for tensor, entry in file.tensors.items()}
    return Checkpoint(config, read, parse_headers(entries))
