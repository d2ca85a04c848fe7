"""compressed-tensors, as llm-compressor writes it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moe_quant_plugin.formats.quantized import WeightType, join_codes
from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.dialect import Dialect, supported
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.dialects.patterns import Expressions
from moe_quant_plugin.loading.errors import NOT_UNDERSTOOD, Unsupported
from moe_quant_plugin.loading.scheme import (
    FP8_PER_CHANNEL,
    FP8_PER_TENSOR,
    MXFP4,
    MXFP8,
    Scheme,
    TensorKind,
    fp8_blocks,
)

_EXPERT_CLASSES = ("FusedMoE", "RoutedExperts")
_TYPES = ("int", "float")
_UNPACKED_FORMATS = ("int-quantized", "naive-quantized", "float-quantized")  # vLLM takes INT8 under all three
_STRATEGIES = ("tensor", "channel", "group", "block", "token", "tensor_group", "attn_head")


@dataclass(frozen=True, kw_only=True)
class _DividingScheme(Scheme):
    """Here NVFP4's global scale divides."""

    def read_global_scale(self, tensor: Tensor) -> Tensor:
        divisor = tensor.float()
        return divisor.reciprocal().where(divisor.isfinite(), divisor)  # 1 / inf would hide the fault


NVFP4 = _DividingScheme(
    weight_type=WeightType.NVFP4, codes="weight_packed", group_size=16, global_scale="weight_global_scale"
)


@dataclass(frozen=True, kw_only=True)
class _UnpackedScheme(Scheme):
    """Each code and each zero point is a signed byte, even if it has four bits."""

    has_a_byte_per_code = True

    def dtypes(self, kind: TensorKind) -> tuple[torch.dtype, ...]:
        return (torch.int8,) if kind in (TensorKind.CODES, TensorKind.ZEROS) else super().dtypes(kind)

    def shape(self, kind: TensorKind, rows: int, columns: int) -> tuple[int, ...]:
        if kind is TensorKind.CODES:
            return rows, columns
        return super().shape(TensorKind.SCALES if kind is TensorKind.ZEROS else kind, rows, columns)

    def size(self, first: int, second: int) -> tuple[int, int]:
        return first, second

    def read_codes(self, tensor: Tensor, rows: slice, columns: slice, device: torch.device) -> Tensor:
        return join_codes(self._unsigned(tensor[rows, columns].to(device), self.codes), self.weight_type.bits)

    def read_zeros(self, tensor: Tensor) -> Tensor:
        return self._unsigned(torch.atleast_1d(tensor), self.zeros)

    def _unsigned(self, signed: Tensor, suffix: str | None) -> Tensor:
        bits = self.weight_type.bits
        unsigned = signed.view(torch.uint8) + 2 ** (bits - 1)  # wraps around
        if bits < 8 and bool((unsigned >> bits).any()):
            raise ValueError(f"{suffix} holds a number of more than the config's {bits} bits; {NOT_UNDERSTOOD}")
        return unsigned


def _integer_scheme(weights: Mapping[str, Any], bits: int, strategy: str, *, is_packed: bool) -> Scheme:
    if strategy not in ("group", "channel", "tensor"):
        raise Unsupported(f"integer weights with the strategy {strategy!r}")
    symmetric = option(weights, "symmetric", bool, True)
    if strategy == "tensor" and not symmetric:
        raise Unsupported("integer weights with one zero point a tensor")
    order = weights.get("actorder")
    if not isinstance(order, bool):
        order = options.word(weights, "actorder", ("group", "dynamic", "weight", "static"), None)
    reordered = order in ("group", "dynamic", True) and strategy == "group"
    return (Scheme if is_packed else _UnpackedScheme)(
        weight_type=options.integer_type(bits),
        codes="weight_packed" if is_packed else "weight",
        zeros=None if symmetric else "weight_zero_point",
        group_index="weight_g_idx" if reordered else None,
        group_size=options.group_size(weights) if strategy == "group" else None,
        block_rows=None if strategy == "tensor" else 1,
        symmetric=symmetric,
        reordered=reordered,
    )


def _float_scheme(weights: Mapping[str, Any], bits: int, strategy: str) -> Scheme:
    if not option(weights, "symmetric", bool, True):
        raise Unsupported("floating-point weights with zero points")
    group = option(weights, "group_size", int, None)
    match bits, strategy, group:
        case 4, "tensor_group", 16:
            return NVFP4
        case 4, "group", 32:
            return replace(MXFP4, codes="weight_packed")
        case 8, "tensor", _:
            return FP8_PER_TENSOR
        case 8, "channel", _:
            return FP8_PER_CHANNEL
        case 8, "block", _:
            return fp8_blocks(*options.block_size(weights, "block_structure"))
        case 8, "group", 32:
            return MXFP8
        case 6, "group", 32:
            raise Unsupported("MXFP6 weights")
    raise Unsupported(f"{bits}-bit floating-point weights with the strategy {strategy!r} and group_size {group}")


