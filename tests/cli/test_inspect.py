"""`moe-quant inspect` as a user runs it. tests/layers and tests/engine compare its figures with real loads."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import loopback_hub
from engine.supplied import supplied_checkpoints
from moe_quant_plugin import cli
from moe_quant_plugin.testing import write_checkpoint

BLOCK = "model.layers.1"


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gptq"))


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss", "mxfp4", shards=2)


@pytest.fixture
def copy(gptq, tmp_path):
    return shutil.copytree(gptq, tmp_path / "copy")


@pytest.fixture
def inspect(capsys):
    """The exit status, and what went to stdout and stderr."""

    def run(model, *options):
        capsys.readouterr()
        return cli.main(["inspect", str(model), "--arch", "sm80", *options]), *capsys.readouterr()

    return run


@pytest.fixture
def refusal(inspect):
    def run(model, *options):
        status, out, err = inspect(model, *options)
        assert (status, out, err.count("\n")) == (1, "", 1)
        return err

    return run


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, without="nothing", **added):
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if without not in name}
        save_file(tensors | added, path)


def test_the_text_gives_the_dialect_the_kernels_and_the_memory(gptq, inspect):
    status, out, err = inspect(gptq, "--arch", "sm75", "--tp", "2")
    assert (status, err) == (0, "")
    assert out.startswith("GPTQ checkpoint on sm75 (Turing), float16 activations, TP 2\n")
    assert "4 linear layers: INT4 in groups of 128, on moe_quant's kernels\n" in out
    assert "2 MoE layers: INT4 in groups of 128, on moe_quant's kernels\n" in out
    assert "not quantized, on vLLM's kernels (lm_head, model.layers.{0-1}.mlp.gate)" in out
    assert "MiB packed" in out


@pytest.mark.parametrize(
    ("arch", "kernel", "rounding"), [("9.0", "Marlin and wgmma", "FP8"), ("sm103", "Marlin", None)]
)
def test_json_gives_each_kind_of_layer_its_kernel(gpt_oss, inspect, arch, kernel, rounding):
    status, out, _ = inspect(gpt_oss, "--arch", arch, "--activations", "fp8", "--fallback", "never", "--json")
    report = json.loads(out)
    assert (status, report["dialect"], report["dtype"]) == (0, "MXFP4", "bfloat16")
    assert [(group["kind"], group["kernel"], group["rounding"]) for group in report["layers"]] == [
        ("MoE", kernel, rounding),
        ("linear", "vLLM", None),
    ]
    assert bool(report["notes"]) == (rounding is None)


def test_layers_left_to_vllm_are_named_with_their_reason(gpt_oss, inspect):
    status, out, _ = inspect(gpt_oss, "--arch", "sm100", "--json")
    (experts,) = (group for group in json.loads(out)["layers"] if group["kind"] == "MoE")
    assert (status, experts["kernel"], experts["weights"]) == (0, "vLLM", "MXFP4 in groups of 32")
    assert "tensor cores" in experts["reason"]
    assert f"since {experts['reason']} (model.layers.{{0-1}}.mlp.experts)" in inspect(gpt_oss, "--arch", "sm100")[1]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quant_method": "gptq", "bits": 3, "group_size": 128}, "3-bit"),
        ({"quant_method": "hqq"}, "quant_method 'hqq'"),
    ],
)
def test_a_scheme_that_we_lack_falls_back_unless_that_is_forbidden(copy, inspect, refusal, config, reason):
    size = json.loads(inspect(copy, "--json")[1])["ranks"][0]["weight_bytes"]
    edit_config(copy, quantization_config=config)
    status, out, _ = inspect(copy, "--json")
    report = json.loads(out)
    assert (status, {group["kernel"] for group in report["layers"]}) == (0, {"vLLM"})
    assert [reason in group["reason"] for group in report["layers"] if group["weights"] == "quantized"] == [True] * 2
    assert report["ranks"] == [{"packed_bytes": 0, "weight_bytes": pytest.approx(size, rel=0.1)}]
    assert reason in refusal(copy, "--fallback", "never")


def test_a_model_that_is_not_quantized(tmp_path, inspect, refusal):
    folder = write_checkpoint(tmp_path, quantization=None)
    status, out, _ = inspect(folder)
    assert status == 0
    assert "2 MoE layers: not quantized, on vLLM's kernels" in out
    assert "is not quantized" in refusal(folder, "--fallback", "never")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--arch", "sm70"], "needs a GPU of sm75"),
        (["--arch", "sm75"], "experts: MXFP4 weights do not run on sm75"),
        (["--arch", "sm75", "--dtype", "bfloat16"], "bfloat16 activations do not run on sm75"),
        (["--tp", "3"], "cannot split the attention heads (4) evenly among 3 ranks"),
    ],
)
def test_a_load_that_would_be_refused(gpt_oss, inspect, refusal, options, cause):
    assert cause in refusal(gpt_oss, *options)
    status, out, _ = inspect(gpt_oss, *options, "--json")
    assert status == 1
    assert cause in json.loads(out)["error"]


@pytest.mark.parametrize(
    "options",
    [
        ["--arch", "turing"],
        ["--tp", "0"],
        ["--dtype", "float32"],
        ["--pp", "0"],
        ["--memory", "0"],
        ["--memory", "23028"],
        ["--memory", "much"],
        ["--card", "A100"],
        ["--arch", "sm90", "--card", "T4"],
        ["--revision", "main"],
    ],
)
def test_a_bad_option(gptq, inspect, capsys, options):
    with pytest.raises(SystemExit, match="2"):
        inspect(gptq, *options)
    assert f"argument {options[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "lost",
    [
        f"{BLOCK}.mlp.experts.3.down_proj.scales",
        f"{BLOCK}.mlp.experts.7.",
        f"{BLOCK}.mlp.experts",
        f"{BLOCK}.self_attn.k_proj",
        f"{BLOCK}.self_attn.o_proj.qweight",
        BLOCK,
        "lm_head",
    ],
)
def test_a_missing_tensor_is_named(copy, refusal, lost):
    edit_tensors(copy, lost)
    message = refusal(copy)
    assert lost in message
    assert "is missing" in message


@pytest.mark.parametrize("suffix", ["blocks", "scales", "bias"])
def test_a_missing_tensor_of_stacked_experts_is_named(gpt_oss, tmp_path, refusal, suffix):
    folder = shutil.copytree(gpt_oss, tmp_path / "copy")
    edit_tensors(folder, f"{BLOCK}.mlp.experts.down_proj_{suffix}")
    assert f"{BLOCK}.mlp.experts" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 512}, "lm_head is 256x256, but config.json needs 256x512"),
        ({"moe_intermediate_size": 128}, "down_proj is 256x384, but config.json needs 256x128"),
        ({"num_hidden_layers": "two"}, "'num_hidden_layers' in config.json must be a whole number"),
    ],
)
def test_a_config_that_cannot_be_served(copy, refusal, changes, cause):
    edit_config(copy, **changes)
    assert cause in refusal(copy)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "is cut short: its tensors take"),
        (lambda data: data[:100], "is cut short"),
        (lambda data: data + b"0", "is too long"),
        (lambda data: data.replace(b'"BF16"', b'"F32" ', 1), "other bytes than its dtype and shape need"),
    ],
)
def test_a_damaged_file_is_named(copy, refusal, damage, cause):
    path = copy / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(copy)
    assert str(path) in message
    assert cause in message


def test_what_is_no_checkpoint(copy, tmp_path, refusal):
    assert "has no config.json" in refusal(tmp_path)
    assert "neither a folder nor a hub name" in refusal(tmp_path / "absent")
    (copy / "model.safetensors").unlink()
    edit_config(copy, hidden_size=None)
    assert "no safetensors files, and config.json has no 'hidden_size'" in refusal(copy)


def test_layers_that_vllm_does_not_load_take_no_memory(copy, inspect):
    before = inspect(copy, "--json")
    edit_tensors(copy, **{f"{name}.eh_proj.weight": torch.zeros(256, 512) for name in ("model.layers.2", "mtp")})
    assert inspect(copy, "--json") == before


def test_names_print_as_plain_text(copy, inspect, refusal):
    name, shown = "model.\x1b[2Jx\n\x9b\u202ey", r"model.\x1b[2Jx\n\x9b\u202ey"
    edit_tensors(copy, **{f"{name}.weight": torch.zeros(8, 8)})
    assert shown in inspect(copy)[1]
    assert shown in inspect(copy, "--json")[1].replace("\\u001b", "\\x1b").replace("\\u009b", "\\x9b")
    edit_tensors(copy, **{f"{name}.qzeros": torch.zeros(1)})
    assert shown in refusal(copy)


def test_a_hub_name_needs_no_weights_no_gpu_and_no_vllm(gptq, tmp_path, inspect):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["moe-quant"].split(":")
    script = (
        f"import sys; from {module} import {function} as main\n"
        f"print(main(['inspect', '{loopback_hub.NAME}']), main(['inspect', 'moe-quant-tests/absent']))\n"
        "print('vllm' in sys.modules)"
    )
    with loopback_hub.publishing(gptq) as hub:
        places = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "CUDA_VISIBLE_DEVICES": ""}
        options = dict(env=os.environ | hub | places, capture_output=True, text=True, timeout=120)
        result = subprocess.run([sys.executable, "-c", script], check=False, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.stdout == inspect(gptq, "--arch", "sm90")[1] + "0 1\nFalse\n"
    assert "moe-quant-tests/absent is not a folder, and the hub gave no" in result.stderr
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("folder", supplied_checkpoints())
def test_a_supplied_checkpoint_runs_on_turing_unless_it_has_mxfp4(folder, inspect):
    status, out, _ = inspect(folder, "--json")
    report = json.loads(out)
    assert status == 0
    assert "Marlin" in {group["kernel"] for group in report["layers"] if group["kind"] == "MoE"}
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    assert report["ranks"][0]["weight_bytes"] == pytest.approx(stored, rel=0.15)
    has_mxfp4 = any("MXFP4" in group["weights"] for group in report["layers"])
    assert inspect(folder, "--arch", "sm75", "--tp", "2")[0] == has_mxfp4
