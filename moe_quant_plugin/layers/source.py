"""Where an engine's checkpoint is: a folder or a hub name."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.features.conflicts import PROCESSED_WEIGHTS
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.files import read_json, weight_files
from moe_quant_plugin.loading.headers import Header, parse_headers, read_headers


class Source(NamedTuple):
    model: str
    revision: str | None

    @property
    def _folder(self) -> Path | None:
        return Path(self.model) if Path(self.model).is_dir() else None

    def _side_file(self, name: str) -> Any:
        return read_json(self._folder / name) if self._folder else get_hf_file_to_dict(name, self.model, self.revision)

    def _headers(self, load_format: str) -> dict[str, Header]:
        if load_format in PROCESSED_WEIGHTS:
            return {}
        if self._folder:
            return read_headers(weight_files(self._folder, load_format))
        return parse_headers(get_safetensors_params_metadata(self.model, revision=self.revision))

    def open(self, model: dict[str, Any], load_format: str) -> Checkpoint:
        """`model` is the content of config.json, with vLLM's overrides."""
        if load_format != "dummy":
            return Checkpoint(model, self._side_file, self._headers(load_format))
        # The files are not loaded. If they are sound and quantized, they still tell the layouts of a later reload.
        with contextlib.suppress(ValueError):
            if not (checkpoint := Checkpoint(model, self._side_file, self._headers(load_format))).is_plain:
                return checkpoint
        return Checkpoint(model, self._side_file, {})

    def files(self, load_config: Any) -> list[Path]:
        """The safetensors files. Those of a hub model are downloaded for this."""
        if self._folder:
            return weight_files(self._folder, load_config.load_format).paths
        return compat.download_weights(self.model, self.revision, load_config)

    def check_download(self, load_config: Any) -> None:
        """The hub's metadata leaves out stray files, which vLLM downloads and loads. So read what it has fetched."""
        if self._folder or load_config.load_format not in ("auto", "hf", "safetensors"):
            return
        config = try_to_load_from_cache(self.model, "config.json", load_config.download_dir, self.revision)
        if isinstance(config, str):
            read_headers(weight_files(Path(config).parent, load_config.load_format))
