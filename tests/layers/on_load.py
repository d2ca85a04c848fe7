"""Each form of `--quantization-config` defined again in float64, and plain layers loaded as vLLM's loader does."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing

from layers.vllm_layers import (
    DEVICE,
    EXPERTS,
    LINEAR,
    PROJECTIONS,
    as_rank,
    build_experts,
    build_linear,
    build_model,
    engine_config,
    finish_model,
)
from moe_quant_plugin.formats.packing import unpack
from moe_quant_plugin.testing.cpu.quantizers import STAND_INS

FP8 = ["fp8_per_tensor", "fp8_per_channel", "fp8_per_block", "mxfp8"]
LINEAR_FORMS = [*FP8, "mxfp4", "nvfp4_weight_only"]
EXPERT_FORMS = [*FP8, "mxfp4", "nvfp4_per_token", "int8_per_channel_weight_only", "int4_per_group_32"]
QKV = "model.layers.0.self_attn.qkv_proj"
SIZES = 2, 256, 128
BLOCKS = {"linear": "fp8_per_block", "moe": "fp8_per_block"}

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device="cpu")
_E4M3 = torch.arange(127, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).double()


def _nearest(values, grid):
    return values.sign() * grid[torch.bucketize(values.abs().contiguous(), (grid[1:] + grid[:-1]) / 2)]


def _of_blocks(values, rows, columns):
    """Each element's block's maximum. Blocks at the edges may be short."""
    largest = torch.nn.functional.max_pool2d(values[None], (rows, columns), ceil_mode=True)[0]
    return largest.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(values), : values.shape[1]]


def rounded(form, weights, whole_rows=None, whole=None, nudge=1.0):
    """What a rank's slice stands for once quantized, in float64.

    `whole_rows` are the same rows with all ranks' columns, and `whole` is all of the matrix. `nudge` moves each
    quotient before it is rounded to a float code, so that a test can allow a tie to go either way.
    """
    dtype, values = weights.dtype, weights.double()
    whole_rows = weights if whole_rows is None else whole_rows
    of_row, of_all = whole_rows.double().abs().amax(1, keepdim=True), (weights if whole is None else whole).abs().max()
    of_32 = _of_blocks(values.abs(), 1, 32)

    def narrow(numbers):
        return numbers.to(dtype).double()

    match form:
        case "fp8_per_tensor":
            scales, grid = of_all.double() / 448, _E4M3
        case "fp8_per_channel":
            scales, grid = of_row / 448, _E4M3
        case "fp8_per_block":
            scales, grid = _of_blocks(values.abs(), 128, 128) / 448, _E4M3
        case "mxfp8":
            scales, grid = (of_32 / 448).log2().ceil().exp2(), _E4M3
        case "mxfp4":
            scales, grid = (of_32 / 3.5).log2().floor().exp2(), _E2M1
        case "nvfp4_weight_only" | "nvfp4_per_token":
            factor = of_all.double() / (6 * 448)
            scales, grid = factor * _nearest(_of_blocks(values.abs(), 1, 16) / 6 / factor, _E4M3), _E2M1
        case "int8_per_channel_weight_only" | "int4_per_group_32":  # vLLM divides in 16 bits
            largest, top = (of_row, 127) if "int8" in form else (of_32, 7)
            scales = narrow(largest / top)
            return scales * narrow(values / scales).round().clamp(-top, top)
        case "int4_per_group_32_asym":
            lowest, highest = -_of_blocks(-values, 1, 32).clamp(min=0), _of_blocks(values, 1, 32).clamp(min=0)
            scales = narrow((highest - lowest) / 15)
            zeros = (-lowest / scales).round()
            return scales * (((values / scales).round() + zeros).clamp(0, 15) - zeros)
    return (scales * _nearest(nudge * values / scales, grid)).nan_to_num(0.0)


def served(packed):
    """[E, N, K] in float64."""
    return unpack(packed).to("cpu").dequantize(torch.float64)


def assert_rounded(got, form, weights, **context):
    """Every weight is the reference's, to the precision of a float32 scale."""
    down, up = (rounded(form, weights, nudge=nudge, **context) for nudge in (1 - 1e-6, 1 + 1e-6))
    is_right = torch.isclose(got, down, rtol=1e-6, atol=0) | torch.isclose(got, up, rtol=1e-6, atol=0)
    assert is_right.all(), f"{int((~is_right).sum())} of {got.numel()} weights differ, as at {(~is_right).nonzero()[0]}"


