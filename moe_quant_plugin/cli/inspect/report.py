"""A forecast as text, and as the content of a JSON object."""

from typing import Any

from moe_quant_plugin.cli.inspect.forecast import Forecast
from moe_quant_plugin.layers.summary import VLLM, Group


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"


def as_lines(forecast: Forecast) -> list[str]:
    ranks, packed, other = len(forecast.packed_bytes), max(forecast.packed_bytes), forecast.other_bytes
    where = "the fullest rank" if len(set(forecast.packed_bytes)) > 1 else "each rank"
    policy = forecast.policy
    return [
        f"{forecast.dialect} checkpoint on {policy.card}, {policy.dtype_name} activations, TP {ranks}",
        *(f"  {line}" for line in forecast.summary.lines()),
        f"Weights on {where}: {_size(packed + other)} ({_size(packed)} packed, {_size(other)} other)",
        *(f"  {caveat}" for caveat in forecast.caveats),
    ]


def _group(group: Group, names: list[str]) -> dict[str, Any]:
    """Only quantized layers on vLLM's kernels have a `reason`."""
    return {key: value for key, value in group._asdict().items() if key != "reason" or value} | {"names": names}


def as_object(forecast: Forecast) -> dict[str, Any]:
    layers = [_group(group, names) for group, names in forecast.summary.groups.items()]
    layers.sort(key=lambda group: group["kernel"] == VLLM)
    other = forecast.other_bytes
    return {
        "dialect": forecast.dialect,
        "arch": f"sm{forecast.policy.arch}",
        "dtype": forecast.policy.dtype_name,
        "layers": layers,
        "notes": [{"note": note, "names": names} for note, names in forecast.summary.notes.items()],
        "remarks": forecast.summary.remarks + forecast.caveats,
        "ranks": [{"packed_bytes": packed, "weight_bytes": packed + other} for packed in forecast.packed_bytes],
    }
