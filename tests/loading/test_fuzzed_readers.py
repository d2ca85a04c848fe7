"""Whatever a config or a header holds, reading it ends soon, in little memory, with an answer or a plain ValueError."""

import contextlib
import copy
import functools
import json
import os
import re
import resource
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loading.stored_forms import FORMS, FP8_BLOCKS, checkpoint_of, named, write_folder
from moe_quant_plugin.cli.inspect import report
from moe_quant_plugin.cli.inspect.answer import Deployment, examine
from moe_quant_plugin.cli.inspect.forecast import default_dtype
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.files import weight_files
from moe_quant_plugin.loading.headers import parse_headers, read_headers
from moe_quant_plugin.loading.lookup import Lookup
from moe_quant_plugin.settings import Settings

BLOCK, MOST_SECONDS, MOST_BYTES = "model.layers.0", 20, 2**31
REMEDY = re.compile(
    r"[;.] (serve|correct|add|remove|download|the checkpoint is|simplify|use|split|check|name|quantize|learn)", re.I
)


def examples(count):
    """In CI, the same few each time. MOE_QUANT_FUZZ_EXAMPLES asks for more, which follow --hypothesis-seed."""
    asked = os.environ.get("MOE_QUANT_FUZZ_EXAMPLES")
    return settings(max_examples=int(asked), derandomize=False) if asked else settings(max_examples=count)


@contextlib.contextmanager
def contained():
    """Fails on a hang or a huge allocation. Yields a list that gets the message of a refusal."""
    held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"no answer in {MOST_SECONDS} processor seconds"))
    limits, refusals = resource.getrlimit(resource.RLIMIT_DATA), []
    resource.setrlimit(resource.RLIMIT_DATA, (held + MOST_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS * torch.get_num_threads())
    try:
        yield refusals
    except ValueError as error:
        refusals.append(message := str(error))
        is_ours = type(error) is ValueError or isinstance(error, Unsupported)
        assert is_ours and message.isprintable() and REMEDY.search(message), ascii(message)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def table_of(tensors):
    content = safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])


@functools.cache
def sound_model(name):
    """config.json and the table of tensors, for a model of one layer."""
    form = FORMS[{"gpt_oss": "mxfp4", "mimo_v2": "fp8-block", "stacked": "fp8-tensor"}.get(name, name)]
    plain = {"weight": torch.zeros(128, 128, dtype=torch.bfloat16)}
    config = {"model_type": "qwen3_moe" if name in FORMS else name, "quantization_config": form.config}
    config |= dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 128) | {"head_dim": 64}
    config |= dict.fromkeys(("num_experts", "num_attention_heads", "num_key_value_heads"), 2) | {"num_hidden_layers": 1}
    matrix, tensors = form.random(128, 128)[0], named("model.embed_tokens", plain) | named("lm_head", plain)
    for part in ("qkv", "o") if name == "mimo_v2" else "qkvo":
        stored = plain if form is FORMS["mxfp4"] else form.random(512, 128)[0] if part == "qkv" else matrix
        tensors |= named(f"{BLOCK}.self_attn.{part}_proj", stored)
    tensors |= named(f"{BLOCK}.mlp.{'router' if name == 'gpt_oss' else 'gate'}", plain)
    if name in ("gpt_oss", "stacked"):
        for part, rows in (("gate_up_proj", 256), ("down_proj", 128)):
            stored = form.random(rows, 128)[0]
            if name == "gpt_oss":
                stored = {"blocks": stored["weight"], "scales": stored["weight_scale"], "bias": torch.zeros(rows)}
            tensors |= {f"{BLOCK}.mlp.experts.{part}_{key}": torch.stack([t, t]) for key, t in stored.items()}
    else:
        for part in (f"{expert}.{part}_proj" for expert in range(2) for part in ("gate", "up", "down")):
            tensors |= named(f"{BLOCK}.mlp.experts.{part}", matrix)
    return config, table_of(tensors)


def read(config, table, side_file=None, ranks=1):
    """All that a load and `moe-quant inspect` work out before they read a weight."""
    checkpoint = Checkpoint(config, lambda _: side_file, parse_headers(table))
    lookup = Lookup(checkpoint)
    with contextlib.suppress(Unsupported):  # such layers are left to vLLM
        lookup.linear(f"{BLOCK}.self_attn.qkv_proj", {})
        lookup.linear("lm_head", {}, head=True)
        lookup.experts(f"{BLOCK}.mlp.experts", ["gate_proj", "up_proj"], "down_proj")
    if checkpoint.modules:
        dtype = default_dtype(checkpoint, (torch.float16, torch.bfloat16))
        answer = examine(checkpoint, Policy(90, dtype, Settings()), Deployment(tp=ranks, memory=2**34))
        assert all(line.isprintable() for line in answer.forecast.summary.lines())
        assert report.as_lines(answer) and json.dumps(report.as_object(answer))


