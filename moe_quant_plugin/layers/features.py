"""The vLLM features that our layers cannot serve."""

import os
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from moe_quant_plugin.settings import NAME

_logger = init_logger(f"vllm.{NAME}")  # vLLM shows only the loggers under its own name
_PROCESSED_WEIGHTS = ("sharded_state", "runai_streamer_sharded", "tensorizer", "ipc_cache", "modelexpress")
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


def _refuse(features: dict[str, Any]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        raise ValueError(
            f"{NAME} does not support {', or '.join(used)}; turn that off, or serve without --quantization {NAME}"
        )


def _require_layerwise_reload(config: Any) -> None:
    """The direct mode writes new weights over the packed ones. For weight transfers vLLM would choose it unasked."""
    transfers = config.weight_transfer_config is not None
    if transfers and envs.VLLM_RELOAD_MODE == "auto":
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"
        _logger.info("%s sets VLLM_RELOAD_MODE=layerwise, since it repacks the weights that it is sent", NAME)
    # vLLM reads its variables afresh until an engine has started in this process.
    if envs.VLLM_RELOAD_MODE == "direct" or (transfers and envs.VLLM_RELOAD_MODE == "auto"):
        raise ValueError(f"{NAME} does not support direct weight reload; set VLLM_RELOAD_MODE=layerwise")


def check_engine(config: Any) -> None:
    parallel, kernels, load_format = config.parallel_config, config.kernel_config, config.load_config.load_format
    transfer = getattr(config.weight_transfer_config, "backend", None)
    _refuse(
        {
            "elastic expert parallelism (--enable-elastic-ep)": parallel.enable_elastic_ep,
            "dual batch overlap (--enable-dbo)": parallel.enable_dbo,
            f"the {transfer} back end of --weight-transfer-config (nccl and ipc work)": transfer in _PARTIAL_TRANSFERS,
            "online quantization (--quantization-config)": config.model_config.quantization_config is not None,
            "vLLM's specialized decode kernels (--monokernel)": kernels.monokernel,
            f"a choice of vLLM's MoE kernels (--moe-backend {kernels.moe_backend})": kernels.moe_backend != "auto",
            f"a choice of vLLM's linear kernels (--linear-backend {kernels.linear_backend})": (
                kernels.linear_backend != "auto"
            ),
            f"--load-format {load_format}": load_format in _PROCESSED_WEIGHTS,
        }
    )
    _require_layerwise_reload(config)


def check_experts(moe: Any) -> None:
    """Takes the FusedMoEConfig of quantized experts, which may be a draft's."""
    backend = moe.moe_parallel_config.all2all_backend
    is_used = moe.moe_parallel_config.use_all2all_kernels or backend == "passthrough"
    _refuse(
        {
            f"--all2all-backend {backend}": is_used and backend not in _EXCHANGES,
            f"moe_backend {moe.moe_backend} for a quantized draft (--speculative-config)": moe.moe_backend != "auto",
        }
    )
