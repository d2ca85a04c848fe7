"""Expert load balancing: what vLLM moves, and ranks whose numbers ask for different layouts."""

import pytest
import torch

from loading.stored_forms import FORMS, write_folder
from moe_quant_plugin.layers.features import balancing
from vllm_layers import (
    EXPERTS,
    ON_THIS_DEVICE,
    as_rank,
    assert_close,
    build_experts,
    engine_config,
    expected_experts,
    load_experts,
    quant_config,
    random_biases,
    random_experts,
    random_routing,
    run_experts,
)

pytestmark = ON_THIS_DEVICE

SIZES = 4, 256, 256


def balanced(folder, rank, config, prefixes=(EXPERTS,), **options):
    with as_rank(rank, 2, expert_parallel=True, config=config):
        config.parallel_config.enable_eplb, quantization = True, quant_config(folder)
        return [build_experts(quantization, *SIZES, prefix=name, enable_eplb=True, **options) for name in prefixes]


class AwaitedError(Exception):
    pass


@pytest.fixture
def two_ranks(monkeypatch):
    """Loads both ranks in one thread: a rank that asks for more than the other has said yet starts again later."""

    def load(folder, tensors, dtype=torch.bfloat16, activations="16bit", **options):
        said, layers = [[], []], {}
        for rank in (0, 1) * 8:

            def from_every_rank(value, rank=rank):
                said[rank].append(value)
                if len(said[1 - rank]) < len(said[rank]):
                    raise AwaitedError
                return [values[len(said[rank]) - 1] for values in said]

            monkeypatch.setattr(balancing, "_from_every_rank", from_every_rank)
            said[rank] = []
            (layer,) = balanced(folder, rank, engine_config(dtype, activations=activations), **options)
            try:
                layers[rank] = load_experts(layer, tensors)
            except AwaitedError:
                continue
            if len(layers) == 2:
                return layers[0], layers[1]
        pytest.fail("the ranks wait for each other")

    return load


def swap(ranks, first, second):
    """Exchange rank 0's local expert `first` and rank 1's `second`, as the rows that vLLM would send."""
    for ours, theirs in zip(*(layer.get_expert_weights() for layer in ranks), strict=True):
        ours.data[first], theirs.data[second] = theirs[second].clone(), ours[first].clone()


def assert_swap_changes_nothing(ranks, weights, biases=None):
    x, (shares, ids) = torch.randn(8, 256).bfloat16(), random_routing(8, 4)
    swap(ranks, 1, 0)
    moved = torch.tensor([0, 2, 1, 3, -1], dtype=torch.int32)[ids]
    total = sum(run_experts(layer, x, (shares, moved)) for layer in ranks)
    assert_close(total, expected_experts(x, (shares, ids), weights, biases=biases))


@pytest.mark.parametrize("form", ["gptq-desc-act", "awq", "fp8-tensor", "modelopt-nvfp4", "mxfp4"])
def test_swapping_experts_with_unequal_scales_changes_no_output(tmp_path, two_ranks, form):
    (tensors, weights), (bias_tensors, biases) = random_experts(FORMS[form], *SIZES), random_biases(*SIZES)
    write_folder(tmp_path, FORMS[form].config, tensors)
    ranks = two_ranks(tmp_path, tensors | bias_tensors, has_bias=True)
    assert_swap_changes_nothing(ranks, weights, biases)


def test_a_redundant_expert_is_a_copy(tmp_path, two_ranks):
    form = FORMS["gptq"]
    tensors, weights = random_experts(form, *SIZES)
    write_folder(tmp_path, form.config, tensors)
    ranks = two_ranks(tmp_path, tensors, num_redundant_experts=2)
    x, routing = torch.randn(8, 256).bfloat16(), random_routing(8, 6)
    total = sum(run_experts(layer, x, routing) for layer in ranks)
    assert_close(total, expected_experts(x, routing, weights + weights[:2]))


def test_the_static_input_scale_is_that_of_all_experts_and_stays_put(tmp_path, two_ranks, card):
    card(90)
    form = FORMS["fp8-tensor"]
    tensors, _ = random_experts(form, *SIZES)
    for name in [name for name in tensors if name.endswith(".weight")]:
        tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.5 if ".3." in name else 0.25)
    write_folder(tmp_path, form.config, tensors)
    ranks = two_ranks(tmp_path, tensors, activations="auto")
    swap(ranks, 0, 1)
    assert [float(m.input_scale) for r in ranks for m in (r.quant_method.w13, r.quant_method.w2)] == [0.5] * 4


def test_no_rank_rounds_to_fp8_if_one_expert_cannot(tmp_path, two_ranks, card):
    card(90)
    form = FORMS["mxfp4"]
    tensors, weights = random_experts(form, *SIZES)
    tensors[f"{EXPERTS}.3.down_proj.weight_scale"][0, 0] -= 40
    weights[3][1][0, :32] *= 2.0**-40
    write_folder(tmp_path, form.config, tensors)
    ranks = two_ranks(tmp_path, tensors, activations="fp8")
    first, second = (layer.quant_method for layer in ranks)
    assert (first.w13.layout.policy.activations.is_fp8, first.w2.layout.policy.activations.is_fp8) == (True, False)
    assert (first.w13.layout, first.w2.layout) == (second.w13.layout, second.w2.layout)
    assert "load balancing" in first.w2.layout.notes[0]
    assert_swap_changes_nothing(ranks, weights)


def test_no_rank_takes_the_quick_form_of_scales_if_one_expert_cannot(tmp_path, two_ranks):
    form = FORMS["ct-int4"]
    tensors, weights = random_experts(form, *SIZES)
    scales = tensors[f"{EXPERTS}.3.down_proj.weight_scale"]
    weights[3][1][0, :32] *= 2.0**-110 / float(scales[0, 0])
    scales[0, 0] = 2.0**-110
    write_folder(tmp_path, form.config, tensors)
    ranks = two_ranks(tmp_path, tensors)
    assert ranks[0].quant_method.w2.layout == ranks[1].quant_method.w2.layout
    assert_swap_changes_nothing(ranks, weights)


def with_a_scale_beyond_fp16(tensors, layer=EXPERTS):
    tensors[f"{layer}.3.down_proj.weight_scale"][0, 0] = 2.0**-30
    return tensors


def test_ranks_whose_bytes_differ_in_layout_are_refused(tmp_path, two_ranks):
    form = FORMS["ct-int4"]
    tensors = with_a_scale_beyond_fp16(random_experts(form, *SIZES)[0])
    write_folder(tmp_path, form.config, tensors)
    with pytest.raises(ValueError, match=r"down_proj: load balancing cannot.*rank 1 .*FP32 scale.*--dtype bfloat16"):
        two_ranks(tmp_path, tensors, torch.float16)
    first, second = two_ranks(tmp_path, tensors, torch.bfloat16)
    assert first.quant_method.w2.layout == second.quant_method.w2.layout


def test_layers_of_different_packed_sizes_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(balancing, "_from_every_rank", lambda value: [value, value])
    form, later = FORMS["ct-int4"], EXPERTS.replace(".0.", ".1.")
    usual = random_experts(form, *SIZES)[0]
    odd = with_a_scale_beyond_fp16(random_experts(form, *SIZES, prefix=later)[0], later)
    write_folder(tmp_path, form.config, usual | odd)
    first, second = balanced(tmp_path, 1, engine_config(torch.float16), (EXPERTS, later))
    load_experts(first, usual)
    with pytest.raises(ValueError, match=rf"{later}.*one packed size in all layers.*{EXPERTS}.*--enable-eplb"):
        load_experts(second, odd)
