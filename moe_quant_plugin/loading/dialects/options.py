"""Typed access to a quantization config, and the checks that dialects share."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.plain_text import plain_error

_MAX_SIZE = 2**24
_KINDS = {int: "an integer", bool: "true or false", str: "a string", list: "a list", dict: "an object"}


# Keys whose value is one of a few words. Tools and people write those in either case.
_WORDS = (
    *("quant_method", "format", "checkpoint_format", "packing_format", "version", "backend", "pack_dtype", "fmt"),
    *("scale_fmt", "activation_scheme", "type", "strategy", "actorder", "data_type", "act_data_type", "store_dtype"),
    *("expert_dtype", "quantization_status"),
)


def lower_words(config: dict[str, Any]) -> None:
    """Put the words of a config and of the objects within it in lower case, in place."""
    pending = [config]
    while pending:
        holder = pending.pop()
        holder.update({key: holder[key].lower() for key in _WORDS if isinstance(holder.get(key), str)})
        pending += [value for value in holder.values() if isinstance(value, dict)]


def refuse(what: str) -> NoReturn:
    """For what vLLM cannot serve either. It would ignore the key that says so, and might compute nonsense."""
    raise plain_error(
        f"moe_quant does not support {what}, and neither do vLLM's own kernels; "
        "use a checkpoint with plain INT4, INT8, FP8, NVFP4 or MXFP4 weights"
    )


def _malformed(key: str, wanted: str, value: object) -> NoReturn:
    raise plain_error(
        f"{key!r} in the quantization config must be {wanted}; got {reprlib.repr(value)}. Correct the config"
    )


def option(config: Mapping[str, Any], key: str, kind: type, default: Any = ...) -> Any:
    """The value of a key, or `default` if that is given and the key is absent or null."""
    value = config.get(key)
    if value is None and default is not ...:
        return default
    if kind is bool and type(value) is int and value in (0, 1):
        return bool(value)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        _malformed(key, _KINDS[kind], value)
    return value


def word(config: Mapping[str, Any], key: str, words: Sequence[str], default: str | None) -> Any:
    """The value of a key that must be one of these words."""
    value = option(config, key, str, default)
    if value != default and value not in words:
        _malformed(key, f"one of {', '.join(words)}", value)
    return value


def names(config: Mapping[str, Any], *keys: str) -> list[str]:
    """The module names under these keys, each of which may hold one name, a list, or a list of lists."""
    found = []
    for key in keys:
        for entry in [config[key]] if isinstance(config.get(key), str) else option(config, key, list, []):
            found += entry if isinstance(entry, list) else [entry]
        if not all(isinstance(name, str) for name in found):
            _malformed(key, "a list of names", config[key])
    return found


def group_size(config: Mapping[str, Any], key: str = "group_size") -> int | None:
    size = option(config, key, int)
    if size != -1 and not 1 <= size <= _MAX_SIZE:
        _malformed(key, "a positive size, or -1 for one group a row", size)
    return None if size == -1 else size


def block_size(config: Mapping[str, Any], key: str) -> tuple[int, int]:
    sizes = config.get(key)
    if isinstance(sizes, str) and all(size.isdecimal() and len(size) < 10 for size in sizes.split("x")):
        sizes = [int(size) for size in sizes.split("x")]
    if not isinstance(sizes, list | tuple) or [type(n) is int and 1 <= n <= _MAX_SIZE for n in sizes] != [True, True]:
        _malformed(key, "two positive sizes", config.get(key))
    return sizes[0], sizes[1]


def integer_type(bits: int) -> WeightType:
    if bits not in (4, 8):
        raise Unsupported(f"{bits}-bit integer weights")
    return WeightType.INT4 if bits == 4 else WeightType.INT8
