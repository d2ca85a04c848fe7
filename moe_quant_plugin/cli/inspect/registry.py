"""Whether the installed vLLM has a model's architecture. Its registry is read as source: importing it takes seconds."""

import ast
import functools
import importlib.util
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from moe_quant_plugin.plain_text import plain_error


class Support(NamedTuple):
    """`in_vllm` is None if that cannot be told, and `caveat` says what anything but True means."""

    name: str | None
    in_vllm: bool | None
    caveat: str | None = None


class Registry(NamedTuple):
    """`dropped` gives the last release that had each architecture."""

    current: frozenset[str]
    dropped: dict[str, str]


def _source(package: str, file: str) -> str:
    """Empty if the package or the file is absent."""
    spec = importlib.util.find_spec(package)
    path = Path(spec.origin).parent / file if spec and spec.origin else None
    return path.read_text(encoding="utf-8") if path and path.is_file() else ""


@functools.cache
def read_registry() -> Registry:
    """Empty without vLLM, or with a release that lays its tables out otherwise."""
    tables = {
        ast.unparse(node.targets[0]): node.value
        for node in ast.parse(_source("vllm", "model_executor/models/registry.py")).body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict)
    }

    def entries(table: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for key, value in zip(tables[table].keys, tables[table].values, strict=True) if table in tables else ():
            if key is None:  # **another_table
                found |= entries(ast.unparse(value))
            elif isinstance(key, ast.Constant):
                found[str(key.value)] = str(value.value) if isinstance(value, ast.Constant) else ""
        return found

    return Registry(current=frozenset(entries("_VLLM_MODELS")), dropped=entries("_PREVIOUSLY_SUPPORTED_MODELS"))


def _is_in_transformers(model_type: object) -> bool:
    source = _source("transformers", "models/auto/modeling_auto.py")
    return re.search(rf'\(\s*"{re.escape(str(model_type))}",', source) is not None


def _other_plugins() -> list[str]:
    """Installed packages that may register models of their own."""
    owners = {point.dist.name for point in metadata.entry_points(group="vllm.general_plugins") if point.dist}
    return sorted(owners - {"vllm", "moe-quant-plugin"})


def find_support(config: Mapping[str, Any]) -> Support:
    """Raises if vLLM has no way at all to build the model of this config.json."""
    names, registry = config.get("architectures"), read_registry()
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        return Support(None, None, "config.json lists no architectures, so whether vLLM has this one is not checked")
    if not registry.current:
        return Support(names[0], None, f"vLLM's registry was not found, so whether it has {names[0]} is not checked")
    if known := [name for name in names if name in registry.current]:
        return Support(known[0], True)
    name = names[0]
    lack = f"vLLM has no architecture {name}"
    if name in registry.dropped:
        lack += f" after release {registry.dropped[name]}"
    if _is_in_transformers(config.get("model_type")) or config.get("auto_map"):
        return Support(name, False, f"{lack}, so it would try Transformers' code or the model's own, which may fail")
    if plugins := _other_plugins():
        return Support(name, False, f"{lack}, so it loads only if another plugin adds it ({', '.join(plugins)})")
    raise plain_error(f"{lack}, nor has Transformers; check 'architectures' in config.json, or install a plugin for it")
