"""Configs, headers and files that stop a load, and what the user is told."""

import json
import re
import time

import pytest
import torch

from loading.stored_forms import (
    FORMS,
    FP8_BLOCKS,
    changed_group,
    changed_weights,
    checkpoint_of,
    gptq,
    named,
    write_folder,
)
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.dialects import patterns
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.lookup import Lookup

MODULE, EXPERTS = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.experts"
GPTQ, AWQ, AUTO_ROUND, CT = (FORMS[form].config for form in ("gptq", "awq", "auto-round", "ct-int4"))
MODELOPT = FORMS["modelopt-nvfp4"].config
STATIC = dict(num_bits=8, type="int", strategy="tensor")


def refusal(*parts, kind=ValueError):
    return pytest.raises(kind, match=".*".join(map(re.escape, parts)))


UNSUPPORTED = [
    (GPTQ | {"bits": 2}, "2-bit integer weights"),
    (GPTQ | {"bits": 3}, "3-bit integer weights"),
    (GPTQ | {"dynamic": {".*o_proj": {"bits": 3}}}, "3-bit integer weights"),
    (AWQ | {"bits": 8}, "8-bit AWQ"),
    (AUTO_ROUND | {"bits": 2}, "2-bit integer weights"),
    (AUTO_ROUND | {"act_bits": 4}, "INT4 activations"),
    (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type 'mx_fp'"),
    (AUTO_ROUND | {"packing_format": "gguf"}, "packing_format 'gguf'"),
    (changed_weights("ct-int4", num_bits=3), "3-bit integer weights"),
    (changed_weights("ct-mxfp4", num_bits=6), "MXFP6"),
    (changed_weights("ct-fp8-channel", symmetric=False), "floating-point weights with zero points"),
    (changed_group("ct-w8a8", input_activations=STATIC | {"num_bits": 4}), "INT4 activations beside INT8"),
    (changed_group("ct-fp8-channel", input_activations=STATIC), "INT8 activations beside FP8"),
    (changed_group("ct-w8a8", input_activations=STATIC, output_activations=STATIC), "input and its output"),
    (FORMS["mxfp8"].config | {"moe_quant_algo": "INT4"}, "moe_quant_algo 'int4'"),
    (CT | {"format": "marlin-24"}, "format 'marlin-24'"),
    (CT | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
    (CT | {"sparsity_config": {"format": "dense", "targets": ["Linear"]}}, "sparsity"),
    (CT | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
    (CT | {"config_groups": {}}, "weights are not quantized"),
    (FP8_BLOCKS | {"store_dtype": "mxfp6"}, "stored as 'mxfp6'"),
    (FP8_BLOCKS | {"mxfp4_block_size": 16}, "mxfp4_block_size of 16"),
    (MODELOPT | {"quant_algo": "INT8_PB_WO"}, "quant_algo 'INT8_PB_WO'"),
    (MODELOPT | {"weight_scale_encoding": "csf"}, "weight_scale_encoding 'csf'"),
    (MODELOPT | {"group_size": 32}, "group_size of 32"),
    ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
]


@pytest.mark.parametrize(("config", "cause"), UNSUPPORTED, ids=[cause for _, cause in UNSUPPORTED])
def test_an_unsupported_scheme(config, cause):
    checkpoint = checkpoint_of(config)
    with refusal("moe_quant does not support", cause, "without --quantization moe_quant", kind=Unsupported):
        checkpoint.declared(MODULE)
        checkpoint.declared(f"{EXPERTS}.0.down_proj", expert=True)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation transform"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (AUTO_ROUND | {"rotation_config": {"type": "hadamard"}}, "rotation transform"),
        (FP8_BLOCKS | {"fmt": "e5m2"}, "fmt 'e5m2'"),
    ],
)
def test_a_key_that_vllm_would_ignore_is_refused_outright(config, cause):
    with refusal("moe_quant does not support", cause, "neither do vLLM's own kernels"):
        checkpoint_of(config)


def test_an_unsupported_scheme_matters_only_for_a_module_that_is_loaded():
    def checkpoint(module):
        layers = {MODULE: {"quant_algo": "NVFP4"}, module: {"quant_algo": "INT8_PB_WO"}}
        config = dict(quant_method="modelopt", quant_algo="MIXED_PRECISION", quantized_layers=layers)
        tensors = FORMS["modelopt-nvfp4"].random(64, 128)[0]
        return checkpoint_of(config, named(MODULE, tensors) | named(module, tensors), num_hidden_layers=2)

    for draft in ("mtp.layers.0.mlp.down_proj", "model.layers.2.mlp.down_proj"):
        checkpoint(draft).require_support()
    with refusal("quant_algo 'INT8_PB_WO'", kind=Unsupported):
        checkpoint("model.layers.1.mlp.down_proj").require_support()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bits": 4}, "names no quant_method; add that key"),
        (GPTQ | {"bits": "4"}, "'bits' in the quantization config must be an integer; got '4'"),
        (GPTQ | {"group_size": 0}, "'group_size' in the quantization config must be a positive size"),
        (GPTQ | {"sym": "yes"}, "'sym' in the quantization config must be true or false"),
        (AWQ | {"modules_to_not_convert": [3]}, "'modules_to_not_convert' in the quantization config must be a list"),
        (FP8_BLOCKS | {"weight_block_size": [128]}, "'weight_block_size' in the quantization config must be two"),
        (FP8_BLOCKS | {"activation_scheme": "lazy"}, "must be one of dynamic, static, none; got 'lazy'"),
        (changed_weights("ct-int4", type="fixed"), "'type' in the quantization config must be one of int, float"),
        (changed_weights("ct-int4", strategy="row"), "'strategy' in the quantization config must be one of tensor"),
        (changed_weights("ct-int4", actorder="some"), "'actorder' in the quantization config must be one of group"),
    ],
)
def test_a_malformed_config(config, message):
    with refusal(message):
        checkpoint_of(config)


