"""The job that times one of a model's layers on random weights, with or without the plugin."""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import torch
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context

from moe_quant_plugin.cli.compare import compat, single_layers
from moe_quant_plugin.cli.compare.engine_args import VllmOptions
from moe_quant_plugin.cli.compare.meter import Meter
from moe_quant_plugin.cli.compare.model_layers import FUSED, ModelLayer
from moe_quant_plugin.cli.compare.shapes import Linear, count_copies
from moe_quant_plugin.cli.compare.workers import Results


@functools.cache
def _configure(model: str, words: tuple[str, ...], side: str, max_tokens: int) -> VllmConfig:
    """The layers of a process share it, as a model's do."""
    config = VllmOptions(model, words).for_layers(side, max_tokens).create_engine_config()
    compat.declare_fused(config, FUSED)
    return config


def fill_randomly(layer: Module) -> int:
    """Give a layer codes of every value, and scales that keep its output finite. Returns the parameters' bytes.

    vLLM's dummy loader leaves INT4 codes unset, and a card draws less power, and so runs faster, on zeros.
    """
    for name, parameter in layer.named_parameters():
        data, leaf = parameter.data, name.rpartition(".")[2]
        if not data.numel() or any(word in leaf for word in ("weight_shape", "g_idx", "e_score")):
            continue
        if "scale" not in leaf and data.is_floating_point() and data.itemsize > 1:
            data.normal_(0, 0.02)
        elif "scale" not in leaf:
            data.view(torch.uint8).random_(0, 256)
            if data.dtype == torch.float8_e4m3fn:
                data.view(torch.uint8).bitwise_and_(0xDF)  # clears an exponent bit, so that no code is NaN
        elif data.itemsize == 1:
            low, high = (96, 120) if data.dtype == torch.float8_e4m3fn else (118, 122)  # E4M3, or else E8M0
            data.view(torch.uint8).random_(low, high)
        elif "global_scale" in leaf:  # compressed-tensors stores the reciprocals of ModelOpt's
            data.fill_(1e2 if "input" in leaf else 1e4)
        elif "scale_2" in leaf or "input_scale" in leaf:
            data.fill_(1e-2 if "input" in leaf else 1e-4)
        else:
            data.uniform_(1e-3, 2e-3)
    return sum(parameter.nbytes for parameter in layer.parameters())


def _build_copies(layer: ModelLayer, config: VllmConfig, device: torch.device) -> list[Module]:
    copies: list[Module] = []
    wanted = 1
    while len(copies) < wanted:
        copies.append(single_layers.create(layer.shape, layer.name, config.quant_config, device))
        weight_bytes = fill_randomly(copies[-1])
        single_layers.repack(copies[-1], device)
        wanted = count_copies(weight_bytes) if isinstance(layer.shape, Linear) else 1
    return copies


def measure_layer(
    model: str, words: tuple[str, ...], side: str, layer: ModelLayer, tokens: Sequence[int]
) -> Iterator[Results]:
    """First the kernel that serves the layer, and then samples of its time at each token count."""
    meter, config = Meter(), _configure(model, words, side, max(tokens))
    with tempfile.TemporaryDirectory() as folder:
        compat.start_lone_worker(config, Path(folder), meter.device, meter.distributed_backend)
        torch.set_default_dtype(cast(torch.dtype, config.model_config.dtype))
        torch.manual_seed(0)
        with compat.loading(config):
            copies = _build_copies(layer, config, meter.device)
            if not (kernels := compat.find_kernels(copies[0])):
                raise ValueError(f"vLLM reads the config as leaving {layer.name} unquantized")
            cells = {m: single_layers.make_calls(copies, layer.shape, m, meter.device).calls for m in tokens}
            with set_forward_context(None, config):
                # This also compiles and allocates what a graph needs. Workspaces grow once if the largest is first.
                for m in sorted(cells, reverse=True):
                    if not all(call().isfinite().all() for call in cells[m]):
                        raise ValueError(f"its output for {m} tokens is not finite")
        meter.release_memory()
        yield {"kernel": next(iter(kernels.values()))}

        with compat.loading(config), set_forward_context(None, config):
            sample = functools.partial(meter.graph_samples, sweeps_l2=isinstance(layer.shape, Linear))
            timed = [{"tokens": m, "us": [round(us, 3) for us in sample(cells[m])]} for m in sorted(cells)]
        meter.release_memory()
        yield {"cells": timed}
