"""Which layers are left to vLLM's kernels, and what the summary says of them. tests/engine runs such layers."""

import contextlib
from functools import reduce
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQMoEMethod

from loading.stored_forms import FORMS, FP8_BLOCKS, named, write_folder
from moe_quant_plugin import ops
from moe_quant_plugin.cli.inspect.forecast import Forecast
from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.files import weight_files
from moe_quant_plugin.settings import Settings
from vllm_layers import (
    EXPERTS,
    LINEAR,
    ON_THIS_DEVICE,
    as_rank,
    build_experts,
    build_linear,
    build_model,
    engine_config,
    finish,
    load_linear,
    quant_config,
    random_experts,
)

pytestmark = ON_THIS_DEVICE

SIZES, MLP = (2, 256, 256), "model.layers.0.mlp.shared"
FUSED = f"{MLP}.gate_up_proj"


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    """These tests only build layers, so neither side needs kernels for this machine."""
    monkeypatch.setattr(ops, "prepare_linear", lambda *_: None)
    with compat.skipping_kernel_selection():
        yield


def write(folder, form, *, equal_scales=True, config=None):
    """One layer of each kind, and a fused one."""
    tensors = random_experts(form, *SIZES)[0] | named(LINEAR, form.random(128, 256)[0])
    for part in ("gate", "up"):
        tensors |= named(f"{MLP}.{part}_proj", form.random(256, 256)[0])
    for name, tensor in tensors.items():
        if equal_scales and tensor.numel() == 1:
            tensors[name] = torch.ones_like(tensor)
    return write_folder(folder, config or form.config, tensors)


def layers(config):
    config.packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}
    fused = MergedColumnParallelLinear(256, [256, 256], False, quant_config=config, prefix=FUSED)
    return {LINEAR: build_linear(config, 128, 256), FUSED: fused, EXPERTS: build_experts(config, *SIZES)}


@contextlib.contextmanager
def engine(ranks=1, changes=(), **settings):
    config = engine_config(**{"activations": "auto", "fallback": "auto"} | settings)
    for path, value in dict(changes).items():
        *parents, name = path.split(".")
        setattr(reduce(getattr, parents, config), name, value)
    with as_rank(0, ranks, config=config):
        yield


def left_to_vllm(folder, *arguments, **settings):
    with engine(*arguments, **settings):
        built = layers(quant_config(folder))
    return {name for name, layer in built.items() if type(layer.quant_method).__module__.startswith("vllm.")}


@pytest.mark.parametrize(
    ("path", "value", "wanted"),
    [
        ("kernel_config.moe_backend", "triton", {EXPERTS}),
        ("parallel_config.enable_dbo", True, {EXPERTS}),
        ("kernel_config.linear_backend", "marlin", {LINEAR, FUSED}),
        ("kernel_config.linear_backend_per_quant", {"fp8": "marlin"}, {LINEAR, FUSED}),
        ("parallel_config.enable_elastic_ep", True, {LINEAR, FUSED, EXPERTS}),
        ("load_config.load_format", "sharded_state", {LINEAR, FUSED, EXPERTS}),
        ("weight_transfer_config", SimpleNamespace(backend="sparse_nccl"), {LINEAR, FUSED, EXPERTS}),
        ("load_config.load_format", "auto", set()),
    ],
)
def test_a_feature_takes_only_the_layers_that_it_needs(tmp_path, path, value, wanted):
    assert left_to_vllm(write(tmp_path, FORMS["fp8-block"]), 1, {path: value}) == wanted


def test_a_damaged_checkpoint_is_refused_even_if_every_layer_would_be_vllms(tmp_path):
    tensors, _ = FORMS["fp8-block"].random(128, 256)
    write_folder(tmp_path, FP8_BLOCKS, named(LINEAR, {"weight": tensors["weight"]}))
    with pytest.raises(ValueError, match="weight_scale_inv is missing; the checkpoint is damaged"):
        left_to_vllm(tmp_path, 1, {"parallel_config.enable_elastic_ep": True})


def test_the_files_of_a_sharded_state_are_not_read_as_a_checkpoint(tmp_path):
    for rank in range(2):
        save_file({f"{LINEAR}.weight": torch.zeros(4, 4).int()}, tmp_path / f"model-rank-{rank}-part-0.safetensors")
    write_folder(tmp_path, FP8_BLOCKS)
    assert left_to_vllm(tmp_path, 1, {"load_config.load_format": "sharded_state"}) == {LINEAR, FUSED, EXPERTS}