MODELS = [*FORMS, "gpt_oss", "mimo_v2", "stacked"]
KEYS = """quant_method bits w_bit group_size sym desc_act lm_head checkpoint_format format pack_dtype dynamic version
    modules_to_not_convert modules_in_block_to_quantize packing_format data_type act_bits extra_config config_groups
    block_name_to_quantize ignore targets weights input_activations num_bits type strategy symmetric actorder fmt
    block_structure sparsity_config activation_scheme weight_block_size store_dtype quant_algo quantization
    quantized_layers exclude_modules text_config compression_config expert_dtype kv_lora_rank q_lora_rank dtype
    moe_intermediate_size n_shared_experts num_experts_per_tok tie_word_embeddings mlp_hidden_act""".split()  # noqa: SIM905
WORDS = ["", "Linear", "re:.*", "re:(", "-:.*", "group", "block", "float", "FP8", "MIXED_PRECISION", "128x128", "²x²"]
WORDS += ["gptq", "awq", "fp8", "mxfp4", "gpt_oss", "mimo_v2", "\x1b[2J\n\u202e\ud800\0", "9" * 5000 + "x1", "*[" * 999]
SIZES = st.sampled_from([0, 1, 2, 3, 4, 8, 16, 127, 128, 256, 4095, 2**20, 2**24 - 1, 2**31 - 1, 2**40, 2**63, 10**400])
VALUES = st.recursive(
    st.sampled_from([None, True, False, -1, 0.5, float("nan"), *WORDS]) | SIZES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS + WORDS), inner, max_size=2),
    max_leaves=4,
)
DTYPES = st.sampled_from(["F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E5M2", "F8_E8M0", "I32", "I8", "U8", "F4", "\a"])
NAME_PARTS = [
    *WORDS,
    "experts",
    "0",
    "9" * 30,
    "٣",
    "weight",
    "scale",
    "bias",
    "w1",
    "w2",
    "w13",
    "gate_up_proj",
    "mtp",
]
NAME_PARTS += ["down_proj", "qkv_proj", "kv_b_proj", "wo_a", "gate", "lm_head", "qweight", "g_idx", "blocks"]


def objects_in(value):
    if isinstance(value, dict):
        yield value
        for inner in value.values():
            yield from objects_in(inner)


def spoil_object(data, root):
    place = data.draw(st.sampled_from(list(objects_in(root))))
    key = data.draw(st.sampled_from(list(place) or KEYS) | st.sampled_from(KEYS))
    place[key] = data.draw(VALUES | SIZES)


