"""The vLLM features that need vLLM's own kernels, and for which layers."""

import os
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform

from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.settings import NAME

_logger = init_logger(f"vllm.{NAME}")  # vLLM shows only the loggers under its own name
PROCESSED_WEIGHTS = ("sharded_state", "runai_streamer_sharded", "tensorizer", "ipc_cache", "modelexpress")
# These write parts of parameters, and so need them laid out as in the checkpoint.
_PARTIAL_TRANSFERS = ("sparse_nccl", "sparse_disk", "sharded_rdt", "nccl_m2n")
# These only move tokens. The others belong to kernels of their own.
_EXCHANGES = (
    "allgather_reducescatter",
    "alltoall_batched",
    "deepep_high_throughput",
    "deepep_low_latency",
    "deepep_v2",
    "flashinfer_all2allv",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
    "mooncake_ep",
    "nixl_ep",
)


class Conflict(Unsupported):
    def __str__(self) -> str:
        return f'{self.reason}; turn that off, or serve with "fallback": "auto" or without --quantization {NAME}'


def _conflict(features: dict[str, Any]) -> Conflict | None:
    used = [name for name, is_used in features.items() if is_used]
    return Conflict(", or ".join(used)) if used else None


def of_all_layers(config: Any, model_config: Any) -> Conflict | None:
    load_format, transfer = config.load_config.load_format, getattr(config.weight_transfer_config, "backend", None)
    device = config.device_config.device_type
    return _conflict(
        {
            "elastic expert parallelism (--enable-elastic-ep)": config.parallel_config.enable_elastic_ep,
            f"the {transfer} back end of --weight-transfer-config (nccl and ipc work)": transfer in _PARTIAL_TRANSFERS,
            "direct weight reload (VLLM_RELOAD_MODE=layerwise works)": envs.VLLM_RELOAD_MODE == "direct",
            "vLLM's specialized decode kernels (--monokernel)": config.kernel_config.monokernel,
            f"--load-format {load_format}": load_format in PROCESSED_WEIGHTS,
            "--dtype float32": model_config.dtype == torch.float32,
            "accelerators other than NVIDIA's": current_platform.is_rocm() or device not in ("cuda", "cpu"),
        }
    )


def of_linear_layers(config: Any) -> Conflict | None:
    backend, by_scheme = config.kernel_config.linear_backend, config.kernel_config.linear_backend_per_quant or {}
    return _conflict(
        {
            f"a choice of vLLM's linear kernels (--linear-backend {backend})": backend != "auto",
            "a choice of vLLM's linear kernels (linear_backend_per_quant)": set(by_scheme.values()) - {"auto"},
        }
    )


def of_experts(config: Any, moe: Any = None) -> Conflict | None:
    """`moe` is the FusedMoEConfig of a layer, which may be a draft's. Without it the engine's settings answer."""
    parallel, backend = config.parallel_config, config.kernel_config.moe_backend
    exchange, is_exchanged = parallel.all2all_backend, parallel.enable_expert_parallel and parallel.use_all2all
    if moe is not None:
        exchange, is_exchanged = moe.moe_parallel_config.all2all_backend, moe.moe_parallel_config.use_all2all_kernels
    draft = getattr(moe, "moe_backend", backend)
    return _conflict(
        {
            "dual batch overlap (--enable-dbo)": parallel.enable_dbo,
            f"a choice of vLLM's MoE kernels (--moe-backend {backend})": backend != "auto",
            f"moe_backend {draft} for a quantized draft (--speculative-config)": draft not in ("auto", backend),
            f"--all2all-backend {exchange}": (is_exchanged or exchange == "passthrough") and exchange not in _EXCHANGES,
        }
    )


def of_quantizing_on_load(config: Any) -> Conflict | None:
    """vLLM's offloaders move weights as a layer is built, and these have no memory by then."""
    offload = config.offload_config
    return _conflict(
        {
            "quantizing on load with --cpu-offload-gb": offload.uva.cpu_offload_gb,
            "quantizing on load with --offload-group-size": offload.prefetch.offload_group_size,
        }
    )


def require_layerwise_reload(config: Any) -> None:
    """The direct mode writes new weights over the packed ones. For weight transfers vLLM would choose it unasked."""
    if config.weight_transfer_config is None or envs.VLLM_RELOAD_MODE != "auto":
        return
    os.environ["VLLM_RELOAD_MODE"] = "layerwise"
    _logger.info("%s sets VLLM_RELOAD_MODE=layerwise, since it repacks the weights that it is sent", NAME)
    if envs.VLLM_RELOAD_MODE == "auto":  # vLLM reads its variables afresh only until an engine has started here
        raise ValueError(f"{NAME} does not support direct weight reload; set VLLM_RELOAD_MODE=layerwise")
