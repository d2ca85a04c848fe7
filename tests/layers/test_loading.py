"""What a load leaves behind: layouts, memory, the start-up summary and the key of vLLM's compile cache."""

import gc
import logging
import pickle
import re
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight
from vllm.model_executor.models.utils import AutoWeightsLoader

from loading.stored_forms import FORMS, FP8_BLOCKS, Form, mxfp4, named, write_folder
from moe_quant_plugin.runtime import gpu
from vllm_layers import (
    DEVICE,
    EXPERTS,
    LINEAR,
    ON_THIS_DEVICE,
    as_rank,
    assert_close,
    build_experts,
    build_linear,
    build_model,
    engine_config,
    expected_experts,
    finish,
    load_experts,
    load_linear,
    quant_config,
    random_experts,
    random_routing,
    run_experts,
    whole_experts,
    whole_linear,
)

pytestmark = ON_THIS_DEVICE

SIZES = 2, 256, 128
MXFP4_UNDER_FP8 = Form(FP8_BLOCKS | {"store_dtype": "mxfp4"}, mxfp4)


@pytest.fixture
def hopper(card):
    card(90)


def dummy_experts(folder, form, sizes, **options):
    """Filled as `--load-format dummy` fills them, and not yet packed."""
    write_folder(folder, form.config)
    with as_rank(config=engine_config(load_format="dummy")):
        layer = build_experts(quant_config(folder), *sizes, **options)
    for name, parameter in layer.named_parameters():
        initialize_single_dummy_weight(parameter, name=name)
    return layer


def layouts(layer):
    return [(matrix.layout, list(matrix.tensors())) for matrix in (layer.quant_method.w13, layer.quant_method.w2)]


def held_bytes(layer):
    return sum(parameter.untyped_storage().nbytes() for parameter in layer.parameters())


@pytest.mark.parametrize("form", FORMS)
def test_dummy_weights_take_the_layout_of_real_ones(tmp_path, form):
    sizes = 2, 256, 256
    real = whole_experts(tmp_path / "real", FORMS[form], random_experts(FORMS[form], *sizes)[0], sizes)
    dummy = finish(dummy_experts(tmp_path / "dummy", FORMS[form], sizes))
    assert layouts(dummy) == layouts(real)
    assert run_experts(dummy, torch.randn(3, 256).bfloat16(), random_routing(3, 2)).isfinite().all()


@pytest.mark.parametrize("form", ["gptq", "awq", "fp8-block", "modelopt-nvfp4", "mxfp4"])
def test_only_the_packed_weights_stay_and_they_are_no_larger(tmp_path, form):
    sizes = 2, 1024, 512
    tensors, _ = random_experts(FORMS[form], *sizes)
    write_folder(tmp_path, FORMS[form].config, tensors)
    with as_rank():
        layer = build_experts(quant_config(tmp_path), *sizes)
    staged = [weakref.ref(parameter.untyped_storage()) for parameter in layer.parameters() if parameter.numel()]
    load_experts(layer, tensors)
    gc.collect()
    kept = {parameter.data_ptr() for parameter in layer.parameters()}
    assert all(storage() is None or storage().data_ptr() in kept for storage in staged)
    assert held_bytes(layer) <= 1.03 * sum(tensor.nbytes for tensor in tensors.values())


class CpuMemory(TorchDispatchMode):
    """What torch.cuda's counters give on a CPU: tensors made while this is active, less the old ones that are freed."""

    def __init__(self, old):
        super().__init__()
        self.held = self.peak = 0
        for storage in {id(s): s for s in (tensor.untyped_storage() for tensor in old)}.values():
            weakref.finalize(storage, self._add, -storage.nbytes())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = [t.untyped_storage() if torch.is_tensor(t) else t for t in tree_leaves((args, kwargs))]
        result = function(*args, **kwargs or {})
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if not any(storage is old for old in given):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def memory_to_finish(layer):
    """The most extra bytes that repacking held, and those that it left."""
    if DEVICE.type == "cpu":
        with CpuMemory(layer.parameters()) as memory:
            finish(layer)
        return memory.peak, memory.held
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    finish(layer)
    return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before


