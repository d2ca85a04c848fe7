"""Random matrices as each tool stores them, with their weights in float64 from the formats' definitions."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import save_file

from matrices import minifloat
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.headers import Header

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


def words(fields, bits, order=None):
    """Fields along the last axis in int32 words, the first of `order` lowest."""
    count = 32 // bits
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % count)).unflatten(-1, (-1, count))
    return sum(fields[..., field].long() << bits * at for at, field in enumerate(order or range(count))).int()


def random_integers(rows, columns, bits, group, symmetric, order, dtype):
    """Codes, zero points, scales, each column's group, and the weights."""
    index = (torch.arange(columns) if order is None else order) // (group or columns)
    shape = rows, int(index.max()) + 1
    codes = integers(0, 2**bits, rows, columns)
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else integers(0, 2**bits, *shape)
    signs = 2 * integers(0, 2, *shape) - 1
    scales = ((1 + torch.rand(shape)) * signs * 2**-bits * 2 / columns**0.5).to(dtype)
    return codes, zeros, scales, index.int(), (codes - zeros[:, index]) * scales.double()[:, index]


def gptq(rows, columns, order, *, bits=4, group=128, sym=True, v1=True, shuffled=False, index=True):
    order = order if shuffled else None
    codes, zeros, scales, groups, weights = random_integers(rows, columns, bits, group, sym, order, torch.float16)
    qzeros = words(zeros.T, bits).long() - v1 * words(torch.ones(32 // bits), bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros.int(), "scales": scales.T}
    return tensors | ({"g_idx": groups} if index else {}), weights


def awq(rows, columns, order, *, group=128):
    codes, zeros, scales, _, weights = random_integers(rows, columns, 4, group, False, None, torch.float16)
    pack = partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, weights


def packed_integers(rows, columns, order, *, bits=4, group=32, sym=True, shuffled=False):
    order = order if shuffled else None
    codes, zeros, scales, groups, weights = random_integers(rows, columns, bits, group, sym, order, torch.bfloat16)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    tensors |= {} if sym else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": groups} if shuffled else {}), weights


def unpacked_integers(rows, columns, order, *, bits, group, sym):
    codes, zeros, scales, _, weights = random_integers(rows, columns, bits, group, sym, None, torch.bfloat16)
    tensors = {"weight": (codes - 2 ** (bits - 1)).to(torch.int8), "weight_scale": scales}
    return tensors | ({} if sym else {"weight_zero_point": (zeros - 2 ** (bits - 1)).to(torch.int8)}), weights


def signed_nibbles(rows, columns, order):
    codes, _, scales, _, weights = random_integers(rows, columns, 4, 128, True, None, torch.bfloat16)
    packed = (codes[:, 0::2] - 8) % 16 + 16 * (codes[:, 1::2] - 8)
    return {"weight": packed.to(torch.int8), "weight_scale_inv": scales, "input_scale": torch.ones(1)}, weights


def fp8(rows, columns, order, *, block=(128, 128), name="weight_scale_inv", dtype=torch.float32):
    """A size of None in `block` is the whole axis."""
    codes = integers(0, 256, rows, columns)
    codes[codes % 128 == 127] = 0
    row, column = torch.arange(rows) // (block[0] or rows), torch.arange(columns) // (block[1] or columns)
    scales = (2 ** (3 * torch.rand(row[-1] + 1, column[-1] + 1)) * 0.002 / columns**0.5).to(dtype)
    weights = minifloat(torch.arange(256), 4, 3)[codes] * scales.double()[row][:, column]
    stored = scales.reshape(()) if block == (None, None) else scales
    return {"weight": codes.byte().view(E4M3), name: stored}, weights


def mxfp8(rows, columns, order, *, name="weight_scale"):
    tensors, weights = fp8(rows, columns, order, block=(1, 32), name=name, dtype=E8M0)
    return tensors | {name: tensors[name].view(torch.uint8)}, weights


def fp4_codes(rows, columns):
    codes = integers(0, 16, rows, columns)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), minifloat(torch.arange(16), 2, 1)[codes]


def nvfp4(rows, columns, order, *, divides=False):
    codes, values = fp4_codes(rows, columns)
    scales, factor = integers(96, 127, rows, -(-columns // 16)), 2 ** (3 * torch.rand(())) * 0.0005 / columns**0.5
    tensors = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
    if divides:
        tensors = {"weight_packed": codes, "weight_global_scale": 1 / factor[None]}
        factor = 1 / tensors["weight_global_scale"].double()
    weights = values * minifloat(scales, 4, 3)[:, torch.arange(columns) // 16] * factor
    return tensors | {"weight_scale": scales.byte().view(E4M3)}, weights


def mxfp4(rows, columns, order, *, names=("weight", "weight_scale"), dtypes=(torch.uint8, torch.uint8)):
    codes, values = fp4_codes(rows, columns)
    exponents = integers(0, 4, rows, -(-columns // 32)) + 123 - columns.bit_length() // 2
    tensors = {names[0]: codes.view(dtypes[0]), names[1]: exponents.byte().view(dtypes[1])}
    return tensors, values * (2.0 ** (exponents.double() - 127))[:, torch.arange(columns) // 32]


@dataclass(frozen=True)
class Form:
    """`make(rows, columns, order)` gives tensors by suffix and weights. Matrices with one input share an `order`."""

    config: dict
    make: Callable

    def random(self, rows, columns, order=None):
        return self.make(rows, columns, torch.randperm(columns) if order is None else order)


def gptq_form(bits=4, group=128, sym=True, v1=True, shuffled=False):
    config = dict(quant_method="gptq", bits=bits, group_size=group or -1, sym=sym, desc_act=shuffled)
    config["checkpoint_format"] = "gptq" if v1 else "gptq_v2"
    return Form(config, partial(gptq, bits=bits, group=group, sym=sym, v1=v1, shuffled=shuffled))


def auto_round_form(packing, sym, make):
    config = dict(quant_method="auto-round", bits=4, group_size=128, sym=sym, data_type="int", packing_format=packing)
    return Form(config, make)


def compressed(stored, make, activations=None, **weights):
    group = dict(targets=["Linear"], weights=weights, input_activations=activations)
    return Form(dict(quant_method="compressed-tensors", format=stored, config_groups={"all": group}), make)


def compressed_integers(bits=4, group=32, sym=True, shuffled=False):
    weights = dict(num_bits=bits, type="int", strategy="group" if group else "channel", group_size=group, symmetric=sym)
    make = partial(packed_integers, bits=bits, group=group, sym=sym, shuffled=shuffled)
    return compressed("pack-quantized", make, actorder="group" if shuffled else None, **weights)


def compressed_unpacked(bits=8, group=None, sym=True):
    weights = dict(num_bits=bits, type="int", strategy="group" if group else "channel", group_size=group, symmetric=sym)
    make = partial(unpacked_integers, bits=bits, group=group, sym=sym)
    return compressed("int-quantized", make, PER_TOKEN | {"type": "int"}, **weights)


def compressed_fp8(strategy, block, **more):
    make = partial(fp8, block=block, name="weight_scale", dtype=torch.bfloat16)
    return compressed("float-quantized", make, num_bits=8, type="float", strategy=strategy, **more)


FP8_BLOCKS = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
PER_TENSOR = partial(fp8, block=(None, None), name="weight_scale")
FP4 = dict(num_bits=4, type="float")
PER_TOKEN = dict(num_bits=8, type="float", strategy="token", dynamic=True)
IN_32S = dict(num_bits=8, type="float", strategy="group", group_size=32, scale_dtype="torch.uint8")

FORMS = {
    "gptq": gptq_form(),
    "gptq-asym": gptq_form(group=64, sym=False),
    "gptq-v2-int8": gptq_form(8, 32, sym=False, v1=False),
    "gptq-channel": gptq_form(8, None),
    "gptq-desc-act": gptq_form(sym=False, shuffled=True),
    "awq": Form(dict(quant_method="awq", bits=4, group_size=128, zero_point=True, version="gemm"), awq),
    "auto-round": auto_round_form("auto_round:auto_gptq", True, partial(gptq, index=False)),
    "auto-round-awq": auto_round_form("auto_round:auto_awq", False, awq),
    "auto-round-v2": auto_round_form("auto_round", False, partial(gptq, sym=False, v1=False, index=False)),
    "ct-int4": compressed_integers(),
    "ct-int4-asym": compressed_integers(group=64, sym=False),
    "ct-int4-actorder": compressed_integers(shuffled=True),
    "ct-int8-channel-asym": compressed_integers(8, None, sym=False),
    "ct-w8a8": compressed_unpacked(),
    "ct-w4a8-asym": compressed_unpacked(4, 128, sym=False),
    "ct-mxfp8": compressed("mxfp8-quantized", mxfp8, IN_32S | {"dynamic": True}, **IN_32S),
    "ct-fp8-channel": compressed_fp8("channel", (1, None)),
    "ct-fp8-block": compressed_fp8("block", (128, 128), block_structure=[128, 128]),
    "ct-nvfp4": compressed(
        "nvfp4-pack-quantized", partial(nvfp4, divides=True), **FP4, strategy="tensor_group", group_size=16
    ),
    "ct-mxfp4": compressed(
        "mxfp4-pack-quantized",
        partial(mxfp4, names=("weight_packed", "weight_scale")),
        **FP4,
        strategy="group",
        group_size=32,
    ),
    "fp8-block": Form(FP8_BLOCKS, fp8),
    "fp8-block-e8m0": Form(FP8_BLOCKS | {"scale_fmt": "ue8m0"}, partial(fp8, dtype=E8M0)),
    "fp8-tensor": Form(dict(quant_method="fp8", activation_scheme="static"), PER_TENSOR),
    "modelopt-fp8": Form(dict(quant_method="modelopt", quant_algo="FP8"), PER_TENSOR),
    "modelopt-nvfp4": Form(dict(quant_method="modelopt", quant_algo="NVFP4", group_size=16), nvfp4),
    "modelopt-mxfp8": Form(dict(quant_method="modelopt", quant_algo="MXFP8"), mxfp8),
    "mxfp8": Form(dict(quant_method="mxfp8"), partial(mxfp8, name="weight_scale_inv")),
    "mxfp4": Form(dict(quant_method="mxfp4"), mxfp4),
}


W4AFP8 = Form(dict(quant_method="w4afp8"), signed_nibbles)  # only for experts, and vLLM rewrites it as it loads


def named(module, tensors):
    return {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}


def write_folder(folder, config, tensors=None, **model):
    """config.json and, if there are tensors, model.safetensors."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model | ({"quantization_config": config} if config else {})))
    if tensors:
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def checkpoint_of(config, tensors=None, side_files=None, **model):
    """As if it had been read from a folder."""
    headers = {name: Header(tensor.dtype, tuple(tensor.shape)) for name, tensor in (tensors or {}).items()}
    return Checkpoint(model | {"quantization_config": config}, (side_files or {}).get, headers)


def changed_group(form, **changes):
    """A compressed-tensors config with other entries in its one group."""
    return FORMS[form].config | {"config_groups": {"all": FORMS[form].config["config_groups"]["all"] | changes}}


def changed_weights(form, **changes):
    return changed_group(form, weights=FORMS[form].config["config_groups"]["all"]["weights"] | changes)