def plain(rows, columns, dtype=torch.bfloat16):
    """Rows differ in size. The largest weight is at a random place, and its prime mantissa rules out ties of scales."""
    with torch.device("cpu"):
        weights = torch.randn(rows, columns) * (0.5 + torch.rand(rows, 1)) / 16
        weights[torch.randint(rows, ()), torch.randint(columns, ())] = [241, 251][torch.randint(2, ())] / 256
    return weights.to(dtype)


def plain_experts(experts, hidden, width, dtype=torch.bfloat16, prefix=EXPERTS):
    """The tensors by name, and each expert's gate, down and up weights."""
    weights = [
        [plain(width, hidden, dtype), plain(hidden, width, dtype), plain(width, hidden, dtype)] for _ in range(experts)
    ]
    names = (f"{prefix}.{expert}.{name}.weight" for expert in range(experts) for name in PROJECTIONS)
    return dict(zip(names, (matrix for expert in weights for matrix in expert), strict=True)), weights


def engine(option, dtype=torch.bfloat16, **settings):
    config = engine_config(dtype, **settings)
    config.model_config.quantization_config = QuantizationConfigArgs(**option)
    return config


@contextlib.contextmanager
def quantizers():
    """Without a GPU, the CPU engine's stand-ins."""
    with contextlib.ExitStack() as patches:
        if DEVICE.type == "cpu":
            for path, stand_in in STAND_INS.items():
                patches.enter_context(mock.patch(path, stand_in))
        yield


def feed(model, tensors):
    """As a model's `load_weights` does. A name ends in `weight` or `bias`, then perhaps `:` and a shard's id."""
    for name, tensor in tensors.items() if isinstance(tensors, dict) else tensors:
        name, _, shard = name.partition(":")
        if ".experts." in name:
            path, _, rest = name.partition(".experts.")
            list(model.get_submodule(f"{path}.experts").load_weights([(rest, tensor)]))
        else:
            parameter = model.get_parameter(name)
            parameter.weight_loader(parameter, tensor, *([int(shard) if shard.isdecimal() else shard] if shard else []))


def load(folder, layers, tensors, config, **rank):
    with as_rank(config=config, **rank), quantizers():
        model = build_model(folder, layers, feed)
        feed(model, tensors)
        finalize_layerwise_processing(model, None)
        return finish_model(model)


def load_ranks(folder, layers, tensors, make_config, ranks, **options):
    """Every rank's model. The ranks run in turn, so a first round learns what each would bring to each all-reduce."""
    brought = [[] for _ in range(ranks)]

    def one_round(all_reduce):
        models = []
        for rank in range(ranks):
            group = mock.Mock(return_value=SimpleNamespace(device_group=(rank, iter(range(1 << 30)))))
            groups = mock.patch.multiple(quant_utils, get_tp_group=group, get_ep_group=group)
            with groups, mock.patch("torch.distributed.all_reduce", all_reduce):
                models.append(load(folder, layers, tensors, make_config(), rank=rank, ranks=ranks, **options))
        return models

    def reduce(tensor, op, group):
        assert op == torch.distributed.ReduceOp.MAX
        call = next(group[1])
        tensor.copy_(torch.stack([calls[call] for calls in brought]).amax(0))

    models = one_round(lambda tensor, op, group: brought[group[0]].append(tensor.clone()))
    assert len(set(map(len, brought))) == 1, "the ranks would wait for each other for ever"
    return one_round(reduce) if brought[0] else models


def only_linear(config, rows=128, columns=256):
    return {LINEAR: build_linear(config, rows, columns)}


def only_experts(config, sizes=SIZES, **options):
    return {EXPERTS: build_experts(config, *sizes, **options)}


def both(config):
    return only_linear(config) | only_experts(config)


def tensors_of_both():
    return plain_experts(*SIZES)[0] | {f"{LINEAR}.weight": plain(128, 256)}


def qkv(config, bias=False):
    config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    return {QKV: QKVParallelLinear(256, 48, 4, 2, bias, quant_config=config, prefix=QKV, return_bias=False)}


def tensors_of_qkv():
    return {f"{QKV}.weight:{part}": plain(rows, 256) for part, rows in zip("qkv", (192, 96, 96), strict=True)}


def as_experts(method):
    """Each expert's gate, down and up weights as they are served."""
    return [[*w13.chunk(2), w2] for w13, w2 in zip(served(method.w13), served(method.w2), strict=True)]


def in_order(experts):
    return [[gate, down, up] for gate, up, down in experts]
