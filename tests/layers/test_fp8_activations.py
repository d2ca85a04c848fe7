"""FP8 checkpoints that declare FP8 activations: which scales a load finds, and what the W8A8 kernels then compute."""

import pytest
import torch
from vllm.model_executor.layers.linear import ReplicatedLinear

from loading.stored_forms import FORMS, compressed, named, write_folder
from moe_quant_plugin import ops
from moe_quant_plugin.kernels import dispatch
from vllm_layers import (
    DEVICE,
    ON_THIS_DEVICE,
    as_rank,
    build_experts,
    engine_config,
    expected_experts,
    load_experts,
    load_linear,
    quant_config,
    random_experts,
    random_routing,
    run_experts,
    swiglu,
    whole_experts,
    whole_linear,
)

pytestmark = ON_THIS_DEVICE

SIZES, SHAPE, STATIC = (4, 384, 256), (320, 640), FORMS["fp8-tensor"]
FP8 = dict(num_bits=8, type="float")
PER_TOKEN = compressed(
    "float-quantized",
    FORMS["ct-fp8-channel"].make,
    FP8 | dict(strategy="token", dynamic=True),
    strategy="channel",
    **FP8,
)
DECLARING = {name: FORMS[name] for name in ("fp8-block", "fp8-tensor", "modelopt-fp8")} | {"ct-per-token": PER_TOKEN}


@pytest.fixture
def as_hopper(card, monkeypatch):
    card(90)
    monkeypatch.setattr(ops, "prepare_linear", lambda *_: None)
    monkeypatch.setattr(ops, "prepare_moe", lambda *_: None)


def with_input_scales(tensors, scale_of):
    """The tensors, with `scale_of(module)` as each module's input_scale; None for none."""
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith("input_scale")}
    modules = [name.removesuffix("weight") for name in kept if name.endswith("weight")]
    return kept | {f"{one}input_scale": torch.tensor(scale_of(one)) for one in modules if scale_of(one) is not None}


def experts_scale(module):
    """Expert 3 has the largest."""
    return (0.02 if "down" in module else 0.004) * (1 + int(module.split(".")[-3]) / 2)


@pytest.mark.parametrize("name", DECLARING)
@pytest.mark.parametrize(
    ("arch", "setting", "rounds"), [(90, "auto", 1), (89, "auto", 1), (86, "fp8", 0), (90, "16bit", 0)]
)
def test_cards_from_ada_on_take_the_declared_activations(tmp_path, as_hopper, card, log, name, arch, setting, rounds):
    card(arch)
    layer = whole_linear(tmp_path, DECLARING[name], DECLARING[name].random(*SHAPE)[0], SHAPE, activations=setting)
    assert layer.quant_method.weights.layout.policy.activations.is_fp8 == rounds
    assert ("with FP8 activations where they are faster" in log.text) == rounds
    assert ("it keeps 16-bit activations" in log.text) == (arch == 86)


def test_every_rank_rounds_with_the_largest_static_scale_of_all_experts(tmp_path, as_hopper):
    tensors = with_input_scales(random_experts(STATIC, *SIZES)[0], experts_scale)
    write_folder(tmp_path, STATIC.config, tensors)
    with as_rank(0, 2, expert_parallel=True, config=engine_config(activations="auto")):
        layer = build_experts(quant_config(tmp_path), *SIZES)
    method = load_experts(layer, tensors).quant_method
    assert [method.w13.input_scale.item(), method.w2.input_scale.item()] == pytest.approx([0.01, 0.05])


def test_without_its_static_scale_a_layer_says_that_it_uses_dynamic_ones(tmp_path, as_hopper, log):
    tensors = with_input_scales(STATIC.random(*SHAPE)[0], lambda _: None)
    assert whole_linear(tmp_path, STATIC, tensors, SHAPE, activations="auto").quant_method.weights.input_scale is None
    assert "it has no input_scale" in log.text


@pytest.mark.parametrize("scale", [float("nan"), float("inf"), -1.0])
def test_a_damaged_static_scale_is_refused_where_it_would_be_used(tmp_path, as_hopper, scale):
    tensors = with_input_scales(STATIC.random(*SHAPE)[0], lambda _: scale)
    whole_linear(tmp_path, STATIC, tensors, SHAPE, activations="16bit")
    with pytest.raises(ValueError, match=r"o_proj: input_scale is .* keep 16-bit activations"):
        whole_linear(tmp_path, STATIC, tensors, SHAPE, activations="auto")


def test_the_matrix_that_mla_reads_through_an_identity_has_dynamic_scales(tmp_path, as_hopper):
    name, tensors = "model.layers.0.self_attn.kv_b_proj", with_input_scales(STATIC.random(*SHAPE)[0], lambda _: 0.013)
    write_folder(tmp_path, STATIC.config, named(name, tensors))
    with as_rank(config=engine_config(activations="auto")):
        layer = ReplicatedLinear(*SHAPE[::-1], bias=False, quant_config=quant_config(tmp_path), prefix=name)
    weights = load_linear(layer, {None: tensors}).quant_method.weights
    assert weights.layout.policy.activations.is_fp8
    assert weights.input_scale is None