@pytest.mark.parametrize(
    "form", ["mxfp4", "mxfp4-interleaved", "gptq", "awq", "fp8-block", "modelopt-nvfp4", "gptq-desc-act"]
)
def test_repacking_takes_a_small_part_of_a_large_layer(tmp_path, form):
    """On a GPU, the layer has at least 1 GiB of gate and up weights. On a CPU, torch repacks, with more copies."""
    if DEVICE.type == "cpu" and form not in ("mxfp4-interleaved", "awq"):
        pytest.skip("two formats stand for all on a CPU")
    sizes, most = ((256, 4096, 1024), 0.1) if DEVICE.type == "cuda" else ((32, 512, 256), 0.3)
    activation = "swigluoai" if form.endswith("-interleaved") else "silu"
    layer = dummy_experts(tmp_path, FORMS[form.removesuffix("-interleaved")], sizes, activation=activation)
    size, (peak, left) = held_bytes(layer), memory_to_finish(layer)
    assert 0 < peak <= most * size
    assert left <= 0.03 * size


@pytest.mark.gpu
@pytest.mark.parametrize("form", [FORMS["gptq-desc-act"], MXFP4_UNDER_FP8], ids=["gptq", "mxfp4"])
def test_nothing_compiles_after_loading(tmp_path, monkeypatch, form):
    config = engine_config(activations="auto")
    experts = whole_experts(tmp_path / "moe", form, random_experts(form, *SIZES)[0], SIZES, config)
    linear = whole_linear(tmp_path / "linear", form, form.random(128, 256)[0], (128, 256))
    monkeypatch.setattr(gpu, "compile_all", lambda *_: pytest.fail("a kernel was compiled while serving"))
    for tokens in (2**power + 1 for power in range(13)):
        x = torch.randn(tokens, 256).bfloat16()
        assert run_experts(experts, x, random_routing(tokens, 2)).isfinite().all()
        assert linear(x.to(DEVICE)).isfinite().all()


@pytest.mark.parametrize(
    ("form", "setting", "rounds"),
    [
        (MXFP4_UNDER_FP8, "auto", True),
        (MXFP4_UNDER_FP8, "16bit", False),
        (FORMS["mxfp4"], "auto", False),
        (FORMS["mxfp4"], "fp8", True),
        (FORMS["fp8-block"], "fp8", True),
        (FORMS["gptq"], "fp8", True),
        (FORMS["modelopt-nvfp4"], "fp8", False),
    ],
)
def test_experts_round_activations_only_if_declared_or_asked(tmp_path, hopper, log, form, setting, rounds):
    tensors, weights = random_experts(form, *SIZES)
    layer = whole_experts(tmp_path, form, tensors, SIZES, engine_config(activations=setting))
    assert [layout.policy.activations.is_fp8 for layout, _ in layouts(layer)] == [rounds, rounds]
    assert ("with FP8 activations" in log.text) == rounds
    assert (f"{EXPERTS}: it keeps 16-bit activations" in log.text) == (setting == "fp8" and not rounds)
    x, routing = torch.randn(300, 256).bfloat16(), random_routing(300, 2)
    wanted = expected_experts(x, routing, weights)
    assert (run_experts(layer, x, routing) - wanted).norm() / wanted.norm() < (0.08 if rounds else 0.01)


def test_exponents_too_far_apart_for_fp8_keep_16_bits_and_are_reported(tmp_path, hopper, log):
    tensors, weights = random_experts(FORMS["mxfp4"], *SIZES)
    tensors[f"{EXPERTS}.1.down_proj.weight_scale"][5, 0] -= 40
    weights[1][1][5, :32] *= 2.0**-40
    layer = whole_experts(tmp_path, FORMS["mxfp4"], tensors, SIZES, engine_config(activations="fp8"))
    assert f"{EXPERTS}: it keeps 16-bit activations, since the exponents" in log.text
    assert "with FP8 activations" not in log.text
    x, routing = torch.randn(300, 256).bfloat16(), random_routing(300, 2)
    assert_close(run_experts(layer, x, routing), expected_experts(x, routing, weights))


