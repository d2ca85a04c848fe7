"""Which routers' GEMMs get our kernel. Without a GPU, they are built as on one, and the op then runs torch's GEMM."""

from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.utils import cuda_unquantized_gemm, default_unquantized_gemm

from host import H100, HostDevice
from loading.stored_forms import FORMS, write_folder
from moe_quant_plugin.kernels import router_gemm as kernels
from moe_quant_plugin.kernels.cards import ARCHITECTURES
from moe_quant_plugin.layers import context, router_gemm
from moe_quant_plugin.ops.router import has_kernels_layout
from vllm_layers import (
    DEVICE,
    EXPERTS,
    ON_THIS_DEVICE,
    as_rank,
    assert_close,
    build_model,
    build_runner,
    engine_config,
    random_experts,
)

pytestmark = ON_THIS_DEVICE
SIZES, FORM, BLOCK = (24, 128, 128), FORMS["gptq"], EXPERTS.removesuffix(".experts")


@pytest.fixture
def loaded(monkeypatch):
    """The kernels that routers load."""
    device = router_gemm.gpu(0) if DEVICE.type == "cuda" else HostDevice(H100)
    recorder = mock.Mock(card=device.card, load=mock.Mock(wraps=device.load if DEVICE.type == "cuda" else None))
    if DEVICE.type == "cpu":
        monkeypatch.setattr(context, "current_arch", lambda _: 90)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(router_gemm, "gpu", lambda _: recorder)
    return lambda: {kernel for call in recorder.load.call_args_list for kernel in call.args[0]}


def plain(layer, gemm=cuda_unquantized_gemm):
    layer.quant_method._gemm_impl = gemm
    for parameter in layer.parameters():
        parameter.data.normal_()
    return layer


def build(folder, layers, engine=None):
    """`layers()` gives those beside the experts. Returns them by name, and the names that the summary notes."""
    write_folder(folder, FORM.config, random_experts(FORM, *SIZES)[0])
    with as_rank(config=engine):
        made = layers()
        model = build_model(folder, lambda config: {EXPERTS: build_runner(config, *SIZES), **made})
    summary = model.get_submodule(EXPERTS).routed_experts.quant_method._context.summary
    return made, summary.notes.get(router_gemm.NOTE, [])


def is_ours(layer):
    x = torch.zeros(1, layer.input_size, dtype=layer.weight.dtype, device=DEVICE)
    with mock.patch.object(router_gemm, "router_logits", wraps=router_gemm.router_logits) as op:
        layer.quant_method.apply(layer, x)
    return op.called


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_router_gives_its_logits_eagerly_and_from_one_traced_graph(tmp_path, loaded, dtype):
    name = f"{BLOCK}.router"
    made, noted = build(tmp_path, lambda: {name: plain(GateLinear(128, 24, bias=True, params_dtype=dtype))})
    assert noted == [name]
    assert loaded() == set(kernels.kernels(dtype))

    gate, graphs = made[name], []
    traced = torch.compile(gate, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for tokens in (2, 9, 3000):
        x = torch.randn(tokens, 128, device=DEVICE).to(dtype)
        wanted = (x.double() @ gate.weight.double().T + gate.bias.double()).cpu()
        assert_close(gate(x)[0], wanted)
        assert_close(traced(x)[0], wanted)
    assert ["moe_quant.router_logits" in graph.code for graph in graphs] == [True]


def test_other_layers_and_routers_with_a_kernel_of_vllms_stay_vllms(tmp_path, loaded):
    def layers():
        own_kernel = plain(GateLinear(128, 24))
        own_kernel.allow_ll_bf16_gemm = True
        ours, shares_its_method = plain(ReplicatedLinear(128, 24)), plain(ReplicatedLinear(128, 24))
        shares_its_method.quant_method = ours.quant_method
        return {
            f"{BLOCK}.router.proj": ours,
            f"{BLOCK}.latent_proj": shares_its_method,
            f"{BLOCK}.gate": own_kernel,
            f"{BLOCK}.gate_of_a_named_back_end": plain(GateLinear(128, 24), default_unquantized_gemm),
            f"{BLOCK}.gate_of_odd_width": plain(GateLinear(100, 24)),
            f"{BLOCK}.shared_expert_gate": plain(ReplicatedLinear(128, 1)),
            "model.layers.1.mlp.gate": plain(GateLinear(128, 24)),
        }

    made, noted = build(tmp_path, layers)
    assert [name for name, layer in made.items() if is_ours(layer)] == noted == [f"{BLOCK}.router.proj"]


def test_a_router_that_the_model_casts_afterwards_goes_back_to_torch(tmp_path, loaded):
    made, _ = build(tmp_path, lambda: {f"{BLOCK}.gate": plain(GateLinear(128, 24))})
    assert is_ours(made[f"{BLOCK}.gate"])
    assert not is_ours(made[f"{BLOCK}.gate"].float())


def test_a_router_of_ours_changes_the_key_of_vllms_compile_cache(tmp_path, loaded):
    def key(gemm):
        config = engine_config()
        build(tmp_path, lambda: {f"{BLOCK}.gate": plain(GateLinear(128, 24), gemm)}, config)
        return config.compilation_config.custom_ops  # which vLLM hashes

    assert key(cuda_unquantized_gemm) == key(cuda_unquantized_gemm) != key(default_unquantized_gemm)


def test_a_router_in_a_dtype_that_the_card_lacks_stays_vllms(tmp_path, loaded):
    router_gemm.gpu(0).card = ARCHITECTURES[75].card
    assert build(tmp_path, lambda: {f"{BLOCK}.gate": plain(GateLinear(128, 24, params_dtype=torch.bfloat16))})[1] == []
    assert not loaded()


def test_batch_invariance_keeps_vllms_gemm(tmp_path, loaded, monkeypatch):
    monkeypatch.setattr(context.envs, "VLLM_BATCH_INVARIANT", True)
    assert build(tmp_path, lambda: {f"{BLOCK}.gate": plain(GateLinear(128, 24))})[1] == []
    assert not loaded()


def test_the_kernel_gets_only_operands_that_it_can_read():
    x, weight, bias = torch.zeros(4, 136).half(), torch.zeros(24, 128).half(), torch.zeros(48).half()
    sound = {"x": x[:, :128], "weight": weight, "bias": bias[:24]}
    assert has_kernels_layout(**sound)
    for change in (
        {"x": x[:, 4:132]},
        {"x": x},
        {"x": x[None, :, :128]},
        {"x": torch.zeros(4, 132).half()[:, :128]},
        {"x": torch.zeros(4, 256).half()[:, ::2]},
        {"x": x[:, :128].bfloat16()},
        {"x": x[:, :100], "weight": weight[:, :100].contiguous()},
        {"weight": weight.T.contiguous().T},
        {"weight": weight.to("meta")},
        {"bias": bias},
        {"bias": bias[::2]},
        {"bias": bias[:24].float()},
    ):
        assert not has_kernels_layout(**sound | change), change