def _parse_group(group: Mapping[str, Any], default_format: str) -> Scheme:
    weights = option(group, "weights", dict)
    bits = option(weights, "num_bits", int, 8)
    strategy = options.word(weights, "strategy", _STRATEGIES, "group" if weights.get("group_size") else "tensor")
    stored = option(group, "format", str, default_format)
    if options.word(weights, "type", _TYPES, "int") == "int":
        scheme = _integer_scheme(weights, bits, strategy, is_packed=stored not in _UNPACKED_FORMATS)
    else:
        scheme = _float_scheme(weights, bits, strategy)
    if stored == "dense" or "marlin" in stored:
        raise Unsupported(f"{scheme} in the compressed-tensors format {stored!r}")
    return _with_activations(scheme, group)


def _with_activations(scheme: Scheme, group: Mapping[str, Any]) -> Scheme:
    if (activations := option(group, "input_activations", dict, None)) is None:
        return scheme
    bits, is_static = option(activations, "num_bits", int, 8), not activations.get("dynamic")
    if options.word(activations, "type", _TYPES, "int") == "float":
        return scheme.with_fp8_activations(static=is_static) if bits == 8 else scheme
    if bits != 8 or not scheme.weight_type.is_integer:
        raise Unsupported(f"INT{bits} activations beside {scheme.weight_type.name} weights")
    if is_static and group.get("output_activations"):  # the model was trained with that rounding and clipping
        raise Unsupported("static integer scales for both a layer's input and its output")
    # Our kernels have one INT8 scale for a token, which would be coarser than one for each of its groups.
    return scheme if activations.get("group_size") else scheme.with_int8_activations()


class CompressedTensors(Dialect):
    name = "compressed-tensors"
    methods = ("compressed-tensors", "compressed_tensors")

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        if config.get("transform_config"):
            raise Unsupported("transforms (transform_config)")
        # Older releases of llm-compressor note how many weights happen to be zero, and store them as usual.
        sparsity = option(config, "sparsity_config", dict, {})
        if sparsity and (sparsity.get("format") != "dense" or sparsity.get("targets")):
            raise Unsupported("sparsity (sparsity_config)")
        self._ignored = options.names(config, "ignore")
        self._targets: dict[str, Scheme | Unsupported] = {}
        groups = option(config, "config_groups", dict, {})
        for group in (option(groups, key, dict) for key in groups):
            if group.get("weights") is not None:
                scheme = self._deferred(_parse_group, group, option(config, "format", str, ""))
                self._targets |= dict.fromkeys(options.names(group, "targets"), scheme)
        if not any(isinstance(scheme, Scheme) for scheme in self._targets.values()):
            raise self.lacking or Unsupported("compressed-tensors checkpoints whose weights are not quantized")
        self._expressions = Expressions()
        for entry in (*self._ignored, *self._targets):
            if entry.startswith("re:"):
                self._expressions.add(entry[3:])

    def _matches(self, entry: str, module: str) -> bool:
        return self._expressions.matches(entry[3:], module) if entry.startswith("re:") else entry == module

    def _named(self, module: str) -> Scheme | Unsupported | None:
        matching = (scheme for target, scheme in self._targets.items() if self._matches(target, module))
        return self._targets.get(module) or next(matching, None)

    def _targeted(self, module: str, expert: bool) -> Scheme | None:
        """A name outranks a pattern, and a pattern a class."""
        classes = (*_EXPERT_CLASSES, "Linear") if expert else ("Linear",)
        by_class = (self._targets[name] for name in classes if name in self._targets)
        return supported(self._named(module) or next(by_class, None))

    def scheme(self, module: str, expert: bool) -> Scheme | None:
        return None if any(self._matches(entry, module) for entry in self._ignored) else self._targeted(module, expert)

    def candidates(self, module: str, expert: bool) -> Iterator[Scheme]:
        others = dict.fromkeys(scheme for scheme in self._targets.values() if isinstance(scheme, Scheme))
        for scheme in filter(None, (self._targeted(module, expert), *others)):
            yield scheme
            if scheme.has_a_byte_per_code and scheme.symmetric:  # early releases saved the zeros
                yield replace(scheme, zeros="weight_zero_point")
            if scheme.weight_type.is_integer and scheme.group_size:
                yield replace(scheme, group_index="weight_g_idx", reordered=True)

    def quantizes_head(self, module: str) -> bool:
        return self._named(module) is not None
