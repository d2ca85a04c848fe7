"""vLLM's features in whole engines: adapters, reloads, sleep, offloading and drafts."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_checks import LIMIT, Run, engine_options
from moe_quant_plugin.testing import models, write_checkpoint
from moe_quant_plugin.testing.formats import FORMATS

RANK = 8
FEW = [[31, 30, 29], [2]]


def write_adapted(folder, monkeypatch, *arguments, **options):
    """A checkpoint, and a PEFT adapter for all its matrices. The routers and expected logits are those of both."""
    tensors, fit_routers = {}, models.fit_routers

    def merge_then_fit(model, prompt, generator):
        for name, matrix in models.matrices(model):
            rows, columns = matrix.shape
            a = (torch.randn(RANK, columns, generator=generator) / columns**0.5).bfloat16()
            b = (torch.randn(rows, RANK, generator=generator) / RANK**0.5 / 2).bfloat16()
            if name != "lm_head":
                matrix += b.float() @ a.float()
                tensors.update({f"base_model.model.{name}.lora_{k}.weight": t for k, t in (("A", a), ("B", b))})
        fit_routers(model, prompt, generator)

    monkeypatch.setattr(models, "fit_routers", merge_then_fit)
    base, adapter = write_checkpoint(folder / "base", *arguments, **options), folder / "adapter"
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": sorted({name.split(".")[-3] for name in tensors})}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return base, adapter


def lora_options(device):
    """vLLM gives no prompt logprobs where the head may have an adapter."""
    lora = {"enable_lora": True, "max_lora_rank": RANK, "lora_target_modules": ["qkv_proj", "o_proj", "experts"]}
    return engine_options(device, compiled=False) | lora


def test_an_adapter_on_attention_and_experts(engines, tmp_path, monkeypatch):
    base, adapter = write_adapted(tmp_path, monkeypatch)
    run = Run(engines, base, lora_options(engines.device), adapter=adapter, batches=FEW)
    assert run.worst_error < LIMIT
    assert "AdaptedExperts" in run.ranks[0]["modular"]
    run.assert_mode(compiled=False)


@pytest.mark.cpu_engine
def test_an_adapter_on_two_ranks_after_a_reload(engines, tmp_path, monkeypatch):
    first = write_checkpoint(tmp_path / "first", quantization="fp8-block", seed=1)
    base, adapter = write_adapted(tmp_path, monkeypatch, quantization="fp8-block")
    # Once experts have adapters, vLLM looks for their weights under PEFT's names.
    stored = load_file(base / "model.safetensors")
    renamed = {re.sub(r"(experts\.\d+\.\w+)", r"\1.base_layer", name): tensor for name, tensor in stored.items()}
    save_file(renamed, base / "model.safetensors")
    options = lora_options("cpu") | {"tensor_parallel_size": 2}
    assert Run(engines, base, options, model=first, reload=base, adapter=adapter, batches=FEW).worst_error < LIMIT


@pytest.mark.parametrize(("architecture", "quantization"), [("deepseek_v3", "fp8-block"), ("gpt_oss", "mxfp4")])
def test_other_weights_after_a_reload_and_on_a_gpu_after_sleep(engines, tmp_path, architecture, quantization):
    first, second = (write_checkpoint(tmp_path / str(seed), architecture, quantization, seed=seed) for seed in (1, 0))
    options = engine_options(engines.device, compiled=True, mla=architecture == "deepseek_v3")
    options |= {
        "enable_sleep_mode": engines.device == "cuda",
        "additional_config": {"moe_quant": {"activations": "16bit"}},
    }
    run = Run(engines, second, options, model=first, reload=second, batches=FEW)
    assert run.worst_error < LIMIT
    run.assert_mode(compiled=True)


@pytest.mark.cpu_engine
@pytest.mark.parametrize(
    ("architecture", "quantization"), [("glm4_moe", "fp8-tensor"), ("mixtral", "gptq-int4-act-order")]
)
def test_real_weights_after_dummy_ones_with_a_quantized_head_and_cache(engines, tmp_path, architecture, quantization):
    folder = write_checkpoint(
        tmp_path, architecture, quantization, quantize_lm_head=True, kv_cache_scales=True, shards=2
    )
    options = engine_options("cpu", compiled=False) | {"load_format": "dummy", "kv_cache_dtype": "fp8"}
    run = Run(engines, folder, options, reload=folder, batches=FEW)
    assert run.worst_error < 0.1  # Keys and values keep only four significant bits.
    assert all(0.02 <= scale <= 0.04 for scales in run.ranks[0]["kv_scales"] for scale in scales)


@pytest.mark.parametrize(
    "offload",
    [
        pytest.param({"cpu_offload_gb": 1}, id="mapped"),
        pytest.param({"offload_group_size": 1, "offload_num_in_group": 1}, id="prefetched", marks=pytest.mark.gpu),
    ],
)
def test_offloaded_layers_with_mla(engines, tmp_path, offload):
    """On the CPU nothing moves, but the parameters still take the names that offloading needs."""
    options = engine_options(engines.device, compiled=False, mla=True) | offload
    options["additional_config"] = {"moe_quant": {"activations": "16bit"}}
    run = Run(engines, write_checkpoint(tmp_path, "deepseek_v3", "fp8-block"), options, batches=FEW)
    assert run.worst_error < LIMIT
    run.assert_mode(compiled=False)
    if engines.device == "cuda" and "cpu_offload_gb" in offload:
        assert run.ranks[0]["mapped_bytes"] > 0.9 * run.ranks[0]["packed_bytes"]


def write_with_draft(folder, quantized_experts):
    """GLM with a copy of its last layer for multi-token prediction, and that layer's gate, down and up weights."""
    plain, model = (write_checkpoint(folder / str(kind), "glm4_moe", kind) for kind in (None, "gptq-int4"))
    tensors, unrounded = (load_file(one / "model.safetensors") for one in (model, plain))
    last = {name: tensor for name, tensor in tensors.items() if name.startswith("model.layers.1.")}
    names = [f"model.layers.1.mlp.experts.{e}.{part}_proj" for e in range(8) for part in ("gate", "down", "up")]
    weights = [FORMATS["gptq-int4"].quantize(unrounded[f"{name}.weight"].float(), name)[1] for name in names]
    if not quantized_experts:  # and the config does not say so, as in many published checkpoints
        last = {name: tensor for name, tensor in last.items() if ".experts." not in name}
        last |= {f"{name}.weight": weight.bfloat16() for name, weight in zip(names, weights, strict=True)}
    tensors |= {name.replace("layers.1.", "layers.2."): tensor.clone() for name, tensor in last.items()}
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"model.layers.2.{name}.weight"] = torch.ones(256).bfloat16()
    tensors["model.layers.2.eh_proj.weight"] = torch.eye(256, 512).bfloat16()
    save_file(tensors, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return model, [[weight.double() for weight in weights[first : first + 3]] for first in range(0, 24, 3)]


@pytest.mark.parametrize("method", ["UnquantizedFusedMoEMethod", "MoeQuantMoEMethod"])
def test_the_checkpoints_own_draft_with_plain_or_quantized_experts(engines, tmp_path, method):
    """The CPU loads the draft and runs its experts, but cannot decode with it."""
    folder, weights = write_with_draft(tmp_path, quantized_experts=method == "MoeQuantMoEMethod")
    options = engine_options(engines.device, compiled=False)
    options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 1}
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0)).bfloat16().double()
    run = Run(engines, folder, options, draft_input=x.tolist(), batches=FEW if engines.device == "cuda" else [])
    if engines.device == "cuda":
        assert run.worst_error < LIMIT
    draft = run.ranks[0]["draft"]
    assert draft["methods"] == ["MoeQuantLinearMethod", method]
    pairs = zip(x.repeat_interleave(2, 0), weights, strict=True)
    terms = torch.stack([down @ (torch.nn.functional.silu(gate @ row) * (up @ row)) for row, (gate, down, up) in pairs])
    wanted = terms[0::2] + terms[1::2]
    assert ((torch.tensor(draft["experts"]) - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < LIMIT
