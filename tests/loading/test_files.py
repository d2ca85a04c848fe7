"""Folders as people really have them: which files count, and the remedy for each that cannot be read."""

import json
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import DefaultModelLoader

from loading.stored_forms import FP8_BLOCKS, fp8, named, write_folder
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.files import weight_files

INDEX, MISTRAL_INDEX = "model.safetensors.index.json", "consolidated.safetensors.index.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
# The files of a folder, and those that each index names.
FOLDERS = {
    "one-file": (["model.safetensors"], {}),
    "hidden-twin": (["model.safetensors", "._model.safetensors"], {}),
    "stale-file": (["a.safetensors", "b.safetensors", "old.safetensors"], {INDEX: ["a.safetensors", "b.safetensors"]}),
    "subfolder": (["w/model.safetensors"], {INDEX: ["w/model.safetensors"]}),
    "both-formats": (["model.safetensors", "consolidated.safetensors"], {INDEX: ["model.safetensors"]}),
    "mistral-shards": (
        ["consolidated-1.safetensors", "consolidated-old.safetensors", "model.safetensors"],
        {MISTRAL_INDEX: ["consolidated-1.safetensors"], INDEX: ["model.safetensors"]},
    ),
    "pickles": (["pytorch_model.bin"], {}),
}


def write_index(path, files):
    path.write_text(json.dumps({"weight_map": {f"tensor{number}": name for number, name in enumerate(files)}}))


@pytest.mark.parametrize("load_format", ["auto", "hf"])
@pytest.mark.parametrize("case", FOLDERS)
def test_the_files_are_those_that_vllm_loads(tmp_path, case, load_format):
    files, indexes = FOLDERS[case]
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for index, names in indexes.items():
        write_index(tmp_path / index, names)
    loader = DefaultModelLoader(LoadConfig(load_format=load_format))
    _, loaded, are_safetensors, _ = loader._prepare_weights(str(tmp_path), None, None, True, None)
    assert weight_files(tmp_path, load_format).paths == sorted(map(Path, loaded)) * are_safetensors


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path, FP8_BLOCKS, named("proj", fp8(128, 128, None)[0]))


def test_a_tensor_in_two_files_is_refused_naming_both(folder):
    save_file(named("proj", fp8(128, 128, None)[0]), folder / "model_old.safetensors")
    with pytest.raises(ValueError, match=r"proj\.weight is in both .*model\.safetensors and .*model_old\.safetensors"):
        Checkpoint.from_folder(folder)


def test_files_of_one_index_may_repeat_a_tensor_but_not_change_it(folder):
    write_index(folder / INDEX, ["a.safetensors", "b.safetensors", "model.safetensors"])
    for name in "ab":
        save_file({"embed.weight": torch.ones(4)}, folder / f"{name}.safetensors")
    assert Checkpoint.from_folder(folder).modules.keys() == {"embed", "proj"}
    save_file({"embed.weight": torch.zeros(4)}, folder / "b.safetensors")
    with pytest.raises(ValueError, match=r"embed\.weight is in both"):
        Checkpoint.from_folder(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", INDEX])
def test_a_git_lfs_pointer(folder, file):
    (folder / file).write_text(POINTER)
    with pytest.raises(ValueError, match=f"{file} is a Git LFS pointer.*git lfs pull"):
        Checkpoint.from_folder(folder)


def test_a_slip_in_a_config_is_given_its_line_and_column(folder):
    (folder / "config.json").write_text('{\n  "a": 1\n  "b": 2\n}')
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON at line 3, column 3") as caught:
        Checkpoint.from_folder(folder)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_the_path_of_a_file_is_answered_with_its_folder(folder, file):
    with pytest.raises(ValueError, match=f"name the checkpoint's folder, {folder}$"):
        Checkpoint.from_folder(folder / file)


@pytest.mark.parametrize(("file", "cause"), [("config.json", "is larger than"), (INDEX, "holds more than")])
def test_json_that_would_fill_the_memory_is_refused_unparsed(folder, file, cause):
    (folder / file).write_bytes(b'{"a":[' + b"{}," * 12_000_000 + b"{}]}")
    start = time.process_time()
    with pytest.raises(ValueError, match=cause):
        Checkpoint.from_folder(folder)
    assert time.process_time() - start < 3
