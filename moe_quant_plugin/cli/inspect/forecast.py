"""What a load would do: each layer's kernel, and each rank's memory. It raises what the load would raise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from moe_quant_plugin.cli.inspect.dry_pack import Slice, dry_pack
from moe_quant_plugin.cli.inspect.experts import matrix_size, read_experts
from moe_quant_plugin.cli.inspect.model import GRANITE_STACKS, TESTED, Model, Split, leaf, split_of
from moe_quant_plugin.cli.inspect.weights import Weights
from moe_quant_plugin.formats.limits import check_routing
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.layers.online.order import Order
from moe_quant_plugin.layers.policy import EXPANDED, IN_ATTENTION, Policy, is_read_by_attention
from moe_quant_plugin.layers.summary import Summary
from moe_quant_plugin.loading.checkpoint import Checkpoint, common_scheme, is_quantized
from moe_quant_plugin.loading.dialects import mimo
from moe_quant_plugin.loading.errors import NotQuantized, Unsupported
from moe_quant_plugin.loading.lookup import Lookup
from moe_quant_plugin.loading.read_ahead import ReadAhead
from moe_quant_plugin.loading.scheme import INPUT_SCALES, Scheme
from moe_quant_plugin.loading.slices import Span, cuts_a_group, expert_share, is_refined_exactly
from moe_quant_plugin.plain_text import naming

if TYPE_CHECKING:
    from moe_quant_plugin.layers.online.request import Request


class Forecast:
    """What loading the checkpoint on `ranks` tensor-parallel cards would give.

    Attributes:
        weights: What each rank holds.
        unsupported: Why our kernels serve no layer at all, if so.
        loading_bytes: The largest layer that is quantized on load, in 16 bits. A rank holds that too, for a moment.
        caveats: Why the figures may be off.
        pieces: Each different share of a layer that a rank may pack, as its activation type and its one or two slices.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        policy: Policy,
        ranks: int,
        files: Sequence[Path] = (),
        *,
        expert_parallel: bool = False,
        request: "Request | None" = None,
    ) -> None:
        """`files` are the checkpoint's safetensors files, if they are at hand. A few values in them can matter.

        `request` is what `--quantization-config` says, if that is given.
        """
        is_plain = isinstance(checkpoint.unsupported, NotQuantized)
        self.unsupported = None if request and is_plain else checkpoint.unsupported
        self._request = None if self.unsupported else request
        self._read_ahead, self._has_files = ReadAhead(lambda: files), bool(files)
        self.dialect, self.policy, self.summary = checkpoint.dialect.name, policy, Summary(policy)
        self.caveats: list[str] = []
        self.loading_bytes = 0
        self.pieces: set[tuple[str, tuple[Slice, ...]]] = set()
        self._checkpoint, self.model = checkpoint, Model(checkpoint, ranks)
        self.weights, self._expert_parallel = Weights(self.model), expert_parallel
        self._dry_packed: dict[tuple, tuple[MatrixSpec, int]] = {}
        self.summary.selects_nothing = bool(self._request and self._request.names_weights)
        if request and self.unsupported:
            self._caveat("The sizes leave out --quantization-config, which vLLM applies to this checkpoint itself")
        self._walk()

    @property
    def packed_bytes(self) -> list[int]:
        """Of the plugin's matrices on each rank, without a pipeline."""
        return [rank.packed for rank in self.weights.by_stage(1)[0]]

    def _walk(self) -> None:
        checkpoint, model, lookup = self._checkpoint, self.model, Lookup(self._checkpoint)
        if self.policy.settings.fallback == "never":
            if self.unsupported or not checkpoint.unsupported:
                checkpoint.require_support()
            if self._request and (refusal := self._request.refusal):
                raise refusal
        model.check_ranks()
        if not checkpoint.unsupported or isinstance(checkpoint.unsupported, NotQuantized):
            model.check_modules()
        if model.type not in TESTED:
            self._caveat(f"The model type {model.type} is not a tested one, so its layers are inferred from names")
        in_experts = {name for layer in checkpoint.experts.values() for names in layer.values() for name in names}
        layers: dict[str, list[str]] = {}
        for module in filter(model.is_loaded, sorted(checkpoint.modules.keys() - in_experts)):
            layers.setdefault(model.layer_of(module), []).append(module)
        stacks = list(filter(self._is_plain_stack, layers))
        if self._expert_parallel and not (checkpoint.experts or stacks or model.experts):
            raise ValueError("this model has no experts, so vLLM refuses --enable-expert-parallel; leave it out")
        for layer, modules in layers.items():
            if layer in stacks:
                self._plain_stack(layer)
            else:
                self._linear(layer, modules)
        for layer in filter(model.is_loaded, sorted(checkpoint.experts)):
            self._experts(layer, lookup)
        if model.is_tied and (order := self._order("tied head", "lm_head")).quantizes:
            rows, columns = model.share("lm_head", model.number("vocab_size") or 0, model.hidden or 0)
            self._linear_on_load("lm_head", order, rows, columns)

    def _order(self, kind: str, layer: str) -> Order:
        order = self._request.order(kind, self.model.name_in_vllm(layer)) if self._request else Order()
        self.summary.selects_nothing &= not order.quantizes
        return order

    def _linear_on_load(self, layer: str, order: Order, rows: int, columns: int) -> None:
        """Each rank quantizes its own slice, so that begins at a group's edge."""
        self._on_load(layer, "linear", order, [1] * self.model.ranks, [((rows,), columns, False)])

    def _experts_on_load(
        self, layer: str, order: Order, counts: Sequence[int], hidden: int, width: int, *, gated: bool
    ) -> None:
        self._on_load(layer, "MoE", order, counts, [((width,) * (1 + gated), hidden, gated), ((hidden,), width, False)])

    def _on_load(
        self, layer: str, kind: str, order: Order, counts: Sequence[int], sizes: list[tuple[tuple[int, ...], int, bool]]
    ) -> None:
        """`sizes` has the parts' rows and the columns of each of a rank's matrices, and whether it is gated."""
        plain_bytes = self.policy.dtype.itemsize * sum(sum(parts) * columns for parts, columns, _ in sizes)
        self.loading_bytes = max(self.loading_bytes, max(counts) * plain_bytes)
        if order.form is None:
            with naming(layer):
                self.summary.add_vllm(layer, kind, (), self.policy.why_vllm((), order.refusal, lambda: True))
            self._add_experts(layer, counts, plain_bytes)
            return self._caveat("Layers that get a format which moe_quant lacks are counted at their 16-bit size")
        scheme = order.form.scheme
        slices = [Slice(scheme, parts, Span(0, columns, columns), gated=gated) for parts, columns, gated in sizes]
        policy = order.applied_to(self.policy)
        self._pack(layer, kind, [scheme] * len(slices), counts, lambda _: slices, lambda: True, policy, order.refusal)

    def _pack_stored(
        self,
        layer: str,
        kind: str,
        order: Order,
        schemes: Sequence[Scheme],
        counts: Sequence[int],
        slices: Callable[[int], list[Slice]],
        is_exact_in_vllm: Callable[[], bool],
    ) -> None:
        if order.quantizes:
            self._caveat("Layers that vLLM quantizes again are counted as they are stored")
        policy = order.applied_to(self.policy)
        self._pack(layer, kind, schemes, counts, slices, is_exact_in_vllm, policy, order.refusal_of_codes)

    def _caveat(self, text: str) -> None:
        if text not in self.caveats:
            self.caveats.append(text)

    def _leave_unsupported(self, layer: str, kind: str, modules: list[str], refusal: ValueError) -> None:
        """A layer whose tensors we cannot read is counted by their bytes, shared evenly among the ranks."""
        with naming(layer):
            self.summary.add_vllm(layer, kind, (), self.policy.why_vllm((), refusal, lambda: False))
        self.weights.add(layer, self._stored_bytes(modules) // self.model.ranks)

    def _stored_bytes(self, modules: list[str]) -> int:
        headers = (header for module in modules for header in self._checkpoint.modules[module].values())
        return sum(math.prod(shape) * getattr(dtype, "itemsize", 1) for dtype, shape in headers)

    def _has_scales_for_vllm(self, fused: list[list[str]], scheme: Scheme) -> bool:
        """vLLM needs any static input scale to be there, and keeps one scalar weight scale for a fused matrix."""
        suffixes = self._checkpoint.modules[fused[0][0]]
        if scheme.input_scale and not any(suffix.endswith(INPUT_SCALES) for suffix in suffixes):
            return False
        if not scheme.has_scalar_scale:
            return True
        if not self._has_files and any(len(modules) > 1 for modules in fused):
            self._caveat("Fused layers whose parts have unequal scales stay on our kernels, and only the files tell")
            return True
        return self._read_ahead.share_scales(fused, scheme, self._checkpoint)

    def _with_true_order(self, module: str, scheme: Scheme) -> Scheme:
        return replace(scheme, reordered=True) if self._read_ahead.is_reordered(module, scheme) else scheme

    def _is_plain_stack(self, layer: str) -> bool:
        tensors = self._checkpoint.modules.get(layer, {})
        is_stack = leaf(layer) in GRANITE_STACKS and "weight" in tensors and len(tensors["weight"].shape) == 3
        return is_stack and not is_quantized(tensors)

    def _plain_stack(self, module: str) -> None:
        """One of Granite's two stacks [experts, rows, columns]."""
        count, rows, columns = self._checkpoint.modules[module]["weight"].shape
        layer, is_second = module.removesuffix(leaf(module)) + "experts", leaf(module) == GRANITE_STACKS[1]
        counts, ways = self._expert_split(layer, count)
        order = self._order("MoE", layer)
        if is_second:
            width = self.model.divide(f"the width of {layer}", columns, ways)
            if order.quantizes:
                return self._experts_on_load(layer, order, counts, rows, width, gated=True)
            self.summary.add_vllm(layer, "MoE", (), None)
        if not order.quantizes:
            self._add_experts(layer, counts, self.policy.dtype.itemsize * rows * columns // ways)

    def _expert_split(self, layer: str, count: int) -> tuple[list[int], int]:
        """How many experts each rank has, and among how many ranks an expert's width is divided."""
        if self._expert_parallel:
            return self.model.local_experts(layer, count), 1
        return [count] * self.model.ranks, self.model.ranks

    def _add_experts(self, layer: str, counts: Sequence[int], size: int) -> None:
        """`size` bytes for each expert of each rank, in tensors that are not packed."""
        for rank, count in enumerate(counts):
            self.weights.add(layer, count * size, rank=rank)

    def _linear(self, layer: str, modules: list[str]) -> None:
        checkpoint, model, itemsize = self._checkpoint, self.model, self.policy.dtype.itemsize
        headers = [header for module in modules for header in checkpoint.modules[module].values()]
        is_foreign = model.type not in TESTED or leaf(layer) in GRANITE_STACKS
        if is_foreign and any(len(header.shape) > 2 for header in headers):
            self.weights.add(layer, self._stored_bytes(modules))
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
                self.weights.add(layer, itemsize * sum(math.prod(header.shape) for header in tensors.values()))
                continue
            model.check_size(module, *size)
            rows, columns = model.share(module, *size)
            parts.append(rows)
            all_rows, total = all_rows + size[0], size[1]
            self.weights.add(layer, itemsize * rows * ("bias" in tensors))
        if not parts:
            return
        if split is None and model.ranks > 1:
            self._caveat(f"Modules named {leaf(layer)} are counted whole on every rank")
        is_offered = not model.is_built_plain(layer) and "embed" not in leaf(layer)
        order = self._order("head" if leaf(layer) == "lm_head" else "linear", layer) if is_offered else Order()
        if leaf(layer) == "kv_b_proj" and (scheme or order.quantizes):  # MLA keeps a dequantized copy for decoding
            self.weights.add(layer, sum(parts) * columns * itemsize)
        if scheme is None and order.quantizes:
            return self._linear_on_load(layer, order, sum(parts), columns)
        if scheme is None or model.is_built_plain(layer) or is_read_by_attention(layer):
            stays_fp8 = scheme and is_read_by_attention(layer) and self.policy.may_quantize_activations
            self.weights.add(layer, sum(parts) * columns * (1 if stays_fp8 else itemsize))
            if scheme and stays_fp8:
                self.summary.add_vllm(layer, "linear", [scheme], IN_ATTENTION)
            elif scheme:
                self.summary.note(layer, EXPANDED)
            elif not layer.endswith("embed_tokens"):
                self.summary.add_vllm(layer, "linear", (), None)
            return
        if slabs := mimo.count_slabs(checkpoint.model, modules[0], scheme):
            scheme = replace(scheme, block_rows=1)

        def slices(rank: int) -> list[Slice]:
            return [Slice(scheme, tuple(parts), Span(rank * columns * (split is Split.COLUMNS), columns, total))]

        def is_exact_in_vllm() -> bool:
            splits = {"splits_rows": sum(parts) != all_rows, "splits_columns": columns != total}
            is_cut = slabs or cuts_a_group(scheme, parts, columns, **splits)
            return not is_cut and self._has_scales_for_vllm([modules], scheme)

        self._pack_stored(layer, "linear", order, [scheme], [1] * model.ranks, slices, is_exact_in_vllm)

    def _experts(self, layer: str, lookup: Lookup) -> None:
        model, itemsize = self.model, self.policy.dtype.itemsize
        modules = [module for names in self._checkpoint.experts[layer].values() for module in names]
        try:
            schemes, count, hidden, width, gated, first_projections = read_experts(model, lookup, layer)
        except Unsupported as refusal:
            return self._leave_unsupported(layer, "MoE", modules, refusal)
        counts, ways = self._expert_split(layer, count)
        even, gpt_oss = model.divide(f"the width of {layer}", width, ways), model.type == "gpt_oss"
        self._add_experts(layer, counts, itemsize * (2 * even + hidden) * gpt_oss)  # its biases
        order = self._order("MoE", layer)
        if schemes is None and order.quantizes:
            return self._experts_on_load(layer, order, counts, hidden, even, gated=gated)
        if schemes is None:
            self._add_experts(layer, counts, itemsize * (2 + gated) * hidden * even)
            self.summary.add_vllm(layer, "MoE", (), None)
            return

        top_k = model.number("num_experts_per_tok") or 1
        try:
            check_routing(count, top_k)
        except ValueError as limit:
            return self._leave_unsupported(layer, "MoE", modules, limit)
        w13, w2 = (self._with_true_order(first_projections[0][0], scheme) for scheme in schemes)

        def slices(rank: int) -> list[Slice]:
            share, staged = expert_share(w13, width, rank % ways, ways, gpt_oss=gpt_oss)
            first = Slice(w13, (staged.length,) * (1 + gated), Span(0, hidden, hidden), share.start, gated)
            return [first, Slice(w2, (hidden,), staged)]

        def is_exact_in_vllm() -> bool:
            is_split = ways > 1 and not gpt_oss
            is_cut = cuts_a_group(w13, [even] * (1 + gated), hidden, splits_rows=is_split, splits_columns=False)
            is_cut |= cuts_a_group(w2, [hidden], even, splits_rows=False, splits_columns=is_split)
            is_cut &= not is_refined_exactly(w13, hidden, even)
            return not is_cut and self._has_scales_for_vllm(first_projections, w13)

        self._pack_stored(layer, "MoE", order, [w13, w2], counts, slices, is_exact_in_vllm)

    def _pack(
        self,
        layer: str,
        kind: str,
        schemes: Sequence[Scheme],
        counts: Sequence[int],
        slices: Callable[[int], list[Slice]],
        is_exact_in_vllm: Callable[[], bool],
        policy: Policy,
        refusal: Unsupported | None,
    ) -> None:
        """A rank has its entry of `counts` of each of the matrices that `slices` gives for it."""
        layouts = []
        with naming(layer):
            reason = policy.why_vllm(schemes, refusal, is_exact_in_vllm)
            activations, _ = policy.activations(kind, schemes)
            for rank, count in enumerate(counts):
                pieces = tuple(slices(rank))
                if refusal is None:
                    self.pieces.add((activations, pieces))
                for piece in pieces:
                    key = piece, piece.scheme.scale_dtype, activations  # schemes compare without that dtype
                    if key not in self._dry_packed:
                        self._dry_packed[key] = dry_pack(piece, self.policy.dtype, activations)
                    layout, size = self._dry_packed[key]
                    self.weights.add(layer, count * size, rank=rank, packed=not reason)  # vLLM's is about as large
                    layouts.append(layout)
                    if piece.scheme.reordered and piece.columns.length < piece.columns.total:
                        self._caveat("The padding of slices in activation order is that of a random order")
        if reason:
            self.summary.add_vllm(layer, kind, schemes, reason)
        else:
            self.summary.add(layer, kind, schemes, layouts, policy)


def default_dtype(checkpoint: Checkpoint, supported: Sequence[torch.dtype]) -> torch.dtype:
    """vLLM's `--dtype auto`: the checkpoint's own if the card has it, else BF16 if it has that, else FP16."""
    config = Model(checkpoint, 1).config
    named = config.get("dtype") or config.get("torch_dtype")
    return torch.float16 if named == "float16" or torch.bfloat16 not in supported else torch.bfloat16
