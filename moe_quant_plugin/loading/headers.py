"""The names, dtypes and shapes of a checkpoint's tensors, read without their data."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from moe_quant_plugin.loading.errors import DAMAGED
from moe_quant_plugin.loading.files import WeightFiles, parse_json, reading, refuse_lfs_pointer
from moe_quant_plugin.plain_text import plain_error

PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_MAX_NAME, _MAX_NAME_PARTS, _MAX_AXES = 1024, 64, 64  # so that matching a name and multiplying a shape stay quick
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_STACKED = re.compile(r"(.*\.experts\.(?:gate_up_proj|down_proj))(?:_(\w+))?")


class Header(NamedTuple):
    dtype: torch.dtype | str  # the file's name for a dtype that no dialect uses
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


Module = dict[str, Header]  # one module's tensors, by suffix


def split_name(tensor: str) -> tuple[str, str]:
    """A tensor's module and suffix. Stacked experts join the two with an underscore, or have no suffix."""
    if stacked := _STACKED.fullmatch(tensor):
        return stacked[1], stacked[2] or "weight"
    module, _, suffix = tensor.rpartition(".")
    return module, suffix


def _is_shape(sizes: list[Any]) -> bool:
    """Whether torch could give a tensor these sizes."""
    are_sizes = len(sizes) <= _MAX_AXES and all(type(size) is int and 0 <= size < 2**63 for size in sizes)
    return are_sizes and math.prod(filter(None, sizes)) < 2**63


def parse_headers(entries: Mapping[str, Any]) -> dict[str, Header]:
    """Headers from the entries of a safetensors file's table."""
    headers = {}
    for name, entry in entries.items():
        match entry:
            case _ if name == "__metadata__":
                pass
            case _ if len(name) > _MAX_NAME or name.count(".") >= _MAX_NAME_PARTS:
                raise plain_error(
                    f"the name {name:.200}... has over {_MAX_NAME} characters or {_MAX_NAME_PARTS} parts; {DAMAGED}"
                )
            case {"dtype": str(dtype), "shape": [*shape]} if _is_shape(shape):
                headers[name] = Header(_DTYPES.get(dtype, dtype), tuple(shape))
            case _:
                raise plain_error(f"the header of tensor {name} gives no dtype and shape; {DAMAGED}")
    return headers


def _read_file(path: Path) -> dict[str, Header]:
    with reading(path):
        if not path.is_file():
            raise plain_error(f"{path} is missing; download the checkpoint again")
        return _read_table(path)


def _read_table(path: Path) -> dict[str, Header]:
    with path.open("rb") as file:
        refuse_lfs_pointer(path, file.peek())
        length = int.from_bytes(file.read(8), "little")
        if length > min(_MAX_HEADER_BYTES, path.stat().st_size - 8):
            raise plain_error(f"{path} is cut short, or is not a safetensors file; download it again")
        entries = parse_json(file.read(length), path, DAMAGED)
    headers = parse_headers(entries)
    _check_extents(path, entries, headers, path.stat().st_size - 8 - length)
    return headers


def _check_extents(path: Path, entries: Mapping[str, Any], headers: Mapping[str, Header], size: int) -> None:
    """The format asks that the tensors fill the `size` bytes after the table, with no gap or overlap."""
    extents = []
    for name, (dtype, shape) in headers.items():
        match entries[name].get("data_offsets"):
            case [int(start), int(stop)] if isinstance(dtype, str) or stop - start == math.prod(shape) * dtype.itemsize:
                extents.append((start, stop, name))
            case _:
                raise plain_error(f"{path} gives {name} other bytes than its dtype and shape need; {DAMAGED}")
    end = 0
    for start, stop, name in sorted(extents):
        if start != end or stop < start:
            raise plain_error(f"{path} has a gap or an overlap before {name}; {DAMAGED}")
        end = stop
    if end != size:
        fault = "is cut short" if end > size else "is too long"
        raise plain_error(f"{path} {fault}: its tensors take {end:,} bytes, and it has {size:,}; download it again")


def read_headers(files: WeightFiles) -> dict[str, Header]:
    """The headers of all these files' tensors."""
    headers: dict[str, Header] = {}
    places: dict[str, Path] = {}
    for path in files.paths:
        found = _read_file(path)
        for name in sorted(found.keys() & places.keys()):
            if not (files.is_indexed and _have_same_data(name, places[name], path)):
                raise plain_error(
                    f"{name} is in both {places[name]} and {path}, and vLLM would keep whichever it reads last; "
                    "move the file that does not belong out of the folder"
                )
        headers |= found
        places |= dict.fromkeys(found, path)
    return headers


def _have_same_data(name: str, first: Path, second: Path) -> bool:
    """Some releases repeat a tensor, such as the embedding in the file of their draft layer."""
    with safe_open(first, "pt") as one, safe_open(second, "pt") as other:
        a, b = one.get_tensor(name), other.get_tensor(name)
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (a, b)))
