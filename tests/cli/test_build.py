"""`moe-quant build` and the wheel's bundle, against the kernels that vLLM's layers ask for as they load."""

from dataclasses import replace

import pytest
import torch

from layers.vllm_layers import (
    LINEAR,
    ON_THIS_DEVICE,
    as_rank,
    build_experts,
    build_linear,
    engine_config,
    load_experts,
    load_linear,
    quant_config,
    random_experts,
)
from loading.stored_forms import FORMS, named, write_folder
from moe_quant_plugin import cli, ops
from moe_quant_plugin.cli.build import bundle, targets
from moe_quant_plugin.formats import marlin
from moe_quant_plugin.kernels import auxiliary, cards, dispatch
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.runtime import compiler

pytestmark = ON_THIS_DEVICE

BF16, FP16 = torch.bfloat16, torch.float16
HIDDEN, WIDTH = 256, 384  # two ranks cut a group of 128
# As their drivers describe them. None is the card that kernels/cards.py has for its architecture.
RTX_2080_TI, ORIN = Card(75, 68, 65536, 65536), Card(87, 16, 166912, 167936)
H100_PCIE, GB10 = Card(90, 114, 232448, 233472), Card(121, 48, 101376, 102400)


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """The kernels that would have reached NVRTC. tests/runtime compiles real ones."""
    found = []

    def pretend(kernel, *_):
        found.append(kernel)
        return compiler.Compiled(kernel.name.encode(), "")

    monkeypatch.setattr(compiler, "_compile", pretend)
    monkeypatch.setattr(compiler, "included_headers", lambda _: {})  # reading them is most of the time left
    return found


