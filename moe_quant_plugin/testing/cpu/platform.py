"""vLLM's CPU platform, steered away from everything that needs its compiled library."""

import os
from typing import TYPE_CHECKING
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_KV_CACHE_BYTES = 1 << 30


class TorchPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import. vLLM calls some on any processor that has these instructions, so hide those."""
        for question in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
            setattr(torch.cpu, question, lambda: False)

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True  # The other runner needs Triton for CPUs.

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "moe_quant_plugin.testing.cpu.adapters.TorchPunica"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "moe_quant_plugin.testing.cpu.collectives.TorchCommunicator"

    @classmethod
    def check_and_update_config(cls, config: "VllmConfig") -> None:
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "moe_quant_plugin.testing.cpu.worker.TorchWorker"
        if config.cache_config.kv_cache_memory_bytes is None:  # vLLM would take nearly all of the machine's memory.
            config.cache_config.kv_cache_memory_bytes = _KV_CACHE_BYTES
        if config.model_config is not None and config.model_config.use_mla:
            config.attention_config.backend = AttentionBackendEnum.CPU_MLA

        # vLLM insists on Triton on x86, and on spawning so that it can bind threads. We use neither.
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD")
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(config)
        if start_method:
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method
