"""Changes to the stream of tensors, for the few modules that no layer can take as they are stored."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from moe_quant_plugin.loading.checkpoint import ROUTERS, Checkpoint, loaded_suffix
from moe_quant_plugin.loading.errors import DAMAGED, NOT_LOADED, NOT_UNDERSTOOD
from moe_quant_plugin.loading.headers import PLAIN_DTYPES, split_name
from moe_quant_plugin.loading.scheme import KV_SCALES, Scheme
from moe_quant_plugin.loading.slices import Span
from moe_quant_plugin.loading.staging import Staging
from moe_quant_plugin.plain_text import naming, plain_error

Weights = Iterable[tuple[str, Tensor]]
Rule = Callable[[dict[str, Tensor]], Weights]  # from a module's tensors, by suffix, to what vLLM should see

OFTEN_PLAIN_IN_VLLM = (*ROUTERS, "embed_tokens", "lm_head")
_ROWS_AT_ONCE = 4096


def expand(module: str, scheme: Scheme, dtype: torch.dtype, tensors: dict[str, Tensor]) -> Weights:
    """The module as one plain `weight`."""
    if missing := [suffix for suffix in scheme.suffixes.values() if suffix not in tensors]:
        raise plain_error(f"{module} must be dequantized, but has no {missing[0]}; {NOT_UNDERSTOOD}")
    rows, columns = scheme.size(*tensors[scheme.codes].shape)
    weight = torch.empty(rows, columns, dtype=dtype, device="cpu")
    for first in range(0, rows, _ROWS_AT_ONCE):
        span = Span(first, min(_ROWS_AT_ONCE, rows - first), rows)
        with torch.device("cpu"), naming(module):
            staging = Staging(scheme, 1, [span.length], Span(0, columns, columns), dtype, first_row=first)
            for role, suffix in scheme.suffixes.items():
                staging.load(role, tensors[suffix], 0, 0, span)
            weight[span.indices] = staging.read(slice(None)).dequantize()[0]
            if not weight[span.indices].isfinite().all():
                raise plain_error(f"a weight or its scale is not finite; {DAMAGED}")
    return [(f"{module}.weight", weight)]


def within_range(weights: Weights, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Refuse a BF16 weight or bias that an FP16 model would turn into infinity. Scales are never cast like that."""
    for name, tensor in weights:
        is_narrowed = dtype == torch.float16 and tensor.dtype == torch.bfloat16 and tensor.numel()
        if is_narrowed and split_name(name)[1] in ("weight", "bias"):
            largest = max(abs(float(end)) for end in tensor.aminmax())
            if torch.finfo(dtype).max < largest < math.inf:
                raise plain_error(
                    f"{name} holds a value of size {largest:.3g}, which float16 cannot; "
                    "serve this model with --dtype bfloat16, on a card of sm80 or later"
                )
        yield name, tensor


class Rewriter:
    """Collects such a module's tensors, which may lie in different files, and passes on what its rule makes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._rules: dict[str, Rule] = {}
        self._held: dict[str, dict[str, Tensor]] = {}

    def add(self, module: str, rule: Rule) -> None:
        self._rules[module] = rule

    def __contains__(self, module: str) -> bool:
        return module in self._rules

    def expand(self, module: str, dtype: torch.dtype) -> bool:
        """Dequantize a module, if it is quantized."""
        if scheme := self._checkpoint.stored(module):
            self.add(module, partial(expand, module, scheme, dtype))
        return scheme is not None

    def __call__(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """`weights` have their names on disk. A weight transfer may send a plain `weight`, which needs no rule."""
        for name, tensor in weights:
            module, suffix = split_name(name)
            is_plain = suffix == "weight" and tensor.dtype in PLAIN_DTYPES
            if module not in self._rules or is_plain or suffix in ("bias", *KV_SCALES):
                yield name, tensor
                continue
            stored, held = self._checkpoint.modules[module], self._held.setdefault(module, {})
            held[loaded_suffix(suffix, stored)] = tensor.clone()  # some loaders reuse their buffers
            if all(suffix in held or suffix in ("bias", *KV_SCALES) for suffix in stored):
                yield from self._rules[module](self._held.pop(module))

    def check_complete(self) -> None:
        """A module that is still held never reached its layer."""
        for module, held in self._held.items():
            missing = next(suffix for suffix in self._checkpoint.modules[module] if suffix not in held)
            raise plain_error(f"{module}.{missing} is missing; {NOT_LOADED}")
