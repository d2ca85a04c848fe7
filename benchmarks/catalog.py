"""The layer shapes and checkpoint formats that can be timed, and each one's peers."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from moe_quant_plugin.cli.compare.shapes import Experts, Linear, Router, count_copies
from moe_quant_plugin.cli.compare.sides import PLUGIN, STOCK

MARLIN = "marlin"
DEEP_GEMM = "deep_gemm"
SCALE_TYPES = {f"{PLUGIN}-fp32": "FP32", f"{PLUGIN}-e8m0": "E8M0"}  # our back ends for a grouped GEMM
FLOOR, COLD_START = "floor", "cold-start"  # the jobs that belong to no row
MASKED_COPIES = 4  # of a masked GEMM's weights, so that no call finds them in L2

# The asides: a small-batch row shows these beside the plugin and its peers, but they take no part in its speed-up.
CUDA_CORE, TENSOR_CORE = f"{PLUGIN}-cuda-core", f"{PLUGIN}-tensor-core"
FORCED_KERNELS = {CUDA_CORE: "on", TENSOR_CORE: "off"}  # values of the setting `cuda_core_gemm`
FP8_GEMM, SCALED_MM = f"{PLUGIN}-fp8_gemm", "scaled_mm"
BARE_GEMMS = (FP8_GEMM, SCALED_MM)
ASIDES = (*FORCED_KERNELS, *BARE_GEMMS)

SMALL, PREFILL, SKEWED = "small", "prefill", "skewed"  # what may follow the @ in a row's name
SKEW = 1.2  # added to the logit of every tenth expert; those experts then take about half of the tokens


@dataclass(frozen=True)
class Model(Experts):
    """A model's expert layer. With `attention`, its other quantized layers, it can stand for the whole model."""

    attention: tuple[Linear, ...] = ()


MODELS = {
    "qwen3-30b": Model(2048, 768, 128, 8, attention=(Linear(5120, 2048), Linear(2048, 4096))),
    "mixtral": Model(4096, 14336, 8, 2, attention=(Linear(6144, 4096), Linear(4096, 4096))),
    "v4-flash": Model(4096, 2048, 256, 6, Router("sqrtsoftplus", has_fp32_logits=True)),
    "gpt-oss-120b": Model(2880, 2880, 128, 4, is_gpt_oss=True),
    "qwen3-235b-tp8": Model(4096, 192, 128, 8),
    "qwen3-next": Model(2048, 512, 512, 10),
    "v3-tp8": Model(7168, 256, 256, 8, Router("sigmoid", groups=8, top_groups=4)),
    "glm-air": Model(4096, 1408, 128, 8, Router("sigmoid", has_fp32_logits=True)),
}


@dataclass(frozen=True)
class Format:
    """A checkpoint's `quantization_config`, and the values of vLLM's --moe-backend and --linear-backend for it."""

    config: dict[str, Any]
    bytes_per_weight: float  # with group scales, and zero points that are not constant
    moe_peers: tuple[str, ...] = (MARLIN, "humming")
    linear_peers: tuple[str, ...] = (MARLIN, "humming")
    arithmetic: str = "16bit"  # the type whose rate sets the floor
    bytes_per_channel: int = 0


def _compressed_tensors(storage: str, weights: dict[str, Any], activations: dict[str, Any]) -> dict[str, Any]:
    """Symmetric weights, with dynamic activations that have one scale a token unless they say otherwise."""
    group = {
        "targets": ["Linear"],
        "weights": {"symmetric": True, "strategy": "channel", "dynamic": False, **weights},
        "input_activations": {"symmetric": True, "strategy": "token", "dynamic": True, **activations},
    }
    return {"quant_method": "compressed-tensors", "format": storage, "ignore": [], "config_groups": {"all": group}}