def test_one_summary_names_the_schemes_and_every_slower_layer(tmp_path, log):
    form = FORMS["gptq-desc-act"]
    experts, linear = random_experts(form, *SIZES)[0], form.random(64, 256)[0]
    write_folder(tmp_path, form.config, experts | named(LINEAR, linear))
    with as_rank():
        config = quant_config(tmp_path)
        layers = build_linear(config, 64, 256), build_experts(config, *SIZES)
    load_linear(layers[0], {None: linear})
    load_experts(layers[1], experts)
    messages = {record.getMessage() for record in log.records if record.name == "vllm.moe_quant"}
    (summary,) = (message for message in messages if not message.startswith("moe_quant: compiled"))
    assert "GPTQ checkpoint" in summary
    assert "1 MoE layer: INT4 in groups of 128 with zero points in activation order" in summary
    assert f"{LINEAR}, {EXPERTS}: its columns are in activation order" in summary


def test_names_from_a_checkpoint_are_plain_text_in_the_summary_and_in_errors(tmp_path, log):
    name, shown = "a\x1b[2J\n\x9b\u202e.gate", r"a\x1b[2J\n\x9b\u202e.gate"
    form, norm = FORMS["fp8-tensor"], torch.full((1,), 1e30, dtype=torch.bfloat16)
    tensors = form.random(64, 256)[0]
    write_folder(tmp_path, form.config, named(LINEAR, tensors) | named(name, tensors))
    with as_rank(config=engine_config(torch.float16)):
        model = build_model(tmp_path, lambda config: {LINEAR: build_linear(config, 64, 256)})
    damaged = named(name, tensors | {"weight_scale": torch.tensor(torch.nan)})
    with pytest.raises(ValueError, match=f"^{re.escape(shown)}: a weight or its scale is not finite"):
        model.load_weights(damaged.items())
    with pytest.raises(ValueError, match=f"^{re.escape(shown)}_norm.weight holds a value"):
        model.load_weights([(f"{name}_norm.weight", norm)])
    load_linear(model.get_submodule(LINEAR), {None: tensors})
    assert f"{shown}: vLLM computes this module itself" in log.text


@pytest.mark.parametrize("form", ["gptq-asym", "ct-int4-asym", "fp8-block-e8m0"])
def test_the_loader_of_vllm_has_nothing_to_warn_of(tmp_path, log, form):
    tensors, weights = FORMS[form].random(64, 256)
    write_folder(tmp_path, FORMS[form].config, named("proj", tensors))
    with as_rank():
        model = torch.nn.ModuleDict({"proj": build_linear(quant_config(tmp_path), 64, 256, "proj")})
    log.clear()
    AutoWeightsLoader(model).load_weights(named("proj", tensors).items())
    assert [record.getMessage() for record in log.records if record.levelno >= logging.WARNING] == []
    x = torch.randn(3, 256).bfloat16()
    assert_close(finish(model["proj"])(x.to(DEVICE)), x.double() @ weights.T)


def test_weights_of_another_layout_get_another_compile_cache(tmp_path):
    def cache_key(tensors):
        write_folder(tmp_path, FORMS["gptq-desc-act"].config, named(LINEAR, tensors))
        config = engine_config()
        config.compilation_config.cache_dir = str(tmp_path)
        with as_rank(config=config):
            layer = build_linear(quant_config(tmp_path), 64, 256)
        load_linear(layer, {None: tensors})
        return config.compilation_config.compile_factors(), config.compilation_config.cache_dir

    first, second = (FORMS["gptq-desc-act"].random(64, 256)[0] for _ in range(2))
    key, in_order = cache_key(first), cache_key(first | {"g_idx": first["g_idx"].sort().values})
    assert cache_key(second) == key
    assert in_order[0] != key[0]
    assert in_order[1] != key[1]


def test_a_config_that_has_served_a_load_can_be_sent_to_a_worker(tmp_path):
    tensors, weights = FORMS["gptq"].random(64, 256)
    write_folder(tmp_path, FORMS["gptq"].config | {"dynamic": {"-:.*mlp": {}}}, named(LINEAR, tensors))
    with as_rank():
        config = quant_config(tmp_path)
        build_linear(config, 64, 256)
        layer = build_linear(pickle.loads(pickle.dumps(config)), 64, 256)
    x = torch.randn(3, 256).bfloat16()
    assert_close(load_linear(layer, {None: tensors})(x.to(DEVICE)), x.double() @ weights.T)
