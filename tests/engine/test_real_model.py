"""The examples for a real model, on a tiny Granite that is saved as the published one is."""

import importlib
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from engine_checks import LIMIT, Run, command_line, engine_options
from moe_quant_plugin.testing import write_checkpoint

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}<assistant>"


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("granite"), "granitemoe", None)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Imports an example, with a cache of its own."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return importlib.import_module


def run_example(engines, name, *arguments, typed=""):
    options = command_line(engine_options(engines.device, compiled=False))
    return engines.run("run_script", path=EXAMPLES / name, arguments=[*arguments, *options], typed=typed)


@pytest.mark.parametrize("name", ["gptq-int4", "fp8-block"])
def test_the_quantizer_names_and_cuts_the_stacked_experts_as_transformers_does(example, granite, tmp_path, name):
    """The writer has the same weights from the same seed, but for the routers, which it fits afterwards."""
    _, folder = example("quantize").prepare(str(granite), name)
    written = write_checkpoint(tmp_path / "written", "granitemoe", name)
    got, wanted = (load_file(place / "model.safetensors") for place in (folder, written))
    assert got.keys() == wanted.keys()
    assert [key for key in got if "router" not in key and not torch.equal(got[key], wanted[key])] == []


def test_a_result_is_reused_until_its_source_changes(example, granite, tmp_path, capsys):
    prepare, source = example("quantize").prepare, shutil.copytree(granite, tmp_path / "source")
    first = prepare(str(source), "gptq-int4")
    assert "56/56" in capsys.readouterr().err  # The progress bar.
    assert prepare(str(source), "gptq-int4") == first
    assert capsys.readouterr().err == ""

    tensors = load_file(granite / "model.safetensors")
    (source / "model.safetensors").unlink()
    for shard in range(2):
        save_file(dict(list(tensors.items())[shard::2]), source / f"model-{shard}.safetensors")
    (source / "model.safetensors.index.json").write_text("{}")
    second = prepare(str(source), "gptq-int4")
    assert second != first
    files = [{path.name: path.read_bytes() for path in folder.iterdir()} for _, folder in (first, second)]
    assert files[0] == files[1]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", json.dumps({"model_type": "mixtral"}), "not an unquantized model of type granitemoe"),
        ("config.json", json.dumps({"model_type": "granitemoe", "quantization_config": {}}), "not an unquantized"),
        ("config.json", None, "config.json"),
        ("model.safetensors", None, "no safetensors file holds the experts"),
        ("model.safetensors", "cut short", "header"),
    ],
)
def test_a_model_that_cannot_be_quantized_leaves_nothing_behind(example, granite, tmp_path, file, content, message):
    source = shutil.copytree(granite, tmp_path / "source")
    (source / file).unlink()
    if content:
        (source / file).write_text(content)
    with pytest.raises(SystemExit, match=f"Cannot quantize .*{message}"):
        example("quantize").prepare(str(source), "gptq-int4")
    assert not list((tmp_path / "assets").rglob("gptq-int4"))


def test_granite_moe_with_a_tied_head_matches_transformers(engines, tmp_path):
    run = Run(engines, write_checkpoint(tmp_path, "granitemoe"), engine_options(engines.device, compiled=False))
    assert run.worst_error < LIMIT
    assert run.plugin_layers() == {"routed_experts", "qkv_proj", "o_proj"}


def test_the_chat_answers_each_message_until_the_conversation_is_too_long(engines, granite):
    done = run_example(engines, "chat.py", "--model", granite, "--max-tokens", "3", typed="Hi\nHi\nHi\n")
    replies = re.findall(r"Model: (.*)", done["output"])
    assert [len(reply) >= 3 for reply in replies] == [True, True, False], done
    # The tokenizer has a token for each character, and the engine takes 64.
    conversation = "".join(f"<user>Hi<assistant>{reply}" for reply in replies)
    assert f"has grown to {len(conversation)} tokens" in done["status"]


@pytest.mark.parametrize("words", [[], ["--format", "gptq-int4"]])
def test_the_chat_quantizes_on_load_unless_the_model_is_saved_quantized(example, granite, monkeypatch, words):
    chat, start = example("chat"), mock.Mock(side_effect=SystemExit)
    monkeypatch.setattr(chat, "start_engine", start)
    monkeypatch.setattr("sys.argv", ["chat.py", "--model", str(granite), *words])
    with pytest.raises(SystemExit):
        chat.main()
    model, _, defaults = start.call_args.args
    assert (model == str(granite), defaults["quantization_config"]) == (
        (False, None) if words else (True, chat.ON_LOAD)
    )


def test_perplexity_agrees_with_transformers(engines, granite, tmp_path):
    (tmp_path / "text").write_text("The ferry crosses the river on a steel cable, nine times a day.")
    done = run_example(engines, "perplexity.py", "--model", granite, "--format", "nvfp4", "--text", tmp_path / "text")
    assert done["status"] is None, done
    assert "on 63 tokens; 6 quantized layers" in done["output"]
    rounding, plugin = map(float, re.search(r"moves by (\S+) .* and by (\S+) through vLLM", done["output"]).groups())
    assert 0 < plugin < rounding / 3


@pytest.mark.parametrize("shift", [-0.011, 0.011, torch.nan])
def test_perplexity_fails_beyond_one_percent(example, shift):
    logprobs = -torch.rand(100, generator=torch.Generator().manual_seed(0))
    example("perplexity").compare(logprobs, logprobs, logprobs + 0.009)
    with pytest.raises(SystemExit, match="more than 1%"):
        example("perplexity").compare(logprobs, logprobs, logprobs + shift)
