"""`--quantization-config` for `inspect` and `build`. tests/engine compares the sizes with those of real engines."""

import json
import shutil

import pytest
import torch

from layers.on_load import engine, load_ranks, plain, plain_experts
from layers.vllm_layers import EXPERTS, LINEAR, ON_THIS_DEVICE, build_experts, build_linear
from loading.stored_forms import write_folder
from moe_quant_plugin import cli, ops
from moe_quant_plugin.cli.build import model as build
from moe_quant_plugin.cli.build.targets import card_of
from moe_quant_plugin.cli.inspect.forecast import Forecast
from moe_quant_plugin.kernels import dispatch
from moe_quant_plugin.layers.online.request import Request
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.settings import Settings
from moe_quant_plugin.testing import write_checkpoint

pytestmark = ON_THIS_DEVICE

BLOCKS = {"linear": "fp8_per_block", "moe": "fp8_per_block"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("qwen"), quantization=None)


@pytest.fixture
def inspect(capsys):
    def run(folder, option, *words, arch="sm90"):
        capsys.readouterr()
        text = option if isinstance(option, str) else json.dumps(option)
        cli.main(["inspect", str(folder), "--arch", arch, "--json", "--quantization-config", text, *words])
        return json.loads(capsys.readouterr().out)

    return run


def by_leaf(report):
    """The group of each kind of layer in the first block, and of the head."""
    names = ((name, group) for group in report["layers"] for name in group["names"] if ".1." not in name)
    return {name.rpartition(".")[2]: group for name, group in names}


def test_each_layer_gets_what_its_target_says(inspect, qwen):
    weight_only = {"weight": "fp8_per_channel_static", "activation": None}
    targets = {"re:.*[qkv]_proj": weight_only, "*.o_proj": "mxfp4_hadamard32", "*.experts": "fp8_per_block"}
    layers = by_leaf(inspect(qwen, {"targets": targets | {"lm_head": {"weight": "int4_per_group_32_asym"}}}))
    assert {
        leaf: (group["weights"], group["kernel"] != "vLLM", group["rounding"]) for leaf, group in layers.items()
    } == {
        "qkv_proj": ("FP8 per channel, quantized on load", True, None),
        "o_proj": ("MXFP4 in groups of 32, quantized on load", False, None),
        "experts": ("FP8 in blocks of 128x128, quantized on load", True, "FP8"),
        "lm_head": ("INT4 in groups of 32 with zero points, quantized on load", True, None),
        "gate": ("not quantized", False, None),
    }
    assert "Hadamard" in layers["o_proj"]["reason"]


def test_a_config_alone_gives_the_same_answer(inspect, qwen, tmp_path):
    shutil.copy(qwen / "config.json", tmp_path)
    whole, bare = inspect(qwen, BLOCKS), inspect(tmp_path, BLOCKS)
    assert bare["layers"] == whole["layers"]
    assert bare["ranks"][0]["packed_bytes"] == whole["ranks"][0]["packed_bytes"] > 2 * 8 * 3 * 256 * 384


def test_a_model_does_not_fit_without_room_for_one_layer_in_16_bits(inspect, qwen, tmp_path):
    sizes = {"hidden_size": 4096, "moe_intermediate_size": 2048, "num_experts": 256, "num_local_experts": 256}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((qwen / "config.json").read_text()) | sizes))
    tight, roomy = (inspect(tmp_path, BLOCKS, "--memory", memory) for memory in ("22GiB", "28GiB"))
    assert tight["loading_bytes"] == 12 * 2**30
    assert tight["ranks"][0]["weight_bytes"] + tight["fit"]["reserve_bytes"] < 17 * 2**30
    assert (tight["fit"]["fits"], tight["fit"]["fewest_cards"]["cards"], roomy["fit"]["fits"]) == (False, 2, True)


def test_data_centre_blackwell_is_left_to_vllm_unless_that_is_ruled_out(inspect, qwen):
    assert by_leaf(inspect(qwen, BLOCKS, arch="sm100"))["experts"]["kernel"] == "vLLM"
    assert by_leaf(inspect(qwen, BLOCKS, "--fallback", "never", arch="sm100"))["experts"]["kernel"] == "Marlin"


