"""`moe-quant inspect` on a mirror of the hub, whose 404s do not say what is missing."""

import pytest
from huggingface_hub import constants, hf_api

from engine import loopback_hub
from loading.stored_forms import FORMS, named, write_folder
from moe_quant_plugin import cli

REVISION = "v2"


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """Publishes a folder at one revision, and inspects it by name."""
    reply = loopback_hub._Repository._reply

    def reply_as_a_mirror(self, status, body, headers=None):
        is_absent = status == 404 or f"/resolve/{REVISION}/" not in self.path.replace(loopback_hub.COMMIT, REVISION)
        return reply(self, 404, b"") if is_absent else reply(self, status, body, headers)

    monkeypatch.setattr(loopback_hub._Repository, "_reply", reply_as_a_mirror)

    def run(folder, *options):
        with loopback_hub.publishing(folder) as variables:
            endpoint = variables["HF_ENDPOINT"]
            monkeypatch.setenv("no_proxy", variables["no_proxy"])
            monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
            settings = {
                "ENDPOINT": endpoint,
                "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": str(tmp_path / "hub"),
                "HF_HUB_OFFLINE": False,
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
                "HF_HUB_DISABLE_TELEMETRY": True,
            }
            for key, value in settings.items():
                monkeypatch.setattr(constants, key, value)
            status = cli.main(["inspect", loopback_hub.NAME, "--arch", "sm80", *options])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def folder(tmp_path):
    """GPTQ, which has an optional quantize_config.json."""
    tensors = named("model.layers.0.self_attn.o_proj", FORMS["gptq"].random(128, 128)[0])
    return write_folder(tmp_path / "model", FORMS["gptq"].config, tensors)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_plain_404_means_that_an_optional_file_is_absent(folder, inspect, is_sharded):
    if is_sharded:
        (folder / "model.safetensors").rename(folder / "part.safetensors")
        (folder / "model.safetensors.index.json").write_text('{"weight_map": {"any": "part.safetensors"}}')
    status, out = inspect(folder, "--revision", REVISION)
    assert (status, "1 linear layer: INT4 in groups of 128" in out) == (0, True), out


def test_a_shard_that_the_index_names_is_not_optional(folder, inspect):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"any": "part.safetensors"}}')
    status, out = inspect(folder, "--revision", REVISION)
    assert (status, "the hub gave no safetensors headers" in out) == (1, True), out


def test_a_revision_that_is_absent_is_named(folder, inspect):
    status, out = inspect(folder, "--revision", "v3")
    assert (status, "the hub gave no config.json for it; check the name, --revision v3" in out) == (1, True), out