_FP8, _INT8 = {"num_bits": 8, "type": "float"}, {"num_bits": 8, "type": "int"}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
_MXFP8 = {**_FP8, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
FORMATS = {
    "gptq": Format(
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
        0.5 + 2 / 128,
        linear_peers=(MARLIN, "humming", "machete"),
    ),
    "awq": Format(
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
        0.5 + 2.5 / 128,
        linear_peers=(MARLIN, "humming", "machete"),
    ),
    "nvfp4": Format({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []}, 0.5 + 1 / 16),
    "mxfp4": Format({"quant_method": "mxfp4"}, 0.5 + 1 / 32, linear_peers=()),
    "fp8-block": Format(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        1 + 4 / 128**2,
        moe_peers=(MARLIN, "humming", "triton", DEEP_GEMM),
        linear_peers=(MARLIN, "humming", "cutlass", DEEP_GEMM),
        arithmetic="fp8",
    ),
    "fp8-channel": Format(
        _compressed_tensors("float-quantized", _FP8, _FP8),
        1,
        moe_peers=(MARLIN, "humming", "triton", "cutlass"),
        linear_peers=(MARLIN, "humming", "cutlass"),
        arithmetic="fp8",
        bytes_per_channel=4,
    ),
    "mxfp8": Format(_compressed_tensors("mxfp8-quantized", _MXFP8, _MXFP8), 1 + 1 / 32, arithmetic="fp8"),
    "w8a8": Format(
        _compressed_tensors("int-quantized", _INT8, _INT8),
        1,
        moe_peers=("humming", "triton"),
        linear_peers=("humming", "cutlass"),
        arithmetic="int8",
        bytes_per_channel=4,
    ),
    "w4a8": Format(
        _compressed_tensors("pack-quantized", _INT4, _INT8),
        0.5 + 2 / 128,
        moe_peers=(),  # vLLM has such experts only on a CPU. The rows gptq+int8 reach the same kernels.
        linear_peers=("humming",),
        arithmetic="int8",
    ),
    "w4afp8": Format(
        _compressed_tensors("pack-quantized", _INT4, _FP8),
        0.5 + 2 / 128,
        moe_peers=("humming", "cutlass"),
        linear_peers=("humming", "cutlass"),
        arithmetic="fp8",
    ),
}

EXPERT_ROWS = (
    "qwen3-30b:gptq",
    "qwen3-30b:nvfp4",
    "qwen3-30b:fp8-block",
    "v4-flash:mxfp4",
    "v4-flash:mxfp4+fp8",
    "v4-flash:fp8-block",
    "gpt-oss-120b:mxfp4",
    "mixtral:awq",
)
LINEAR_ROWS = (
    "4096x4096:gptq",
    "8192x8192:gptq",
    *(f"{shape}:fp8-channel" for shape in ("2048x2048", "4096x4096", "8192x8192", "15360x5120")),
)
_SMALL_BATCH_SHAPES = (
    *("4096x4096", "12800x4096", "4096x6144"),
    *("2048x2048", "5504x2048", "2048x6144"),
    *("5120x5120", "13824x5120", "5120x15360"),
)
# Attention's two layers in Qwen3-30B-A3B, a square one, and DeepSeek-V3's q_b_proj and o_proj.
_BLOCK_FP8_SHAPES = ("5120x2048", "2048x4096", "4096x4096", "24576x1536", "7168x16384")
SETS = {
    "layers": (*EXPERT_ROWS, *LINEAR_ROWS),
    "small-batch": tuple(f"{shape}:fp8-channel@{SMALL}" for shape in _SMALL_BATCH_SHAPES),
    "held-out": ("qwen3-235b-tp8:nvfp4", "qwen3-next:gptq", "v3-tp8:fp8-block", "glm-air:awq"),
    "skewed": tuple(f"{row}@{SKEWED}" for row in ("qwen3-30b:gptq", "qwen3-30b:fp8-block", "gpt-oss-120b:mxfp4")),
    "block-fp8": tuple(f"{shape}:fp8-block@{PREFILL}" for shape in _BLOCK_FP8_SHAPES),
    "8-bit": (
        *(f"{model}:{name}" for name in ("mxfp8", "w8a8", "w4afp8") for model in ("qwen3-30b", "mixtral")),
        *(f"8192x8192:{name}" for name in ("mxfp8", "w8a8", "w4a8", "w4afp8")),
    ),
    "engines": ("engine", "engine:fp8-block"),
    "turing": ("qwen3-30b:gptq", "qwen3-30b:gptq+int8", "qwen3-30b:awq", "qwen3-30b:nvfp4", "4096x4096:gptq"),
    "grouped": (
        "masked:8x4096x7168",
        "masked:8x7168x2048",
        *(f"contiguous:{groups}x4096x7168" for groups in (8, 16, 24, 32)),
    ),
}
SETS["comparison"] = tuple(
    row
    for name in ("engines", "layers", "small-batch", "block-fp8", "8-bit", "held-out", "skewed")
    for row in SETS[name]
)


@dataclass(frozen=True)
class Row:
    """One row of the results: a layer in a format."""

    name: str
    shape: Model | Linear
    format_name: str
    activations: str | None = None  # "fp8" or "int8", if the plugin and Humming are told to quantize them
    variant: str | None = None  # SMALL, PREFILL or SKEWED

    @staticmethod
    def parse(name: str) -> "Row":
        pattern = r"(([1-9]\d*)x([1-9]\d*)|[^:]+):([^+@]+)(?:\+(fp8|int8))?(?:@(small|prefill|skewed))?"
        match = re.fullmatch(pattern, name)
        if not match or not (match[2] or match[1] in MODELS) or match[4] not in FORMATS:
            raise ValueError(
                f"{name!r} is not a row. Write SHAPE:FORMAT[+fp8|+int8][@small|@prefill|@skewed], "
                "contiguous:GxNxK, masked:GxNxK, engine or engine:fp8-block. "
                f"SHAPE is NxK or one of {', '.join(MODELS)}; FORMAT is one of {', '.join(FORMATS)}."
            )
        shape = Linear(int(match[2]), int(match[3])) if match[2] else MODELS[match[1]]
        row = Row(name, shape, match[4], match[5], match[6])
        if row.variant == SMALL and not (match[2] and match[4] == "fp8-channel"):
            raise ValueError(f"{name!r}: @{SMALL} is only for NxK:fp8-channel.")
        if row.variant == PREFILL and not match[2]:
            raise ValueError(f"{name!r}: @{PREFILL} is only for a linear layer, NxK.")
        if row.variant == SKEWED and match[2]:
            raise ValueError(f"{name!r}: a linear layer has no routing to skew. Name a model in place of {match[1]}.")
        if row.activations == "int8" and row.format.config.get("bits") != 4:
            raise ValueError(f"{name!r}: INT8 activations need INT4 weights. Use gptq or awq.")
        if row.is_gpt_oss and row.format_name != "mxfp4":
            raise ValueError(f"{name!r}: gpt-oss is stored only in mxfp4.")
        if not row.peers and not match[2]:
            raise ValueError(f"{name!r}: vLLM has no GPU kernel for such experts. Use gptq+int8.")
        if not row.peers:
            raise ValueError(f"{name!r}: this format is only for experts. Name a model in place of {match[1]}.")
        return row

    @property
    def format(self) -> Format:
        return FORMATS[self.format_name]

    @property
    def is_gpt_oss(self) -> bool:
        return isinstance(self.shape, Experts) and self.shape.is_gpt_oss

    @property
    def peers(self) -> tuple[str, ...]:
        if self.activations:
            return () if isinstance(self.shape, Linear) else ("humming",)
        if isinstance(self.shape, Linear):
            return ("humming", "cutlass") if self.variant == SMALL else self.format.linear_peers
        return (*self.format.moe_peers, "triton") if self.is_gpt_oss else self.format.moe_peers

    @property
    def backends(self) -> tuple[str, ...]:
        return (PLUGIN, *self.peers, *(ASIDES if self.variant == SMALL else ()))

    @property
    def arithmetic(self) -> str:
        return self.activations or self.format.arithmetic

    @property
    def default_tokens(self) -> tuple[int, ...]:
        if self.variant == SMALL:
            return (1, 2, 3, 4)
        if self.variant == PREFILL:  # few are powers of two, since a server's batches are not
            return (40, 100, 256, 600, 1024, 2500, 5000)
        if isinstance(self.shape, Linear):
            return (1, 2, 4, 16, 64, 256, 1024, 4096)
        return (1, 4, 16, 64, 256, 1024, 8192)

    @property
    def checkpoint_bytes(self) -> int:
        """The layer's size in a checkpoint, without padding and without GPTQ's constant `qzeros` and `g_idx`."""
        per_channel = self.format.bytes_per_channel + 2 * self.is_gpt_oss  # which has BF16 biases
        return round(self.shape.weights * self.format.bytes_per_weight) + self.shape.channels * per_channel

    @property
    def copies(self) -> int:
        """How many layers a graph goes through. Experts need one, since calls differ in routing."""
        return 1 if isinstance(self.shape, Experts) else count_copies(self.checkpoint_bytes)

    @property
    def job_bytes(self) -> int:
        """About what one back end keeps on the GPU until it is timed."""
        return self.copies * self.checkpoint_bytes


@dataclass(frozen=True)
class Grouped:
    """One row of the results: a grouped GEMM of `groups` matrices. Its "tokens" are each group's M."""

    name: str
    is_masked: bool
    groups: int
    n: int
    k: int
    backends: tuple[str, ...] = (*SCALE_TYPES, DEEP_GEMM)

    @property
    def default_tokens(self) -> tuple[int, ...]:
        return (1, 4, 8, 16, 32) if self.is_masked else (256, 512, 1024, 2048)

    @property
    def job_bytes(self) -> int:
        if self.is_masked:
            return MASKED_COPIES * self.groups * self.n * self.k
        return self.groups * (self.n * self.k + sum(self.default_tokens) * (self.k + 2 * self.n))


@dataclass(frozen=True)
class Engine:
    """One row of the results: a whole engine, by default with the shape of Qwen3-30B-A3B."""

    name: str = "engine"
    model: str = "qwen3-30b"
    format: str = "gptq"
    shape: Experts = MODELS["qwen3-30b"]
    blocks: int = 48
    heads: int = 32
    kv_heads: int = 4
    head_size: int = 128
    vocabulary: int = 151936
    cache_bytes: int = 2 << 30
    backends: tuple[str, ...] = (PLUGIN, STOCK)

    @property
    def job_bytes(self) -> int:
        """The experts, and 6 GB for the other weights, the KV cache and the activations."""
        return round(self.blocks * self.shape.weights * FORMATS[self.format].bytes_per_weight) + 6 * 10**9


def parse_row(name: str) -> Row | Grouped | Engine:
    if name in SETS["engines"]:
        return Engine(name, format=name.partition(":")[2] or Engine.format)
    if not (match := re.fullmatch(r"(contiguous|masked):([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", name)):
        return Row.parse(name)
    groups, n, k = map(int, match.groups()[1:])
    if n % 128 or k % 128:
        raise ValueError(f"{name!r}: N and K must be multiples of 128, which is the size of DeepGEMM's blocks.")
    return Grouped(name, match[1] == "masked", groups, n, k)


def with_softmax_router(row: Row | Grouped | Engine) -> Row | Grouped | Engine:
    if isinstance(row, Row) and isinstance(row.shape, Experts):
        return dataclasses.replace(row, shape=dataclasses.replace(row.shape, router=Router()))
    return row
