"""One model's load: the engine's settings, who serves each layer, and the proof at the end that all were packed."""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm import envs
from vllm.logger import init_logger

from moe_quant_plugin import __version__
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.layers import compat, plain
from moe_quant_plugin.layers.features import conflicts
from moe_quant_plugin.layers.features.balancing import Balancer
from moe_quant_plugin.layers.policy import EXPANDED, Policy, current_arch
from moe_quant_plugin.layers.source import Source
from moe_quant_plugin.layers.summary import Summary
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.headers import PLAIN_DTYPES
from moe_quant_plugin.loading.lookup import Lookup
from moe_quant_plugin.loading.read_ahead import ReadAhead
from moe_quant_plugin.loading.rewrite import OFTEN_PLAIN_IN_VLLM, Rewriter, Weights, within_range, without_group_index
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.ops import PackedMatrix
from moe_quant_plugin.plain_text import plain_error
from moe_quant_plugin.settings import NAME, read_settings

_logger = init_logger(f"vllm.{NAME}")  # vLLM shows only the loggers under its own name
_MARK = f"-{NAME}_layouts_"

# The contexts of the model that a loader is building, by their checkpoint. A draft may use two.
building: ContextVar[dict[Source, "LoadContext"] | None] = ContextVar("building", default=None)


def create_model(build: Callable[[], nn.Module]) -> nn.Module:
    """Build a model and, if it uses our config, follow its load."""
    contexts: dict[Source, LoadContext] = {}
    token = building.set(contexts)
    try:
        model = build()
    finally:
        building.reset(token)
    for context in contexts.values():
        context.attach(model)
    return model


class Choice(NamedTuple):
    """Who serves a layer.

    Attributes:
        modules: The quantized modules on disk that it loads as they are.
        method: Ours, or None if the layer runs on vLLM's kernels.
        reason: Why it does, though it is quantized.
        policy: The layer's own, if `--quantization-config` may have changed the model's.
        is_on_load: The checkpoint has it plain, and it is quantized as it loads.
    """

    name: str
    kind: str
    modules: Sequence[str] = ()
    schemes: Sequence[Scheme] = ()
    method: Any = None
    reason: str | None = None
    policy: Policy | None = None
    is_on_load: bool = False


