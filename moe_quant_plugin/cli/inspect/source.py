"""A checkpoint's config and headers, from a folder or a hub name. No weights are read or downloaded."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.files import indexed_files, read_json
from moe_quant_plugin.loading.headers import parse_headers
from moe_quant_plugin.plugin import VLLM_REQUIREMENT

if TYPE_CHECKING:
    from moe_quant_plugin.layers.online.request import Request

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_REQUESTS_AT_ONCE = 8


def read_request(option: str | None, checkpoint: Checkpoint) -> "Request | None":
    """What `--quantization-config` asks for. vLLM's own code reads it, so only this imports vLLM."""
    if option is None:
        return None
    if importlib.util.find_spec("vllm") is None:
        raise ValueError(
            f"--quantization-config is vLLM's option, and needs vLLM; run pip install '{VLLM_REQUIREMENT}'"
        )
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for the answer
    from moe_quant_plugin.layers.online.request import Request

    return Request.from_json(option, checkpoint)


def open_checkpoint(model: str, revision: str | None = None, *, needs_headers: bool = True) -> Checkpoint:
    checkpoint = Checkpoint.from_folder(Path(model)) if Path(model).exists() else _from_hub(model, revision)
    if needs_headers and not checkpoint.modules:
        raise ValueError(f"{model} has no safetensors files to inspect; download them, or convert its weights")
    return checkpoint


def _is_absence(error: BaseException) -> bool:
    """Whether the hub answered 404 for a file.

    Mirrors and proxies leave out the header by which the client knows a missing file, and it then reports the 404 as
    the cause of a connection error.
    """
    from huggingface_hub import errors

    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code == 404
    return error.__cause__ is not None and _is_absence(error.__cause__)


def _download(name: str, revision: str | None, file: str) -> Path | None:
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # the client's own errors and those of its HTTP library have no common base
        if _is_absence(error):
            return None
        raise


def _tensor_entries(name: str, revision: str | None) -> dict[str, Any]:
    """Empty for a repository without safetensors files. The client's get_safetensors_metadata fails on a plain 404."""
    import huggingface_hub as hub

    def entries(file: str) -> dict[str, Any]:
        tensors = hub.parse_safetensors_file_metadata(name, file, revision=revision).tensors
        return {tensor: asdict(entry) for tensor, entry in tensors.items()}

    if index := _download(name, revision, _INDEX):
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            tables = pool.map(entries, (str(path.relative_to(index.parent)) for path in indexed_files(index) or ()))
            return {tensor: entry for table in tables for tensor, entry in table.items()}
    try:
        return entries(_SINGLE_FILE)
    except Exception as error:
        if _is_absence(error):
            return {}
        raise


def _from_hub(name: str, revision: str | None) -> Checkpoint:
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    def read(file: str) -> dict[str, Any] | None:
        try:
            path = _download(name, revision, file)
        except Exception as error:
            raise ValueError(f"{file} of {name} could not be downloaded ({error}); check the network") from None
        return read_json(path) if path else None

    utils.disable_progress_bars()
    subject, remedy = f"{name} is not a folder, and the hub gave no", "check the name, your access and the network"
    if revision:
        remedy = f"check the name, --revision {revision}, your access and the network"
    try:
        entries = _tensor_entries(name, revision)
    except errors.HFValidationError:
        raise ValueError(f"{name} is neither a folder nor a hub name; check its spelling") from None
    except Exception as error:
        cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str) and any(Path(cached).parent.glob("*.safetensors")):
            return Checkpoint.from_folder(Path(cached).parent)
        raise ValueError(f"{subject} safetensors headers for it ({error}); {remedy}") from None
    if (config := read("config.json")) is None:
        raise ValueError(f"{subject} config.json for it; {remedy}")
    return Checkpoint(config, read, parse_headers(entries))
