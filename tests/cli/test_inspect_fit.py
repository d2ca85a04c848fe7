"""What `moe-quant inspect` says of a card's memory, of pipelines and expert parallelism, and of a bare config."""

import json
import shutil

import pytest

from moe_quant_plugin import __version__, cli
from moe_quant_plugin.cli.inspect import registry
from moe_quant_plugin.cli.inspect.products import PRODUCTS, find_product
from moe_quant_plugin.testing import write_checkpoint

GIB = 2**30
# Qwen3-30B-A3B with 8 of its 128 experts in 6 of its 48 blocks: 1.35 GiB, nearly all in the embedding and the head.
QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 8,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
TOKEN_BYTES = 2 * 4 * 128 * 2  # a key and a value for each head, in one block
EXPERT_BYTES = 3 * 2048 * 768 * 2
EMBEDDING_BYTES = 151936 * 2048 * 2


@pytest.fixture
def inspect(capsys):
    def run(model, *options):
        capsys.readouterr()
        return cli.main(["inspect", str(model), *options]), "".join(capsys.readouterr())

    return run


@pytest.fixture
def report(inspect):
    def run(model, *options):
        status, out = inspect(model, *options, "--json")
        found = json.loads(out)
        assert status == (3 if found["fit"] and not found["fit"]["fits"] else 0)
        return found

    return run


@pytest.fixture
def qwen(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps(QWEN | changes))
        return tmp_path

    return write


def weights(found):
    return [rank["weight_bytes"] for rank in found["ranks"]]


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"moe-quant {__version__}\n"


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("Tesla t4", "T4"),
        ("rtx-4090", "RTX 4090"),
        ("4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 2080 Ti", "RTX 2080 Ti"),
        ("a100 80gb", "A100-80G"),
        ("NVIDIA A100-SXM4-40GB", "A100-40G"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100_nvl", "H100 NVL"),
    ],
)
def test_a_card_is_found_as_people_type_it(typed, name):
    assert find_product(typed).name == name


def test_every_card_has_a_name_of_its_own_and_an_unknown_one_gets_the_list():
    assert tuple(find_product(product.name) for product in PRODUCTS) == PRODUCTS
    with pytest.raises(ValueError, match=r"'H100-40G' is not a known card.* T4, .*L40S.*--memory"):
        find_product("H100-40G")


def test_the_kv_cache_gets_what_the_weights_and_the_reserve_leave(qwen, report, inspect):
    found = report(qwen(), "--card", "T4")
    fit = found["fit"]
    assert (found["arch"], fit["card"], fit["memory_bytes"]) == ("sm75", "T4", 15 * GIB)
    assert fit["kv_cache_tokens"] == (15 * GIB - weights(found)[0] - fit["reserve_bytes"]) // (6 * TOKEN_BYTES)
    assert fit["fewest_cards"] == fit["fewest_cards_for_context"] == {"cards": 1, "tp": 1, "pp": 1}
    assert "Fits on 1 x T4 of 15.00 GiB, with about " in inspect(qwen(), "--card", "T4")[1]
    assert report(qwen(), "--arch", "sm75")["fit"] is None


def test_a_model_fits_with_4096_tokens_and_needs_more_for_its_context(qwen, report, inspect):
    found = report(qwen(), "--card", "T4")
    needed = weights(found)[0] + found["fit"]["reserve_bytes"] + 4096 * 6 * TOKEN_BYTES
    enough, short = (("--card", "T4", "--memory", f"{needed // 2**20 + more}MiB") for more in (1, -1))
    assert 4096 <= report(qwen(), *enough)["fit"]["kv_cache_tokens"] < 4200
    status, out = inspect(qwen(), *enough)
    assert (status, "--max-model-len auto" in out, "for the full context of 40,960 tokens" in out) == (0, True, True)
    status, out = inspect(qwen(), *short)
    assert (status, "the weights do, but not with 4,096 tokens" in out) == (3, True)
    status, out = inspect(qwen(), "--card", "T4", "--memory", "1")
    assert (status, "the weights alone are" in out, "Fewest cards: no number is enough" in out) == (3, True, True)


