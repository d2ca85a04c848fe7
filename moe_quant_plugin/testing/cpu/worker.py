"""vLLM's CPU worker, with plain torch in place of the compiled library."""

import importlib
from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from moe_quant_plugin.testing.cpu import attention, batch, experts, quantizers, sampling


def _keeps_cache_dtype(name: str | None) -> bool:
    return not name or name in attention.CACHE_DTYPES


class TorchWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Importing the CPU worker patches torch, which has to come before these.
        from vllm import _cpu_ops
        from vllm.model_executor.layers import utils
        from vllm.model_executor.layers.fused_moe.experts import cpu_moe
        from vllm.v1.attention.backends import cpu_attn

        for target, module in ((_cpu_ops, attention), (_cpu_ops, batch), (_cpu_ops, sampling), (cpu_moe, experts)):
            for name in module.__all__:
                setattr(target, name, getattr(module, name))
        for owner, name, answer in (
            (torch.ops._C, "init_cpu_memory_env", lambda nodes: None),
            (utils, "check_cpu_sgl_kernel", lambda *shape: False),
            # Plain torch keeps an FP8 cache on any processor.
            (cpu_attn, "_get_attn_isa", lambda *args, **kwargs: "vec"),
            (cpu_attn.CPUAttentionBackend, "supports_kv_cache_dtype", _keeps_cache_dtype),
        ):
            setattr(owner, name, answer)
        for path, stand_in in quantizers.STAND_INS.items():
            module_name, _, name = path.rpartition(".")
            setattr(importlib.import_module(module_name), name, stand_in)
        super().__init__(*args, **kwargs)
