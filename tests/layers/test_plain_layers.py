"""Which plain layers get our kernels. Without a GPU, they are built as on one, and the op then runs torch's GEMM."""

from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.utils import cuda_unquantized_gemm, default_unquantized_gemm

from host import H100, HostDevice
from loading.stored_forms import FORMS, write_folder
from moe_quant_plugin.kernels import plain_gemm as kernels
from moe_quant_plugin.kernels.cards import ARCHITECTURES
from moe_quant_plugin.layers import context
from moe_quant_plugin.layers import plain as plain_layers
from moe_quant_plugin.ops.plain import has_kernels_layout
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
    """The kernels that plain layers load."""
    device = plain_layers.gpu(0) if DEVICE.type == "cuda" else HostDevice(H100)
    recorder = mock.Mock(card=device.card, load=mock.Mock(wraps=device.load if DEVICE.type == "cuda" else None))
    if DEVICE.type == "cpu":
        monkeypatch.setattr(context, "current_arch", lambda _: 90)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(plain_layers, "gpu", lambda _: recorder)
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
    return made, summary.notes.get(plain_layers.NOTE, [])


def is_ours(layer):
    x = torch.zeros(1, layer.input_size, dtype=layer.weight.dtype, device=DEVICE)
    with mock.patch.object(plain_layers, "plain_linear", wraps=plain_layers.plain_linear) as op:
        layer.quant_method.apply(layer, x)
    return op.called


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_router_gives_its_logits_eagerly_and_from_one_traced_graph(tmp_path, loaded, dtype):
    name = f"{BLOCK}.router"
    made, noted = build(tmp_path, lambda: {name: plain(GateLinear(128, 24, bias=True, params_dtype=dtype))})
    assert noted == [name]
    assert loaded() == set(kernels.kernels(plain_layers.gpu(0).card, dtype))

    gate, graphs = made[name], []
    traced = torch.compile(gate, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for tokens in (2, 9, 3000):
        x = torch.randn(tokens, 128, device=DEVICE).to(dtype)
        wanted = (x.double() @ gate.weight.double().T + gate.bias.double()).cpu()
        assert_close(gate(x)[0], wanted)
        assert_close(traced(x)[0], wanted)
    assert ["moe_quant.plain_linear" in graph.code for graph in graphs] == [True]


@pytest.mark.parametrize("only_routers", ["", "another card", "offload"])
def test_other_layers_are_ours_on_hopper_unless_vllm_has_a_kernel(tmp_path, loaded, monkeypatch, only_routers):
    config = engine_config()
    config.offload_config.uva.cpu_offload_gb = float(only_routers == "offload")
    if only_routers == "another card":
        plain_layers.gpu(0).card = ARCHITECTURES[80].card
        monkeypatch.setattr(context, "current_arch", lambda _: 80)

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

    made, noted = build(tmp_path, layers, config)
    others = [f"{BLOCK}.latent_proj", f"{BLOCK}.shared_expert_gate", "model.layers.1.mlp.gate"]
    is_hopper = plain_layers.gpu(0).card.architecture.has_wgmma
    wanted = [f"{BLOCK}.router.proj", *others * (is_hopper and not only_routers)]
    assert [name for name, layer in made.items() if is_ours(layer)] == noted == wanted


def test_linear_layers_that_are_no_gemm_of_cublas_stay_as_they_are(tmp_path, loaded):
    class OwnKernel(UnquantizedLinearMethod):
        def apply(self, layer, x, bias=None):
            return x

    def layers():
        convolution, own_kernel, weightless = (plain(ReplicatedLinear(128, 24)) for _ in range(3))
        convolution.weight.data = convolution.weight.data.unsqueeze(1)
        own_kernel.quant_method.__class__ = OwnKernel
        del weightless.weight
        of_another_stage = LinearBase.__new__(LinearBase)
        torch.nn.Module.__init__(of_another_stage)
        return {"conv1d": convolution, "proj": own_kernel, "absorbed": weightless, "head": of_another_stage}

    assert build(tmp_path, layers)[1] == []
    assert not loaded()


def test_a_large_layer_gives_its_result_for_any_shape_of_input(tmp_path, loaded):
    made, _ = build(tmp_path, lambda: {"model.layers.0.self_attn.o_proj": plain(ReplicatedLinear(1096, 2200))})
    (layer,) = made.values()
    for shape in ((1,), (8,), (24,), (300,), (0,), (2, 3)):
        x = torch.randn(*shape, 1096, device=DEVICE).to(layer.weight.dtype)
        if x.numel():
            assert_close(layer(x)[0], (x.double() @ layer.weight.double().T + layer.bias.double()).cpu())
        assert layer(x)[0].shape == (*shape, 2200)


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
    plain_layers.gpu(0).card = ARCHITECTURES[75].card
    assert build(tmp_path, lambda: {f"{BLOCK}.gate": plain(GateLinear(128, 24, params_dtype=torch.bfloat16))})[1] == []
    assert not loaded()


def test_batch_invariance_keeps_vllms_gemm(tmp_path, loaded, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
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
