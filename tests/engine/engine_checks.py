"""The options that the tests start engines with, and the measures that judge what comes back."""

import contextlib
import io
import json
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file

from engine_server import EngineServer
from moe_quant_plugin import cli

# BF16 arithmetic moves a token's logits by about 0.01 of their size; one wrong tensor, by 0.05 or more.
LIMIT = 0.025

_SMALL = {
    "max_model_len": 64,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 26,
    "gpu_memory_utilization": 0.03,  # Many engines share one card.
    "enable_prefix_caching": False,
}
_NO_WARM_UP = {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}
_COMPILED = {"prefill_cudagraph_capture_token_sizes": [1, 2, 4, 16]}  # Sizes between get rows whose expert is -1.
_GRAPHS_ONLY = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}


def engine_options(device: str, *, compiled: bool, mla: bool = False) -> dict[str, Any]:
    """A small engine with the plugin. On a GPU it always captures CUDA graphs, and needs only Triton for attention."""
    options = _SMALL | {"quantization": "moe_quant"}
    if device == "cpu":
        return options | {"enforce_eager": not compiled}
    # vLLM's "CPU" prefill is plain torch, and runs on any device.
    attention = {"backend": "TRITON_MLA", "mla_prefill_backend": "CPU"} if mla else {"backend": "TRITON_ATTN"}
    graphs = _COMPILED if compiled else _GRAPHS_ONLY
    return options | {"attention_config": attention, "kernel_config": _NO_WARM_UP, "compilation_config": graphs}


def command_line(options: dict[str, Any]) -> list[str]:
    """Engine options as the arguments of `vllm serve`."""
    arguments = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments += [f"--{flag}" if value else f"--no-{flag}"]
        else:
            arguments += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return arguments


def expected(folder: Path) -> tuple[list[int], torch.Tensor]:
    """A checkpoint's prompt and its logits."""
    tensors = load_file(folder / "expected.tensors")
    return tensors["input_ids"].flatten().tolist(), tensors["logits"].float()


def token_errors(logprobs: list[list[float]], logits: torch.Tensor) -> torch.Tensor:
    """Each token's relative distance from the expected logits. Rows are centred, which makes logprobs comparable."""
    got, wanted = (rows - rows.mean(-1, keepdim=True) for rows in (torch.tensor(logprobs), logits[: len(logprobs)]))
    return ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).nan_to_num(torch.inf)


class Run:
    """One engine's answers to the prompt of the checkpoint in `folder`."""

    def __init__(
        self, engines: EngineServer, folder: Path, options: dict[str, Any], name: str = "generate", **job: Any
    ) -> None:
        prompt, logits = expected(folder)
        self._device, self._folder, self._dtype = engines.device, folder, options.get("dtype", "auto")
        result = engines.run(name, **({"model": folder, "prompt": prompt, "options": options} | job))
        self.ranks, self.logprobs, self.imported = result["ranks"], result["logprobs"], result["imported"]
        self.errors = [token_errors(rows, logits) for rows in self.logprobs]
        self.worst_error = max((float(errors.max()) for errors in self.errors), default=torch.inf)
        print(f"worst token's error: {self.worst_error:.4f}")

    def plugin_layers(self) -> set[str]:
        """The last part of the name of each layer that the plugin serves, after checking that it serves them all."""
        served = []
        for rank in self.ranks:
            ours = {name for name, method in rank["methods"].items() if method.startswith("moe_quant_plugin.")}
            for name, method in rank["methods"].items():
                assert name in ours or "Unquantized" in method or "KVCache" in method, f"{name} runs {method}"
            served.append({name.rpartition(".")[2] for name in ours if "KVCache" not in rank["methods"][name]})
        assert all(layers == served[0] for layers in served)
        return served[0]

    def assert_inspect_agrees(self, quantization_config: dict[str, Any] | None = None) -> None:
        """`moe-quant inspect` foretold each rank's memory: exactly for packed weights, unless it says otherwise."""
        with contextlib.redirect_stdout(io.StringIO()) as out:
            options = ["--arch", "sm90", "--dtype", self._dtype, "--tp", str(len(self.ranks)), "--json"]
            options += ["--quantization-config", json.dumps(quantization_config)] if quantization_config else []
            assert cli.main(["inspect", str(self._folder), *options]) == 0
        report = json.loads(out.getvalue())
        slack = 0.05 * any("activation order" in remark for remark in report["remarks"])
        for foretold, rank in zip(report["ranks"], self.ranks, strict=True):
            assert foretold["packed_bytes"] == pytest.approx(rank["packed_bytes"], rel=slack)
            assert foretold["weight_bytes"] == pytest.approx(rank["weight_bytes"], rel=slack + 0.01)

    def assert_mode(self, *, compiled: bool) -> None:
        """The engine really ran as `engine_options` asked."""
        for rank in self.ranks:
            assert self._device in rank["devices"]
            assert rank["traced"] == compiled
            assert (rank["cuda_graphs"] > 0) == (self._device == "cuda")