def test_the_summary_names_each_layer_of_vllms_with_its_reason(tmp_path, log):
    form = FORMS["fp8-tensor"]
    tensors, _ = form.random(128, 256)
    write_folder(tmp_path, form.config, random_experts(form, *SIZES)[0] | named(LINEAR, tensors))
    with engine(changes={"kernel_config.moe_backend": "triton"}, activations="16bit"):
        config = quant_config(tmp_path)
        built = build_linear(config, 128, 256), build_experts(config, *SIZES), build_linear(config, 8, 256, "mlp.gate")
    load_linear(built[0], {None: tensors})
    reason = "since moe_quant does not support a choice of vLLM's MoE kernels (--moe-backend triton)"
    assert f"1 MoE layer: FP8 per tensor, on vLLM's kernels, {reason} ({EXPERTS})" in log.text
    assert "1 linear layer: not quantized, on vLLM's kernels (mlp.gate)" in log.text
    assert f"{EXPERTS}: its parts have unequal scales, which vLLM merges" in log.text
    assert "The moe_quant settings do not reach the layers on vLLM's kernels" in log.text


def test_the_summary_prints_when_no_layer_is_ours(tmp_path, log):
    write(tmp_path, FORMS["fp8-block"])
    with engine(changes={"kernel_config.moe_backend": "triton"}):
        model = build_model(tmp_path, lambda config: {EXPERTS: build_experts(config, *SIZES)})
    model.process_weights_after_loading()
    assert "0.0 MiB of packed weights" in log.text
    assert "(--moe-backend triton)" in log.text


@pytest.mark.parametrize(
    ("config", "reason", "is_stock"),
    [(None, "the checkpoint is not quantized", False), (FP8_BLOCKS | {"store_dtype": "mxfp6"}, None, True)],
)
def test_a_whole_checkpoint_that_is_not_ours_gets_vllms_own_config(tmp_path, log, config, reason, is_stock):
    write_folder(tmp_path, config)
    with engine():
        built = quant_config(tmp_path)
    assert (built is not None) == is_stock
    assert (f"every layer runs on vLLM's own kernels, since {reason}" in log.text) == bool(reason)


def test_a_scheme_that_we_lack_takes_only_its_own_layers(tmp_path):
    table = {FUSED: {"quant_algo": "NVFP4"}, EXPERTS: {"quant_algo": "NVFP4"}, LINEAR: {"quant_algo": "FP8_PB_WO"}}
    table[LINEAR]["group_size"] = 64
    config = dict(quant_method="modelopt_mixed", quant_algo="MIXED_PRECISION", quantized_layers=table)
    write(tmp_path, FORMS["modelopt-nvfp4"], config=config)
    assert left_to_vllm(tmp_path) == {LINEAR}
    with pytest.raises(ValueError, match="does not support FP8_PB_WO with a group_size of 64"):
        left_to_vllm(tmp_path, fallback="never")


@pytest.mark.parametrize("desc_act", [True, False])
def test_activation_order_is_never_left_to_kernels_that_ignore_it(tmp_path, desc_act):
    form = FORMS["gptq-desc-act"]
    write(tmp_path, form, config=form.config | {"desc_act": desc_act, "sym": True})
    with pytest.raises(
        ValueError, match=r"--moe-backend marlin.*vLLM's own kernels cannot serve it: .*activation order"
    ):
        left_to_vllm(tmp_path, 1, {"kernel_config.moe_backend": "marlin"})


EVERY_LAYER = {LINEAR, FUSED, EXPERTS}


@pytest.mark.parametrize(
    ("arch", "form", "ranks", "equal_scales", "settings", "wanted"),
    [
        (100, "fp8-block", 1, True, {}, EVERY_LAYER),
        (103, "modelopt-nvfp4", 2, True, {}, EVERY_LAYER),
        (110, "ct-mxfp4", 1, True, {}, EVERY_LAYER),
        (100, "ct-mxfp8", 1, True, {}, EVERY_LAYER),
        (100, "modelopt-mxfp8", 2, True, {}, EVERY_LAYER),
        (100, "ct-w8a8", 1, True, {}, set()),
        (100, "modelopt-nvfp4", 1, False, {}, {LINEAR}),
        (100, "fp8-tensor", 1, True, {}, set()),  # its static input scales are absent
        (100, "fp8-block", 4, True, {}, {EXPERTS}),  # vLLM splits the blocks of experts exactly, and no others
        (100, "fp8-block", 1, True, {"fallback": "never"}, set()),
        (100, "fp8-block", 1, True, {"activations": "16bit"}, set()),
        (100, "gptq", 1, True, {}, set()),
        (120, "fp8-block", 1, True, {}, set()),
    ],
)
def test_on_cards_with_tcgen05_floats_go_to_vllm_if_it_keeps_them_exact(
    tmp_path, card, arch, form, ranks, equal_scales, settings, wanted
):
    card(arch)
    write(tmp_path, FORMS[form], equal_scales=equal_scales)
    assert left_to_vllm(tmp_path, ranks, **settings) == wanted
    policy = Policy(arch, torch.bfloat16, Settings(**settings))
    forecast = Forecast(Checkpoint.from_folder(tmp_path), policy, ranks, weight_files(tmp_path).paths)
    foretold = {name for group, names in forecast.summary.groups.items() if group.kernel == "vLLM" for name in names}
    assert foretold == wanted


