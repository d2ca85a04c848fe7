"""What a load would do: each layer's kernel, and each rank's memory. It raises what the load would raise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from moe_quant_plugin.cli.inspect.dry_pack import Slice, dry_pack
from moe_quant_plugin.cli.inspect.experts import matrix_size, read_experts
from moe_quant_plugin.cli.inspect.model import TESTED, Model, Split, leaf, split_of
from moe_quant_plugin.formats.limits import check_routing
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.layers.policy import EXPANDED, IN_ATTENTION, Policy, is_read_by_attention
from moe_quant_plugin.layers.summary import Summary
from moe_quant_plugin.loading.checkpoint import Checkpoint, common_scheme
from moe_quant_plugin.loading.dialects import mimo
from moe_quant_plugin.loading.errors import NotQuantized, Unsupported
from moe_quant_plugin.loading.lookup import Lookup
from moe_quant_plugin.loading.read_ahead import ReadAhead
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.loading.slices import Span, cuts_a_group, expert_share, is_refined_exactly
from moe_quant_plugin.plain_text import naming


class Forecast:
    """What loading the checkpoint on `ranks` tensor-parallel cards would give.

    Attributes:
        packed_bytes: Of the plugin's matrices, on each rank.
        other_bytes: Of all other weights, which is the same on every rank.
        caveats: Why the figures may be off.
        pieces: Each different share of a layer that a rank may pack, as its activation type and its one or two slices.
    """

    def __init__(self, checkpoint: Checkpoint, policy: Policy, ranks: int, files: Sequence[Path] = ()) -> None:
        """`files` are the checkpoint's safetensors files, if they are at hand. A few values in them can matter."""
        self._read_ahead, self._has_files = ReadAhead(lambda: files), bool(files)
        self.dialect, self.policy, self.summary = checkpoint.dialect.name, policy, Summary(policy)
        self.packed_bytes, self.other_bytes = [0] * ranks, 0
        self.caveats: list[str] = []
        self.pieces: set[tuple[str, tuple[Slice, ...]]] = set()
        self._checkpoint, self._model = checkpoint, Model(checkpoint, ranks)
        self._dry_packed: dict[tuple, tuple[MatrixSpec, int]] = {}
        self._walk()

    def _walk(self) -> None:
        checkpoint, model, lookup = self._checkpoint, self._model, Lookup(self._checkpoint)
        if self.policy.settings.fallback == "never":
            checkpoint.require_support()
        model.check_ranks()
        if not checkpoint.unsupported or isinstance(checkpoint.unsupported, NotQuantized):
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

    def _leave_unsupported(self, layer: str, kind: str, modules: list[str], refusal: ValueError) -> None:
        """A layer whose tensors we cannot read is counted by their bytes, shared evenly among the ranks."""
        with naming(layer):
            self.summary.add_vllm(layer, kind, (), self.policy.why_vllm((), refusal, lambda: False))
        self.other_bytes += self._stored_bytes(modules) // self._model.ranks

    def _stored_bytes(self, modules: list[str]) -> int:
        headers = (header for module in modules for header in self._checkpoint.modules[module].values())
        return sum(math.prod(shape) * getattr(dtype, "itemsize", 1) for dtype, shape in headers)

    def _shares_scales(self, fused: list[list[str]], scheme: Scheme) -> bool:
        if not scheme.has_scalar_scale:
            return True
        if not self._has_files and any(len(modules) > 1 for modules in fused):
            self._caveat("Fused layers whose parts have unequal scales stay on our kernels, and only the files tell")
            return True
        return self._read_ahead.share_scales(fused, scheme, self._checkpoint)

    def _with_true_order(self, module: str, scheme: Scheme) -> Scheme:
        return replace(scheme, reordered=True) if self._read_ahead.is_reordered(module, scheme) else scheme

    def _linear(self, layer: str, modules: list[str]) -> None:
        checkpoint, model, itemsize = self._checkpoint, self._model, self.policy.dtype.itemsize
        headers = [header for module in modules for header in checkpoint.modules[module].values()]
        if model.type not in TESTED and any(len(header.shape) > 2 for header in headers):
            self.other_bytes += self._stored_bytes(modules)
            self._caveat(f"Modules named {leaf(layer)} are no matrices, and are counted as stored, with no check")
            return
        try:
            scheme = common_scheme(layer, {module: checkpoint.stored(module) for module in modules})
        except Unsupported as refusal:
            return self._leave_unsupported(layer, "linear", modules, refusal)
        scheme = scheme and self._with_true_order(modules[0], scheme)
        parts, all_rows, split = [], 0, split_of(modules[0])
        for module in modules:
            tensors = checkpoint.modules[module]
            if (size := matrix_size(tensors, scheme)) is None:
                self.other_bytes += itemsize * sum(math.prod(header.shape) for header in tensors.values())
                continue
            model.check_size(module, *size)
            rows, columns = model.share(module, *size)
            parts.append(rows)
            all_rows, total = all_rows + size[0], size[1]
            self.other_bytes += itemsize * rows * ("bias" in tensors)
        if not parts:
            return
        if split is None and model.ranks > 1:
            self._caveat(f"Modules named {leaf(layer)} are counted whole on every rank")
        if scheme is None or model.is_built_plain(layer) or is_read_by_attention(layer):
            stays_fp8 = scheme and is_read_by_attention(layer) and self.policy.may_quantize_activations
            self.other_bytes += sum(parts) * columns * (1 if stays_fp8 else itemsize)
            if scheme and stays_fp8:
                self.summary.add_vllm(layer, "linear", [scheme], IN_ATTENTION)
            elif scheme:
                self.summary.note(layer, EXPANDED)
            elif not layer.endswith("embed_tokens"):
                self.summary.add_vllm(layer, "linear", (), None)
            return
        if leaf(layer) == "kv_b_proj":  # MLA keeps a dequantized copy for decoding
            self.other_bytes += sum(parts) * columns * itemsize
        if slabs := mimo.count_slabs(checkpoint.model, modules[0], scheme):
            scheme = replace(scheme, block_rows=1)

        def slices(rank: int) -> list[Slice]:
            return [Slice(scheme, tuple(parts), Span(rank * columns * (split is Split.COLUMNS), columns, total))]

        def is_exact_in_vllm() -> bool:
            splits = {"splits_rows": sum(parts) != all_rows, "splits_columns": columns != total}
            return not (slabs or cuts_a_group(scheme, parts, columns, **splits)) and self._shares_scales(
                [modules], scheme
            )

        self._pack(layer, "linear", [scheme], 1, slices, is_exact_in_vllm)

    def _experts(self, layer: str, lookup: Lookup) -> None:
        model, itemsize = self._model, self.policy.dtype.itemsize
        modules = [module for names in self._checkpoint.experts[layer].values() for module in names]
        try:
            schemes, count, hidden, width, gated, first_projections = read_experts(model, lookup, layer)
        except Unsupported as refusal:
            return self._leave_unsupported(layer, "MoE", modules, refusal)
        even, gpt_oss = model.divide(f"the width of {layer}", width), model.type == "gpt_oss"
        self.other_bytes += itemsize * count * (2 * even + hidden) * gpt_oss  # its biases
        if schemes is None:
            self.other_bytes += itemsize * count * (2 + gated) * hidden * even
            self.summary.add_vllm(layer, "MoE", (), None)
            return

        top_k = model.number("num_experts_per_tok") or 1
        try:
            check_routing(count, top_k)
        except ValueError as limit:
            return self._leave_unsupported(layer, "MoE", modules, limit)
        w13, w2 = (self._with_true_order(first_projections[0][0], scheme) for scheme in schemes)

        def slices(rank: int) -> list[Slice]:
            share, staged = expert_share(w13, width, rank, model.ranks, gpt_oss=gpt_oss)
            first = Slice(w13, (staged.length,) * (1 + gated), Span(0, hidden, hidden), share.start, gated)
            return [first, Slice(w2, (hidden,), staged)]

        def is_exact_in_vllm() -> bool:
            is_split = model.ranks > 1 and not gpt_oss
            is_cut = cuts_a_group(w13, [even] * (1 + gated), hidden, splits_rows=is_split, splits_columns=False)
            is_cut |= cuts_a_group(w2, [hidden], even, splits_rows=False, splits_columns=is_split)
            return (not is_cut or is_refined_exactly(w13, hidden, even)) and self._shares_scales(first_projections, w13)

        self._pack(layer, "MoE", [w13, w2], count, slices, is_exact_in_vllm)

    def _pack(
        self,
        layer: str,
        kind: str,
        schemes: Sequence[Scheme],
        count: int,
        slices: Callable[[int], list[Slice]],
        is_exact_in_vllm: Callable[[], bool],
    ) -> None:
        """A layer has `count` of each of the matrices that `slices` gives for a rank."""
        layouts = []
        with naming(layer):
            reason = self.policy.why_vllm(schemes, None, is_exact_in_vllm)
            activations, _ = self.policy.activations(kind, schemes)
            for rank in range(self._model.ranks):
                pieces = tuple(slices(rank))
                self.pieces.add((activations, pieces))
                for piece in pieces:
                    key = piece, piece.scheme.scale_dtype, activations  # schemes compare without that dtype
                    if key not in self._dry_packed:
                        self._dry_packed[key] = dry_pack(piece, self.policy.dtype, activations)
                    layout, size = self._dry_packed[key]
                    if not reason:
                        self.packed_bytes[rank] += count * size
                    elif not rank:  # vLLM's form is about as large as ours
                        self.other_bytes += count * size
                    layouts.append(layout)
                    if piece.scheme.reordered and piece.columns.length < piece.columns.total:
                        self._caveat("The padding of slices in activation order is that of a random order")
        if reason:
            self.summary.add_vllm(layer, kind, schemes, reason)
        else:
            self.summary.add(layer, kind, schemes, layouts)


def default_dtype(checkpoint: Checkpoint, supported: Sequence[torch.dtype]) -> torch.dtype:
    """vLLM's `--dtype auto`: the checkpoint's own if the card has it, else BF16 if it has that, else FP16."""
    config = Model(checkpoint, 1).config
    named = config.get("dtype") or config.get("torch_dtype")
    return torch.float16 if named == "float16" or torch.bfloat16 not in supported else torch.bfloat16