def test_a_checkpoint_that_is_not_quantized():
    with refusal("not quantized: its config.json has no quantization_config", "without", kind=Unsupported):
        checkpoint_of(None).require_support()
    with refusal("says GPTQ, but its tensors are not quantized", kind=Unsupported):
        checkpoint_of(GPTQ, {f"{MODULE}.weight": torch.zeros(8, 8)}).require_support()


def needed_tensors(form):
    tensors, _ = FORMS[form].random(256, 384)
    scheme = checkpoint_of(FORMS[form].config, named(MODULE, tensors)).stored(MODULE)
    optional = {"g_idx": not scheme.reordered, "qzeros": scheme.symmetric}
    return tensors, [suffix for suffix in scheme.suffixes.values() if not optional.get(suffix)]


@pytest.mark.parametrize("form", FORMS)
def test_each_missing_tensor_is_named(form):
    tensors, needed = needed_tensors(form)
    for suffix in needed:
        rest = {name: tensor for name, tensor in tensors.items() if name != suffix}
        with refusal(f"{MODULE}.{suffix} is missing", "download or quantize it again"):
            checkpoint_of(FORMS[form].config, named(MODULE, rest)).stored(MODULE)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("spoil", [lambda t: torch.stack([t] * 5), lambda t: t.to(torch.int16)], ids=["shape", "dtype"])
def test_each_misshapen_tensor_is_named(form, spoil):
    tensors, needed = needed_tensors(form)
    for suffix in needed:
        with refusal(f"{MODULE}.{suffix} is ", "moe_quant does not know their layout"):
            checkpoint_of(FORMS[form].config, named(MODULE, tensors | {suffix: spoil(tensors[suffix])})).stored(MODULE)


def test_a_tensor_that_would_be_ignored():
    tensors = FORMS["modelopt-nvfp4"].random(64, 128)[0] | {"pre_quant_scale": torch.ones(128)}
    with refusal("NVFP4 in groups of 16 with a tensor called pre_quant_scale", kind=Unsupported):
        checkpoint_of(MODELOPT, named(MODULE, tensors)).stored(MODULE)


def test_zero_points_that_the_scheme_lacks_are_not_left_to_vllm():
    tensors = FORMS["ct-int4-asym"].random(64, 128)[0]
    with refusal(f"{MODULE}.weight_zero_point has no meaning") as caught:
        checkpoint_of(changed_weights("ct-int4-asym", symmetric=True), named(MODULE, tensors)).stored(MODULE)
    assert caught.type is ValueError


