"""vLLM's linear layers and output head, rank by rank, against float64."""

import pytest
import torch
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from loading.stored_forms import FORMS, named, write_folder
from vllm_layers import DEVICE, ON_THIS_DEVICE, as_rank, assert_close, engine_config, load_linear, quant_config

pytestmark = ON_THIS_DEVICE

BLOCK = "model.layers.0"
DENSE_FORMS = [name for name in FORMS if name != "mxfp4"]


def store(folder, form, columns, rows):
    """Modules of these rows with one input: their tensors, and their weights."""
    order = torch.randperm(columns)
    made = {module: FORMS[form].random(count, columns, order) for module, count in rows.items()}
    tensors = {name: t for module, (stored, _) in made.items() for name, t in named(module, stored).items()}
    write_folder(folder, FORMS[form].config, tensors)
    return zip(*made.values(), strict=True)


def inputs(columns, dtype=torch.bfloat16):
    return torch.randn(5, columns).to(dtype)


@pytest.mark.parametrize("form", DENSE_FORMS)
def test_row_slices_that_cut_groups_add_up(tmp_path, form):
    (tensors,), (weights,) = store(tmp_path, form, 320, {f"{BLOCK}.o_proj": 200})
    x = inputs(320)
    for rank in range(4):
        with as_rank(rank, 4):
            options = dict(bias=False, reduce_results=False, prefix=f"{BLOCK}.o_proj")
            layer = linear.RowParallelLinear(320, 200, quant_config=quant_config(tmp_path), **options)
        mine = slice(80 * rank, 80 * rank + 80)
        out, _ = load_linear(layer, {None: tensors})(x[:, mine].to(DEVICE))
        assert_close(out, x[:, mine].double() @ weights[:, mine].T)