@pytest.mark.parametrize(
    ("form", "absent", "ours"),
    [
        ("fp8-block", "experts.1.", {EXPERTS}),
        ("fp8-block", "shared.up_proj", {FUSED}),
        ("modelopt-nvfp4", "input_scale", EVERY_LAYER),
    ],
)
def test_on_those_cards_a_layer_that_vllm_would_leave_uninitialised_stays_ours(tmp_path, card, form, absent, ours):
    card(100)
    tensors = load_file(write(tmp_path, FORMS[form]) / "model.safetensors")
    write_folder(
        tmp_path, FORMS[form].config, {name: one.clone() for name, one in tensors.items() if absent not in name}
    )
    assert left_to_vllm(tmp_path) == EVERY_LAYER - ours


def test_an_absent_expert_is_refused_under_a_named_back_end_too(tmp_path):
    write_folder(tmp_path, FP8_BLOCKS, random_experts(FORMS["fp8-block"], 1, 256, 256)[0])
    with pytest.raises(ValueError, match=rf"{EXPERTS}\.1\.\w+ is missing; the checkpoint is damaged"):
        left_to_vllm(tmp_path, 1, {"kernel_config.moe_backend": "triton"})


def test_beside_layers_of_vllms_a_group_index_is_checked_and_dropped(tmp_path):
    write(tmp_path, FORMS["gptq"])
    with engine(changes={"kernel_config.linear_backend": "marlin"}):
        model = build_model(tmp_path, layers)
    name, index = f"{EXPERTS}.1.down_proj.g_idx", torch.arange(256) // 128
    assert model.load_weights([(name, index)]) == {}
    with pytest.raises(ValueError, match=f"{name} is in activation order"):
        model.load_weights([(name, index.flip(0))])


def test_marlin_experts_as_narrow_as_a_group_get_their_scales_in_the_order_for_groups(tmp_path, monkeypatch):
    scales, permuted = torch.rand(2, 2, 256), []  # two groups of 128 along the hidden size

    def process(method, layer):
        permuted.append(int_wna16.marlin_moe_permute_scales(s=scales, size_k=128, size_n=256, group_size=128))

    monkeypatch.setattr(AutoGPTQMoEMethod, "process_weights_after_loading", process)
    with engine(changes={"kernel_config.moe_backend": "marlin"}):
        finish(build_experts(quant_config(write_folder(tmp_path, FORMS["gptq"].config)), 2, 256, 128))
    process(None, None)
    mended, stock = permuted
    assert torch.equal(mended, int_wna16.marlin_moe_permute_scales(scales, 256, 256, 128))
    assert not torch.equal(mended, stock)


def test_on_those_cards_our_layers_keep_16_bit_activations(tmp_path, card, log):
    card(100)
    tensors, _ = FORMS["fp8-block"].random(128, 256)
    with engine(fallback="never"):
        layer = build_linear(quant_config(write_folder(tmp_path, FP8_BLOCKS)), 128, 256)
    assert not load_linear(layer, {None: tensors}).quant_method.weights.layout.policy.activations.is_fp8
    assert "this card only emulates the FP8 instruction" in log.text


def test_mxfp4_on_turing_is_refused_even_where_vllm_would_serve(tmp_path, card):
    card(75)
    write(tmp_path, FORMS["ct-mxfp4"])
    with pytest.raises(ValueError, match="MXFP4 weights do not run on sm75"):
        left_to_vllm(tmp_path, 1, {"kernel_config.linear_backend": "marlin"}, dtype=torch.float16)


def test_mxfp8_on_turing_is_left_to_vllm(tmp_path, card):
    card(75)
    write(tmp_path, FORMS["ct-mxfp8"])
    assert left_to_vllm(tmp_path, dtype=torch.float16) == EVERY_LAYER
    with pytest.raises(ValueError, match=r"does not support MXFP8 weights on sm75"):
        left_to_vllm(tmp_path, dtype=torch.float16, fallback="never")
