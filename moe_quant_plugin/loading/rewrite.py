"""Changes to the stream of tensors, for the few modules that no layer of ours can take as they are stored."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from moe_quant_plugin.layers.parameters import naming
from moe_quant_plugin.loading.checkpoint import ROUTERS, Checkpoint, loaded_suffix
from moe_quant_plugin.loading.headers import DAMAGED, PLAIN_DTYPES, split_name
from moe_quant_plugin.loading.scheme import KV_SCALES, Scheme
from moe_quant_plugin.loading.staging import Span, Staging
from moe_quant_plugin.plain_text import plain_error

Weights = Iterable[tuple[str, Tensor]]
Rule = Callable[[dict[str, Tensor]], Weights]  # from a module's tensors, by suffix, to what vLLM should see

OFTEN_PLAIN_IN_VLLM = (*ROUTERS, "embed_tokens", "lm_head")
_ROWS_AT_ONCE = 4096


def expand(module: str, scheme: Scheme, dtype: torch.dtype, tensors: dict[str, Tensor]) -> Weights:
    """The module as one plain `weight`."""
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

    def expand(self, module: str, dtype: torch.dtype) -> bool:
        """Dequantize a module, if it is quantized."""
        if scheme := self._checkpoint.stored(module):
            self.add(module, partial(expand, module, scheme, dtype))
        return scheme is not None

    def expand_unserved(self, served: set[str], dtype: torch.dtype) -> list[str]:
        """Most models build their routers and embedding plain without asking, and would drop the scales."""
        unserved = (name for name in self._checkpoint.modules if name not in served and name not in self._rules)
        return [
            name for name in unserved if name.rpartition(".")[2] in OFTEN_PLAIN_IN_VLLM and self.expand(name, dtype)
        ]

    def __call__(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            module, suffix = split_name(name)
            # A nested loader shows us our own results again.
            is_result = suffix == "weight" and tensor.dtype in PLAIN_DTYPES
            if module not in self._rules or is_result or suffix in ("bias", *KV_SCALES):
                yield name, tensor
                continue
            stored, held = self._checkpoint.modules[module], self._held.setdefault(module, {})
            held[loaded_suffix(suffix, stored)] = tensor.clone()  # some loaders reuse their buffers
            if all(suffix in held or suffix in ("bias", *KV_SCALES) for suffix in stored):
                yield from self._rules[module](self._held.pop(module))