@pytest.fixture
def always_fp8(monkeypatch):
    """Leaves the dispatcher no choice of 16 bits."""
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 tensor cores")
    linear_specs, moe_specs = dispatch._linear_specs, dispatch._moe_specs
    monkeypatch.setattr(
        dispatch, "_linear_specs", lambda *facts: [r for r in linear_specs(*facts) if r.activations.is_fp8]
    )
    monkeypatch.setattr(dispatch, "_moe_specs", lambda *facts: moe_specs(*facts)[-1:])
    for name in ("_linear_plan", "_moe_plan"):
        monkeypatch.setattr(dispatch, name, getattr(dispatch, name).__wrapped__)


def tokens_without_ties(count, columns):
    """With a prime as each block's largest size, no value lies halfway between two steps."""
    x = torch.randn(count, columns).clamp(-3.9, 3.9).bfloat16()
    x[:, ::128] = 251 / 64
    return x


def rounded(x, block, fixed, nudge=0.0):
    """`nudge` moves the values, and not their scales."""
    blocks, moved = (values.unflatten(1, (-1, block or x.shape[1])) for values in (x, x + nudge))
    scales = fixed or (blocks.abs().amax(2, keepdim=True) / 448).clamp(min=2.0**-126)
    return ((moved / scales).clamp(-448, 448).float().to(torch.float8_e4m3fn).double() * scales).flatten(1)


def with_size(values):
    return values.abs() + values.square().mean(-1, keepdim=True).sqrt()


def assert_rounded_alike(got, wanted, unrounded, slack=0.0):
    errors = got.double().cpu() - wanted
    assert (errors.abs() <= with_size(wanted) / 128 + slack).all()
    assert errors.norm() < (unrounded - wanted).norm() / 4


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [40, 700])
@pytest.mark.parametrize("name", DECLARING)
def test_a_linear_layer_matches_a_reference_that_rounds_alike(tmp_path, always_fp8, name, tokens):
    form, fixed = DECLARING[name], 0.009 if name in ("fp8-tensor", "modelopt-fp8") else None
    (tensors, weights), x = form.random(*SHAPE), tokens_without_ties(tokens, SHAPE[1])
    layer = whole_linear(tmp_path, form, with_input_scales(tensors, lambda _: fixed), SHAPE, activations="auto")
    wanted = rounded(x.double(), None, fixed) @ weights.T
    assert_rounded_alike(layer(x.to(DEVICE)), wanted, x.double() @ weights.T)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [12, 700])
@pytest.mark.parametrize("name", DECLARING)
def test_experts_match_a_reference_that_rounds_alike(tmp_path, always_fp8, name, tokens):
    form, is_static = DECLARING[name], name in ("fp8-tensor", "modelopt-fp8")
    (tensors, weights), x = random_experts(form, *SIZES), tokens_without_ties(tokens, SIZES[1])
    tensors = with_input_scales(tensors, experts_scale if is_static else lambda _: None)
    layer, routing = (
        whole_experts(tmp_path, form, tensors, SIZES, engine_config(activations="auto")),
        random_routing(tokens, 4),
    )
    wanted, slack = torch.zeros(2, *x.shape, dtype=torch.float64)
    for expert, (gate, down, up) in enumerate(weights):
        chosen, ranks = (routing[1] == expert).nonzero(as_tuple=True)
        rows, share = rounded(x[chosen].double(), 128, 0.01 * is_static), routing[0][chosen, ranks, None]
        hidden = swiglu(rows @ gate.T, rows @ up.T)
        # The tensor cores' short sums may tip a hidden value to the next step.
        low, middle, high = (rounded(hidden, 128, 0.05 * is_static, n * with_size(hidden) / 500) for n in (-1, 0, 1))
        wanted.index_add_(0, chosen, middle @ down.T * share)
        slack.index_add_(0, chosen, (high - low) @ down.abs().T * share)
    assert_rounded_alike(run_experts(layer, x, routing), wanted, expected_experts(x, routing, weights), slack)


@pytest.mark.parametrize(("setting", "words"), [("auto", "1 or 2 rows"), ("on", "up to 4 rows"), ("off", None)])
def test_the_cuda_core_setting_reaches_the_layout_and_the_summary(tmp_path, as_hopper, log, setting, words):
    layer = whole_linear(tmp_path, STATIC, STATIC.random(*SHAPE)[0], SHAPE, cuda_core_gemm=setting)
    assert layer.quant_method.weights.layout.policy.cuda_core_gemm == setting
    assert f"{words} on the CUDA cores" in log.text if words else "CUDA cores" not in log.text
