"""The quantized forms that the zoo writes, each as the tool that publishes it does."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from moe_quant_plugin.testing.formats import FORMATS
from zoo import layouts


@dataclass(frozen=True)
class Scheme:
    """A quantizer, and what a checkpoint says about it.

    Attributes:
        quantize: From a float32 matrix [N, K] to its tensors by suffix, and the matrix that they stand for.
        quantize_experts: The same for routed experts, where they have a format of their own.
        config: The `quantization_config`, without its skip list.
        skip_key: The key of the skip list, if there is one.
        model_config: Settings that the scheme adds to the model's own config.
        experts_only: Only routed experts are quantized.
        plain: A regular expression for modules that stay in BF16 in this scheme.
        also_skipped: As for an architecture, in this scheme only.
        store: Rearranges the finished tensors, for publishers who stack or rename them.
    """

    name: str
    quantize: Callable
    config: dict
    skip_key: str | None = None
    quantize_experts: Callable | None = None
    model_config: dict = field(default_factory=dict)
    experts_only: bool = False
    plain: str | None = None
    also_skipped: tuple[str, ...] = ()
    store: Callable = dict


def _from_format(name, **changes):
    known = FORMATS[name]
    return replace(Scheme(name, known.quantizer, known.config, known.skip_key), **changes)


def _quantize_ct_int4(weight):
    """Symmetric groups of 32. Eight codes, offset by 8, fill a word along K."""
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    nibbles = (codes + 8).to(torch.uint8).flatten(1)
    tensors = {
        "weight_packed": (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).view(torch.int32),
        "weight_scale": scales[..., 0],
        "weight_shape": torch.tensor(weight.shape),
    }
    return tensors, (codes * scales).flatten(1)


def _quantize_nvfp4(weight, largest=None):
    tensors, values = FORMATS["nvfp4"].quantizer(weight, largest)
    return tensors | {"input_scale": torch.tensor(2**-5)}, values


def _quantize_fp8_e8m0(weight, block=128):
    """Square blocks whose scales are powers of two, stored as E8M0."""
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -rows % block))
    scales = (padded.view(-1, block, columns // block, block).abs().amax((1, 3)) / 448).log2().ceil().exp2()
    spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales.to(torch.float8_e8m0fnu)}, codes.float() * spread


def _quantize_signed_mxfp4(weight):
    """DeepSeek's types for the same bytes."""
    tensors, values = FORMATS["mxfp4"].quantizer(weight)
    codes, scales = tensors["weight"].view(torch.int8), tensors["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": codes, "weight_scale": scales}, values


def _quantize_ct_fp8_block(weight):
    tensors, values = FORMATS["fp8-block"].quantizer(weight)
    return {"weight": tensors["weight"], "weight_scale": tensors["weight_scale_inv"]}, values


def _quantize_ct_mxfp4(weight):
    tensors, values = FORMATS["mxfp4"].quantizer(weight)
    return {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"]}, values


def _quantize_mxfp8(weight, scales="weight_scale"):
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, keepdim=True) / 448).log2().ceil()
    codes = (groups / exponents.exp2()).to(torch.float8_e4m3fn)
    tensors = {"weight": codes.flatten(1), scales: (exponents[..., 0] + 127).to(torch.uint8)}
    return tensors, (codes.float() * exponents.exp2()).flatten(1)


def _quantize_int8(weight):
    scales = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
    codes = (weight / scales).round().clamp(-128, 127)
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


def _quantize_signed_int4(weight):
    """Groups of 128, with two codes in a byte in two's complement."""
    groups = weight.unflatten(1, (-1, 128))
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    packed = (codes[..., 0::2] % 16 + 16 * codes[..., 1::2]).flatten(1).to(torch.int8)
    tensors = {"weight": packed, "weight_scale_inv": scales[..., 0], "input_scale": torch.ones(1)}
    return tensors, (codes * scales).flatten(1)


def _compressed_tensors(storage, inputs=None, **weights):
    weights = {"strategy": "group", "symmetric": True} | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"group_0": group}}


FP8_BLOCK = _from_format("fp8-block")
GPTQ = _from_format("gptq-int4")
AWQ = _from_format("awq-int4")
MXFP4 = _from_format("mxfp4", experts_only=True)
CT_INT4 = Scheme(
    "ct-int4",
    quantize=_quantize_ct_int4,
    config=_compressed_tensors("pack-quantized", type="int", num_bits=4, group_size=32),
    skip_key="ignore",
)
CT_FP8_BLOCK = Scheme(
    "ct-fp8-block",
    quantize=_quantize_ct_fp8_block,
    config=_compressed_tensors(
        "float-quantized",
        inputs={"type": "float", "num_bits": 8, "strategy": "group", "group_size": 128, "dynamic": True},
        type="float",
        num_bits=8,
        strategy="block",
        block_structure=[128, 128],
    ),
    skip_key="ignore",
)
NVFP4 = Scheme(
    "nvfp4",
    quantize=_quantize_nvfp4,
    config={"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    skip_key="ignore",
)
CT_MXFP4 = Scheme(
    "ct-mxfp4",
    quantize=_quantize_ct_mxfp4,
    config=_compressed_tensors("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32),
    skip_key="ignore",
)
_MX = {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
CT_MXFP8 = Scheme(
    "ct-mxfp8",
    quantize=_quantize_mxfp8,
    config=_compressed_tensors("mxfp8-quantized", inputs=_MX | {"dynamic": True}, **_MX),
    skip_key="ignore",
)
CT_W8A8 = Scheme(
    "ct-w8a8",
    quantize=_quantize_int8,
    config=_compressed_tensors(
        "int-quantized",
        inputs={"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True},
        type="int",
        num_bits=8,
        strategy="channel",
    ),
    skip_key="ignore",
)
MODELOPT_MXFP8 = replace(CT_MXFP8, name="modelopt-mxfp8", config={"quant_method": "modelopt", "quant_algo": "MXFP8"})
W4AFP8 = replace(FP8_BLOCK, name="w4afp8", quantize_experts=_quantize_signed_int4, config={"quant_method": "w4afp8"})

# The forms of single model families.
GPT_OSS_MXFP4 = replace(MXFP4, store=layouts.gpt_oss)
LLAMA4_NVFP4 = replace(
    NVFP4, name="nvfp4-stacked", quantize_experts=partial(_quantize_nvfp4, largest=1.0), store=layouts.llama4
)
QWEN3_VL_FP8 = replace(FP8_BLOCK, name="fp8-block-stacked", store=layouts.qwen3_vl)
MINIMAX_MXFP8 = Scheme(
    "mxfp8",
    quantize=partial(_quantize_mxfp8, scales="weight_scale_inv"),
    config={"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
    skip_key="ignored_layers",
)
DEEPSEEK_V4_FP8 = replace(FP8_BLOCK, skip_key=None, model_config={"expert_dtype": "fp8"}, store=layouts.deepseek_v4)
DEEPSEEK_V4_MXFP4 = Scheme(
    "fp8-mxfp4",
    quantize=_quantize_fp8_e8m0,
    quantize_experts=_quantize_signed_mxfp4,
    config=FP8_BLOCK.config | {"scale_fmt": "ue8m0"},
    model_config={"expert_dtype": "fp4"},
    store=layouts.deepseek_v4,
)
DEEPSEEK_V41_MXFP4 = replace(
    DEEPSEEK_V4_MXFP4,
    quantize=partial(_quantize_fp8_e8m0, block=32),
    config=DEEPSEEK_V4_MXFP4.config | {"weight_block_size": [32, 32]},
)