class LoadContext:
    def __init__(self, vllm_config: Any, lookup: Lookup, source: Source) -> None:
        arch, dtype = current_arch(vllm_config.device_config.device_type), vllm_config.model_config.dtype
        self.policy = Policy(arch, dtype, read_settings(vllm_config.additional_config), bool(envs.VLLM_BATCH_INVARIANT))
        conflicts.require_layerwise_reload(vllm_config)
        self.summary, self.balancer = Summary(self.policy), Balancer()
        files = partial(source.files, vllm_config.load_config) if lookup.checkpoint.modules else list
        self._check_download = partial(source.check_download, vllm_config.load_config)
        self.rewriter, self.read_ahead = Rewriter(lookup.checkpoint), ReadAhead(files)
        self.is_dummy = vllm_config.load_config.load_format == "dummy"
        offload = vllm_config.offload_config
        self.is_offloaded = bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)
        self._prefetches = bool(offload.prefetch.offload_group_size) and offload.offload_backend != "uva"
        self.has_adapters = vllm_config.lora_config is not None
        self.compilation = vllm_config.compilation_config
        self.fused: dict[str, list[str]] = {}
        self.expects_selection = self.has_selection = False  # of layers, by --quantization-config
        self._lookup = lookup
        self._suffixes = {suffix for module in lookup.checkpoint.modules.values() for suffix in module}
        self._chosen_cache_dir = self.compilation.cache_dir
        self._choices: weakref.WeakKeyDictionary[nn.Module, Choice] = weakref.WeakKeyDictionary()
        self._unpacked: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._mark, self._bytes, self._has_reported = "", 0, False

    def is_on_disk(self, suffix: str) -> bool:
        """Whether any tensor has this suffix. Without headers, any may."""
        return not self._suffixes or suffix in self._suffixes

    def check_reload(self) -> None:
        if self._prefetches:
            raise ValueError("vLLM would not update the host's copy of the weights; to reload, use --cpu-offload-gb")

    def chose(self, layer: nn.Module, choice: Choice) -> None:
        self._choices[layer] = choice._replace(method=choice.method and weakref.proxy(choice.method))
        if choice.method:
            self._unpacked[layer] = choice.name

    def has_left_codes_to_vllm(self, layer: nn.Module) -> bool:
        """Whether the checkpoint has the layer quantized, and its choice was for vLLM's method."""
        choice = self._choices.get(layer)
        return choice is not None and choice.reason is not None and not choice.is_on_load

    def options(self, layer: nn.Module) -> Options:
        """What to pack a layer of ours with."""
        choice = self._choices[layer]
        return (choice.policy or self.policy).options(choice.kind, choice.schemes)

    def attach(self, model: nn.Module) -> None:
        """All layers are built, and the model has done to them whatever it does."""
        self.read_ahead.close()
        kept = set(model.modules())
        for layer, choice in list(self._choices.items()):
            if layer not in kept:
                del self._choices[layer]
                if self._unpacked.pop(layer, None) is not None:
                    choice.method.is_dropped = True  # vLLM's stand-in for a missing stage may still call it
            elif choice.method and compat.is_dequantized_by_vllm(layer):
                choice.method.leave_to_vllm()
                self._choices[layer] = choice._replace(method=None, reason="the model dequantizes it")
                del self._unpacked[layer]
            elif choice.method:
                choice.method.after_construction(layer)
        self._dequantize_plain_modules(model)
        self._take_over_plain_layers(model)
        compat.filter_weights(model, self._rewrite)
        compat.after_loading(model, self._finish)

    def _take_over_plain_layers(self, model: nn.Module) -> None:
        """Under batch invariance, vLLM's GEMM for them is one that gives a token the same bits in any batch."""
        if self.policy.arch is None or self.policy.batch_invariant:
            return
        experts = {layer for layer, choice in self._choices.items() if choice.kind == "MoE" and choice.method}
        layers = dict(plain.routers_beside(model, experts))
        if not self.is_offloaded:  # our tiles may read weights several times, which is slow from the host's memory
            layers.update(plain.linear_layers(model, self.policy.arch))
        for name, layer in layers.items():
            if plain.take_over(layer):
                self.summary.note(name, plain.NOTE)
                self._key_compile_cache(name, ())  # its op is in the traced graph

    def _dequantize_plain_modules(self, model: nn.Module) -> None:
        """Models build some modules plain without asking, such as routers. Their scales would be dropped or refused."""
        lookup, taken = self._lookup, {module for choice in self._choices.values() for module in choice.modules}
        left = {name for name in lookup.quantized_dense() if name not in taken and name not in self.rewriter}
        found = {name for name in left if name.rpartition(".")[2] in OFTEN_PLAIN_IN_VLLM}
        for path, module in model.named_modules() if left - found else ():
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            is_matrix = weight is not None and weight.dim() == 2 and weight.dtype in PLAIN_DTYPES
            if is_matrix and compat.is_unquantized(getattr(module, "quant_method", None)):
                found.update(left.intersection(lookup.modules(path, self.fused)))
        for name in sorted(found):
            try:
                self.rewriter.expand(name, self.policy.dtype)
            except Unsupported:  # the model may know what to do with it
                continue
            self.summary.note(name, EXPANDED)

    def _rewrite(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        weights = within_range(self.rewriter(weights), self.policy.dtype)
        stored = (choice for choice in self._choices.values() if choice.kind != "embedding" and not choice.is_on_load)
        has_vllms_layers = any(choice.reason for choice in stored)
        return without_group_index(weights) if has_vllms_layers else weights

    def record(self, layer: nn.Module, notes: Sequence[str], *matrices: PackedMatrix) -> None:
        """A layer of ours has been packed for the first time."""
        choice = self._choices[layer]
        self._key_compile_cache(choice.name, matrices)
        layouts = [matrix.layout for matrix in matrices]
        self.summary.add(choice.name, choice.kind, choice.schemes, layouts, choice.policy)
        for note in notes:
            self.summary.note(choice.name, note)
        self._bytes += sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors().values())
        del self._unpacked[layer]
        if not self._unpacked:
            self._report()

    def _finish(self) -> None:
        self._check_download()
        self.rewriter.check_complete()
        for name in self._unpacked.values():
            raise plain_error(
                f"{name} was never packed, since the model took its weights past our method; "
                f"serve this model without --quantization {NAME}"
            )
        self._report()

    def _report(self) -> None:
        if self._has_reported:
            return
        self._has_reported = True
        self.summary.selects_nothing = self.expects_selection and not self.has_selection
        for choice in self._choices.values():
            if not choice.method:
                self.summary.add_vllm(choice.name, choice.kind, choice.schemes, choice.reason)
        heading = (
            f"{NAME}: {self._lookup.checkpoint.dialect.name} checkpoint on {self.policy.card}, "
            f"{self.policy.dtype_name} activations, {self._bytes / 2**20:,.1f} MiB of packed weights on this rank"
        )
        settings = f"Version {__version__}, with {self.policy.settings_in_words}"
        _logger.info("%s", "\n  ".join([heading, settings, *self.summary.lines()]))

    def _key_compile_cache(self, layer: str, matrices: tuple[PackedMatrix, ...]) -> None:
        """A traced graph holds each layout as a constant, and layouts depend on the weights, which vLLM does not hash.

        It does hash the list of enabled and disabled custom ops, when it first runs the model, and every copy of its
        config shares that list. So we disable an op that does not exist, named after all layouts so far.
        """
        facts = [self._mark, layer, [(matrix.layout.key, list(matrix.tensors())) for matrix in matrices]]
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        custom_ops = self.compilation.custom_ops
        custom_ops[:] = [*(op for op in custom_ops if op != self._mark), _MARK + digest]
        self._mark = _MARK + digest
        if self._chosen_cache_dir:  # vLLM uses a folder that the user chose with no hash at all
            self.compilation.cache_dir = os.path.join(self._chosen_cache_dir, f"{NAME}_{digest}")
