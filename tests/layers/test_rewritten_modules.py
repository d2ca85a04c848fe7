"""Quantized modules that vLLM cannot hand to a layer of ours as they are stored."""

from functools import partial

import pytest
import torch
from vllm.model_executor.layers.linear import QKVParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from loading.stored_forms import FORMS, FP8_BLOCKS, fp8, named, write_folder
from vllm_layers import DEVICE, ON_THIS_DEVICE, as_rank, assert_close, build_model, load_linear

pytestmark = ON_THIS_DEVICE


def embedding(config):
    return {"model.embed_tokens": VocabParallelEmbedding(64, 256, quant_config=config, prefix="model.embed_tokens")}


@pytest.mark.parametrize("form", ["auto-round", "gptq-desc-act", "fp8-block"])
@pytest.mark.parametrize("module", ["model.layers.0.mlp.gate", "model.embed_tokens", "model.layers.0.any_name"])
def test_a_module_that_vllm_builds_plain_is_dequantized(tmp_path, form, module):
    tensors, weights = FORMS[form].random(64, 256)
    write_folder(tmp_path, FORMS[form].config, named(module, tensors))
    with as_rank():
        model = build_model(tmp_path, lambda config: {module: torch.nn.Linear(256, 64)} | embedding(config))
    seen = model.load_weights(named(module, tensors).items())
    assert list(seen) == [f"{module}.weight"]
    assert torch.equal(seen[f"{module}.weight"], weights.float().bfloat16())


@pytest.mark.parametrize(("name", "dtype"), [("mlp.gate", torch.float32), ("attn.wo_a", torch.bfloat16)])
def test_a_layer_that_vllm_multiplies_itself_is_dequantized(tmp_path, name, dtype):
    tensors, weights = fp8(64, 256, None)
    write_folder(tmp_path, FP8_BLOCKS, named(name, tensors))
    with as_rank():
        build = partial(ReplicatedLinear, 256, 64, False, params_dtype=dtype, prefix=name)
        model = build_model(tmp_path, lambda config: {name: build(quant_config=config)})
    assert model.get_submodule(name).weight.dtype == dtype
    assert torch.equal(model.load_weights(named(name, tensors).items())[f"{name}.weight"], weights.float().to(dtype))


def test_a_scale_that_is_not_finite_is_not_dequantized(tmp_path):
    tensors = named("mlp.gate", fp8(64, 256, None)[0] | {"weight_scale_inv": torch.full((1, 2), torch.nan)})
    with as_rank():
        model = build_model(write_folder(tmp_path, FP8_BLOCKS, tensors), embedding)
    with pytest.raises(ValueError, match=r"mlp\.gate: a weight or its scale is not finite"):
        model.load_weights(tensors.items())


def test_a_module_to_dequantize_that_lacks_a_tensor_is_named(tmp_path):
    tensors = named("mlp.gate", fp8(64, 256, None)[0])
    with as_rank():
        model = build_model(write_folder(tmp_path, FP8_BLOCKS, tensors), embedding)
    assert model.load_weights([("mlp.gate.weight", tensors["mlp.gate.weight"])]) == {}
    with pytest.raises(ValueError, match=r"mlp\.gate\.weight_scale_inv is missing"):
        model.process_weights_after_loading()


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_slabs_of_mimo_reach_the_right_ranks(tmp_path, ranks):
    module, slabs = "model.layers.0.self_attn.qkv_proj", [fp8(4 * 48 + 48 + 32, 256, None) for _ in range(2)]
    tensors = named(module, {suffix: torch.cat([stored[suffix] for stored, _ in slabs]) for suffix in slabs[0][0]})
    write_folder(tmp_path, FP8_BLOCKS, tensors, model_type="mimo_v2", num_key_value_heads=2)
    q, k, v = (part.flatten(0, 1) for part in torch.stack([weights for _, weights in slabs]).split([192, 48, 32], 1))
    x, rank, copies = torch.randn(5, 256).bfloat16(), ranks - 1, min(ranks, 2)
    with as_rank(rank, ranks):
        build = partial(QKVParallelLinear, 256, 48, 8, 2, False, prefix=module, v_head_size=32)
        model = build_model(tmp_path, lambda config: {module: build(quant_config=config)})
    seen, layer = model.load_weights(tensors.items()), model.get_submodule(module)
    shards = {part: {n.rpartition(".")[2]: t for n, t in seen.items() if f".{part}_proj" in n} for part in "qkv"}
    mine = torch.cat([q.chunk(ranks)[-1], k.chunk(copies)[-1], v.chunk(copies)[-1]])
    assert_close(load_linear(layer, shards)(x.to(DEVICE))[0], x.double() @ mine.T)