def spoil_table(data, table):
    """Changes a tensor, or all with some word in their names, so that a fault may pass the first checks."""
    word = data.draw(st.sampled_from(list(table) or [""]) | st.sampled_from(["", "experts", "attn", "o_proj", "scale"]))
    chosen, change = [name for name in table if word in name], data.draw(st.sampled_from(range(6)))
    size, axis, dtype, part = data.draw(st.tuples(SIZES, st.integers(0, 5), DTYPES, st.sampled_from(NAME_PARTS)))
    for name in chosen:
        entry, parts = table.pop(name), name.split(".")
        if change == 0 and entry["shape"]:
            entry["shape"][axis % len(entry["shape"])] *= size
        elif change == 1:
            entry["shape"] = [*entry["shape"][: axis % 3], *[size] * (axis // 3)]
        elif change == 2:
            entry["dtype"] = dtype
        elif change in (3, 4):
            at = axis % len(parts)
            parts[at : at + (change == 3)] = [part]
        if change != 5:
            table[".".join(parts)] = entry


@pytest.mark.parametrize("model", MODELS)
def test_the_models_to_spoil_are_sound(model):
    with contained() as refusals:
        read(*sound_model(model))
    assert refusals == []


@examples(400)
@given(st.sampled_from(MODELS), st.booleans(), st.data())
def test_any_config_alone(model, in_side_file, data):
    config = copy.deepcopy(sound_model(model)[0])
    side_file = config.pop("quantization_config") if in_side_file else None
    for _ in range(2):
        spoil_object(data, side_file or config)
    with contained():
        read(config, {}, side_file)


@examples(150)
@given(st.sampled_from(MODELS) | st.sampled_from(MODELS[-3:]), st.sampled_from([1, 2]), st.data())
def test_any_config_with_any_headers(model, ranks, data):
    config, table = copy.deepcopy(sound_model(model))
    if data.draw(st.booleans()):  # so that no size in the config is held against the tensors
        config["model_type"] = "untested"
    for in_table in data.draw(st.lists(st.booleans(), min_size=1, max_size=3)):
        spoil_table(data, table) if in_table else spoil_object(data, config)
    with contained():
        read(config, table, ranks=ranks)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


@examples(200)
@given(st.data())
def test_any_safetensors_file_is_read_as_the_library_reads_it(folder, data):
    table = table_of({"a.weight": torch.zeros(2, 3), "a.bias": torch.zeros(0), "b": torch.zeros(4, dtype=torch.uint8)})
    if data.draw(st.booleans()):
        spoil_object(data, table)
    text = json.dumps(table).encode()
    content = bytearray(len(text).to_bytes(8, "little") + text + bytes(28))
    for at, cut, new in data.draw(st.lists(st.tuples(st.integers(0, 255), st.integers(0, 2), st.binary(max_size=2)))):
        content[at : at + cut] = new
    (folder / "model.safetensors").write_bytes(content)
    with contained() as refusals:
        shapes = {name: list(header.shape) for name, header in read_headers(weight_files(folder)).items()}
    with contextlib.suppress(safetensors.SafetensorError):
        theirs = {name: tensor["shape"] for name, tensor in safetensors.deserialize(bytes(content))}
        assert not refusals and shapes == theirs


@examples(100)
@given(VALUES | st.dictionaries(st.just("a"), VALUES | st.sampled_from(["model.safetensors", ".", "x" * 300])))
def test_any_index_gives_the_tensors_or_a_refusal(tmp_path_factory, weight_map):
    folder = write_folder(tmp_path_factory.getbasetemp() / "indexed", None, {"a": torch.zeros(1)})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with contained():
        assert list(read_headers(weight_files(folder))) == ["a"]


PIECES = [*"()[]{}|+*?^.a1, #\n\\", "(?x)", "(?fi)", "(?V1)", "(?P<n>", "(?&n)", "(?<=", "(?(1)", "{999}", "{e<=9}"]
PIECES += ["\\N{", "\\p{", "\\L<", "\\g<", "\\X", "[[:alpha:]]", "(*SKIP)", "\ud800"]


@examples(200)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_pattern(pattern):
    for config in (
        FORMS["gptq"].config | {"dynamic": {f"-:{pattern}": {}}},
        FP8_BLOCKS | {"ignored_layers": [pattern]},
    ):
        with contained():
            checkpoint_of(config).declared(f"{BLOCK}.self_attn.o_proj")


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


def quantized(**changes):
    return lambda config, table: config["quantization_config"].update(changes)


def with_tensor(name, shape):
    return lambda config, table: table.update({name: {"dtype": "I32", "shape": shape}})


def widened(rows, columns):
    def change(config, table):
        config["model_type"] = "untested"
        config["quantization_config"]["weight_block_size"] = [2**24 - 1] * 2
        table.clear()
        table["a.weight"] = {"dtype": "F8_E4M3", "shape": [rows, columns]}
        table["a.weight_scale_inv"] = {"dtype": "F32", "shape": [1, -(-columns // (2**24 - 1))]}

    return change


OUTSIZED = {
    "nested repeats": ("gptq", quantized(dynamic={"(" * 40 + "a" + ")+" * 40: {}}), "repeats too often"),
    "many repeats": ("gptq", quantized(dynamic={f"{n}a{{9999}}": {} for n in range(1000)}), "repeats too often"),
    "a hidden repeat": ("gptq", quantized(dynamic={"(?x)a{1#\n00000000}": {}}), "it has a comment"),
    "a long glob": ("fp8-block", quantized(ignored_layers=["[" * 10**6]), "it is too long"),
    "a deep value": ("gptq", quantized(bits=nested(5000)), "must be an integer"),
    "a long name": ("auto-round", with_tensor("a." * 10**4 + "qweight", [1, 1]), "over 1024 characters"),
    "many axes": ("gptq", with_tensor("a", [2**62] * 10**6), "gives no dtype and shape"),
    "many columns": ("fp8-block", widened(8, 2**40), "the limits are"),
    "large blocks": ("fp8-block", widened(2**20, 2**20), "too large to try out"),
    "many experts": ("stacked", lambda config, table: config.update(num_experts=2**30), r"needs \[1073741824,"),
}


@pytest.mark.parametrize("case", OUTSIZED)
def test_an_outsized_input_is_refused_at_once(case):
    (config, table), (_, change, cause) = copy.deepcopy(sound_model(OUTSIZED[case][0])), OUTSIZED[case]
    change(config, table)
    with contained() as refusals:
        read(config, table)
    assert re.search(cause, *refusals) and len(refusals[0]) < 5000


@pytest.mark.parametrize("name", ["../model.safetensors", "{}/model.safetensors"])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, name):
    inner = write_folder(write_folder(tmp_path, None, {"a": torch.zeros(1)}) / "inner", None, {"a": torch.zeros(1)})
    (inner / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name.format(tmp_path)}}))
    with pytest.raises(ValueError, match="which is outside its folder"):
        read_headers(weight_files(inner))
