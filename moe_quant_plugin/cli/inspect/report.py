"""A forecast as text, and as the content of a JSON object."""

from typing import Any

from moe_quant_plugin.cli.inspect.forecast import Forecast
from moe_quant_plugin.layers.summary import abridge


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"


def _dtype(forecast: Forecast) -> str:
    return str(forecast.policy.dtype).removeprefix("torch.")


def as_lines(forecast: Forecast) -> list[str]:
    ranks, packed, other = len(forecast.packed_bytes), max(forecast.packed_bytes), forecast.other_bytes
    where = "the fullest rank" if len(set(forecast.packed_bytes)) > 1 else "each rank"
    plain = [
        f"{len(layers)} {kind} layer{'s' * (len(layers) > 1)}: not quantized, on vLLM's kernels ({abridge(layers)})"
        for kind, layers in forecast.plain.items()
    ]
    return [
        f"{forecast.dialect} checkpoint on {forecast.policy.card}, {_dtype(forecast)} activations, TP {ranks}",
        *(f"  {line}" for line in (*forecast.summary.lines(), *plain)),
        f"Weights on {where}: {_size(packed + other)} ({_size(packed)} packed, {_size(other)} other)",
        *(f"  {caveat}" for caveat in forecast.caveats),
    ]


def as_object(forecast: Forecast) -> dict[str, Any]:
    layers = [group._asdict() | {"names": names} for group, names in forecast.summary.groups.items()]
    layers += [
        {"kind": kind, "weights": "not quantized", "kernel": "vLLM", "rounding": None, "names": names}
        for kind, names in forecast.plain.items()
    ]
    other = forecast.other_bytes
    return {
        "dialect": forecast.dialect,
        "arch": f"sm{forecast.policy.arch}",
        "dtype": _dtype(forecast),
        "layers": layers,
        "notes": [{"note": note, "names": names} for note, names in forecast.summary.notes.items()],
        "remarks": forecast.summary.remarks + forecast.caveats,
        "ranks": [{"packed_bytes": packed, "weight_bytes": packed + other} for packed in forecast.packed_bytes],
    }
