"""Every architecture's BF16 checkpoint, quantized as it loads, computes what it does unquantized."""

import shutil
from functools import partial

import pytest

from zoo.catalog import ZOO

# Each of these loads in a way of its own: by `copy_`, in stacks, with its own loaders, or reading a layer back.
SHARE = [
    "GptOssForCausalLM",
    "Llama4ForCausalLM",
    "Qwen3VLMoeForConditionalGeneration",
    "NemotronHForCausalLM",
    "Dots3NoteForCausalLM",
]
# The layers that cannot be quantized on load, by the start of an architecture's name, as the docs list them.
IGNORED = {
    "DeepseekV4": ["*.wo_a"],
    "Ernie4_5_VL": ["*_experts_gate"],
    "HYV4FlashVL": ["visual.*"],
    "KimiK25": ["vision_tower.*", "mm_projector.*"],
    "Step3Text": ["*.qkv_proj"],
    "Step3VL": ["*.qkv_proj"],
    "Step5": ["*.qkv_indexer_proj"],
}
# These write their experts past the loader, or twice. The zoo cannot run experts that are left plain.
REFUSED = ("Inkling", "DiffusionGemma")


def pytest_generate_tests(metafunc):
    runs_all = metafunc.config.getoption("--zoo-all")
    marked = [pytest.param(name, marks=pytest.mark.xdist_group(name if runs_all else "zoo")) for name in ZOO]
    metafunc.parametrize("name", [case for case in marked if runs_all or case.values[0] in SHARE])


def test_the_second_of_two_ranks(worker, tmp_path, name):
    ignore = next((patterns for start, patterns in IGNORED.items() if name.startswith(start)), [])
    folder = worker.run("write_plain", name=name, folder=tmp_path)
    compare = partial(worker.run, "compare_quantized_on_load", name=name, folder=folder, ignore=ignore, rank=1, ranks=2)
    if name.startswith(REFUSED):
        with pytest.raises(ValueError, match=r"experts.*add the layer to the ignore list"):
            compare()
        return
    result = compare()
    faults = [fault for fault in result.faults if not (ignore and "but runs on Unquantized" in fault)]
    assert not faults, "\n".join(faults)
    assert result.linear_layers and result.expert_layers
    shutil.rmtree(tmp_path)