@pytest.mark.parametrize("heads", [32, 12])
def test_the_fewest_cards_fit_and_no_fewer_do(qwen, report, heads):
    folder, card = qwen(num_experts=128, num_attention_heads=heads), ("--card", "L4", "--memory", "5.5GiB")
    fewest = report(folder, *card)["fit"]["fewest_cards"]

    def fits(tp, pp):
        return report(folder, *card, "--tp", str(tp), "--pp", str(pp))["fit"]["fits"]

    assert fits(fewest["tp"], fewest["pp"])
    assert fewest["cards"] > 4
    assert not any(fits(tp, min(6, (fewest["cards"] - 1) // tp)) for tp in (1, 2, 4))


@pytest.mark.parametrize("tied", [False, True])
def test_a_pipeline_has_the_embedding_first_and_the_head_last(qwen, report, inspect, tied):
    folder = qwen(tie_word_embeddings=tied)
    (whole,) = weights(report(folder, "--arch", "sm80"))
    block = (whole - (2 - tied) * EMBEDDING_BYTES) / 6
    expected = [block + EMBEDDING_BYTES, 2 * block, 2 * block, block + EMBEDDING_BYTES]
    assert weights(report(folder, "--arch", "sm80", "--pp", "4")) == pytest.approx(expected, rel=1e-4)
    assert inspect(folder, "--arch", "sm80", "--pp", "7") == (
        1,
        "moe-quant: 6 decoder layers cannot fill 7 pipeline stages; use a smaller --pp\n",
    )


def test_expert_parallelism_deals_out_whole_experts(qwen, report, inspect):
    options = ("--arch", "sm80", "--tp", "4", "--enable-expert-parallel")
    ranks = weights(report(qwen(num_experts=10), *options))
    assert [size - ranks[-1] for size in ranks] == [6 * EXPERT_BYTES] * 2 + [0] * 2
    assert sum(ranks) == sum(weights(report(qwen(num_experts=10), *options[:-1])))
    assert "has 2 experts for 4 ranks" in inspect(qwen(model_type="glm4_moe", num_experts=2), *options)[1]
    dense = qwen(model_type="qwen3", num_experts=None, num_experts_per_tok=None, intermediate_size=64)
    assert "this model has no experts" in inspect(dense, *options)[1]


@pytest.mark.parametrize(
    ("changes", "layers", "caveat"),
    [
        ({"layer_types": ["linear_attention", "full_attention"] * 3}, 3, "recurrent layers are not counted"),
        ({"full_attention_interval": 3}, 2, "recurrent layers are not counted"),
        ({"layer_types": ["sliding_attention", "full_attention"] * 3, "sliding_window": 4096}, 3.6, "Sliding-window"),
        ({"index_head_dim": 128}, 6, "no account of index_head_dim"),
    ],
)
def test_layers_that_cache_less_leave_more_tokens(qwen, report, changes, layers, caveat):
    usual = report(qwen(), "--card", "T4")["fit"]["kv_cache_tokens"]
    found = report(qwen(**changes), "--card", "T4")
    assert found["fit"]["kv_cache_tokens"] == pytest.approx(usual * 6 / layers, rel=1e-4)
    assert any(caveat in remark for remark in found["remarks"])


@pytest.mark.parametrize(
    ("architecture", "quantization"),
    [
        ("qwen3_moe", "gptq-int4-act-order"),
        ("mixtral", "awq-int4"),
        ("gpt_oss", "mxfp4"),
        ("deepseek_v3", "fp8-block"),
        ("glm4_moe", "nvfp4"),
        ("granitemoe", "gptq-int8"),
        ("granitemoe", None),
    ],
)
def test_a_bare_config_gives_what_the_files_do(tmp_path, report, architecture, quantization):
    whole, bare = write_checkpoint(tmp_path / "whole", architecture, quantization), tmp_path / "bare"
    shutil.copytree(whole, bare, ignore=shutil.ignore_patterns("*.safetensors"))
    stored, declared = (report(folder, "--card", "A10", "--tp", "2") for folder in (whole, bare))
    assert sorted(declared["layers"], key=str) == sorted(stored["layers"], key=str)
    assert [rank["packed_bytes"] for rank in declared["ranks"]] == [rank["packed_bytes"] for rank in stored["ranks"]]
    assert weights(declared) == pytest.approx(weights(stored), rel=0.01)
    assert not any("tested" in remark or "counted whole" in remark for remark in stored["remarks"])
    assert any("config.json alone" in remark for remark in declared["remarks"])
    is_unmeasured = any("unmeasured" in remark for remark in stored["remarks"])
    assert is_unmeasured == (quantization is not None)
    for card in ("H200", "H100"):
        assert not any("unmeasured" in remark for remark in report(whole, "--card", card)["remarks"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "config.json alone gives no sizes"),
        ({"hybrid_override_pattern": "M*EM*E"}, "a model with 'hybrid_override_pattern'"),
        ({"num_experts": None, "moe_num_experts": 8}, "config.json has no 'num_experts'"),
        ({"num_experts": 2**30}, "experts in all"),
        ({"architectures": ["NovelForCausalLM"], "model_type": "novel"}, "vLLM has no architecture NovelForCausalLM"),
    ],
)
def test_a_config_that_gives_no_answer(qwen, inspect, monkeypatch, changes, cause):
    monkeypatch.setattr(registry, "_other_plugins", list)
    status, out = inspect(qwen(**changes), "--card", "T4")
    assert (status, cause in out) == (1, True), out


def test_an_architecture_that_vllm_lacks_may_come_from_elsewhere(qwen, report, monkeypatch):
    assert report(qwen(), "--card", "T4")["architecture"] == {"name": "Qwen3MoeForCausalLM", "in_vllm": True}
    found = report(qwen(architectures=["DbrxForCausalLM"], model_type="dbrx"), "--card", "T4")
    assert found["architecture"] == {"name": "DbrxForCausalLM", "in_vllm": False}
    assert any("after release 0.34.0, so it would try Transformers" in remark for remark in found["remarks"])
    monkeypatch.setattr(registry, "_other_plugins", lambda: ["novel-plugin"])
    found = report(qwen(architectures=["NovelForCausalLM"], model_type="novel"), "--card", "T4")
    assert any("another plugin adds it (novel-plugin)" in remark for remark in found["remarks"])
