"""The writer of tiny checkpoints. The engine tests show that what it writes means what it says."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from moe_quant_plugin.testing import models, write_checkpoint
from moe_quant_plugin.testing.formats import FORMATS


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantizer_stays_near_its_weights(name):
    weight = torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    _, values = FORMATS[name].quantize(weight, "lm_head")
    assert 0 < (values - weight).norm() / weight.norm() < (0.15 if "4" in name else 0.03)


def test_a_seed_decides_the_files(tmp_path):
    first, again, other = (write_checkpoint(tmp_path / str(n), seed=seed) for n, seed in enumerate((1, 1, 2)))
    files = [(folder / "model.safetensors").read_bytes() for folder in (first, again, other)]
    assert files[0] == files[1] != files[2]


def test_shards_part_a_layer_and_match_their_index(tmp_path):
    write_checkpoint(tmp_path, shards=3)
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert places == {name: path.name for path in tmp_path.glob("*.safetensors") for name in load_file(path)}
    assert len({file for name, file in places.items() if ".0.mlp.experts.0.up_proj." in name}) == 3


def test_activation_order_is_shuffled_and_belongs_to_a_layers_input(tmp_path):
    tensors = load_file(write_checkpoint(tmp_path, quantization="gptq-int4-act-order") / "model.safetensors")
    parts = ("0.gate", "0.up", "1.up")
    gate, up, other = (tensors[f"model.layers.0.mlp.experts.{part}_proj.g_idx"].tolist() for part in parts)
    assert sorted(gate) != gate == up != other


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_the_prompt_needs_every_expert(architecture):
    generator = torch.Generator().manual_seed(0)
    model, prompt = models.build_model(architecture, generator), torch.arange(models.PROMPT_LENGTH)
    models.fit_routers(model, prompt, generator)
    logits = models.compute_logits(model, prompt)
    downs = [matrix for name, matrix in models.matrices(model) if re.search(r"\.1\.\w+\.experts.*down", name)]
    assert len(downs) == 8
    for matrix in downs:
        matrix.neg_()
        assert ((models.compute_logits(model, prompt) - logits).norm(dim=-1) / logits.norm(dim=-1)).max() > 0.1
        matrix.neg_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"architecture": "llama"}, "choose from qwen3_moe"),
        ({"quantization": "int3"}, "choose from gptq-int4"),
        ({"architecture": "gpt_oss"}, "choose from mxfp4"),
        ({"quantization": "mxfp4", "quantize_lm_head": True}, "lm_head"),
        ({"architecture": "deepseek_v3", "kv_cache_scales": True}, "leave kv_cache_scales out"),
        ({"architecture": "granitemoe", "quantize_lm_head": True}, "leave quantize_lm_head out"),
        ({"shards": 0}, "from 1 to 16"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        write_checkpoint(tmp_path / "model", **arguments)
    assert not (tmp_path / "model").exists()


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(FileExistsError):
        write_checkpoint(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
