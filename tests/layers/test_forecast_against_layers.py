"""`moe-quant inspect` against vLLM's layers, loaded rank by rank from the same files."""

import pytest
import torch
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from loading.stored_forms import FORMS, named, write_folder
from moe_quant_plugin import ops
from moe_quant_plugin.cli.inspect.forecast import Forecast
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.settings import Settings
from vllm_layers import (
    LINEAR,
    ON_THIS_DEVICE,
    as_rank,
    build_experts,
    build_linear,
    engine_config,
    load_experts,
    load_linear,
    quant_config,
    random_experts,
)

pytestmark = ON_THIS_DEVICE

ATTENTION = LINEAR.removesuffix(".o_proj")
HIDDEN, WIDTH, HEADS, HEAD, VOCABULARY = 256, 416, 4, 96, 328  # two ranks cut groups and blocks, and share a KV head


@pytest.mark.parametrize("form", [name for name in FORMS if name != "mxfp4"])
@pytest.mark.parametrize(("ranks", "arch", "dtype"), [(1, 90, torch.bfloat16), (2, 86, torch.float16)])
def test_memory_kernels_and_notes_are_those_of_loaded_layers(tmp_path, monkeypatch, card, form, ranks, arch, dtype):
    monkeypatch.setattr(ops, "prepare_linear", lambda *_: None)
    monkeypatch.setattr(ops, "prepare_moe", lambda *_: None)
    card(arch)
    form, order = FORMS[form], torch.randperm(HIDDEN)
    qkv = {part: form.random(heads * HEAD, HIDDEN, order)[0] for part, heads in zip("qkv", (HEADS, 1, 1), strict=True)}
    out, head = form.random(HIDDEN, HEADS * HEAD)[0], form.random(VOCABULARY, HIDDEN)[0]
    experts, _ = random_experts(form, 2, HIDDEN, WIDTH)
    tensors = experts | named(LINEAR, out) | named("lm_head", head)
    for part, stored in qkv.items():
        tensors |= named(f"{ATTENTION}.{part}_proj", stored)
    write_folder(tmp_path, form.config, tensors, num_attention_heads=HEADS, num_key_value_heads=1)
    forecast = Forecast(Checkpoint.from_folder(tmp_path), Policy(arch, dtype, Settings("int8")), ranks)
    is_estimate = any("activation order" in caveat for caveat in forecast.caveats)

    notes = set()
    for rank, foretold in enumerate(forecast.packed_bytes):
        with as_rank(rank, ranks, config=engine_config(dtype, activations="int8")):
            config = quant_config(tmp_path)
            first = QKVParallelLinear(
                HIDDEN, HEAD, HEADS, 1, False, quant_config=config, prefix=f"{ATTENTION}.qkv_proj"
            )
            second, moe = build_linear(config, HIDDEN, HEADS * HEAD), build_experts(config, 2, HIDDEN, WIDTH)
            last = ParallelLMHead(VOCABULARY, HIDDEN, quant_config=config, prefix="lm_head")
        layers = load_linear(first, qkv), load_linear(second, {None: out}), load_linear(last, {None: head})
        held = sum(p.nbytes for layer in (*layers, load_experts(moe, experts)) for p in layer.parameters())
        assert foretold == pytest.approx(held, rel=0.06 * is_estimate)
        summary = second.quant_method._context.summary
        notes |= {(note, name) for note, names in summary.notes.items() for name in names}
        assert {group[:3] for group in summary.groups} == {group[:3] for group in forecast.summary.groups}
        assert ranks > 1 or summary.groups.keys() == forecast.summary.groups.keys()
    assert is_estimate or notes == {(note, name) for note, names in forecast.summary.notes.items() for name in names}
