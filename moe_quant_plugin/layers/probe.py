"""What vLLM would do with a layer, learnt by letting it build one without memory."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.layers import compat
from moe_quant_plugin.loading.loaded import LoadedShape
from moe_quant_plugin.loading.scheme import UNUSED, Scheme, TensorKind
from moe_quant_plugin.loading.slices import cuts_a_group, expert_share
from moe_quant_plugin.settings import NAME

_logger = init_logger(f"vllm.{NAME}")  # vLLM shows only the loggers under its own name

# Suffixes that tools use for the same numbers.
_SYNONYMS = {TensorKind.CODES: ("weight", "weight_packed"), TensorKind.SCALES: ("weight_scale", "weight_scale_inv")}
_IGNORED = (*UNUSED, "bias", "qzeros")  # parameters that do no harm beside a scheme which lacks them


class Fit(NamedTuple):
    """How vLLM's parameters hold one matrix: its shape in them, and their suffixes."""

    shape: LoadedShape
    suffixes: dict[TensorKind, str]


class Takeover(NamedTuple):
    """vLLM's method for a layer, and a Fit for each of the layer's matrices."""

    method: Any
    fits: Sequence[Fit]


def linear_sizes(layer: Any) -> dict[str, Any]:
    """The arguments that a linear layer or an output head will pass to `create_weights`."""
    return {
        "input_size_per_partition": getattr(layer, "input_size_per_partition", layer.input_size),
        "output_partition_sizes": getattr(layer, "output_partition_sizes", [layer.output_size]),
        "input_size": layer.input_size,
        "output_size": layer.output_size,
        "params_dtype": getattr(layer, "params_dtype", torch.get_default_dtype()),
    }


def _linear_shapes(layer: Any, scheme: Scheme) -> list[LoadedShape] | None:
    columns, parts, all_columns, all_rows, _ = linear_sizes(layer).values()
    # vLLM fills a head's padding with zeros, which assumes plain weights.
    is_padded = (
        layer.org_vocab_size != all_rows if isinstance(layer, ParallelLMHead) else getattr(layer, "padding_size", 0)
    )
    splits = {"splits_rows": sum(parts) != all_rows, "splits_columns": columns != all_columns}
    if is_padded or cuts_a_group(scheme, parts, columns, **splits):
        return None
    return [LoadedShape(scheme=scheme, experts=1, parts=parts, columns=columns, used_parts=parts, used_columns=columns)]


def _expert_shapes(layer: Any, schemes: Sequence[Scheme], *, gpt_oss: bool) -> list[LoadedShape] | None:
    moe, (first, second) = layer.moe_config, schemes
    hidden, count, is_split = moe.hidden_dim, 1 + moe.is_act_and_mul, moe.tp_size > 1
    width, used = moe.intermediate_size_per_partition, moe.intermediate_size_per_partition_unpadded
    shares = [
        expert_share(first, used * moe.tp_size, rank, moe.tp_size, gpt_oss=gpt_oss)[1] for rank in (0, moe.tp_rank)
    ]
    parts, used_parts = [width] * count, [used] * count
    if gpt_oss:  # its loader keeps gate and up in one part, and gives the last ranks less
        width, used = (share.length for share in shares)
        parts, used_parts = [2 * width], [2 * used]
        if layer.quant_config.get_name() != "gpt_oss_mxfp4":
            return None
    elif (
        (shares[0].length != used == width)  # an uneven split keeps more slices on the fast path
        or cuts_a_group(first, used_parts, hidden, splits_rows=is_split, splits_columns=False)
        or cuts_a_group(second, [hidden], used, splits_rows=False, splits_columns=is_split)
    ):
        return None
    w13 = LoadedShape(
        scheme=first,
        experts=moe.num_local_experts,
        parts=parts,
        columns=hidden,
        used_parts=used_parts,
        used_columns=hidden,
        interleaved=moe.activation.value == "swigluoai",
    )
    sizes: dict[str, Any] = {"parts": [hidden], "used_parts": [hidden], "columns": width, "used_columns": used}
    return [w13, LoadedShape(scheme=second, experts=w13.experts, **sizes)]


def expert_sizes(layer: Any, w2: LoadedShape | None = None) -> dict[str, Any]:
    """The arguments of `create_weights` for experts, without the padding that vLLM's kernels would want."""
    moe = layer.moe_config
    return {
        "num_experts": moe.num_local_experts,
        "hidden_size": w2.parts[0] if w2 else moe.hidden_dim,
        "unpadded_hidden_size": moe.hidden_dim_unpadded,
        "intermediate_size_per_partition": w2.columns if w2 else moe.intermediate_size_per_partition,
        "params_dtype": layer.params_dtype,
        "global_num_experts": moe.num_experts,
    }