@pytest.fixture
def build(capsys):
    def run(*arguments):
        capsys.readouterr()
        return cli.main(["build", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def load(monkeypatch):
    """Loads a folder's layers on every rank, and gives the kernels that they would ready on a card."""

    def run(folder, tensors, card, dtype, ranks=1, expert_parallel=False, activation="silu", **settings):
        asked = set()

        def prepare_moe(w13, w2, activation):
            asked.update(dispatch.moe_kernels(w13.layout, w2.layout, activation.function, card))
            asked.add(auxiliary.repack(w13.layout.format))

        monkeypatch.setattr("moe_quant_plugin.layers.context.current_arch", lambda _: card.arch)
        monkeypatch.setattr(ops, "prepare_linear", lambda w: asked.update(dispatch.linear_kernels(w.layout, card)))
        monkeypatch.setattr(ops, "prepare_moe", prepare_moe)
        # On a GPU these two would load kernels, which here are only pretended.
        monkeypatch.setattr("moe_quant_plugin.ops.loading.pack_codes", marlin.pack_codes)
        monkeypatch.setattr("moe_quant_plugin.layers.moe.take_over", lambda *_: None)
        own = {name.removeprefix(f"{LINEAR}."): tensor for name, tensor in tensors.items() if name.startswith(LINEAR)}
        for rank in range(ranks):
            engine = engine_config(dtype, **{"activations": "auto"} | settings)
            with as_rank(rank, ranks, expert_parallel=expert_parallel, config=engine):
                config = quant_config(folder)
                linear = build_linear(config, HIDDEN, WIDTH) if own else None
                experts = build_experts(config, 2, HIDDEN, WIDTH, activation=activation)
            if linear:
                load_linear(linear, {None: own})
            load_experts(experts, {name: tensor for name, tensor in tensors.items() if not name.startswith(LINEAR)})
        assert len(asked) > 10
        return asked

    return run


def write(folder, name, change=None):
    """`change` is the suffix of some tensors, and a function to put them through."""
    torch.manual_seed(0)
    form = FORMS[name]
    tensors, _ = random_experts(form, 2, HIDDEN, WIDTH)
    if name != "mxfp4":
        tensors |= named(LINEAR, form.random(HIDDEN, WIDTH)[0])
    if change:
        changed = {key: change[1](tensor) for key, tensor in tensors.items() if key.endswith(change[0])}
        assert changed
        tensors |= changed
    return write_folder(folder, form.config, tensors), tensors


@pytest.fixture
def tested(monkeypatch):
    """These folders have one layer of no model type. This builds them as the tested types are: for SiLU alone."""
    monkeypatch.setattr("moe_quant_plugin.cli.build.model._is_tested", lambda _: True)


def spread_exponents(scales):
    return torch.where(torch.arange(scales.shape[-1]) % 2 == 0, 127, 87).to(torch.uint8).expand_as(scales)


CENTRED_ZEROS = "qzeros", lambda zeros: torch.full_like(zeros, 0x88888888 - 2**32)
HUGE_SCALES = "scales", lambda scales: torch.full_like(scales, 8192)


@pytest.mark.parametrize(
    ("name", "change", "card", "dtype", "ranks", "options"),
    [
        ("gptq", None, H100_PCIE, FP16, 2, {"expert_parallel": True}),
        ("gptq", HUGE_SCALES, RTX_2080_TI, FP16, 1, {"accumulation": "fp32"}),
        ("awq", CENTRED_ZEROS, H100_PCIE, FP16, 1, {"activations": "int8"}),
        ("ct-int4-actorder", None, H100_PCIE, BF16, 2, {}),
        ("ct-int8-channel-asym", None, ORIN, BF16, 1, {}),
        ("fp8-block", None, GB10, BF16, 2, {}),
        ("ct-w8a8", None, RTX_2080_TI, FP16, 1, {}),
        ("ct-mxfp8", None, H100_PCIE, BF16, 1, {}),
        ("gptq", None, H100_PCIE, BF16, 1, {"activations": "fp8"}),
        ("mxfp4", None, H100_PCIE, BF16, 1, {"activations": "fp8"}),
        ("mxfp4", ("scale", spread_exponents), H100_PCIE, FP16, 1, {"activations": "fp8"}),
    ],
)
def test_a_load_after_a_build_compiles_nothing(
    tmp_path, monkeypatch, cache_folder, compiled, tested, build, load, name, change, card, dtype, ranks, options
):
    folder, tensors = write(tmp_path / "model", name, change)
    settings = [f"--{key}={value}" for key, value in options.items() if key != "expert_parallel"]
    assert build(folder, "--arch", card.arch, "--tp", ranks, "--dtype", str(dtype)[6:], *settings)[0] == 0

    # The machine that serves has the cache in another place, and another release of NVRTC.
    monkeypatch.setenv("MOE_QUANT_CACHE_DIR", str(cache_folder.rename(tmp_path / "image")))
    monkeypatch.setattr(compiler, "compiler_version", lambda: "13.99+1")
    compiled.clear()
    found = compiler.compile_all(load(folder, tensors, card, dtype, ranks, **options), card.arch, card.arch)
    assert compiled == []
    assert all(result.cubin == name.encode() for name, result in found.items())


def test_an_untested_model_type_gets_every_activation_function(tmp_path, compiled, build, load):
    folder, tensors = write(tmp_path / "model", "fp8-tensor")
    assert "not a tested one" in build(folder, "--arch", "sm90")[1]
    assert load(folder, tensors, H100_PCIE, BF16, activation="gelu_tanh") <= set(compiled)


def test_a_second_build_compiles_only_the_new_card(tmp_path, cache_folder, compiled, tested, build):
    folder, _ = write(tmp_path / "model", "fp8-tensor")
    build(folder, "--arch", "sm90")
    first = len(compiled)
    status, out, _ = build(folder, "--arch", "sm90", "7.5")
    second = len(compiled) - first
    assert (status, len(list(cache_folder.iterdir()))) == (0, first + second)
    assert out.splitlines()[:2] == [
        f"sm90, bfloat16: {first} kernels are ready, of which 0 were compiled now",
        f"sm75, float16: {second} kernels are ready, of which {second} were compiled now",
    ]


@pytest.mark.parametrize(
    ("archs", "cause"),
    [
        (["sm90", "sm75"], "MXFP4 weights do not run on sm75"),
        (["sm70"], "sm75 (Turing) or later"),
        (["sm130"], "the shared memory of sm130 is not known"),
        ([], "no GPU, so name the cards"),
    ],
)
def test_a_refusal_comes_before_any_compilation(tmp_path, monkeypatch, compiled, build, archs, cause):
    folder, _ = write(tmp_path / "model", "mxfp4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = build(folder, *(f"--arch={arch}" for arch in archs))
    assert (status, out, compiled) == (1, "", [])
    assert cause in err


def test_a_cache_that_cannot_be_written_fails_the_build(tmp_path, cache_folder, build):
    cache_folder.write_text("a file is in the way")
    status, _, err = build(write(tmp_path / "model", "mxfp4")[0], "--arch", "sm90")
    assert status == 1
    assert f"cannot write to the kernel cache {cache_folder}" in err


@pytest.mark.parametrize("card", [RTX_2080_TI, H100_PCIE], ids=lambda card: f"sm{card.arch}")
def test_the_bundle_covers_the_common_checkpoints(tmp_path, load, card):
    bundled, dtype = (
        bundle.bundled_kernels(targets.card_of(card.arch)),
        cards.architecture(card.arch).dtypes[-1],
    )
    for name in ("gptq", "awq", "gptq-desc-act", "fp8-block", "fp8-tensor", "modelopt-nvfp4"):
        assert load(*write(tmp_path / name, name), card, dtype) <= bundled, name
    assert load(*write(tmp_path / "cut", "gptq"), card, FP16, ranks=2) <= bundled
    if card.arch == 90:
        assert load(*write(tmp_path / "mxfp4", "mxfp4"), card, dtype, activations="fp8") <= bundled
    assert not [kernel.name for kernel in bundled if "_int4_" in kernel.name and kernel.name.endswith("_x_fp8")]


def test_each_architecture_builds_for_its_own_card():
    assert list(targets.KNOWN_ARCHS) == sorted({*cards.ARCHITECTURES, *cards.SAME_AS})
    for arch, row in cards.ARCHITECTURES.items():
        assert targets.card_of(arch) == row.card
    for card in (ORIN, GB10):
        assert replace(targets.card_of(card.arch), sms=card.sms) == card
