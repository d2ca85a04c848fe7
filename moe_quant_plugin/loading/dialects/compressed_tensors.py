"""compressed-tensors, as llm-compressor writes it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.dialect import Dialect, supported
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.dialects.patterns import Expressions
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.scheme import FP8_PER_CHANNEL, FP8_PER_TENSOR, MXFP4, Scheme, fp8_blocks

_EXPERT_CLASSES = ("FusedMoE", "RoutedExperts")
_TYPES = ("int", "float")
_STRATEGIES = ("tensor", "channel", "group", "block", "token", "tensor_group", "attn_head")


@dataclass(frozen=True, kw_only=True)
class _DividingScheme(Scheme):
    """Here NVFP4's global scale divides."""

    def read_global_scale(self, tensor: Tensor) -> Tensor:
        divisor = tensor.float()
        return divisor.reciprocal().where(divisor.isfinite(), divisor)  # 1 / inf would hide the fault


_NVFP4 = _DividingScheme(
    weight_type=WeightType.NVFP4, codes="weight_packed", group_size=16, global_scale="weight_global_scale"
)


def _integer_scheme(weights: Mapping[str, Any], bits: int, strategy: str) -> Scheme:
    if strategy not in ("group", "channel", "tensor"):
        raise Unsupported(f"integer weights with the strategy {strategy!r}")
    symmetric = option(weights, "symmetric", bool, True)
    if strategy == "tensor" and not symmetric:
        raise Unsupported("integer weights with one zero point a tensor")
    order = weights.get("actorder")
    if not isinstance(order, bool):
        order = options.word(weights, "actorder", ("group", "dynamic", "weight", "static"), None)
    reordered = order in ("group", "dynamic", True) and strategy == "group"
    return Scheme(
        weight_type=options.integer_type(bits),
        codes="weight_packed",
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
            return _NVFP4
        case 4, "group", 32:
            return replace(MXFP4, codes="weight_packed")
        case 8, "tensor", _:
            return FP8_PER_TENSOR
        case 8, "channel", _:
            return FP8_PER_CHANNEL
        case 8, "block", _:
            return fp8_blocks(*options.block_size(weights, "block_structure"))
        case 6 | 8, "group", 32:
            raise Unsupported(f"MXFP{bits} weights")
    raise Unsupported(f"{bits}-bit floating-point weights with the strategy {strategy!r} and group_size {group}")


def _parse_group(group: Mapping[str, Any], default_format: str) -> Scheme:
    weights = option(group, "weights", dict)
    bits = option(weights, "num_bits", int, 8)
    strategy = options.word(weights, "strategy", _STRATEGIES, "group" if weights.get("group_size") else "tensor")
    activations = option(group, "input_activations", dict, None)
    if activations is not None and options.word(activations, "type", _TYPES, "int") == "int":
        raise Unsupported("checkpoints that declare integer activations")
    is_integer = options.word(weights, "type", _TYPES, "int") == "int"
    scheme = (_integer_scheme if is_integer else _float_scheme)(weights, bits, strategy)
    stored = option(group, "format", str, default_format)
    if stored == "dense" or "marlin" in stored or (is_integer and stored in ("int-quantized", "naive-quantized")):
        raise Unsupported(f"{scheme} in the compressed-tensors format {stored!r}")
    if activations is None or option(activations, "num_bits", int, 8) != 8:
        return scheme
    return scheme.with_fp8_activations(static=not activations.get("dynamic"))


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
            if scheme.weight_type.is_integer and scheme.group_size:
                yield replace(scheme, group_index="weight_g_idx", reordered=True)

    def quantizes_head(self, module: str) -> bool:
        return self._named(module) is not None
