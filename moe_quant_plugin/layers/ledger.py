"""What one load has packed, for the start-up summary and for the key of vLLM's compile cache."""

import hashlib
import os
import weakref
from collections.abc import Sequence
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from moe_quant_plugin.layers.balancing import Balancer
from moe_quant_plugin.layers.policy import Policy, current_arch
from moe_quant_plugin.layers.summary import Summary
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.scheme import Role, Scheme
from moe_quant_plugin.ops import PackedMatrix
from moe_quant_plugin.settings import NAME, read_settings

_logger = init_logger(f"vllm.{NAME}")  # vLLM shows only the loggers under its own name
_MARK = f"-{NAME}_layouts_"


class Ledger:
    def __init__(self, vllm_config: Any, checkpoint: Checkpoint) -> None:
        arch = current_arch(vllm_config.device_config.device_type)
        settings = read_settings(vllm_config.additional_config)
        self.policy = Policy(arch, vllm_config.model_config.dtype, settings, bool(envs.VLLM_BATCH_INVARIANT))
        self.summary = Summary(self.policy)
        self.is_dummy = vllm_config.load_config.load_format == "dummy"
        offload = vllm_config.offload_config
        self.is_offloaded = bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)
        self._prefetches = bool(offload.prefetch.offload_group_size) and offload.offload_backend != "uva"
        self.has_adapters = vllm_config.lora_config is not None
        self.balancer = Balancer()
        self._suffixes = {suffix for module in checkpoint.modules.values() for suffix in module}
        self._dialect, self._compilation = checkpoint.dialect.name, vllm_config.compilation_config
        self._chosen_cache_dir = self._compilation.cache_dir
        self._mark = ""
        self._pending: weakref.WeakSet = weakref.WeakSet()
        self._bytes = 0

    def expect(self, method: object) -> None:
        self._pending.add(method)

    def may_come(self, suffix: str, role: Role | None) -> bool:
        """Whether to expect such a tensor, as far as the checkpoint's headers tell."""
        return role not in (None, Role.INPUT_SCALE) or not self._suffixes or suffix in self._suffixes

    def router_of(self, layer: str) -> Any:
        """vLLM keeps it in the experts' runner, which it files under their name."""
        return getattr(self._compilation.static_forward_context.get(layer), "router", None)

    def check_reload(self) -> None:
        if self._prefetches:
            raise ValueError("vLLM would not update the host's copy of the weights; to reload, use --cpu-offload-gb")

    def record(self, method: object, layer: str, kind: str, schemes: Sequence[Scheme], *matrices: PackedMatrix) -> None:
        self._key_compile_cache(layer, matrices)
        self.summary.add(layer, kind, schemes, [matrix.layout for matrix in matrices])
        self._bytes += sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors().values())
        self._pending.discard(method)
        if not self._pending:
            heading = (
                f"{NAME}: {self._dialect} checkpoint on {self.policy.card}, {matrices[0].layout.format.dtype_name} "
                f"activations, {self._bytes / 2**20:,.1f} MiB of packed weights on this rank"
            )
            _logger.info("%s", "\n  ".join([heading, *self.summary.lines()]))

    def _key_compile_cache(self, layer: str, matrices: tuple[PackedMatrix, ...]) -> None:
        """A traced graph holds each layout as a constant, and layouts depend on the weights, which vLLM does not hash.

        It does hash the list of enabled and disabled custom ops, when it first runs the model, and every copy of its
        config shares that list. So we disable an op that does not exist, named after all layouts so far.
        """
        facts = [self._mark, layer, [(matrix.layout.key, list(matrix.tensors())) for matrix in matrices]]
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        custom_ops = self._compilation.custom_ops
        custom_ops[:] = [*(op for op in custom_ops if op != self._mark), _MARK + digest]
        self._mark = _MARK + digest
        if self._chosen_cache_dir:  # vLLM uses a folder that the user chose with no hash at all
            self._compilation.cache_dir = os.path.join(self._chosen_cache_dir, f"{NAME}_{digest}")