def _fit(shape: LoadedShape, parameters: dict[str, Tensor], method: Any) -> Fit | None:
    """`parameters` are by suffix, with experts first."""
    scheme = shape.scheme
    suffixes: dict[TensorKind, str] = {}
    for kind, stored in scheme.suffixes.items():
        if kind is not TensorKind.GROUP_INDEX:
            suffixes[kind] = next((name for name in (stored, *_SYNONYMS.get(kind, ())) if name in parameters), "")
    others = parameters.keys() - {*suffixes.values(), *_IGNORED}
    # vLLM would hold a model's unpacked INT4 codes at twice their size until all had arrived.
    is_bloated = scheme.has_a_byte_per_code and scheme.weight_type.bits < 8
    if scheme.reordered or is_bloated or not all(suffixes.values()) or any(parameters[name].numel() for name in others):
        return None
    found = {kind: parameters[name] for kind, name in suffixes.items()}
    if compat.repeats_block_scales(method, found[TensorKind.SCALES]) and scheme.weight_type is WeightType.FP8:
        shape = replace(shape, scheme=replace(scheme, block_rows=1))
    shape = replace(shape, transposed=frozenset(kind for kind in found if compat.transposes(method, found[kind])))
    fits = all(shape.fits(kind, tensor) and tensor.dtype in scheme.dtypes(kind) for kind, tensor in found.items())
    return Fit(shape, suffixes) if fits else None


class Probe:
    """vLLM is asked only when an answer is needed, and the real layer is touched only by `take_over`."""

    def __init__(self, vllm_method: Callable[[Any, str], Any], layer: Any, name: str, *, gpt_oss: bool) -> None:
        self._vllm_method, self._layer, self._name, self._gpt_oss = vllm_method, layer, name, gpt_oss
        self._is_experts = isinstance(layer, RoutedExperts)

    def _build(self, w2: LoadedShape | None, *, with_kernel: bool = False) -> tuple[Any, dict[str, Tensor]] | None:
        """vLLM's method and its parameters, or None if it refuses."""
        blank = compat.blank_copy(self._layer)
        sizes = expert_sizes(blank, w2) if self._is_experts else linear_sizes(blank)
        if self._is_experts:  # the real layer gets these once it has a method, and some methods read them
            vars(blank).update({name: sizes[name] for name in ("hidden_size", "intermediate_size_per_partition")})
        kernels = contextlib.nullcontext() if with_kernel else compat.skipping_kernel_selection()
        try:
            with torch.device("meta"), kernels, compat.quietly():
                blank.quant_method = method = self._vllm_method(blank, self._name)
                if not compat.is_unquantized(method):
                    method.create_weights(layer=blank, weight_loader=blank.weight_loader, **sizes)
        except Exception as error:  # vLLM refuses with errors of every kind, and many assertions
            _logger.debug("vLLM cannot build %s: %r", self._name, error)
            return None
        return method, dict(blank.named_parameters(recurse=False))

    @cached_property
    def _usual(self) -> tuple[Any, dict[str, Tensor]] | None:
        return self._build(None)

    @property
    def is_plain(self) -> bool:
        """Whether vLLM's reading of the config leaves the layer unquantized."""
        return self._usual is not None and compat.is_unquantized(self._usual[0])

    @property
    def is_a_models_own(self) -> bool:
        has_own_method = self._usual is not None and compat.is_a_models_own(self._usual[0])
        return has_own_method or (self._is_experts and compat.runs_experts_itself(self._layer))

    @property
    def input_scales(self) -> list[str]:
        """The suffixes of the activation scales that vLLM's kernel would need."""
        return compat.reads_input_scales(*self._usual) if self._usual else []

    def has_kernel(self) -> bool:
        """Whether one of vLLM's kernels takes the layer on this card."""
        built = self._build(None, with_kernel=True)
        return built is not None and not compat.is_unquantized(built[0])

    def fits(self, schemes: Sequence[Scheme]) -> list[Fit] | None:
        """None unless vLLM's loaders would leave each matrix in its parameters exactly as it is stored."""
        layer = self._layer
        if self._is_experts:
            shapes, prefixes = _expert_shapes(layer, schemes, gpt_oss=self._gpt_oss), ["w13_", "w2_"]
        else:
            shapes, prefixes = _linear_shapes(layer, *schemes), [""]
        if shapes is None:
            return None
        built = self._build(shapes[1]) if self._is_experts and self._gpt_oss else self._usual
        if built is None or not compat.is_faithful(built[0]):
            return None
        method, parameters = built
        if self._is_experts and layer.moe_config.has_bias and "w13_bias" not in parameters:
            return None
        fits = []
        for shape, prefix in zip(shapes, prefixes, strict=True):
            own = {name.removeprefix(prefix): p for name, p in parameters.items() if name.startswith(prefix)}
            if (fit := _fit(shape, own, method)) is None:
                return None
            fits.append(fit)
        return fits

    def take_over(self, schemes: Sequence[Scheme]) -> Takeover | None:
        """vLLM's method for the real layer, with no kernel chosen, if it can load these schemes for us."""
        if (fits := self.fits(schemes)) is None:
            return None
        with compat.skipping_kernel_selection(), compat.quietly():
            return Takeover(self._vllm_method(self._layer, self._name), fits)