def test_stored_codes_are_quantized_again_only_by_vllm(inspect, tmp_path):
    folder = write_checkpoint(tmp_path, "granitemoe", "fp8-block")
    layers = by_leaf(
        inspect(folder, {"targets": {"*.o_proj": "mxfp8", "lm_head": {"weight": "int4_per_group_32_asym"}}})
    )
    assert "quantizing a quantized layer again" in layers["o_proj"]["reason"]
    assert "tied to the embedding" in layers["lm_head"]["reason"]
    assert layers["qkv_proj"]["kernel"] != "vLLM"


def test_an_option_that_selects_nothing_is_remarked_on(inspect, qwen):
    assert any("selects none" in remark for remark in inspect(qwen, {"targets": {"*o_prj": "mxfp8"}})["remarks"])
    assert not any("selects none" in remark for remark in inspect(qwen, BLOCKS)["remarks"])


@pytest.mark.parametrize(
    ("option", "words", "message"),
    [
        ("fp8_per_block", [], "must be a JSON object"),
        ({"linear": "fp9"}, [], "unknown quantization name 'fp9'"),
        ({"lineal": "mxfp8"}, [], "lineal"),
        ({"linear": "int8_per_channel_static"}, [], "vLLM refuses --quantization-config here"),
        ({"moe": "lut_b_moe"}, ["--fallback", "never"], "does not support lut_b weights"),
        ({"moe": "mxfp4"}, ["--arch", "sm75"], "MXFP4"),
    ],
)
def test_what_a_load_would_refuse(inspect, qwen, option, words, message):
    assert message in inspect(qwen, option, *words)["error"]


def test_build_takes_the_option(qwen, monkeypatch, capsys):
    monkeypatch.setattr(build, "precompile", lambda kernels, *_: [True] * len(kernels))
    assert cli.main(["build", str(qwen), "--arch", "sm80", "--quantization-config", json.dumps(BLOCKS)]) == 0
    assert int(capsys.readouterr().out.removeprefix("sm80, bfloat16: ").split()[0]) > 10


@pytest.mark.parametrize(
    ("linear", "moe"),
    [
        ("fp8_per_block", "fp8_per_block"),
        ("fp8_per_tensor", "int8_per_channel_weight_only"),
        ("fp8_per_channel", "int4_per_group_32"),
        ("mxfp8", "mxfp4"),
        ("nvfp4_weight_only", "mxfp8"),
    ],
)
def test_two_ranks_get_the_foretold_bytes_and_only_kernels_that_were_built(tmp_path, monkeypatch, linear, moe):
    """A rank's 144 columns end inside a group."""
    option, card, asked = {"linear": linear, "moe": moe}, card_of(90), set()
    tensors = plain_experts(2, 128, 288)[0] | {f"{LINEAR}.weight": plain(128, 288)}
    folder = write_folder(tmp_path, None, tensors)
    monkeypatch.setattr("moe_quant_plugin.layers.context.current_arch", lambda _: card.arch)
    monkeypatch.setattr(build, "_is_tested", lambda _: True)  # so only for SiLU
    monkeypatch.setattr(
        ops, "prepare_linear", lambda packed: asked.update(dispatch.linear_kernels(packed.layout, card))
    )
    monkeypatch.setattr(
        ops, "prepare_moe", lambda w13, w2, _: asked.update(dispatch.moe_kernels(w13.layout, w2.layout, "silu", card))
    )

    def layers(config):
        return {LINEAR: build_linear(config, 128, 288), EXPERTS: build_experts(config, 2, 128, 288)}

    models = load_ranks(folder, layers, tensors, lambda: engine(option, activations="auto"), 2)
    checkpoint, policy = Checkpoint.from_folder(folder), Policy(card.arch, torch.bfloat16, Settings())
    request = Request.from_json(json.dumps(option), checkpoint)
    held = [sum(parameter.nbytes for parameter in model.parameters()) for model in models]
    assert Forecast(checkpoint, policy, 2, request=request).packed_bytes == held
    assert asked and asked <= build.model_kernels(checkpoint, policy, card, [2], request)
