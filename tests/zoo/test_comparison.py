"""The comparison notices what a loader can get wrong, and names the layer."""

import pytest
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.xdist_group("zoo")

NAME = "Qwen3MoeForCausalLM"
ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.1.mlp"
EXPERTS = f"{MLP}.experts.routed_experts"


def swap(first, second):
    def spoil(tensors):
        tensors[first], tensors[second] = tensors[second], tensors[first]

    return spoil


def negate_one_weight(name):
    def spoil(tensors):
        weights = tensors[name].view(-1)
        weights[weights.float().abs().argsort()[len(weights) // 2]] *= -1  # One of the median size.

    return spoil


def find_faults(worker, folder, *, spoil_twin=None, rank=0, ranks=1):
    quantized, twin = worker.run("write", name=NAME, kind="fp8", folder=folder)
    if spoil_twin:
        tensors = {name: tensor.clone() for name, tensor in load_file(twin / "model.safetensors").items()}
        spoil_twin(tensors)
        save_file(tensors, twin / "model.safetensors")
    return worker.run("compare_rank", name=NAME, quantized=quantized, twin=twin, rank=rank, ranks=ranks).faults


@pytest.mark.parametrize(
    ("spoil", "layer"),
    [
        pytest.param(
            swap(f"{ATTENTION}.k_proj.weight", f"{ATTENTION}.v_proj.weight"), f"{ATTENTION}.qkv_proj", id="k for v"
        ),
        pytest.param(
            swap(f"{MLP}.experts.2.gate_proj.weight", f"{MLP}.experts.2.up_proj.weight"), EXPERTS, id="gate for up"
        ),
        pytest.param(
            swap(f"{MLP}.experts.0.down_proj.weight", f"{MLP}.experts.3.down_proj.weight"), EXPERTS, id="two experts"
        ),
        pytest.param(negate_one_weight(f"{ATTENTION}.o_proj.weight"), f"{ATTENTION}.o_proj", id="one linear weight"),
        pytest.param(negate_one_weight(f"{MLP}.experts.1.gate_proj.weight"), EXPERTS, id="one gate weight"),
        pytest.param(negate_one_weight(f"{MLP}.experts.1.down_proj.weight"), EXPERTS, id="one down weight"),
        pytest.param(negate_one_weight(f"{MLP}.gate.weight"), f"{MLP}.gate", id="a plain layer"),
        pytest.param(negate_one_weight("model.norm.weight"), "model.norm.weight", id="another parameter"),
    ],
)
def test_a_difference_from_the_twin_is_found(worker, tmp_path, spoil, layer):
    (fault,) = find_faults(worker, tmp_path, spoil_twin=spoil)
    assert fault.startswith(f"{layer}: ") and "values differ" in fault


@pytest.mark.parametrize(("rank", "faults"), [(0, 0), (1, 1)])
def test_each_rank_holds_its_own_slice(worker, tmp_path, rank, faults):
    def spoil_last_row(tensors):
        tensors[f"{MLP}.experts.0.up_proj.weight"][-1] *= -1

    assert len(find_faults(worker, tmp_path, spoil_twin=spoil_last_row, rank=rank, ranks=2)) == faults


def test_a_weight_that_was_never_loaded_is_found(worker, tmp_path):
    quantized, twin = worker.run("write", name=NAME, kind="fp8", folder=tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(quantized / "model.safetensors").items()}
    del tensors["model.norm.weight"], tensors["model.embed_tokens.weight"]
    save_file(tensors, quantized / "model.safetensors")
    result = worker.run("compare_rank", name=NAME, quantized=quantized, twin=twin, rank=0, ranks=1)
    assert [fault.partition(":")[0] for fault in result.faults] == ["model.embed_tokens.weight", "model.norm.weight"]


def test_a_quantized_layer_that_does_not_run_on_the_plugin_is_found(worker, tmp_path):
    quantized, twin = worker.run("write", name=NAME, kind="int4", folder=tmp_path)
    layer = f"{ATTENTION}.o_proj"
    result = worker.run("compare_with_plain_layer", name=NAME, quantized=quantized, twin=twin, layer=layer)
    assert result.faults == [f"{layer}: quantized, but runs on UnquantizedLinearMethod"]
    assert layer not in result.linear_layers