def test_a_group_size_is_not_guessed_when_the_last_group_is_short():
    with refusal(f"{MODULE}.scales has no whole number of groups"):
        checkpoint_of(GPTQ, named(MODULE, gptq(64, 160, None, group=56)[0])).stored(MODULE)


def test_fused_parts_that_are_stored_differently():
    tensors = named("attn.q_proj", gptq(64, 128, None)[0]) | named("attn.k_proj", gptq(64, 128, None, bits=8)[0])
    with refusal("attn.qkv_proj computes attn.q_proj and attn.k_proj as one", "INT4", "INT8", "Quantize these"):
        Lookup(checkpoint_of(GPTQ, tensors)).linear("attn.qkv_proj", {})


@pytest.mark.parametrize(
    ("plain", "message"),
    [
        (["1.up_proj"], f"{EXPERTS}.1.up_proj as one matrix, but they are stored differently"),
        (["0.down_proj", "1.down_proj"], "has only one of its two matrices quantized; quantize both"),
    ],
)
def test_experts_that_are_partly_quantized(plain, message):
    tensors = {}
    for name in (f"{expert}.{part}_proj" for expert in range(2) for part in ("gate", "up", "down")):
        tensors |= named(f"{EXPERTS}.{name}", {"weight": torch.zeros(8, 8)} if name in plain else gptq(8, 128, None)[0])
    with refusal(EXPERTS, message):
        Lookup(checkpoint_of(GPTQ, tensors)).experts(EXPERTS, ["gate_proj", "up_proj"], "down_proj")


def header(table):
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", b'{\n  "a": 1,\n}', "config.json is not valid JSON at line"),
        ("config.json", b"[]", "config.json does not hold the JSON object"),
        ("model.safetensors", b"", "model.safetensors is cut short"),
        ("model.safetensors", b"some other kind of file", "model.safetensors is cut short, or is not a safetensors"),
        ("model.safetensors", header([]), "model.safetensors does not hold the JSON object"),
        ("model.safetensors", header({"a.scales": {"dtype": "F16"}}), "tensor a.scales gives no dtype and shape"),
        ("model.safetensors.index.json", b"{}", "has no weight_map"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "2.safetensors"}}', "2.safetensors is missing"),
    ],
)
def test_a_damaged_file(tmp_path, file, content, message):
    (write_folder(tmp_path, GPTQ, named(MODULE, gptq(8, 128, None)[0])) / file).write_bytes(content)
    with refusal(message, "download"):
        Checkpoint.from_folder(tmp_path)


PLACES_OF_PATTERNS = {
    "gptq": lambda pattern: GPTQ | {"dynamic": {f"-:{pattern}": {}}},
    "auto-round": lambda pattern: AUTO_ROUND | {"extra_config": {pattern: {"bits": 16}}},
    "compressed-tensors": lambda pattern: CT | {"ignore": [f"re:{pattern}"]},
}


@pytest.mark.parametrize("dialect", PLACES_OF_PATTERNS)
@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(.|..|.?.)*\d\d\d", "takes too long to match"),
        ("((a{999}){999}){999}", "repeats too often"),
        ("(" * 5000 + ")" * 5000, "is not usable"),
        ("(unclosed", "is not usable"),
    ],
    ids=["backtracks", "unrolls", "nests", "malformed"],
)
def test_a_pattern_cannot_hang_the_load(monkeypatch, dialect, pattern, cause):
    monkeypatch.setattr(patterns, "_MATCH_SECONDS", 0.05)
    start = time.process_time()
    with refusal("the pattern", cause):
        checkpoint_of(PLACES_OF_PATTERNS[dialect](pattern)).declared(MODULE * 2)
    assert time.process_time() - start < 3


def test_many_patterns_share_one_budget(monkeypatch):
    monkeypatch.setattr(patterns, "_TOTAL_SECONDS", 0.01)
    with refusal("takes too long to"):
        checkpoint = checkpoint_of(CT | {"ignore": [f"re:.*.*.*x{number}" for number in range(10)]})
        for _ in range(10_000):
            checkpoint.declared(MODULE)


def test_a_glob_cannot_hang_the_load():
    start = time.process_time()
    assert checkpoint_of(MODELOPT | {"ignore": ["*?" * 20 + "x"]}).declared(MODULE * 2)
    assert time.process_time() - start < 3
