"""What a load would do: each layer's kernel, and each rank's memory. It raises what the load would raise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from moe_quant_plugin.cli.inspect.experts import matrix_size, read_experts
from moe_quant_plugin.cli.inspect.model import TESTED, Model, Split, leaf, split_of
from moe_quant_plugin.cli.inspect.rehearsal import Slice, rehearse
from moe_quant_plugin.formats.limits import check_routing
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.layers.parameters import naming
from moe_quant_plugin.layers.policy import EXPANDED, IN_ATTENTION, Policy, is_read_by_attention
from moe_quant_plugin.layers.slices import expert_share
from moe_quant_plugin.layers.summary import Summary
from moe_quant_plugin.loading.checkpoint import Checkpoint, common_scheme
from moe_quant_plugin.loading.dialects import mimo
from moe_quant_plugin.loading.lookup import Lookup
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.loading.staging import Span


class Forecast:
    """What loading the checkpoint on `ranks` tensor-parallel cards would give.

    Attributes:
        packed_bytes: Of the plugin's matrices, on each rank.
        other_bytes: Of all other weights, which is the same on every rank.
        plain: The names of the layers that are not quantized, and so run on vLLM's kernels, by kind.
        caveats: Why the figures may be off.
        pieces: Each different share of a layer that a rank packs, as its activation type and its one or two slices.
    """

    def __init__(self, checkpoint: Checkpoint, policy: Policy, ranks: int) -> None:
        self.dialect, self.policy, self.summary = checkpoint.dialect.name, policy, Summary(policy)
        self.packed_bytes, self.other_bytes = [0] * ranks, 0
        self.plain: dict[str, list[str]] = {}
        self.caveats: list[str] = []
        self.pieces: set[tuple[str, tuple[Slice, ...]]] = set()
        self._checkpoint, self._model = checkpoint, Model(checkpoint, ranks)
        self._rehearsed: dict[tuple, tuple[MatrixSpec, int]] = {}
        self._walk()

    def _walk(self) -> None:
        checkpoint, model, lookup = self._checkpoint, self._model, Lookup(self._checkpoint)
        model.check_ranks()
        model.check_modules()
        if model.type not in TESTED:
            self._caveat(f"The model type {model.type} is not a tested one, so its layers are inferred from names")
        in_experts = {name for layer in checkpoint.experts.values() for names in layer.values() for name in names}
        layers: dict[str, list[str]] = {}
        for module in filter(model.is_loaded, sorted(checkpoint.modules.keys() - in_experts)):
            layers.setdefault(model.layer_of(module), []).append(module)
        for layer, modules in layers.items():
            self._linear(layer, modules)
        for layer in filter(model.is_loaded, sorted(checkpoint.experts)):
            self._experts(layer, lookup)

    def _caveat(self, text: str) -> None:
        if text not in self.caveats:
            self.caveats.append(text)

    def _linear(self, layer: str, modules: list[str]) -> None:
        checkpoint, model, itemsize = self._checkpoint, self._model, self.policy.dtype.itemsize
        headers = [header for module in modules for header in checkpoint.modules[module].values()]
        if model.type not in TESTED and any(len(header.shape) > 2 for header in headers):
            self.other_bytes += sum(math.prod(shape) * getattr(dtype, "itemsize", 1) for dtype, shape in headers)
            self._caveat(f"Modules named {leaf(layer)} are no matrices, and are counted as stored, with no check")
            return
        scheme = common_scheme(layer, {module: checkpoint.stored(module) for module in modules})
        parts, split = [], split_of(modules[0])
        for module in modules:
            tensors = checkpoint.modules[module]
            if (size := matrix_size(tensors, scheme)) is None:
                self.other_bytes += itemsize * sum(math.prod(header.shape) for header in tensors.values())
                continue
            model.check_size(module, *size)
            rows, columns = model.share(module, *size)
            parts.append(rows)
            total = size[1]
            self.other_bytes += itemsize * rows * ("bias" in tensors)
        if not parts:
            return
        if split is None and model.ranks > 1:
            self._caveat(f"Modules named {leaf(layer)} are counted whole on every rank")
        if scheme is None or model.is_built_plain(layer) or is_read_by_attention(layer):
            stays_fp8 = scheme and is_read_by_attention(layer) and self.policy.settings.activations != "16bit"
            self.other_bytes += sum(parts) * columns * (1 if stays_fp8 else itemsize)
            if scheme:
                self.summary.note(layer, IN_ATTENTION if stays_fp8 else EXPANDED)
            elif not layer.endswith("embed_tokens"):
                self.plain.setdefault("linear", []).append(layer)
            return
        if leaf(layer) == "kv_b_proj":  # MLA keeps a dequantized copy for decoding
            self.other_bytes += sum(parts) * columns * itemsize
        if mimo.count_slabs(checkpoint.model, modules[0], scheme):
            scheme = replace(scheme, block_rows=1)

        def slices(rank: int) -> list[Slice]:
            return [Slice(scheme, tuple(parts), Span(rank * columns * (split is Split.COLUMNS), columns, total))]

        self._pack(layer, "linear", [scheme], 1, slices)

    def _experts(self, layer: str, lookup: Lookup) -> None:
        model, itemsize = self._model, self.policy.dtype.itemsize
        schemes, count, hidden, width, gated = read_experts(model, lookup, layer)
        even, gpt_oss = model.divide(f"the width of {layer}", width), model.type == "gpt_oss"
        self.other_bytes += itemsize * count * (2 * even + hidden) * gpt_oss  # its biases
        if schemes is None:
            self.other_bytes += itemsize * count * (2 + gated) * hidden * even
            self.plain.setdefault("MoE", []).append(layer)
            return

        with naming(layer):
            check_routing(count, model.number("num_experts_per_tok") or 1)

        def slices(rank: int) -> list[Slice]:
            share, staged = expert_share(schemes[0], width, rank, model.ranks, gpt_oss=gpt_oss)
            first = Slice(schemes[0], (staged.length,) * (1 + gated), Span(0, hidden, hidden), share.start, gated)
            return [first, Slice(schemes[1], (hidden,), staged)]

        self._pack(layer, "MoE", schemes, count, slices)

    def _pack(
        self, layer: str, kind: str, schemes: Sequence[Scheme], count: int, slices: Callable[[int], list[Slice]]
    ) -> None:
        """A layer has `count` of each of the matrices that `slices` gives for a rank."""
        layouts = []
        with naming(layer):
            self.policy.admit(*schemes)
            activations, _ = self.policy.activations(kind, schemes)
            for rank in range(self._model.ranks):
                pieces = tuple(slices(rank))
                self.pieces.add((activations, pieces))
                for piece in pieces:
                    key = piece, piece.scheme.scale_dtype, activations  # schemes compare without that dtype
                    if key not in self._rehearsed:
                        self._rehearsed[key] = rehearse(piece, self.policy.dtype, activations)
                    layout, size = self._rehearsed[key]
                    self.packed_bytes[rank] += count * size
                    layouts.append(layout)
                    if piece.scheme.reordered and piece.columns.length < piece.columns.total:
                        self._caveat("The padding of slices in activation order is that of a random order")
        self.summary.add(layer, kind, schemes, layouts)


def default_dtype(checkpoint: Checkpoint, supported: Sequence[torch.dtype]) -> torch.dtype:
    """vLLM's `--dtype auto`: the checkpoint's own if the card has it, else BF16 if it has that, else FP16."""
    config = Model(checkpoint, 1).config
    named = config.get("dtype") or config.get("torch_dtype")
    return torch.float16 if named == "float16" or torch.bfloat16 not in supported else torch.bfloat16