@pytest.mark.parametrize("form", DENSE_FORMS)
def test_q_k_and_v_keep_their_own_scales_with_replicated_kv_heads(tmp_path, form):
    rows = {f"{BLOCK}.q_proj": 8 * 48, f"{BLOCK}.k_proj": 2 * 48, f"{BLOCK}.v_proj": 2 * 48}
    tensors, (q, k, v) = store(tmp_path, form, 256, rows)
    x, biases = inputs(256), [torch.randn(count).bfloat16() for count in rows.values()]
    shards = {shard: stored | {"bias": bias} for shard, stored, bias in zip("qkv", tensors, biases, strict=True)}
    for rank in (1, 2):
        with as_rank(rank, 4):
            config = quant_config(tmp_path)
            layer = linear.QKVParallelLinear(256, 48, 8, 2, quant_config=config, prefix=f"{BLOCK}.qkv_proj")
        full = [x.double() @ w.T + bias for w, bias in zip((q, k, v), biases, strict=True)]
        wanted = [full[0].chunk(4, 1)[rank], full[1].chunk(2, 1)[rank // 2], full[2].chunk(2, 1)[rank // 2]]
        assert_close(load_linear(layer, shards)(x.to(DEVICE))[0], torch.cat(wanted, 1))


@pytest.mark.parametrize("form", ["gptq-asym", "awq", "ct-int4-asym", "fp8-block", "modelopt-nvfp4"])
def test_a_matrix_that_is_fused_on_disk_is_cut_part_by_part(tmp_path, form):
    (tensors,), (weights,) = store(tmp_path, form, 128, {f"{BLOCK}.gate_up_proj": 2 * 200})
    x = inputs(128, torch.float16)
    with as_rank(1, 2, config=engine_config(torch.float16)):
        options = dict(bias=False, quant_config=quant_config(tmp_path), prefix=f"{BLOCK}.gate_up_proj")
        layer = linear.MergedColumnParallelLinear(128, [200, 200], **options)
    out, _ = load_linear(layer, {None: tensors})(x.to(DEVICE))
    assert_close(out, x.double() @ torch.cat([weights[100:200], weights[300:]]).T, torch.float16)


def test_one_tensor_may_hold_some_of_the_parts(tmp_path):
    (qkv, z), weights = store(tmp_path, "fp8-block", 128, {f"{BLOCK}.in_qkv": 384, f"{BLOCK}.in_z": 192})
    x, config = inputs(128), quant_config(tmp_path)
    config.packed_modules_mapping = {"in_qkvz": ["in_qkv", "in_z"]}
    with as_rank(1, 2):
        options = dict(bias=False, quant_config=config, prefix=f"{BLOCK}.in_qkvz")
        layer = linear.MergedColumnParallelLinear(128, [96, 96, 192, 192], **options)
    mine = torch.cat([part.chunk(2)[1] for part in torch.cat(weights).split([96, 96, 192, 192])])
    assert_close(load_linear(layer, {(0, 1, 2): qkv, 3: z})(x.to(DEVICE))[0], x.double() @ mine.T)


def test_a_layer_that_replicates_parts_by_its_own_rule(tmp_path):
    tensors, (q, kv, gate) = store(tmp_path, "gptq", 128, {"q": 64, "kv": 80, "g": 128})
    x, config = inputs(128), quant_config(tmp_path)
    config.packed_modules_mapping = {"fused": ["q", "kv", "g"]}
    with as_rank(1, 2):
        layer = linear.KimiK3MergedQKVGateLinear(128, 64, 64, 16, 4, 32, quant_config=config, prefix="fused")
    out, _ = load_linear(layer, dict(enumerate(tensors)))(x.to(DEVICE))
    assert_close(out, x.double() @ torch.cat([q, kv, gate[64:]]).T)


@pytest.mark.parametrize("form", ["gptq", "fp8-block", "ct-fp8-channel"])
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_first_mlp_of_glm_air(tmp_path, form, ranks):
    """10944 is 85.5 groups or blocks wide."""
    halves, (gate, up) = store(tmp_path / "in", form, 256, {f"{BLOCK}.gate_proj": 10944, f"{BLOCK}.up_proj": 10944})
    (tensors,), (down,) = store(tmp_path / "out", form, 10944, {f"{BLOCK}.down_proj": 64})
    x, h, total = inputs(256), inputs(10944), 0
    for rank in range(ranks):
        with as_rank(rank, ranks):
            options = dict(bias=False, quant_config=quant_config(tmp_path / "in"), prefix=f"{BLOCK}.gate_up_proj")
            first = linear.MergedColumnParallelLinear(256, [10944, 10944], **options)
            options = dict(bias=False, quant_config=quant_config(tmp_path / "out"), prefix=f"{BLOCK}.down_proj")
            second = linear.RowParallelLinear(10944, 64, reduce_results=False, **options)
        mine = torch.cat([gate.chunk(ranks)[rank], up.chunk(ranks)[rank]])
        assert_close(load_linear(first, dict(enumerate(halves)))(x.to(DEVICE))[0], x.double() @ mine.T)
        total += load_linear(second, {None: tensors})(h.chunk(ranks, 1)[rank].to(DEVICE))[0].double()
        assert not first.quant_method.weights.layout.gathered
        assert not second.quant_method.weights.layout.notes
    assert_close(total, h.double() @ down.T)


def test_mla_fuses_576_rows_and_recovers_weights(tmp_path):
    rows = {f"{BLOCK}.q_a_proj": 192, f"{BLOCK}.kv_a_proj_with_mqa": 576}
    tensors, weights = store(tmp_path, "fp8-block", 256, rows)
    with as_rank(1, 2):
        options = dict(bias=False, disable_tp=True, prefix=f"{BLOCK}.fused_qkv_a_proj")
        layer = linear.MergedColumnParallelLinear(256, [192, 576], quant_config=quant_config(tmp_path), **options)
    load_linear(layer, dict(enumerate(tensors)))
    assert_close(get_and_maybe_dequant_weights(layer, torch.bfloat16), torch.cat(weights))


@pytest.mark.parametrize("form", ["gptq", "awq", "fp8-block", "ct-nvfp4"])
def test_a_head_with_a_padded_vocabulary(tmp_path, form):
    (tensors,), (weights,) = store(tmp_path, form, 128, {"lm_head": 136})
    x, logits = inputs(128), []
    for rank in range(4):  # the last has only padding
        with as_rank(rank, 4):
            head = ParallelLMHead(136, 128, quant_config=quant_config(tmp_path), prefix="lm_head")
        logits.append(load_linear(head, {None: tensors}).quant_method.apply(head, x.to(DEVICE)))
    assert_close(torch.cat(logits, 1), torch.nn.functional.pad(x.double() @ weights.T, (0, 192 - 136)))


def test_a_replicated_layer_traces_without_a_break(tmp_path):
    (tensors,), (weights,) = store(tmp_path, "awq", 128, {f"{BLOCK}.gate": 8})
    with as_rank(1, 2):
        layer = linear.ReplicatedLinear(128, 8, False, quant_config=quant_config(tmp_path), prefix=f"{BLOCK}.gate")
    x, load = inputs(128), load_linear(layer, {None: tensors})
    out, _ = torch.compile(load, backend="aot_eager", fullgraph=True, dynamic=True)(x.to(DEVICE))
    assert_close(out, x.double() @ weights.T)
