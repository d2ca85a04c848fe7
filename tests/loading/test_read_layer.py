"""`read_layer` gives the weights that each dialect stores."""

import pytest
import torch
from safetensors.torch import load_file

from engine.supplied import supplied_checkpoints
from loading.stored_forms import FORMS, FP8_BLOCKS, W4AFP8, fp8, named, write_folder
from moe_quant_plugin import ops
from moe_quant_plugin.loading import read_layer

ATTENTION, EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp.experts"
HIDDEN, WIDTH = 256, 128


def assert_reads(folder, name, wanted):
    matrix = read_layer(folder, name)
    torch.testing.assert_close(matrix.dequantize(torch.float64), wanted.double(), rtol=1e-6, atol=0)
    return matrix


def random_experts(form, names=("gate_proj", "up_proj", "down_proj")):
    """The tensors of three experts, and their first and second matrices."""
    tensors, firsts, seconds = {}, [], []
    for expert in range(3):
        order = torch.randperm(HIDDEN)
        made = [*(form.random(WIDTH, HIDDEN, order) for _ in names[:-1]), form.random(HIDDEN, WIDTH)]
        for name, (stored, _) in zip(names, made, strict=True):
            tensors |= named(f"{EXPERTS}.{expert}.{name}", stored)
        firsts.append(torch.cat([weights for _, weights in made[:-1]]))
        seconds.append(made[-1][1])
    return tensors, torch.stack(firsts), torch.stack(seconds)


@pytest.mark.parametrize("form", FORMS)
def test_linear_layers_and_experts_of_every_form(tmp_path, form):
    form, order = FORMS[form], torch.randperm(HIDDEN)
    tensors, first, second = random_experts(form)
    qkv = {part: form.random(rows, HIDDEN, order) for part, rows in zip("qkv", (128, 40, 40), strict=True)}
    for part, (stored, _) in qkv.items():
        tensors |= named(f"{ATTENTION}.{part}_proj", stored)
    write_folder(tmp_path, form.config, tensors)
    assert_reads(tmp_path, f"{ATTENTION}.k_proj", qkv["k"][1][None])
    assert_reads(tmp_path, f"{ATTENTION}.qkv_proj", torch.cat([weights for _, weights in qkv.values()])[None])
    assert_reads(tmp_path, f"{EXPERTS}.1.down_proj", second[1:2])
    assert_reads(str(tmp_path), f"{EXPERTS}.down_proj", second)
    matrix = assert_reads(tmp_path, f"{EXPERTS}.gate_up_proj", first)
    packed = ops.pack(matrix, torch.bfloat16, gated=True)  # which may round FP16 scales
    torch.testing.assert_close(ops.unpack(packed).dequantize(), matrix.dequantize(), rtol=2**-8, atol=0)


def test_the_experts_of_w4afp8(tmp_path):
    """Their activation scales go by other names than their weights."""
    tensors, first, second = random_experts(W4AFP8)
    tensors |= {f"{EXPERTS}.{e}.w{part}.input_scale": torch.ones(1) for e in range(len(first)) for part in (1, 2, 3)}
    write_folder(tmp_path, W4AFP8.config, tensors)
    assert_reads(tmp_path, f"{EXPERTS}.gate_up_proj", first)
    assert_reads(tmp_path, f"{EXPERTS}.down_proj", second)


@pytest.mark.parametrize("names", [("w1", "w3", "w2"), ("up_proj", "down_proj")])
def test_experts_under_other_names_or_without_a_gate(tmp_path, names):
    tensors, first, second = random_experts(FORMS["awq"], names)
    write_folder(tmp_path, FORMS["awq"].config, tensors)
    assert_reads(tmp_path, f"{EXPERTS}.gate_up_proj", first)
    assert_reads(tmp_path, f"{EXPERTS}.down_proj", second)


def test_the_stacks_of_gpt_oss_come_with_gate_rows_first(tmp_path):
    made, tensors = [FORMS["mxfp4"].random(64, 96) for _ in range(2)], {}
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        tensors[f"{name}_blocks"] = torch.stack([stored["weight"] for stored, _ in made]).unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = torch.stack([stored["weight_scale"] for stored, _ in made])
    write_folder(tmp_path, FORMS["mxfp4"].config, tensors)
    weights = torch.stack([weights for _, weights in made])
    assert_reads(tmp_path, f"{EXPERTS}.down_proj", weights)
    assert_reads(tmp_path, f"{EXPERTS}.gate_up_proj", torch.cat([weights[:, 0::2], weights[:, 1::2]], 1))


def test_the_slabs_of_mimo_keep_their_own_scales(tmp_path):
    name, slabs = f"{ATTENTION}.qkv_proj", [fp8(272, 256, None) for _ in range(2)]
    tensors = named(name, {suffix: torch.cat([stored[suffix] for stored, _ in slabs]) for suffix in slabs[0][0]})
    write_folder(tmp_path, FP8_BLOCKS, tensors, model_type="mimo_v2", num_key_value_heads=2)
    assert_reads(tmp_path, name, torch.cat([weights for _, weights in slabs])[None])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (EXPERTS, f"experts have two matrices; read {EXPERTS}.gate_up_proj"),
        ("layers.0.mlp.experts.down_proj", f"no such layer; .* such as {EXPERTS}.down_proj"),
        ("lm_head", "lm_head: it is not quantized"),
        (f"{EXPERTS}.down_proj", f"{EXPERTS}.1.down_proj is missing"),
        (f"{ATTENTION}.qkv_proj", "g_idx differs between parts"),
        ("other.experts.down_proj", "stacked otherwise than gpt-oss's"),
    ],
)
def test_a_layer_that_cannot_be_read(tmp_path, name, cause):
    form = FORMS["gptq-desc-act"]
    tensors = {key: tensor for key, tensor in random_experts(form)[0].items() if ".1.down_proj" not in key}
    tensors |= {"lm_head.weight": torch.zeros(8, 8), "other.experts.down_proj": torch.zeros(2, 8, 8, dtype=torch.uint8)}
    for part in "qkv":
        tensors |= named(f"{ATTENTION}.{part}_proj", form.random(8, HIDDEN)[0])
    with pytest.raises(ValueError, match=cause):
        read_layer(write_folder(tmp_path, form.config, tensors), name)


def test_a_checkpoint_that_cannot_be_read(tmp_path):
    with pytest.raises(ValueError, match="has no safetensors files"):
        read_layer(write_folder(tmp_path, FP8_BLOCKS), "lm_head")
    write_folder(tmp_path, {"quant_method": "hqq"}, named("lm_head", FORMS["gptq"].random(8, 128)[0]))
    with pytest.raises(ValueError, match="does not support the quant_method 'hqq'; use INT4"):
        read_layer(tmp_path, "lm_head")


@pytest.mark.parametrize("folder", supplied_checkpoints())
def test_a_supplied_checkpoint_gives_the_expert_that_its_tool_does(folder):
    layer = "model.layers.1.mlp.experts"
    wanted = load_file(folder / "expected.tensors")[f"{layer}.1.down_proj.weight"]
    torch.testing.assert_close(read_layer(folder, f"{layer}.down_proj").dequantize()[1], wanted, rtol=1e-6, atol=0)
