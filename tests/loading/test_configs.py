"""Which scheme each module gets: from the headers where there are some, and else from the config."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from loading.stored_forms import (
    E8M0,
    FORMS,
    FP8_BLOCKS,
    checkpoint_of,
    fp8,
    gptq,
    mxfp4,
    named,
    nvfp4,
    write_folder,
)
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.lookup import Lookup

LAYER = "model.layers.0"
ATTENTION, EXPERTS = f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.experts"
GPTQ, AWQ, AUTO_ROUND = (FORMS[form].config for form in ("gptq", "awq", "auto-round"))
INT4, INT4_ZEROS = "INT4 in groups of 128", "INT4 in groups of 128 with zero points"
BLOCKS, NVFP4, MXFP4 = "FP8 in blocks of 128x128", "NVFP4 in groups of 16", "MXFP4 in groups of 32"
PLAIN = {"weight": torch.zeros(8, 8, dtype=torch.bfloat16)}


def groups(**targets):
    """A compressed-tensors config with these forms for these targets."""
    found = {form: FORMS[form.replace("_", "-")].config for form in targets}
    found = {
        form: config["config_groups"]["all"] | {"targets": targets[form], "format": config["format"]}
        for form, config in found.items()
    }
    return dict(quant_method="compressed-tensors", format="mixed-precision", config_groups=found)


def schemes(checkpoint):
    """Of an attention projection and of the experts, in words."""
    lookup = Lookup(checkpoint)
    linear, experts = lookup.linear(ATTENTION, {}), lookup.experts(EXPERTS, ["gate_proj", "up_proj"], "down_proj")
    return linear and str(linear), experts and str(experts[0])


def model(attention, expert, prefix=""):
    """The tensors of one layer, given how its two kinds of matrices are made."""
    tensors = named(prefix + ATTENTION, attention(128, 256, None)[0] if attention else PLAIN)
    for name in ("gate_proj", "up_proj", "down_proj"):
        tensors |= named(f"{prefix}{EXPERTS}.0.{name}", expert(128, 256, None)[0] if expert else PLAIN)
    return tensors


MIXED = {ATTENTION: {"quant_algo": "FP8"}, EXPERTS: {"quant_algo": "NVFP4", "group_size": 16}}
DECLARED = {
    "gptq-skip": (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, None, INT4),
    "gptq-first-match": (
        GPTQ | {"dynamic": {"+:.*o_proj": {"bits": 8, "group_size": 32}, "-:.*attn": {}, "mlp": {"bits": 8}}},
        "INT8 in groups of 32",
        INT4,
    ),
    "gptq-optimum": (GPTQ | {"modules_in_block_to_quantize": [["mlp.experts"]]}, None, INT4),
    "gptq-channel-desc-act": (GPTQ | {"group_size": -1, "desc_act": True}, "INT4 per channel", "INT4 per channel"),
    "awq-skip": (AWQ | {"modules_to_not_convert": ["self_attn", "mlp.gate"]}, None, INT4_ZEROS),
    "awq-old-keys": (dict(quant_method="AWQ", w_bit=4, q_group_size=128, version="GEMM"), INT4_ZEROS, INT4_ZEROS),
    "auto-round-plain": (AUTO_ROUND | {"extra_config": {ATTENTION: {"bits": 16}}}, None, INT4),
    "auto-round-pattern": (AUTO_ROUND | {"extra_config": {".*attn.*": {"bits": 8}}}, "INT8 in groups of 128", INT4),
    "auto-round-blocks": (AUTO_ROUND | {"block_name_to_quantize": "model.visual,model.audio"}, None, None),
    "ct-ignore": (groups(ct_nvfp4=["Linear"]) | {"ignore": ["re:.*self_attn", "lm_head"]}, None, NVFP4),
    "ct-pattern-over-class": (groups(ct_mxfp4=["Linear"], ct_fp8_block=["re:.*attn"]), BLOCKS, MXFP4),
    "ct-name-over-pattern": (groups(ct_nvfp4=["re:.*"], ct_fp8_block=[ATTENTION]), BLOCKS, NVFP4),
    "ct-sparsity-of-nothing": (
        groups(ct_nvfp4=["Linear"]) | {"sparsity_config": {"format": "dense", "global_sparsity": 0.14}},
        NVFP4,
        NVFP4,
    ),
    "fp8-skip": (FP8_BLOCKS | {"ignored_layers": [ATTENTION], "fmt": "float8_e4m3fn"}, None, BLOCKS),
    "fp8-bare-gate": (FP8_BLOCKS | {"modules_to_not_convert": ["gate"]}, BLOCKS, BLOCKS),
    "mimo": (FP8_BLOCKS | {"store_dtype": "mxfp4", "mxfp4_block_size": 32}, BLOCKS, MXFP4),
    "fp8-nvfp4-experts": (FP8_BLOCKS | {"moe_quant_algo": "NVFP4"}, BLOCKS, NVFP4),
    "modelopt-glob": (FORMS["modelopt-nvfp4"].config | {"ignore": [f"{LAYER}.self_attn*"]}, None, NVFP4),
    "modelopt-mixed": (
        dict(quant_method="modelopt", quant_algo="MIXED_PRECISION", quantized_layers=MIXED),
        "FP8 per tensor",
        NVFP4,
    ),
    "mxfp4": (FORMS["mxfp4"].config, None, MXFP4),
}


@pytest.mark.parametrize("case", DECLARED)
def test_a_config_alone(case):
    config, *wanted = DECLARED[case]
    assert list(schemes(checkpoint_of(config))) == wanted


def shouted(value):
    """A config with every word that is not a name in upper case."""
    if isinstance(value, dict):
        return {key: one if key in ("targets", "ignore") else shouted(one) for key, one in value.items()}
    return value.upper() if isinstance(value, str) else value


@pytest.mark.parametrize("form", FORMS)
def test_letter_case_changes_nothing(form):
    lower, upper = (checkpoint_of(config) for config in (FORMS[form].config, shouted(FORMS[form].config)))
    wanted, got = (one.declared(f"{EXPERTS}.0.up_proj", expert=True) for one in (lower, upper))
    assert vars(got) == vars(wanted)


def test_a_skip_list_follows_the_renames_of_the_model():
    lookup = Lookup(checkpoint_of(FP8_BLOCKS | {"ignored_layers": ["model.visual", "model.merger.fc"]}))
    assert lookup.linear("visual.blocks.0.attn.qkv", {})
    lookup.rename(lambda name: name.replace("model.visual.", "visual.").replace("model.merger.", "merger."))
    assert lookup.linear("visual.blocks.0.attn.qkv", {}) is lookup.linear("merger.fc", {}) is None
    assert lookup.linear(ATTENTION, {})


@pytest.mark.parametrize(("marker", "experts"), [({}, MXFP4), ({"expert_dtype": "fp8"}, BLOCKS)])
def test_deepseek_v4_marks_its_experts_outside_the_quantization_config(marker, experts):
    assert schemes(checkpoint_of(FP8_BLOCKS, model_type="deepseek_v4", **marker)) == (BLOCKS, experts)


STORED = {
    "an-unlisted-plain-layer": (GPTQ, None, gptq, None, INT4),
    "unlisted-plain-experts": (FP8_BLOCKS, fp8, None, BLOCKS, None),
    "a-skipped-layer-that-is-quantized": (GPTQ | {"dynamic": {"-:.*": {}}}, gptq, gptq, INT4, INT4),
    "unlisted-bits-and-groups": (GPTQ, partial(gptq, bits=8, group=32), gptq, "INT8 in groups of 32", INT4),
    "no-g_idx": (GPTQ, partial(gptq, index=False), gptq, INT4, INT4),
    "unmarked-mxfp4-experts": (FP8_BLOCKS, fp8, mxfp4, BLOCKS, MXFP4),
    "v4-scales": (
        FP8_BLOCKS,
        partial(fp8, name="scale", dtype=E8M0),
        partial(mxfp4, names=("weight", "scale"), dtypes=(torch.int8, E8M0)),
        BLOCKS,
        MXFP4,
    ),
    "an-unmarked-modelopt-mixture": (
        FORMS["modelopt-nvfp4"].config,
        FORMS["modelopt-fp8"].make,
        nvfp4,
        "FP8 per tensor",
        NVFP4,
    ),
    "fp8-blocks-under-modelopt": (FORMS["modelopt-nvfp4"].config, nvfp4, fp8, NVFP4, BLOCKS),
    "mxfp4-under-modelopt": (FORMS["modelopt-fp8"].config, fp8, FORMS["ct-mxfp4"].make, BLOCKS, MXFP4),
    "mxfp4-under-auto-round": (
        AUTO_ROUND | dict(packing_format="auto_round:llm_compressor", data_type="mx_fp", group_size=32),
        FORMS["ct-mxfp4"].make,
        FORMS["ct-mxfp4"].make,
        MXFP4,
        MXFP4,
    ),
    "fp8-in-blocks-of-32": (
        FP8_BLOCKS | {"weight_block_size": [32, 32]},
        partial(fp8, block=(32, 32), name="scale", dtype=E8M0),
        mxfp4,
        "FP8 in blocks of 32x32",
        MXFP4,
    ),
    "ct-targets-that-match-nothing": (
        groups(ct_nvfp4=["re:other"], ct_fp8_block=["Other"]),
        FORMS["ct-fp8-block"].make,
        FORMS["ct-nvfp4"].make,
        BLOCKS,
        NVFP4,
    ),
}


@pytest.mark.parametrize("case", STORED)
def test_the_headers_decide_where_the_config_is_loose(case):
    config, attention, expert, *wanted = STORED[case]
    assert list(schemes(checkpoint_of(config, model(attention, expert)))) == wanted


def test_a_multimodal_prefix_on_disk():
    config = GPTQ | {"dynamic": {"-:.*": {}}}
    assert schemes(checkpoint_of(config, model(gptq, gptq, "language_model."))) == (INT4, INT4)


def test_a_model_that_renames_its_tensors():
    lookup = Lookup(checkpoint_of(GPTQ, named("blocks.0.wo", gptq(8, 128, None, bits=8)[0])))
    lookup.rename(lambda name: name.replace("blocks.0.wo", ATTENTION))
    assert str(lookup.linear(ATTENTION, {})) == "INT8 in groups of 128"


@pytest.mark.parametrize("form", FORMS)
def test_routers_and_the_head_are_plain_unless_asked_for(form):
    lookup = Lookup(checkpoint_of(FORMS[form].config))
    assert lookup.linear(f"{LAYER}.mlp.gate", {}) is None
    assert lookup.linear("lm_head", {}, head=True) is None


def test_a_config_that_asks_for_the_head():
    assert str(Lookup(checkpoint_of(GPTQ | {"lm_head": True})).linear("lm_head", {}, head=True)) == INT4


@pytest.mark.parametrize(
    ("file", "content", "wanted"),
    [
        ("quantize_config.json", dict(bits=4, group_size=128, sym=True, desc_act=False), INT4),
        ("quant_config.json", dict(w_bit=4, q_group_size=128, zero_point=True, version="GEMM"), INT4_ZEROS),
        ("quantization_config.json", AUTO_ROUND, INT4),
        ("hf_quant_config.json", dict(producer={}, quantization=dict(quant_algo="NVFP4", group_size=16)), NVFP4),
    ],
)
def test_a_config_that_is_only_in_a_side_file(tmp_path, file, content, wanted):
    (write_folder(tmp_path, None) / file).write_text(json.dumps(content))
    assert schemes(Checkpoint.from_folder(tmp_path)) == (wanted, wanted)


def test_a_side_file_completes_a_mixed_modelopt_config():
    side = {"hf_quant_config.json": {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}}}
    config = dict(quant_method="modelopt", quant_algo="MIXED_PRECISION")
    assert schemes(checkpoint_of(config, side_files=side)) == ("FP8 per tensor", NVFP4)


def test_a_config_under_text_config():
    assert schemes(checkpoint_of(None, text_config={"quantization_config": GPTQ})) == (INT4, INT4)


def test_only_the_files_of_the_index_count(tmp_path):
    tensors, places = model(fp8, fp8), {}
    for number, (name, tensor) in enumerate(tensors.items()):
        places[name] = f"part-{number}.safetensors"
        save_file({name: tensor}, tmp_path / places[name])
    save_file(named(ATTENTION, PLAIN), tmp_path / "stale.safetensors")
    (write_folder(tmp_path, FP8_BLOCKS) / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert schemes(Checkpoint.from_folder(tmp_path)) == (BLOCKS, BLOCKS)
