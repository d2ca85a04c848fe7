"""A checkpoint's files: which ones vLLM loads, and the JSON in them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_quant_plugin.loading.errors import DAMAGED
from moe_quant_plugin.plain_text import plain_error

# Parsing takes up to 100 bytes of memory for each value, so these limits keep a refusal quick.
_MAX_CONFIG_BYTES = 2**25  # a config that lists every expert of the largest models has a third of that
_MAX_INDEX_BYTES = 2**28
_MAX_VALUES = 2**23  # a safetensors table has about ten for each tensor
_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise plain_error(f"{path} cannot be read ({error.strerror}); check it, or download it again") from None


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    """`start` holds the first bytes of the file."""
    if start.startswith(_LFS_POINTER):
        raise plain_error(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in {path.parent}")


def parse_json(text: bytes, source: Path, remedy: str) -> dict[str, Any]:
    if sum(map(text.count, b",[{")) > _MAX_VALUES:
        raise plain_error(f"{source} holds more than the {_MAX_VALUES:,} values that it may have; {remedy}")
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise plain_error(f"{source} is not valid JSON at {place} ({error.msg}); {remedy}") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise plain_error(f"{source} does not hold the JSON object that it should; {remedy}")
    return content


def read_json(path: Path, max_bytes: int = _MAX_CONFIG_BYTES) -> dict[str, Any] | None:
    """None if there is no such file."""
    with reading(path):
        if not path.is_file():
            return None
        if path.stat().st_size > max_bytes:
            raise plain_error(f"{path} is larger than the {max_bytes:,} bytes that it may have; check what it holds")
        text = path.read_bytes()
    refuse_lfs_pointer(path, text)
    return parse_json(text, path, "correct it, or download it again")


def indexed_files(index: Path) -> list[Path] | None:
    if (table := read_json(index, _MAX_INDEX_BYTES)) is None:
        return None
    places = table.get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(name, str) for name in places.values())):
        raise plain_error(f"{index} has no weight_map from tensors to files; {DAMAGED}")
    names = sorted(set(places.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise plain_error(f"{index} names the file {name}, which is outside its folder; {DAMAGED}")
    return [index.parent / name for name in names]


class WeightFiles(NamedTuple):
    paths: list[Path]
    is_indexed: bool = False


def weight_files(folder: Path, load_format: str = "auto") -> WeightFiles:
    """The safetensors files that vLLM's loader reads with this `--load-format`. A test holds the two together.

    This is not vLLM's own function because `moe-quant inspect` would take ten seconds to import it.
    """
    if load_format in ("pt", "npcache"):
        return WeightFiles([])
    # Hidden files, such as the `._model.safetensors` that macOS leaves, match no pattern of vLLM's.
    files = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    consolidated = [path for path in files if path.name.startswith("consolidated")]
    index = folder / "model.safetensors.index.json"
    if load_format == "mistral" or (load_format == "auto" and consolidated):
        files, index = consolidated, folder / "consolidated.safetensors.index.json"
    indexed = indexed_files(index)
    # An index beside no weights at all is part of a download of the config alone.
    if indexed and (files or any(path.is_file() for path in indexed)):
        return WeightFiles(indexed, is_indexed=True)
    return WeightFiles(files)
